"""The GPU quantizer, `csrc/quantize`: the reference's bits, on sm_80 and later."""

from collections.abc import Sequence

import torch

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.formats import BLOCK, FLOAT_NAMES
from hybrid_fp4.core.operands import words_of
from hybrid_fp4.core.scale_layout import ATOM_ROWS
from hybrid_fp4.core.target import Target
from hybrid_fp4.core.tensor import NVFP4Tensor, has_row_scales, uninitialized
from hybrid_fp4.ptx_kernels.base import load_described
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Struct, Words

_TILE_BLOCKS = 16
_TILE_RUNS = 8
_RUN_ROWS = 4
_PART_THREADS = 1024
_FEWEST_PART_VALUES = 32768
_ROW_THREADS = 1024
_THREAD_BLOCKS = 2
_CALL_WORDS = Words(
    0, ("maxima", "x", "data", "scales", "global_scale", "matrix_stride", "row_stride")
)


def quantize(
    x: torch.Tensor, global_scale: torch.Tensor | None, per_row: bool = False
) -> NVFP4Tensor:
    """`x` is not empty, contiguous, 16-byte aligned and on the current device."""
    result = uninitialized(x, global_scale, per_row)
    program = describe_rows if has_row_scales(result) else describe
    start = load_described(program, x.device, FLOAT_NAMES[x.dtype], x.shape, global_scale is None)
    start([0, x.data_ptr(), *words_of(result)])
    return result


def describe_rows(x_format: str, shape: Sequence[int], is_dynamic: bool, target: Target) -> Program:
    """With a global scale per row."""
    count, rows, k = (1, *shape)[-3:]
    # Many rows want more loads in flight for each thread, and a few want the shortest path.
    thread_blocks = _THREAD_BLOCKS if count * rows > target.sms else 1
    defines = (
        ("X_FORMAT", x_format),
        ("DYNAMIC_SCALE", int(is_dynamic)),
        ("THREAD_BLOCKS", _THREAD_BLOCKS),
    )
    launch = Launch(
        Source("quantize/quantize_rows.cu", defines),
        blocks=count * round_up(rows, ATOM_ROWS),
        threads=min(round_up(ceil_div(k, thread_blocks * BLOCK), 32), _ROW_THREADS),
        params=Struct(_CALL_WORDS, rows=rows, k=k, parts=0),
        use_pdl=target.has_dependent_launch,
    )
    return Program((launch,))


def describe(x_format: str, shape: Sequence[int], is_dynamic: bool, target: Target) -> Program:
    """With one global scale per matrix."""
    count, rows, k = (1, *shape)[-3:]
    parts = min(ceil_div(rows * k, _FEWEST_PART_VALUES), ceil_div(target.sms, count))
    call = Struct(_CALL_WORDS, rows=rows, k=k, parts=parts)
    use_pdl = target.has_dependent_launch
    defines = (
        ("X_FORMAT", x_format),
        ("DYNAMIC_SCALE", int(is_dynamic)),
        ("TILE_BLOCKS", _TILE_BLOCKS),
        ("TILE_RUNS", _TILE_RUNS),
    )
    lines = count * ceil_div(rows, ATOM_ROWS) * (ATOM_ROWS // _RUN_ROWS // _TILE_RUNS)
    tiles = Launch(
        Source("quantize/quantize_tiles.cu", defines),
        blocks=lines * ceil_div(k, _TILE_BLOCKS * BLOCK),
        threads=_TILE_BLOCKS * _TILE_RUNS,
        params=call,
        use_pdl=use_pdl,
    )
    if not is_dynamic:
        return Program((tiles,))
    source = Source("quantize/find_maxima.cu", defines[:1])
    maxima = Launch(source, count * parts, _PART_THREADS, call, use_pdl=use_pdl)
    return Program((maxima, tiles), scratch_bytes=count * parts * 4)
