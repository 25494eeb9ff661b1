"""The GPU quantizer: the reference's bits, with scales written straight into 128x4 order."""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from hybrid_fp4.core import formats
from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.scale_layout import ATOM_ROWS, blocked_size
from hybrid_fp4.core.target import target_of
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.core.words import Word
from hybrid_fp4.triton_kernels.epilogue import float_type
from hybrid_fp4.triton_kernels.launch import Launch, LoadedProgram, Program, is_interpreted

# A tile is 8 runs of the four rows whose scales are adjacent, so its scale stores are contiguous.
_TILE_ROWS = tl.constexpr(32)
_TILE_DEPTH = tl.constexpr(256)
_AMAX_VALUES = tl.constexpr(16384)
_E2M1_MAX = tl.constexpr(formats.E2M1_MAX)
_E4M3_MAX = tl.constexpr(formats.E4M3_MAX)
_E4M3_SMALLEST = tl.constexpr(formats.E4M3_SMALLEST)
_INFINITY_BITS = tl.constexpr(0x7F800000)

_X, _DATA, _SCALES, _GLOBAL, _GLOBAL_STEP, _AMAX, _ROWS, _K = map(tl.constexpr, range(8))


@dataclass(frozen=True)
class QuantizerSpec:
    x_format: str
    fits_global_scale: bool
    has_fma: bool = True
    """False in Triton's interpreter, whose `fma` rounds twice."""


def quantize(x: torch.Tensor, global_scale: torch.Tensor | None) -> NVFP4Tensor:
    """`x` is not empty, contiguous, 16-byte aligned and on the current device."""
    *stack, rows, k = x.shape
    data = x.new_empty(*stack, rows, k // 2, dtype=torch.uint8)
    scales = x.new_empty(*stack, blocked_size(rows, k // formats.BLOCK), dtype=torch.float8_e4m3fn)
    amax = None
    if global_scale is None:
        global_scale = x.new_empty(stack, dtype=torch.float32)
        amax = x.new_zeros(stack, dtype=torch.int32)
    spec = QuantizerSpec(formats.FLOAT_NAMES[x.dtype], amax is not None, not is_interpreted())
    _load(spec, stack[0] if stack else 1, rows, k, x.device).start(
        (
            x.data_ptr(),
            data.data_ptr(),
            scales.data_ptr(),
            global_scale.data_ptr(),
            global_scale.stride(0) if global_scale.ndim else 0,
            0 if amax is None else amax.data_ptr(),
        )
    )
    return NVFP4Tensor(data, scales, global_scale)


def describe(spec: QuantizerSpec, count: int, rows: int, k: int) -> Program:
    call: tuple[int | Word, ...] = (*map(Word, range(_ROWS.value)), rows, k)
    tiles = ceil_div(rows, ATOM_ROWS) * 4 * ceil_div(k, _TILE_DEPTH.value)
    launches = [Launch(quantize_tiles, count * tiles, call, spec)]
    if spec.fits_global_scale:
        blocks = count * ceil_div(rows * k, _AMAX_VALUES.value)
        launches.insert(0, Launch(find_amax, blocks, call, spec, warps=8))
    return Program(tuple(launches), 0)


@functools.lru_cache(maxsize=4096)
def _load(
    spec: QuantizerSpec, count: int, rows: int, k: int, device: torch.device
) -> LoadedProgram:
    return LoadedProgram(describe(spec, count, rows, k), target_of(device).capability, device)


@triton.jit
def find_amax(call: tl.tuple, spec: tl.constexpr) -> None:
    """Each matrix's largest finite magnitude, as bits, which order as integers."""
    size = call[_ROWS].to(tl.int64) * call[_K] // 16 * 16
    blocks = tl.cdiv(size, _AMAX_VALUES).to(tl.int32)
    matrix = tl.program_id(0) // blocks
    places = (tl.program_id(0) % blocks).to(tl.int64) * _AMAX_VALUES + tl.arange(0, _AMAX_VALUES)
    source = _pointer(call[_X], float_type(spec.x_format)) + matrix * size
    bits = _magnitude_bits(tl.load(source + places, places < size, other=0.0).to(tl.float32))
    largest = tl.max(tl.where(bits < _INFINITY_BITS, bits, 0))
    tl.atomic_max(_pointer(call[_AMAX], tl.int32) + matrix, largest, sem="relaxed")


@triton.jit
def quantize_tiles(call: tl.tuple, spec: tl.constexpr) -> None:
    height, k = call[_ROWS].to(tl.int32), call[_K].to(tl.int32) // 16 * 16
    across, down = tl.cdiv(k, _TILE_DEPTH), tl.cdiv(height, 128) * 4
    column, row_tile = tl.program_id(0) % across, tl.program_id(0) // across % down
    matrix = (tl.program_id(0) // across // down).to(tl.int64)
    global_scale = _global_scale(call, matrix, column + row_tile == 0, spec)

    # Axes: block, row, half of the block, value. Triton lays lanes along the first.
    places = tl.arange(0, _TILE_ROWS)[None, :, None, None]
    rows = row_tile // 4 * 128 + places % 4 * 32 + row_tile % 4 * 8 + places // 4
    blocks = column * (_TILE_DEPTH // 16) + tl.arange(0, _TILE_DEPTH // 16)[:, None, None, None]
    halves = tl.arange(0, 2)[None, None, :, None]
    words = ((matrix * height + rows) * (k // 16) + blocks) * 2 + halves
    inside = (rows < height) & (blocks < k // 16)
    eight = tl.arange(0, 8)[None, None, None, :]
    source = _pointer(call[_X], float_type(spec.x_format))
    x = tl.load(source + words * 8 + eight, inside, other=0.0).to(tl.float32)

    amax_bits = tl.max(tl.max(_magnitude_bits(x), 3, keep_dims=True), 2, keep_dims=True)
    wanted = tl.div_rn(amax_bits.to(tl.float32, bitcast=True), global_scale * _E2M1_MAX)
    wanted = tl.where((wanted == 0.0) | (amax_bits == 0), 1.0, wanted)
    usable = (amax_bits < _INFINITY_BITS) & (wanted == wanted)
    scale_bytes, scales = _round_to_e4m3(tl.minimum(tl.maximum(wanted, _E4M3_SMALLEST), _E4M3_MAX))
    steps = tl.where(usable, scales * global_scale, -1.0)

    codes = _nearest_codes(_clamped_quotients(tl.abs(x), steps, spec))
    packed = tl.sum(tl.where(x < 0.0, codes + 8, codes) << eight * 4, 3, keep_dims=True)
    tl.store(_pointer(call[_DATA], tl.int32) + words, packed, inside)

    atoms_across = tl.cdiv(k, 64)
    atoms = (matrix * (down // 4) + row_tile // 4) * atoms_across + blocks // 4
    at = atoms * 512 + row_tile % 4 * 128 + places * 4 + blocks % 4
    scale_bytes = tl.where(inside, tl.where(usable, scale_bytes, 0x7F), 0).to(tl.uint8)
    tl.store(_pointer(call[_SCALES], tl.uint8) + at, scale_bytes, blocks // 4 < atoms_across)


@triton.jit
def _global_scale(
    call: tl.tuple, matrix: tl.tensor, is_first: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    address = call[_GLOBAL].to(tl.int64).to(tl.pointer_type(tl.float32))
    address += matrix * call[_GLOBAL_STEP]
    if spec.fits_global_scale:
        amax = tl.load(_pointer(call[_AMAX], tl.float32) + matrix)
        scale = tl.div_rn(amax, tl.full((), _E2M1_MAX * _E4M3_MAX, tl.float32))
        scale = tl.where(scale == 0.0, 1.0, scale)
        tl.store(address, scale, is_first)
    else:
        scale = tl.load(address)
    return scale


@triton.jit
def _round_to_e4m3(value: tl.tensor) -> tl.tuple:
    """The byte and its value. By hand, since sm_80 has no such conversion.

    Adding a power of two whose last place is the format's step makes the adder do the rounding.
    """
    smallest_normal: tl.constexpr = 127 - 6
    exponent = tl.maximum(value.to(tl.int32, bitcast=True) >> 23, smallest_normal)
    power = ((exponent + 20) << 23).to(tl.float32, bitcast=True)
    total = value + power
    steps = total.to(tl.int32, bitcast=True) & 0xFF
    return (exponent - smallest_normal) * 8 + steps, total - power


@triton.jit
def _clamped_quotients(magnitudes: tl.tensor, steps: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """True division up to 6, and zero where the step is negative or not finite.

    A division per value would make the kernel compute-bound. So each block takes one reciprocal,
    and each value one exact correction, after a power of two has ruled out underflow.
    """
    bits = steps.to(tl.int32, bitcast=True)
    usable = (bits >= 0) & (bits < _INFINITY_BITS)
    gain = tl.where(steps < 2.0**-60, 2.0**64, tl.where(steps > 2.0**60, 2.0**-64, 1.0))
    divisors = tl.where(usable, tl.maximum(steps * gain, 2.0**-90), 1.0)
    dividends = tl.minimum(magnitudes * gain, tl.where(usable, divisors * _E2M1_MAX, 0.0))
    if spec.has_fma:
        reciprocals = tl.div_rn(tl.full(steps.shape, 1.0, tl.float32), divisors)
        rough = dividends * reciprocals
        quotients = tl.fma(tl.fma(rough, divisors * -1.0, dividends), reciprocals, rough)
    else:
        quotients = tl.div_rn(dividends, divisors)
    return quotients


@triton.jit
def _nearest_codes(quotients: tl.tensor) -> tl.tensor:
    """The code is the least of three lines, and adding 2^23 rounds each to even."""
    whole: tl.constexpr = 2.0**23
    least = tl.minimum(quotients * 2.0 + whole, quotients + (whole + 2.0))
    least = tl.minimum(least, quotients * 0.5 + (whole + 4.0))
    return least.to(tl.int32, bitcast=True) - 0x4B000000


@triton.jit
def _magnitude_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(dtype)), 16)
