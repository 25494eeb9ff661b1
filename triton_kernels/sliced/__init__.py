"""For many tokens: weights are dequantized to memory, a slice at a time, for an ordinary GEMM."""
