"""Describes the NVFP4 layers of a diffusers model in the config that it saves."""

import copy
from typing import Any

from hybrid_fp4.checkpoint import write_config
from hybrid_fp4.checkpoint.write_config import W4A16
from hybrid_fp4.hf import other_formats
from hybrid_fp4.replace.layers import is_float_layer, nvfp4_layers


def with_quantization_config(model: Any) -> Any:
    """Returns a shallow copy to save, so that a save leaves the model as it was."""
    ours, modules = nvfp4_layers(model), dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        other_formats.refuse_unsavable(name, module, "Dequantize it before saving.")
    layers = [name for name in modules if name in ours or (name and is_float_layer(modules[name]))]
    algorithms = write_config.algorithms_in(model.state_dict(), layers)
    dynamic = [
        name
        for name, layer in ours.items()
        if algorithms[name] == W4A16
        and (layer.activations == "fp4" or getattr(layer, "may_run_w4a4", False))
    ]
    saved = copy.copy(model)
    saved.register_to_config(
        quantization_config=write_config.modelopt_settings(algorithms, dynamic)
    )
    return saved
