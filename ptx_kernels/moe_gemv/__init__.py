"""An MoE layer for few tokens in two launches, whose source is `csrc/moe_gemv`."""
