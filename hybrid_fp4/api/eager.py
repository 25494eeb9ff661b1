"""The steps of a call on real tensors: check, allocate, execute."""

from collections.abc import Sequence

import torch

from hybrid_fp4.api import arguments
from hybrid_fp4.api.arguments import Activations, Biases
from hybrid_fp4.api.autograd import refuse_backward
from hybrid_fp4.api.execution import execute
from hybrid_fp4.api.overlap import check_no_overlap
from hybrid_fp4.api.signatures import once_per_signature
from hybrid_fp4.core.epilogue import Activation
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.tensor import NVFP4Tensor, matrix_of
from hybrid_fp4.dispatch.plan import resolve_backend

_check_product = once_per_signature(arguments.check_product)
_check_groups = once_per_signature(arguments.check_groups)

_PLAIN_NAMES = ("out", "a", "b", "b2", "bias", "offsets")
_DUAL_NAMES = ("out", "a", "b1", "b2", "bias[0]", "offsets", "bias[1]")
_LIST_NAMES = ("out", "a", "b", "bias")


def product(
    op: str,
    a: Activations,
    b: NVFP4Tensor,
    b2: NVFP4Tensor | None,
    activation: Activation | None,
    bias: torch.Tensor | None,
    bias2: torch.Tensor | None,
    offsets: torch.Tensor | None,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    allow_fp8: bool,
    backend: str,
) -> torch.Tensor:
    backend = resolve_backend(backend)
    problem, (shape,), dtype, device = _check_product(
        op, a, b, b2, activation, bias, bias2, offsets, out, out_dtype, allow_fp8
    )
    if out is None:
        out = torch.empty(*shape, dtype=dtype, device=device)
    else:
        arguments.check_untracked("out", out)
        names = _PLAIN_NAMES if b2 is None else _DUAL_NAMES
        check_no_overlap((out,), (a, b, b2, bias, offsets, bias2), names.__getitem__)
        torch.autograd.graph.increment_version((out,))
    if problem is not None:
        execute(problem, (Operands(a, b, out, b2, bias, offsets, bias2),), device, backend)
    elif out.numel():
        # Each matrix of a stack has padded scales of its own, so its rows cannot be joined.
        assert isinstance(a, NVFP4Tensor)
        shared = b, b2, activation, bias, bias2
        with torch.no_grad():
            for index, part in enumerate(out.detach()):
                product(op, matrix_of(a, index), *shared, None, part, None, allow_fp8, backend)
    if bias is None and bias2 is None and not getattr(a, "requires_grad", False):
        return out
    return refuse_backward(out, a, bias, bias2)


def listed_products(
    a: Sequence[Activations],
    b: Sequence[NVFP4Tensor],
    activation: Activation | None,
    bias: Biases | None,
    out: Sequence[torch.Tensor] | None,
    out_dtype: torch.dtype | None,
    allow_fp8: bool,
    backend: str,
) -> list[torch.Tensor]:
    backend = resolve_backend(backend)
    arguments.check_lists(a, b, bias, out)
    if not a:
        return []
    inputs = (*a, *b, *(bias or ()))
    problem, shapes, dtype, device = _check_groups(
        activation, out_dtype, allow_fp8, bias is not None, out is not None, *inputs, *(out or ())
    )
    assert problem is not None
    if out is None:
        out = [torch.empty(*shape, dtype=dtype, device=device) for shape in shapes]
    else:

        def name_of(argument: int) -> str:
            return f"{_LIST_NAMES[argument // len(a)]}[{argument % len(a)}]"

        for index, result in enumerate(out):
            if result.requires_grad:
                arguments.check_untracked(name_of(index), result)
        check_no_overlap(out, inputs, name_of)
        torch.autograd.graph.increment_version(out)
    absent = (None,) * len(a)
    execute(problem, list(map(Operands, a, b, out, absent, bias or absent)), device, backend)
    if not torch.is_grad_enabled() or (bias is None and isinstance(a[0], NVFP4Tensor)):
        return list(out)
    return list(map(refuse_backward, out, a, bias or absent))
