"""For GPUs or tokens with no FP4 MMA: the main loop dequantizes the weights for `tl.dot`."""
