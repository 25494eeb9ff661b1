"""Compares what an adapter's config targets with a model's NVFP4 layers.

peft skips a target that it cannot find as long as it finds another, so part of an adapter would be
applied to nothing.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from hybrid_fp4.convert import adapters
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.hf.experts import GATE_UP, holds_experts
from hybrid_fp4.nn import Experts, Linear
from hybrid_fp4.nn.experts import PROJECTIONS
from hybrid_fp4.replace.layers import is_float_layer

Module = torch.nn.Module

KEEP_IN_FLOATS = "or keep the layer in floats with `ignore` of quantize_model"
# What adapters call an expert's matrices.
_MIXTRAL_MATRICES = ("w1", "w2", "w3")
_EXPERT_MATRICES = (*PROJECTIONS, GATE_UP, *_MIXTRAL_MATRICES)


def check(config: Any, layers: dict[str, Linear | Experts]) -> None:
    parameters = tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ())
    wants_all = str(getattr(config, "target_modules", None)).lower() == "all-linear"
    for name, layer in layers.items():
        name = adapters.plain_name(name)
        own = ["weight"] if isinstance(layer, Linear) else _EXPERT_MATRICES
        if any(f".{name}.{part}".endswith(parameters) for part in own):
            raise UnsupportedError(
                f"target_parameters names a weight of {name}, which is NVFP4 and no parameter. "
                f"Leave it out, {KEEP_IN_FLOATS}"
            )
        if not wants_all and _targets_experts(config, name, layer):
            raise UnsupportedError(
                f"target_modules matches {name}, and NVFP4 experts cannot take an adapter. "
                f'Use "all-linear" or longer names, {KEEP_IN_FLOATS}'
            )
    if wants_all and any(isinstance(layer, Experts) for layer in layers.values()):
        warnings.warn('"all-linear" leaves the NVFP4 experts without an adapter', stacklevel=2)


def spell_out(config: Any, model: Module, layers: dict[str, Linear | Experts]) -> None:
    """peft shortens a long list of names to their endings, which the experts may have too.

    Such an adapter would be refused when it is loaded.
    """
    if any(_targets_experts(config, name, layer) for name, layer in layers.items()):
        config.target_modules = {
            name
            for name, module in model.named_modules()
            if hasattr(module, adapters.BASE_LAYER) and _targets(config, name)
        }


def convert_config(original: Callable[..., None], config: Any, model: Module, **kw: Any) -> None:
    """Stands for peft's rewriting of an MoE model's targets into the names of fused parameters.

    NVFP4 experts have no such parameters, and the rewriting would also take away the linear layers
    of the same names. So it runs only if there are routers or float experts that need it.
    """
    modules = dict(model.named_modules())
    if not any(isinstance(module, Experts) for module in modules.values()) or any(
        holds_experts(module) or _targets(config, name)
        for name, module in modules.items()
        if is_float_layer(module) and not isinstance(module, torch.nn.Linear)
    ):
        original(config, model=model, **kw)


def _targets_experts(config: Any, name: str, layer: Linear | Experts) -> bool:
    """Older adapters name each expert's matrices, and Mixtral's call its MLP another name."""
    if not isinstance(layer, Experts):
        return False
    in_mixtral = name.replace(".mlp.", ".block_sparse_moe.")
    pairs = [(name, part) for part in _EXPERT_MATRICES]
    pairs += [(in_mixtral, part) for part in _MIXTRAL_MATRICES]
    numbers = ["", *(f".{index}" for index in range(layer.num_experts))]
    keys = (f"{start}{number}.{part}" for start, part in pairs for number in numbers)
    return any(_targets(config, key) for key in (name, *keys))


def _targets(config: Any, name: str) -> bool:
    from peft.tuners.tuners_utils import check_target_module_exists

    has_targets = getattr(config, "target_modules", None)
    return bool(has_targets and check_target_module_exists(config, name))
