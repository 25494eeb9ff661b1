"""A call on real tensors: check it, allocate its result, and launch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hybrid_fp4.api import validate
from hybrid_fp4.api.call import Call, ListCall
from hybrid_fp4.api.overlap import check_no_overlap
from hybrid_fp4.api.signatures import once_per_signature
from hybrid_fp4.core import private
from hybrid_fp4.core.operands import ALIGNMENT, Operands, dense, is_dense
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.tensor import NVFP4Tensor, matrix_of, tensors_of, uninitialized
from hybrid_fp4.core.wrappers import require_memory
from hybrid_fp4.dispatch import helper_kernels
from hybrid_fp4.dispatch.plan import resolve_backend
from hybrid_fp4.dispatch.runners import runner_for
from hybrid_fp4.ptx_kernels.nvfp4_output.operands import QuantizingOperands

_PLAIN_NAMES = ("out", "a", "b", "b2", "bias", "offsets")
_DUAL_NAMES = ("out", "a", "b1", "b2", "bias[0]", "offsets", "bias[1]")
_LIST_NAMES = ("out", "a", "b", "bias")


class Prepared(NamedTuple):
    """What all calls with one signature share."""

    problem: Problem | None
    device: torch.device
    allocators: list[Callable[[], torch.Tensor]]
    """One for each output."""


def prepare(call: Call | ListCall) -> Prepared:
    checked = (
        validate.check_call(call) if isinstance(call, Call) else validate.check_list_call(call)
    )
    problem, shapes, dtype, device = checked
    by_shape = {shape: private.tensor_allocator(shape, dtype, device) for shape in set(shapes)}
    return Prepared(problem, device, [by_shape[shape] for shape in shapes])


def gemm(call: Call) -> torch.Tensor:
    options, a, b, out, bias, offsets, b2, bias2 = call
    backend = resolve_backend(options.backend)
    problem, device, (allocate,) = once_per_signature(prepare, call, call[1:])
    if out is None:
        out = allocate()
    else:
        if out.requires_grad:
            validate.check_untracked("out", out)
        names = _PLAIN_NAMES if b2 is None else _DUAL_NAMES
        check_no_overlap((out,), (a, b, b2, bias, offsets, bias2), names.__getitem__)
        private.increment_version((out,))
    if problem is not None:
        launch(problem, (Operands(a, b, out, b2, bias, offsets, bias2),), device, backend)
    elif out.numel():
        # Each matrix of a stack has padded scales of its own, so its rows cannot be joined.
        assert isinstance(a, NVFP4Tensor)
        with torch.no_grad():
            for index, part in enumerate(out.detach()):
                gemm(call._replace(a=matrix_of(a, index), out=part))
    return out


def gemm_to_nvfp4(call: Call, input_scales: Sequence[torch.Tensor]) -> NVFP4Tensor:
    """The GEMM of a matrix `a`, quantized as the next layer of W4A4 would quantize it."""
    options, a, b, _, bias, offsets, b2, bias2 = call
    problem, _, (allocate,) = once_per_signature(prepare, call, call[1:])
    assert problem is not None
    group = Operands(a, b, allocate(), b2, bias, offsets, bias2)
    return launch_to_nvfp4(problem, group, input_scales, resolve_backend(options.backend))


def gemm_list(call: ListCall) -> list[torch.Tensor]:
    options, a, b, out, bias = call
    backend = resolve_backend(options.backend)
    validate.check_lists(call)
    if not a:
        return []
    absent = (None,) * len(a)
    inputs = (*a, *b, *(bias or absent))
    tensors = (*inputs, *(out or ()))
    problem, device, allocators = once_per_signature(prepare, call, tensors, len(a))
    assert problem is not None
    if out is None:
        out = [allocate() for allocate in allocators]
    else:

        def name_of(argument: int) -> str:
            return f"{_LIST_NAMES[argument // len(a)]}[{argument % len(a)}]"

        for index, result in enumerate(out):
            if result.requires_grad:
                validate.check_untracked(name_of(index), result)
        check_no_overlap(out, inputs, name_of)
        private.increment_version(out)
    launch(problem, list(map(Operands, a, b, out, absent, bias or absent)), device, backend)
    return list(out)


def launch(
    problem: Problem, groups: Sequence[Operands], device: torch.device, backend: str
) -> None:
    """Runs a checked problem. A tensor whose layout the kernels cannot take is copied."""
    if groups[0].out.is_cuda and device.index != private.current_device():
        with torch.cuda.device(device):
            return launch(problem, groups, device, backend)
    problem, ready = stage(problem, groups)
    runner_for(problem, device, backend)(ready)
    if ready is not groups:
        for group, written in zip(groups, ready, strict=True):
            if written.out is not group.out:
                group.out.copy_(written.out)


def launch_to_nvfp4(
    problem: Problem, group: Operands, input_scales: Sequence[torch.Tensor], backend: str
) -> NVFP4Tensor:
    """As `launch`, but returns the result in NVFP4. `group.out` is new, and may stay unwritten."""
    device = group.out.device
    # A dynamic scale depends on a whole row, of which many CTAs write a part each.
    if not input_scales or not all(problem.shapes[0]):
        launch(problem, (group,), device, backend)
        return helper_kernels.quantize_shared(group.out, input_scales)
    if group.out.is_cuda and device.index != private.current_device():
        with torch.cuda.device(device):
            return launch_to_nvfp4(problem, group, input_scales, backend)
    problem, (group,) = stage(problem, (group,))
    scales = helper_kernels.as_kernels_read(input_scales, device)
    operands: Any = QuantizingOperands(group, uninitialized(group.out, None), scales)
    runner_for(problem._replace(quantizes_out=True), device, backend)((operands,))
    return operands.result


def stage(problem: Problem, groups: Sequence[Operands]) -> tuple[Problem, Sequence[Operands]]:
    """The problem and the groups as a kernel gets them: `groups` itself, if that will do."""
    for group in groups:
        if not _suits_kernels(group):
            problem = problem._replace(a_row_gap=_row_gap(group.a))
            return problem, [_for_kernels(own, problem.a_row_gap > 0) for own in groups]
    return problem, groups


def _suits_kernels(group: Operands) -> bool:
    """Every call asks this, so it is spelled out rather than left to `is_dense`."""
    a, b, out, b2, bias, offsets, bias2 = group
    for value in (a, b) if b2 is None else (a, b, b2):
        if isinstance(value, NVFP4Tensor):
            data, scales = value.data, value.scales
            data_address, scales_address = data.data_ptr(), scales.data_ptr()
            if not data_address or not scales_address:
                # A weight is inspected only at its first use, and may have been offloaded since.
                for part in tensors_of(value):
                    require_memory(part)
            if not data.is_contiguous() or not scales.is_contiguous():
                return False
            if data_address % ALIGNMENT or scales_address % ALIGNMENT:
                return False
        elif not value.is_contiguous() or value.data_ptr() % ALIGNMENT:
            return False
    return (
        out.is_contiguous()
        and not out.data_ptr() % ALIGNMENT
        and (bias is None or bias.is_contiguous())
        and (offsets is None or offsets.is_contiguous())
        and (bias2 is None or bias2.is_contiguous())
    )


def _row_gap(a: NVFP4Tensor | torch.Tensor) -> int:
    """Rows skipped between the matrices of a stack that kernels can read in place, else 0."""
    if not isinstance(a, NVFP4Tensor) or a.data.ndim == 2 or a.data.is_contiguous():
        return 0
    _, rows, row_bytes = a.data.shape
    pitch, misfit = divmod(a.data.stride(0), row_bytes)
    in_place = not misfit and pitch < 1 << 20 and is_dense(a.data[0])
    return max(pitch - rows, 0) if in_place else 0


def _for_kernels(group: Operands, a_has_gaps: bool) -> Operands:
    a, b, out, b2, bias, offsets, bias2 = group
    return Operands(
        _dense_nvfp4(a, a_has_gaps) if isinstance(a, NVFP4Tensor) else dense(a),
        _dense_nvfp4(b),
        out if is_dense(out) else torch.empty_like(out, memory_format=torch.contiguous_format),
        b2 and _dense_nvfp4(b2),
        None if bias is None else bias.contiguous(),
        None if offsets is None else offsets.contiguous(),
        None if bias2 is None else bias2.contiguous(),
    )


def _dense_nvfp4(tensor: NVFP4Tensor, keep_data: bool = False) -> NVFP4Tensor:
    data = tensor.data if keep_data else dense(tensor.data)
    scales = dense(tensor.scales)
    if data is tensor.data and scales is tensor.scales:
        return tensor
    return NVFP4Tensor(data, scales, tensor.global_scale)
