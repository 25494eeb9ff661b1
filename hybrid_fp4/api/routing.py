"""Takes tokens to their experts and back, eagerly or in a traced graph. See `core.routing`.

No result requires grad, so the caller must make `backward` raise.
"""

import torch

from hybrid_fp4.api import ops, routed
from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.core.epilogue import Activation, Epilogue
from hybrid_fp4.core.routing import Spread
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.dispatch import passes


def spread_product(
    x: torch.Tensor,
    index: torch.Tensor,
    b: NVFP4Tensor,
    b2: NVFP4Tensor | None,
    activation: Activation,
    biases: tuple[torch.Tensor | None, torch.Tensor | None],
    allow_fp8: bool,
    quantizes: bool,
    input_scale: torch.Tensor | None,
) -> Spread:
    """See `routed.product`."""
    options = allow_fp8, quantizes, input_scale
    if is_traced(x):
        _, name, parameters, _ = Epilogue.of(b2 is not None, activation)
        weights = ops.parts_of(b), ops.parts_of(b2), name, list(parameters)
        detached = [None if bias is None else bias.detach() for bias in biases]
        rows, ends, places = ops.spread_product(x.detach(), index, *weights, *detached, *options)
    else:
        with torch.no_grad():
            rows, ends, places = routed.product(
                x, index, b, b2, activation, biases[0], biases[1], *options
            )
    return rows, ends, places


def combine(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    run = ops.combine if is_traced(rows) else passes.combine
    return run(rows.detach() if rows.requires_grad else rows, places, weights.detach())
