"""For FP4 tensor cores: `tl.dot_scaled` takes both NVFP4 operands as they are."""
