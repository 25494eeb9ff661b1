"""NVFP4 checkpoints: their files, configs and tensors. Nothing here imports transformers."""
