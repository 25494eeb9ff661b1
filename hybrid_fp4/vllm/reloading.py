"""Reloading the weights of a running engine.

vLLM has two ways. The direct one writes into the loaded parameters, which we have freed. The
layerwise one makes them anew for one layer at a time, fills them and processes them again.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.vllm.overwriting import overwrite

_ERROR, _LAST_BIAS = "nvfp4_reload_error", "nvfp4_last_bias"


def is_reload(layer: Any) -> bool:
    return hasattr(layer, "nvfp4")


def refuse(layer: Any, error: Exception) -> None:
    """Raises `error`. In a reload, the layer keeps its old weights and the error comes at the end.

    Other layers have no weights until then, so raising at once would end the engine.
    """
    if not is_reload(layer):
        raise error
    vars(layer).setdefault(_ERROR, str(error))


def mark_missing(layer: Any, name: str) -> None:
    """In a reload, makes what was not sent look as it does in a first load.

    vLLM starts the new parameters from zeros, which could pass for weights. So the scales get
    their marks, and are loaded once more.
    """
    if not is_reload(layer):
        return
    loads = get_layerwise_info(layer).loaded_weights
    for own, parameter in layer.named_parameters(recurse=False):
        if not hasattr(parameter, "missing_value"):
            continue
        calls = [arguments for loaded, arguments in loads if loaded == own]
        if parameter.missing_value is not None:
            parameter.data.fill_(parameter.missing_value)
            for call in calls:
                parameter.weight_loader(*call.args, **call.kwargs)
        elif not calls:
            refuse(layer, ValueError(f"the new weights lack {own} of {name}"))


def put(layer: Any, name: str, build: Callable[[], torch.nn.Module]) -> None:
    """Makes what `build` returns the layer's `nvfp4`, or in a reload copies it there."""
    if not is_reload(layer):
        layer.nvfp4 = build()
        for part in layer.nvfp4.modules():
            # vLLM would take these modules' buffers away while it reloads.
            vars(part)["_skip_layerwise_reload"] = True
    elif not hasattr(layer, _ERROR):
        try:
            overwrite(layer.nvfp4, build(), name)
        except (ValueError, UnsupportedError, torch.OutOfMemoryError) as error:
            refuse(layer, error)
    _keep_bias(layer)


def _keep_bias(layer: Any) -> None:
    """vLLM overwrites a linear layer's bias before we see its weights. A refusal undoes that."""
    if (bias := getattr(layer, "bias", None)) is None:
        return
    if hasattr(layer, _ERROR):
        bias.data.copy_(vars(layer)[_LAST_BIAS])
    else:
        vars(layer)[_LAST_BIAS] = bias.data.to("cpu", copy=True)


class ReloadWatcher(torch.nn.Module, WeightReloadValidator):
    """As the model's last child, it is called before each reload, and after each load and reload.

    `refusal` says why this model cannot be reloaded, if it cannot.
    """

    def __init__(self, model: torch.nn.Module, refusal: str | None) -> None:
        super().__init__()
        self.model, self.refusal = weakref.ref(model), refusal

    def validate_weight_reload(self) -> None:
        """No weight has been touched yet, so the engine outlives this error."""
        if self.refusal:
            raise UnsupportedError(self.refusal)

    def process_weights_after_loading(self) -> None:
        model: Any = self.model()
        # vLLM reloads a model directly if it has left this record on it.
        vars(model).pop("_ckpt_param_names", None)
        if reloads_directly(model):
            raise UnsupportedError("hybrid_fp4 needs VLLM_RELOAD_MODE=layerwise in this vLLM")
        found = (vars(layer).pop(_ERROR, None) for layer in model.modules())
        if errors := list(filter(None, found)):
            # The model's own hook comes after ours, and derives tensors from the new weights.
            if hook := getattr(model, "process_weights_after_loading", None):
                hook()
            raise ValueError(
                f"the reload is incomplete: {len(errors)} of the model's layers kept their old "
                f"weights, and the others have the new ones. The first reason: {errors[0]}"
            )
