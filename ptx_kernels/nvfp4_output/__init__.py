"""GEMMs that quantize their own output, with `csrc/epilogue/nvfp4.cuh`."""
