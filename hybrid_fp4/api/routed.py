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
from hybrid_fp4.core.tensor import NVFP4Tensor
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
) -> Spread:
    """`spread`, and then a grouped product of its 16-bit rows, whose result takes their place."""
    op = "grouped_gemm" if b2 is None else "grouped_dual_gemm"
    weights, backend = (b, b2, activation, bias, bias2), resolve_backend("auto")
    (experts, n, _), picks, k = b.data.shape, index.numel(), x.shape[1]
    if picks and experts and n and k:
        name = FLOAT_NAMES[x.dtype]
        epilogue = Epilogue.of(b2 is not None, activation, name)
        problem = Problem(
            "experts",
            ((picks, n, k),),
            experts,
            epilogue,
            name,
            allow_fp8=allow_fp8,
            a_picks=index.shape[1],
        )
        if gathering.pays(problem, target_of(x.device), backend):
            offsets = index.new_empty(experts + picks, dtype=torch.int32)
            ends, places = offsets[:experts], offsets.new_empty(index.shape)
            _check_product(op, x[:1].expand(picks, k), *weights, ends, None, None, allow_fp8)
            if passes.sort_picks(index, offsets, places):
                group = Operands(x, b, x.new_empty(picks, n), b2, bias, offsets, bias2)
                # If no kernel that gathers can be loaded, the usual product warns or raises.
                with contextlib.suppress(UnsupportedError):
                    execute(problem, (group,), x.device, backend)
                    return group.out, ends, places
    rows, ends, places = passes.spread(x, index, experts)
    return eager.product(op, rows, *weights, ends, None, None, allow_fp8, backend), ends, places
