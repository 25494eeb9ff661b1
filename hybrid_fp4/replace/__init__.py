"""Puts our layers in the place of a model's modules, for both loading and `quantize_model`."""
