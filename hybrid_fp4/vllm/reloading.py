"""Reloading the weights of a layer in a running engine.

vLLM has two ways. The direct one writes into the loaded parameters, which we have freed. The
layerwise one makes them anew for one layer at a time, fills them and processes them again.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.vllm.marks import marked
from hybrid_fp4.vllm.overwriting import overwrite

_ERROR, _LAST_BIAS = "nvfp4_reload_error", "nvfp4_last_bias"
_SKIP = "_skip_layerwise_reload"


def is_reload(layer: Any) -> bool:
    return hasattr(layer, "nvfp4")


def refuse(layer: Any, error: Exception) -> None:
    """Raises `error`. In a reload, the layer keeps its old weights and the error comes at the end.

    Other layers have no weights until then, so raising at once would end the engine.
    """
    if not is_reload(layer):
        raise error
    vars(layer).setdefault(_ERROR, str(error))


def abandon(layer: Any) -> None:
    """Drops what has arrived for a layer that is incomplete. vLLM then restores its weights."""
    info = get_layerwise_info(layer)
    if info.loaded_weights:
        info.loaded_weights.clear()
        info.load_numel = 0
        vars(layer).setdefault(_ERROR, "the reload stopped")


def finish(layer: Any) -> str | None:
    """Ends a load or a reload. Returns why the layer kept its old weights, if it did.

    vLLM overwrites a bias as soon as it arrives, so such a layer gets its last one back.
    """
    error, bias = vars(layer).pop(_ERROR, None), layer._parameters.get("bias")
    if error and _LAST_BIAS in vars(layer):
        bias.data.copy_(vars(layer)[_LAST_BIAS])
    elif bias is not None and not bias.is_meta and not hasattr(layer, _SKIP):
        vars(layer)[_LAST_BIAS] = bias.data.to("cpu", copy=True)
    return error


def mark_missing(layer: Any) -> None:
    """In a reload, makes what was not sent look as it does in a first load.

    vLLM starts the new parameters from zeros, which could pass for weights. So they get their
    marks, and are loaded once more.
    """
    if not is_reload(layer):
        return
    loads = get_layerwise_info(layer).loaded_weights
    for own, parameter in layer.named_parameters(recurse=False):
        if part := getattr(parameter, "nvfp4_part", None):
            marked(part, parameter.data)
            for call in (arguments for loaded, arguments in loads if loaded == own):
                parameter.weight_loader(*call.args, **call.kwargs)


def put(layer: Any, name: str, build: Callable[[], torch.nn.Module]) -> None:
    """Makes what `build` returns the layer's `nvfp4`, or in a reload copies it there."""
    if not is_reload(layer):
        layer.nvfp4 = build()
        for part in layer.nvfp4.modules():
            # vLLM would take these modules' buffers away while it reloads.
            vars(part)[_SKIP] = True
    elif not hasattr(layer, _ERROR):
        try:
            overwrite(layer.nvfp4, build(), name)
        except (ValueError, UnsupportedError, torch.OutOfMemoryError) as error:
            refuse(layer, error)
