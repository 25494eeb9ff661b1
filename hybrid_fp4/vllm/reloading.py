"""Reloading the weights of a running engine.

vLLM has two ways. The direct one writes into the loaded parameters, which we have freed. The
layerwise one makes them anew for one layer at a time, fills them and processes them again.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.vllm.overwriting import overwrite


def is_reload(layer: Any) -> bool:
    return hasattr(layer, "nvfp4")


def put(layer: Any, name: str, build: Callable[[], torch.nn.Module]) -> None:
    """Makes what `build` returns the layer's `nvfp4`, or in a reload copies it there."""
    if not is_reload(layer):
        layer.nvfp4 = build()
        for part in layer.nvfp4.modules():
            # vLLM would take these modules' buffers away while it reloads.
            vars(part)["_skip_layerwise_reload"] = True
        return
    try:
        overwrite(layer.nvfp4, build(), name)
    except (ValueError, UnsupportedError) as error:
        # Other layers have no weights at this moment, so raising now would end the engine.
        layer.nvfp4_reload_error = str(error)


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
        found = (vars(layer).pop("nvfp4_reload_error", None) for layer in model.modules())
        if errors := list(filter(None, found)):
            raise ValueError(
                f"the reload is incomplete: {len(errors)} of the model's layers kept their old "
                f"weights, and the others have the new ones. The first reason: {errors[0]}"
            )
