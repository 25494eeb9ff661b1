"""The steps of a backward pass: on their Triton kernels where those run, else in plain torch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hybrid_fp4.core import private
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.formats import BLOCK, FLOAT_DTYPES, FLOAT_NAMES
from hybrid_fp4.core.launch_args import call_words
from hybrid_fp4.core.operands import Operands, dense, is_dense, words_of
from hybrid_fp4.core.reference import backward as reference
from hybrid_fp4.core.target import OLDEST_CAPABILITY, target_of
from hybrid_fp4.core.tensor import NVFP4Tensor, matrix_of, unchecked
from hybrid_fp4.dispatch.notices import warn_of_slower_kernel
from hybrid_fp4.dispatch.plan import resolve_backend
from hybrid_fp4.triton_kernels.base import triton_version

MAX_SLICE_BYTES = 128 << 20
"""The most dequantized weights that exist at a time, unless 16 columns alone are more."""
# A slice of such a width ends on a whole tile of cuBLAS.
_ROUND_WIDTH = 256

_Start = Callable[[list[int]], None]
_Allocate = Callable[[], torch.Tensor]


class _Slice(NamedTuple):
    """Whole columns of the weights, so that each sum is formed and rounded only once."""

    columns: slice
    allocate: _Allocate
    dequantize: _Start | None
    """None if the kernel cannot run."""


def input_gradient(
    gradient: torch.Tensor, weights: NVFP4Tensor, offsets: torch.Tensor | None, backend: str
) -> torch.Tensor:
    """`gradient @ weights` for each form of GEMM, with the weights rounded to its type."""
    data, scales = weights.data, weights.scales
    if not (is_dense(data) and is_dense(scales)):
        weights = unchecked(dense(data), dense(scales), weights.global_scale)
    if offsets is None and data.ndim == 2:
        if gradient.ndim == 1:  # `matmul` would resize an `out` of one dimension.
            return _multiply(gradient[None], weights, backend)[0]
        return _multiply(gradient, weights, backend)
    out = gradient.new_empty((*gradient.shape[:-1], 2 * data.shape[-1]))
    if not out.numel() or not gradient.numel():
        return out.zero_()
    if offsets is not None:
        _multiply_by_experts(gradient, weights, offsets, out, backend)
    else:
        for index, (own, part) in enumerate(zip(gradient, out, strict=True)):
            _multiply(own, matrix_of(weights, index), backend, part)
    return out


def apply_gate(epilogue: Epilogue, inputs: Sequence[torch.Tensor], backend: str) -> torch.Tensor:
    """As in the reference. The inputs have one shape and one type."""
    gate, up = dense(inputs[0]), dense(inputs[-1])
    out = torch.empty_like(gate, dtype=FLOAT_DTYPES[epilogue.out_format])
    sizes = gate.numel(), epilogue, FLOAT_NAMES[gate.dtype]
    words = [gate.data_ptr(), up.data_ptr(), out.data_ptr()]
    if _launch("apply_gate", sizes, words, out, backend):
        return out
    return reference.apply_gate(epilogue, inputs)


def gate_gradients(
    epilogue: Epilogue, inputs: Sequence[torch.Tensor], gradient: torch.Tensor, backend: str
) -> list[torch.Tensor]:
    """As in the reference. The inputs have one shape and one type."""
    gate, up, gradient = dense(inputs[0]), dense(inputs[-1]), dense(gradient)
    outs = [torch.empty_like(gate, dtype=FLOAT_DTYPES[epilogue.out_format]) for _ in inputs]
    sizes = gate.numel(), epilogue, FLOAT_NAMES[gate.dtype], FLOAT_NAMES[gradient.dtype]
    words = [tensor.data_ptr() for tensor in (gate, up, gradient, outs[0], outs[-1])]
    if _launch("gate_gradients", sizes, words, gate, backend):
        return outs
    return reference.gate_gradients(epilogue, inputs, gradient)


def _multiply(
    gradient: torch.Tensor, matrix: NVFP4Tensor, backend: str, out: torch.Tensor | None = None
) -> torch.Tensor:
    device = gradient.device
    if gradient.is_cuda and device.index != private.current_device():
        with torch.cuda.device(device):
            return _multiply(gradient, matrix, backend, out)
    sizes = gradient.shape, matrix.data.shape, MAX_SLICE_BYTES
    allocate_out, slices = _plan(*sizes, gradient.dtype, device, resolve_backend(backend))
    if out is None:
        out = allocate_out()
    if not slices:
        return out.zero_()
    # For other strides, `matmul` may run a batch of products in place of a single one.
    gradient = gradient.contiguous()
    for columns, allocate, dequantize in slices:
        values = allocate()
        if dequantize is None:
            reference.dequantize_columns(matrix, columns.start, values)
        else:
            dequantize([*words_of(matrix), values.data_ptr()])
        # With `out` given, autocast leaves the types alone.
        torch.matmul(gradient, values, out=out if len(slices) == 1 else out[..., columns])
        del values
    return out


@functools.lru_cache(maxsize=4096)
def _plan(
    gradient_shape: torch.Size,
    codes_shape: torch.Size,
    max_bytes: int,
    dtype: torch.dtype,
    device: torch.device,
    backend: str,
) -> tuple[_Allocate, list[_Slice]]:
    """What makes the result, and the slices of the weights. An empty product has no slices."""
    n, k = codes_shape[0], 2 * codes_shape[1]
    allocate_out = private.tensor_allocator((*gradient_shape[:-1], k), dtype, device)
    if not k or 0 in gradient_shape:
        return allocate_out, []
    most = max_bytes // (n * dtype.itemsize)
    if most < k:
        unit = _ROUND_WIDTH if most >= _ROUND_WIDTH else BLOCK
        most = max(most // unit, 1) * unit
    has_kernel = device.type == "cuda" and dtype.itemsize == 2 and backend != "reference"
    slices = []
    for first in range(0, k, most):
        width = min(most, k - first)
        sizes = n, k, first, width, FLOAT_NAMES[dtype]
        allocate = private.tensor_allocator((n, width), dtype, device)
        start = _load("dequantize_columns", sizes, device) if has_kernel else None
        slices.append(_Slice(slice(first, first + width), allocate, start))
    return allocate_out, slices


def _multiply_by_experts(
    gradient: torch.Tensor,
    weights: NVFP4Tensor,
    offsets: torch.Tensor,
    out: torch.Tensor,
    backend: str,
) -> None:
    if not len(offsets):
        out.zero_()
        return
    group = Operands(dense(gradient), weights, out, offsets=offsets.contiguous())
    sizes = *gradient.shape, out.shape[1], len(offsets), FLOAT_NAMES[out.dtype]
    words = call_words(0, [group])
    if out.itemsize == 2 and _launch("experts_input_gradient", sizes, words, out, backend):
        return
    begin = 0
    for index, wanted_end in enumerate(offsets.tolist()):
        end = min(max(wanted_end, begin), len(out))
        if begin < end:
            _multiply(gradient[begin:end], matrix_of(weights, index), backend, out[begin:end])
        begin = end
    out[begin:] = 0


def _launch(
    name: str, sizes: tuple[Any, ...], words: list[int], sample: torch.Tensor, backend: str
) -> bool:
    """Runs the kernel of this name on the device of `sample`, or returns False if it cannot."""
    if not sample.is_cuda or not sample.numel() or resolve_backend(backend) == "reference":
        return False
    device = sample.device
    if device.index != private.current_device():
        with torch.cuda.device(device):
            return _launch(name, sizes, words, sample, backend)
    start = _load(name, sizes, device)
    if start is not None:
        start(words)
    return start is not None


@functools.lru_cache(maxsize=4096)
def _load(name: str, sizes: tuple[Any, ...], device: torch.device) -> _Start | None:
    capability = target_of(device).real.capability
    if capability < OLDEST_CAPABILITY:
        return None
    try:
        # If Triton is missing, this says how to install it, which a failed import would not.
        triton_version()
        from hybrid_fp4.triton_kernels.backward import launches
        from hybrid_fp4.triton_kernels.runtime import LoadedProgram, Program

        launch = getattr(launches, name)(*sizes)
        return LoadedProgram(Program((launch,), 0), capability, device).start
    except UnsupportedError as error:
        warn_of_slower_kernel("triton", str(error))
        return None
