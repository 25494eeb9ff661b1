"""Quantizes a checkpoint from file to file, with one layer in memory at a time.

These modules import transformers, so only `hybrid-fp4 quantize` imports them, once it runs.
"""
