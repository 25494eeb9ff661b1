"""The parameters that vLLM's loader fills. They are taken off a layer once ours is built."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, GLOBAL_SCALE, INPUT_SCALE, StoredMatrix
from hybrid_fp4.vllm import loaders
from hybrid_fp4.vllm.building import Builder

BIAS = "bias"


def register(
    layer: Any, builder: Builder, prefix: str, part: str, parameter: Any, sizes: Mapping[int, int]
) -> None:
    """`sizes` are as in `loaders.checked`."""
    stored = builder.scheme.names.get(part, part)
    name = f"{stored} of {builder.name}"
    parameter.weight_loader = loaders.checked(layer, parameter.weight_loader, part, name, sizes)
    parameter.nvfp4_part = part
    # `--load-format dummy` would draw negative scales.
    if part in (GLOBAL_SCALE, INPUT_SCALE):
        parameter.dummy_weight_value = 1e3 if builder.scheme.divides else 1e-3
    elif part == BLOCK_SCALES and not builder.is_mxfp4:
        parameter.dummy_weight_value = 1.0
    layer.register_parameter(prefix + stored, parameter)


def take(layer: Any, builder: Builder, prefix: str) -> StoredMatrix:
    """Pops the tensors of one weight."""
    names = [prefix + builder.scheme.names[part] for part in builder.parts]
    return dict(zip(builder.parts, pop(layer, names), strict=True))


def pop(layer: Any, names: Sequence[str]) -> list[torch.Tensor]:
    """Takes parameters off the layer, so that ours is the only copy."""
    return [layer._parameters.pop(name).data for name in names]
