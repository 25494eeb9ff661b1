"""Gives a running layer new weights at the old addresses, which captured graphs go on reading."""

from typing import Any

import torch

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.tensor import has_row_scales
from hybrid_fp4.nn.projection import Projection


@torch.inference_mode()
def overwrite(old: torch.nn.Module, new: torch.nn.Module, name: str) -> None:
    """Copies `new` into `old`, which one `Builder` made. If this raises, nothing has changed."""
    pairs: list[Any] = list(zip(_projections(old), _projections(new), strict=True))
    quantizes = any(getattr(part, "activations", None) == "fp4" for part in old.modules())
    for held, given in pairs:
        if has_row_scales(given.weight) and not has_row_scales(held.weight):
            raise UnsupportedError(
                f"the new weights of {name} need a global scale for each row, which takes a new "
                "engine"
            )
        if quantizes and held.calibrated != given.calibrated:
            raise UnsupportedError(
                f"the new input scales of {name} change whether its inputs get dynamic scales, "
                "which takes a new engine"
            )
    for held, given in pairs:
        input_scale = given.input_scale if quantizes and held.calibrated else None
        held.overwrite_buffers(given.current_weight(), input_scale)
    for held, given in zip(old.parameters(), new.parameters(), strict=True):
        held.copy_(given)


def _projections(layer: torch.nn.Module) -> list[Projection]:
    return [part for part in layer.modules() if isinstance(part, Projection)]
