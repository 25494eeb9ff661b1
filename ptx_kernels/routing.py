"""MoE routing on sm_80 and later, in one launch each way: `csrc/routing`.

Tensors are contiguous, not empty and on the current device. `x` and `rows` start at a multiple of
16 bytes.
"""

import torch

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.formats import FLOAT_DTYPES, FLOAT_NAMES
from hybrid_fp4.core.reference.routing import Spread, empty_combination, empty_spread
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.base import load_described
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Struct, Words

_VECTOR_BYTES = 16
_SPREAD_WARPS = 32
"""On each SM."""
_COMBINE_THREADS = 128


def spread(x: torch.Tensor, index: torch.Tensor, experts: int) -> Spread:
    sizes = *index.shape, x.shape[1] * x.itemsize, experts
    start = load_described(describe_spread, x.device, index.dtype is torch.int64, *sizes)
    results = empty_spread(x, index, experts)
    start([0, *(tensor.data_ptr() for tensor in (x, index, *results))])
    return results


def sort_picks(index: torch.Tensor, offsets: torch.Tensor, places: torch.Tensor) -> None:
    """`spread` without the copy. `offsets` gets the experts' ends, then the token of each row."""
    sizes = *index.shape, 0, len(offsets) - index.numel()
    start = load_described(describe_spread, index.device, index.dtype is torch.int64, *sizes)
    start([0, 0, index.data_ptr(), 0, offsets.data_ptr(), places.data_ptr()])


def combine(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    formats = FLOAT_NAMES[rows.dtype], FLOAT_NAMES[weights.dtype]
    sizes = *places.shape, rows.shape[1]
    start = load_described(describe_combine, rows.device, *formats, *sizes)
    result = empty_combination(rows, places, weights)
    start([0, *(tensor.data_ptr() for tensor in (rows, places, weights, result))])
    return result


def describe_spread(
    wide_index: bool, tokens: int, top_k: int, row_bytes: int, experts: int, target: Target
) -> Program:
    row_vectors, rest = divmod(row_bytes, _VECTOR_BYTES)
    if rest:
        raise ValueError(f"a row must be a multiple of {_VECTOR_BYTES} bytes, got {row_bytes}")
    picks = tokens * top_k
    # Every CTA reads and counts all picks. Once there is more than a pick for each warp, one large
    # CTA on an SM does that work once, where two small ones would do it twice.
    ctas_per_sm = 1 if picks > target.sms * _SPREAD_WARPS else 2
    share = ceil_div(picks, target.sms * ctas_per_sm)
    defines = (("INDEX", "int64_t" if wide_index else "int"),)
    launch = Launch(
        Source("routing/spread.cu", defines),
        blocks=ceil_div(picks, share),
        threads=_SPREAD_WARPS // ctas_per_sm * 32,
        params=Struct(
            Words(1, ("x", "index", "rows", "ends", "places")),
            picks=picks,
            top_k=top_k,
            row_vectors=row_vectors,
            experts=experts,
            share=share,
        ),
        smem_bytes=2 * (experts + 1) * 4,
        use_pdl=target.has_dependent_launch,
    )
    return Program((launch,))


def describe_combine(
    rows_format: str, weights_format: str, tokens: int, top_k: int, width: int, target: Target
) -> Program:
    vector_values = _VECTOR_BYTES // FLOAT_DTYPES[rows_format].itemsize
    if width % vector_values:
        vector_values = 1
    row_vectors = width // vector_values
    defines = (
        ("ROWS_FORMAT", rows_format),
        ("WEIGHTS_FORMAT", weights_format),
        ("VECTOR_VALUES", vector_values),
        ("THREADS", _COMBINE_THREADS),
    )
    launch = Launch(
        Source("routing/combine.cu", defines),
        blocks=tokens * ceil_div(row_vectors, _COMBINE_THREADS),
        threads=_COMBINE_THREADS,
        params=Struct(
            Words(1, ("rows", "places", "weights", "result")), top_k=top_k, row_vectors=row_vectors
        ),
        use_pdl=target.has_dependent_launch,
    )
    return Program((launch,))
