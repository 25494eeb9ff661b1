"""The residual and the RMS norm between two GEMMs, in one launch: `csrc/norm`.

Tensors are contiguous, not empty and on the current device, and start at a multiple of 16 bytes.
"""

import torch

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.base import load_described
from hybrid_fp4.ptx_kernels.groups import smem_against_crowding
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Struct, Words

_VECTOR_VALUES = 8
_MOST_THREADS = 512
_MOST_VECTORS = 5  # Of each thread.
_CTAS_PER_SM = 4
# So few CTAs lose little if they crowd onto some SMs, and their smem would delay the next GEMM.
_FEW_ROWS = 32


def takes(dtype: torch.dtype, width: int) -> bool:
    fits = 0 < width <= _MOST_THREADS * _MOST_VECTORS * _VECTOR_VALUES
    return dtype in (torch.float16, torch.bfloat16) and fits and not width % _VECTOR_VALUES


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    width = weight.numel()
    sizes = x.numel() // width, width
    start = load_described(describe, x.device, FLOAT_NAMES[x.dtype], *sizes, epsilon)
    normed, total = torch.empty_like(x), torch.empty_like(x)
    start([0, *map(torch.Tensor.data_ptr, (x, residual, weight, normed, total))])
    return normed, total


def describe(x_format: str, rows: int, width: int, epsilon: float, target: Target) -> Program:
    row_vectors = width // _VECTOR_VALUES
    vectors = ceil_div(row_vectors, _MOST_THREADS)
    defines = ("FORMAT", x_format), ("VECTORS", vectors), ("MOST_THREADS", _MOST_THREADS)
    spreads = _FEW_ROWS < rows <= _CTAS_PER_SM * target.sms
    launch = Launch(
        Source("norm/add_rms_norm.cu", defines),
        blocks=rows,
        threads=round_up(ceil_div(row_vectors, vectors), 32),
        params=Struct(
            Words(1, ("x", "residual", "weight", "normed", "sum")),
            row_vectors=row_vectors,
            inverse_width=1 / width,
            epsilon=float(epsilon),
        ),
        smem_bytes=smem_against_crowding(rows, target) if spreads else 0,
        use_pdl=target.has_dependent_launch,
        smem_carveout=100 if spreads else None,
    )
    return Program((launch,))
