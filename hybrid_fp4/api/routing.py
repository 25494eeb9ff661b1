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
    if is_traced(x, index, b, b2, *biases, input_scale):
        _, name, parameters, _ = Epilogue.of(b2 is not None, activation)
        weights = ops.parts_of(b), ops.parts_of(b2), name, list(parameters)
        x_given, index_given, bias, bias2, scale = map(
            ops.argument, (x, index, *biases, input_scale)
        )
        rows, ends, places = ops.spread_product(
            x_given, index_given, *weights, bias, bias2, allow_fp8, quantizes, scale
        )
    else:
        with torch.no_grad():
            rows, ends, places = routed.product(
                x, index, b, b2, activation, biases[0], biases[1], allow_fp8, quantizes, input_scale
            )
    return rows, ends, places


def combine(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    # `places` is a wrapper only where the rows are, which were computed along with it.
    if is_traced(rows, weights):
        return ops.combine(rows.detach(), places, ops.argument(weights))
    if rows.requires_grad or weights.requires_grad:
        rows, weights = rows.detach(), weights.detach()
    return passes.combine(rows, places, weights)
