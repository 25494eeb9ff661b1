"""The steps of a call that torch may be tracing: those of `eager`, on the custom ops."""

from collections.abc import Sequence

import torch

from hybrid_fp4.api import arguments, ops
from hybrid_fp4.api.arguments import Activations, Biases
from hybrid_fp4.api.autograd import refuse_backward
from hybrid_fp4.core.epilogue import Activation, Epilogue
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.core.wrappers import copy_into, gathered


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
    checked = arguments.check_product(
        op, a, b, b2, activation, bias, bias2, offsets, out, out_dtype, allow_fp8
    )
    if out is not None:
        arguments.check_untracked("out", out)
    operands = ops.parts_of(a), ops.parts_of(b), ops.parts_of(b2)
    _, name, parameters, _ = Epilogue.of(b2 is not None, activation)
    result = ops.product(
        op,
        *operands,
        name,
        ops.argument(bias),
        gathered(offsets),
        checked.out_dtype,
        backend,
        ops.argument(bias2),
        list(parameters),
        allow_fp8,
    )
    return _deliver(refuse_backward(result, a, bias, bias2), out)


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
    arguments.check_lists(a, b, bias, out)
    if not a:
        return []
    biases = bias or (None,) * len(a)
    checked = arguments.check_groups(
        activation, out_dtype, allow_fp8, True, out is not None, *a, *b, *biases, *(out or ())
    )
    for index, given in enumerate(out or ()):
        arguments.check_untracked(f"out[{index}]", given)
    parts = [[part for one in side for part in ops.parts_of(one)] for side in (a, b)]
    present = {index: ops.argument(own) for index, own in enumerate(biases) if own is not None}
    results = ops.listed_products(
        *parts,
        checked.out_dtype,
        backend,
        activation,
        list(present.values()),
        list(present),
        allow_fp8,
    )
    return [
        _deliver(refuse_backward(result, a[index], biases[index]), out[index] if out else None)
        for index, result in enumerate(results)
    ]


def quantize(x: torch.Tensor, global_scale: torch.Tensor | None, per_row: bool) -> NVFP4Tensor:
    given = [] if global_scale is None else [global_scale]
    return ops.from_parts([*ops.quantize(gathered(x), global_scale, per_row), *given])


def _deliver(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    return result if out is None else copy_into(out, result)
