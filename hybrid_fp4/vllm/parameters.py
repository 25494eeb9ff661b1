"""The parameters that vLLM's loader fills. They are taken off a layer once ours is built."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.config import get_current_vllm_config

from hybrid_fp4.checkpoint.mxfp4 import NAN_BYTE
from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, CODES, StoredMatrix
from hybrid_fp4.vllm.building import Builder


def register(layer: Any, builder: Builder, prefix: str, part: str, parameter: Any) -> None:
    """`missing_value` marks what was not loaded. It is None where any value may be a weight."""
    parameter.missing_value = None
    if builder.is_mxfp4 and part == BLOCK_SCALES:
        parameter.missing_value = NAN_BYTE
        # `--load-format dummy` leaves integers as they are, which here means missing.
        if get_current_vllm_config().load_config.load_format == "dummy":
            parameter.data.fill_(1)
    elif part != CODES:
        parameter.missing_value = torch.nan
        # `--load-format dummy` would draw negative scales.
        small = 1e3 if builder.scheme.divides else 1e-3
        parameter.dummy_weight_value = 1.0 if part == BLOCK_SCALES else small
    layer.register_parameter(prefix + builder.scheme.names[part], parameter)


def take(layer: Any, builder: Builder, prefix: str) -> StoredMatrix:
    """Pops the tensors of one weight."""
    names = [prefix + builder.scheme.names[part] for part in builder.parts]
    return dict(zip(builder.parts, pop(layer, names), strict=True))


def pop(layer: Any, names: Sequence[str]) -> list[torch.Tensor]:
    """Takes parameters off the layer, so that ours is the only copy."""
    return [layer._parameters.pop(name).data for name in names]
