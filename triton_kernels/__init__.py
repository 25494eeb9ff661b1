"""Triton kernels, for every legal shape on every GPU from sm_80 on."""
