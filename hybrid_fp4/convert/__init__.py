"""`quantize_model`: which layers of a float model become NVFP4, and with which scales."""
