"""Triton kernels, for every legal shape on every GPU from sm_80 on.

Each family has a folder: `dequantize`, `scaled` and `sliced`. In it, `kernel.py` lists the
configurations, `launches.py` describes the launches of one call, and `gemm.py` is the Triton code.
The modules beside those folders are shared between the families, and with `backward`.
"""
