"""Lets transformers' `load_adapter` read an adapter whose file holds an NVFP4 layer.

peft saves the whole head beside an adapter that targets it. transformers would assign the head's
tensors one by one, but codes and scales can only be loaded together.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from hybrid_fp4.hf import private
from hybrid_fp4.nn import Linear
from hybrid_fp4.nn.state_dict.modelopt import PARTS
from hybrid_fp4.replace.layers import nvfp4_layers


def load_state(
    original: Callable[..., Any],
    model: Any,
    state_dict: Mapping[str, Any],
    load_config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stands for transformers' step that puts a file's tensors into a model."""
    if not private.has_adapter(model) or not (layers := nvfp4_layers(model)):
        return original(model, state_dict, load_config, *args, **kwargs)
    renamings, others = private.renamings_of(load_config), dict(state_dict)
    states: dict[str, dict[str, Any]] = defaultdict(dict)
    for key in sorted(state_dict):
        name, _, part = private.renamed(key, renamings).rpartition(".")
        if part in PARTS and isinstance(layers.get(name), Linear):
            # The value may be a slice of a file, which indexing reads.
            states[name][part] = others.pop(key)[...]
    for name, state in states.items():
        layers[name].load_state_dict(state, strict=False)
    return original(model, others, load_config, *args, **kwargs)
