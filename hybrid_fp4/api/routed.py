"""The first half of an MoE layer on real tensors: from tokens to each pick's hidden row."""

import contextlib

import torch

from hybrid_fp4.api import arguments, eager
from hybrid_fp4.api.execution import execute
from hybrid_fp4.api.signatures import once_per_signature
from hybrid_fp4.core.epilogue import Activation, Epilogue
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.routing import Spread
from hybrid_fp4.core.target import target_of
from hybrid_fp4.core.tensor import NVFP4Tensor, as_global_scale
from hybrid_fp4.dispatch import gathering, passes
from hybrid_fp4.dispatch.plan import resolve_backend

_check_product = once_per_signature(arguments.check_product)


def product(
    x: torch.Tensor,
    index: torch.Tensor,
    b: NVFP4Tensor,
    b2: NVFP4Tensor | None,
    activation: Activation | None,
    bias: torch.Tensor | None,
    bias2: torch.Tensor | None,
    allow_fp8: bool,
    quantizes: bool = False,
    input_scale: torch.Tensor | None = None,
) -> Spread:
    """`spread`, and then a grouped product of its rows, whose result takes their place.

    If it `quantizes` the rows and has no `input_scale`, each gets its own. So no row affects
    another, and tokens that the product gathers can be quantized once, before that.
    """
    op = "grouped_gemm" if b2 is None else "grouped_dual_gemm"
    weights, backend = (b, b2, activation, bias, bias2), resolve_backend("auto")
    (experts, n, _), picks, k = b.data.shape, index.numel(), x.shape[1]
    dtype, per_row = x.dtype, quantizes and input_scale is None
    if dtype is torch.float32 and not quantizes:
        x = x.bfloat16()
    if input_scale is not None:
        input_scale = as_global_scale(input_scale, x.shape, x.device)

    def operand(rows: torch.Tensor) -> NVFP4Tensor | torch.Tensor:
        return passes.quantize(rows, input_scale, per_row) if quantizes else rows

    if picks and experts and n and k:
        problem = Problem(
            "experts",
            ((picks, n, k),),
            experts,
            Epilogue.of(b2 is not None, activation, FLOAT_NAMES[dtype]),
            "fp4" if quantizes else FLOAT_NAMES[x.dtype],
            a_row_scales=per_row,
            allow_fp8=allow_fp8,
            a_picks=index.shape[1],
        )
        if gathering.pays(problem, target_of(x.device), backend):
            offsets = index.new_empty(experts + picks, dtype=torch.int32)
            ends, places = offsets[:experts], offsets.new_empty(index.shape)
            like_rows = x.new_empty((), dtype=torch.bfloat16).expand(picks, k)
            _check_product(op, like_rows, *weights, ends, None, dtype, allow_fp8)
            a, out = operand(x), x.new_empty(picks, n, dtype=dtype)
            if passes.sort_picks(index, offsets, places):
                # If no kernel that gathers can be loaded, the usual product warns or raises.
                with contextlib.suppress(UnsupportedError):
                    group = Operands(a, b, out, b2, bias, offsets, bias2)
                    execute(problem, (group,), x.device, backend)
                    return out, ends, places
    rows, ends, places = passes.spread(x, index, experts)
    out = eager.product(op, operand(rows), *weights, ends, None, dtype, allow_fp8, backend)
    return out, ends, places
