"""Runs a checked problem, copying any tensor whose layout the kernels cannot take."""

from collections.abc import Sequence
from typing import Any

import torch

from hybrid_fp4.core import reference
from hybrid_fp4.core.operands import Operands, dense, is_dense
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.dispatch.runners import runner_for


def execute(problem: Problem, groups: Sequence[Operands], backend: str) -> None:
    """Unlike the kernels, this takes zero dimensions."""
    device = groups[0].b.device
    if device.type == "cuda" and device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return execute(problem, groups, backend)
    if not problem.count or any(0 in shape for shape in problem.shapes):
        return _execute_with_empty_groups(problem, groups, backend)
    run = runner_for(problem, device, backend)
    ready = [_for_kernels(group, problem.a_row_gap > 0) for group in groups]
    run(ready)
    for group, written in zip(groups, ready, strict=True):
        if written.out is not group.out:
            group.out.copy_(written.out)


def row_gap(a: NVFP4Tensor | torch.Tensor) -> int:
    """Rows skipped between the matrices of a stack that kernels can read in place, else 0."""
    if not isinstance(a, NVFP4Tensor) or len(a.shape) == 2 or a.data.is_contiguous():
        return 0
    _, rows, row_bytes = a.data.shape
    pitch, misfit = divmod(a.data.stride(0), row_bytes)
    in_place = not misfit and pitch < 1 << 20 and is_dense(a.data[0])
    return max(pitch - rows, 0) if in_place else 0


def refuse_backward(result: torch.Tensor, *inputs: object) -> torch.Tensor:
    """Makes `backward` raise, where it would otherwise drop the inputs' gradients silently."""
    if torch.is_grad_enabled():
        for value in inputs:
            if getattr(value, "requires_grad", False):
                return _NoBackward.apply(result, value)
    return result


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, tracked: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError("hybrid_fp4's products are for inference, and have no backward")


def _execute_with_empty_groups(problem: Problem, groups: Sequence[Operands], backend: str) -> None:
    """An empty sum is zero, so such a group needs no kernel."""
    full = [i for i, shape in enumerate(problem.shapes) if problem.count and 0 not in shape]
    if full:
        shapes = tuple(problem.shapes[index] for index in full)
        execute(problem._replace(shapes=shapes), [groups[index] for index in full], backend)
    for group, (_, _, k) in zip(groups, problem.shapes, strict=True):
        if not k or not problem.count:
            if group.bias is None:
                group.out.zero_()
            else:
                reference.compute(None, [group])


def _for_kernels(group: Operands, a_has_gaps: bool) -> Operands:
    a, b, out, b2, bias, offsets = group
    return Operands(
        _dense_nvfp4(a, a_has_gaps) if isinstance(a, NVFP4Tensor) else dense(a),
        _dense_nvfp4(b),
        out if is_dense(out) else torch.empty_like(out, memory_format=torch.contiguous_format),
        b2 and _dense_nvfp4(b2),
        None if bias is None else bias.contiguous(),
        None if offsets is None else offsets.contiguous(),
    )


def _dense_nvfp4(tensor: NVFP4Tensor, keep_data: bool = False) -> NVFP4Tensor:
    data = tensor.data if keep_data else dense(tensor.data)
    scales = dense(tensor.scales)
    if data is tensor.data and scales is tensor.scales:
        return tensor
    return NVFP4Tensor(data, scales, tensor.global_scale)
