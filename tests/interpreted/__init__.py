"""Tests that run compiled kernels in the PTX interpreter."""
