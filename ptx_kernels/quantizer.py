"""The GPU quantizer, `csrc/quantize`: the reference's bits, on sm_80 and later."""

from collections.abc import Sequence
from typing import Literal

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

Scale = Literal["given", "dynamic", "shared"]
"""Where the global scale comes from."""

_TILE_BLOCKS = 16
_TILE_RUNS = 8
_RUN_ROWS = 4
_PART_THREADS = 1024
_FEWEST_PART_VALUES = 32768
_ROW_THREADS = 1024
_THREAD_BLOCKS = 2
INPUT_SCALES = ("values[0]", "values[1]", "counts[0]", "counts[1]")
"""The members of `csrc/quantize/input_scales.cuh`, which `input_scale_words` fills."""
_CALL_WORDS = Words(
    0, ("maxima", "x", "data", "scales", "global_scale", "matrix_stride", "row_stride")
)
_INPUT_SCALES = Struct(Words(len(_CALL_WORDS[1]), INPUT_SCALES))


def quantize(
    x: torch.Tensor, global_scale: torch.Tensor | None, per_row: bool = False
) -> NVFP4Tensor:
    """`x` is not empty, contiguous, 16-byte aligned and on the current device."""
    result = uninitialized(x, global_scale, per_row)
    return _fill(result, x, "dynamic" if global_scale is None else "given")


def quantize_shared(
    x: torch.Tensor, input_scales: Sequence[torch.Tensor], out: NVFP4Tensor | None = None
) -> NVFP4Tensor:
    """As `quantize`, with the largest value in one or two dense fp32 tensors as the scale."""
    return _fill(uninitialized(x, None) if out is None else out, x, "shared", input_scales)


def _fill(
    result: NVFP4Tensor, x: torch.Tensor, scale: Scale, input_scales: Sequence[torch.Tensor] = ()
) -> NVFP4Tensor:
    program = describe_rows if has_row_scales(result) else describe
    start = load_described(program, x.device, FLOAT_NAMES[x.dtype], x.shape, scale)
    start([0, x.data_ptr(), *words_of(result), *input_scale_words(input_scales)])
    return result


def input_scale_words(input_scales: Sequence[torch.Tensor]) -> list[int]:
    words = [0] * len(INPUT_SCALES)
    for at, scales in enumerate(input_scales):
        words[at::2] = scales.data_ptr(), scales.numel()
    return words


def describe_rows(x_format: str, shape: Sequence[int], scale: Scale, target: Target) -> Program:
    """With a global scale per row."""
    count, rows, k = (1, *shape)[-3:]
    # Many rows want more loads in flight for each thread, and a few want the shortest path.
    thread_blocks = _THREAD_BLOCKS if count * rows > target.sms else 1
    defines = (
        ("X_FORMAT", x_format),
        ("DYNAMIC_SCALE", int(scale == "dynamic")),
        ("THREAD_BLOCKS", _THREAD_BLOCKS),
    )
    launch = Launch(
        Source("quantize/quantize_rows.cu", defines),
        blocks=count * round_up(rows, ATOM_ROWS),
        threads=min(round_up(ceil_div(k, thread_blocks * BLOCK), 32), _ROW_THREADS),
        params=Struct(_CALL_WORDS, input_scales=_INPUT_SCALES, rows=rows, k=k, parts=0),
        use_pdl=target.has_dependent_launch,
    )
    return Program((launch,))


def describe(x_format: str, shape: Sequence[int], scale: Scale, target: Target) -> Program:
    """With one global scale per matrix."""
    count, rows, k = (1, *shape)[-3:]
    parts = min(ceil_div(rows * k, _FEWEST_PART_VALUES), ceil_div(target.sms, count))
    call = Struct(_CALL_WORDS, input_scales=_INPUT_SCALES, rows=rows, k=k, parts=parts)
    use_pdl = target.has_dependent_launch
    defines = (
        ("X_FORMAT", x_format),
        ("SCALE", scale),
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
    if scale != "dynamic":
        return Program((tiles,))
    source = Source("quantize/find_maxima.cu", defines[:1])
    maxima = Launch(source, count * parts, _PART_THREADS, call, use_pdl=use_pdl)
    return Program((maxima, tiles), scratch_bytes=count * parts * 4)
