"""The steps of a backward pass: on their Triton kernels where those run, else in plain torch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hybrid_fp4.core import private
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.formats import BLOCK, FLOAT_DTYPES, FLOAT_NAMES
from hybrid_fp4.core.launch_args import call_words
from hybrid_fp4.core.operands import Operands, dense, is_dense
from hybrid_fp4.core.reference import backward as reference
from hybrid_fp4.core.target import OLDEST_CAPABILITY, target_of
from hybrid_fp4.core.tensor import NVFP4Tensor, matrix_of, unchecked
from hybrid_fp4.dispatch.plan import resolve_backend
from hybrid_fp4.dispatch.runners import warn_once
from hybrid_fp4.triton_kernels.base import triton_version

MAX_SLICE_BYTES = 128 << 20
"""The most dequantized weights that exist at a time, unless 16 columns alone are more."""
# A slice of such a width ends on a whole tile of cuBLAS.
_ROUND_WIDTH = 256


def input_gradient(
    gradient: torch.Tensor, weights: NVFP4Tensor, offsets: torch.Tensor | None, backend: str
) -> torch.Tensor:
    """`gradient @ weights` for each form of GEMM, with the weights rounded to its type."""
    *stack, n, half_k = weights.data.shape
    out = gradient.new_empty((*gradient.shape[:-1], 2 * half_k))
    if not out.numel() or not gradient.numel():
        return out.zero_()
    if not (is_dense(weights.data) and is_dense(weights.scales)):
        weights = unchecked(dense(weights.data), dense(weights.scales), weights.global_scale)
    if offsets is not None:
        _multiply_by_experts(gradient, weights, offsets, out, backend)
    elif stack:
        for index, (own, part) in enumerate(zip(gradient, out, strict=True)):
            matrix = matrix_of(weights, index)
            _multiply(own.reshape(-1, n), matrix, part.view(-1, 2 * half_k), backend)
    else:
        _multiply(gradient.reshape(-1, n), weights, out.view(-1, 2 * half_k), backend)
    return out


def apply_gate(epilogue: Epilogue, inputs: Sequence[torch.Tensor], backend: str) -> torch.Tensor:
    """As in the reference. The inputs have one shape and one type."""
    inputs = list(map(dense, inputs))
    gate, up = inputs[0], inputs[-1]
    out = torch.empty_like(gate, dtype=FLOAT_DTYPES[epilogue.out_format])
    sizes = gate.numel(), epilogue, FLOAT_NAMES[gate.dtype]
    if _launch("apply_gate", sizes, _addresses(gate, up, out), out, backend):
        return out
    return reference.apply_gate(epilogue, inputs)


def gate_gradients(
    epilogue: Epilogue, inputs: Sequence[torch.Tensor], gradient: torch.Tensor, backend: str
) -> list[torch.Tensor]:
    """As in the reference. The inputs have one shape and one type."""
    inputs, gradient = list(map(dense, inputs)), dense(gradient)
    gate, up = inputs[0], inputs[-1]
    outs = [torch.empty_like(gate, dtype=FLOAT_DTYPES[epilogue.out_format]) for _ in inputs]
    sizes = gate.numel(), epilogue, FLOAT_NAMES[gate.dtype], FLOAT_NAMES[gradient.dtype]
    words = _addresses(gate, up, gradient, outs[0], outs[-1])
    if _launch("gate_gradients", sizes, words, gate, backend):
        return outs
    return reference.gate_gradients(epilogue, inputs, gradient)


def _multiply(gradient: torch.Tensor, matrix: NVFP4Tensor, out: torch.Tensor, backend: str) -> None:
    """A slice holds whole columns of the weights, so each sum is formed and rounded only once."""
    n, k = gradient.shape[1], out.shape[1]
    most = MAX_SLICE_BYTES // (n * out.itemsize)
    if most < k:
        unit = _ROUND_WIDTH if most >= _ROUND_WIDTH else BLOCK
        most = max(most // unit, 1) * unit
    for first in range(0, k, most):
        width = min(most, k - first)
        values = out.new_empty((n, width))
        words = call_words(0, [Operands(values, matrix, values)])
        sizes = n, k, first, width, FLOAT_NAMES[out.dtype]
        if out.itemsize != 2 or not _launch("dequantize_columns", sizes, words, out, backend):
            reference.dequantize_columns(matrix, first, values)
        # With `out` given, autocast leaves the types alone.
        torch.mm(gradient, values, out=out if width == k else out[:, first : first + width])
        del values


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
            _multiply(gradient[begin:end], matrix_of(weights, index), out[begin:end], backend)
        begin = end
    out[begin:] = 0


def _addresses(*tensors: torch.Tensor) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]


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
def _load(
    name: str, sizes: tuple[Any, ...], device: torch.device
) -> Callable[[list[int]], None] | None:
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
        warn_once("triton", str(error))
        return None
