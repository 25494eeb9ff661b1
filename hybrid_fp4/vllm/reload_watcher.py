"""Sees a whole model through a reload, so that the engine can serve on whatever goes wrong."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.model_loader.reload import layerwise, lifecycle
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.vllm import reloading
from hybrid_fp4.vllm.options import NAME


def install() -> None:
    """Wraps two steps of a reload for which vLLM has no hook. Other models pass through."""
    start, process = lifecycle.initialize_layerwise_reload, layerwise._layerwise_process

    def start_afresh(model: torch.nn.Module, **kwargs: Any) -> None:
        if isinstance(watcher := getattr(model, NAME, None), ReloadWatcher):
            watcher.drop_unfinished_reload()
        start(model, **kwargs)

    def process_or_restore(layer: torch.nn.Module, info: Any) -> None:
        """vLLM needs memory for the layer's new tensors, and may ask for it at the very end."""
        try:
            process(layer, info)
        except Exception as error:
            reloading.refuse(layer, error)
            layerwise._place_kernel_tensors(layer, info)
            info.reset()

    lifecycle.initialize_layerwise_reload = start_afresh
    layerwise._layerwise_process = process_or_restore


class ReloadWatcher(torch.nn.Module, WeightReloadValidator):
    """As the model's last child, it is called before each reload, and after each load and reload.

    `refusal` says why this model cannot be reloaded, if it cannot. `draft` is the model's
    `ModelConfig`, if it is a draft.
    """

    def __init__(self, model: Any, refusal: str | None, draft: Any) -> None:
        super().__init__()
        self.model: Callable[[], Any] = weakref.ref(model)
        self.refusal, self._draft = refusal, draft
        self._draft_path = draft and draft.model
        self._failure: str | None = None
        if hasattr(model, "load_weights"):
            model.load_weights = self._outliving_failures(model.load_weights)

    def validate_weight_reload(self) -> None:
        """No weight has been touched yet, so the engine outlives this error."""
        if self.refusal:
            raise UnsupportedError(self.refusal)

    def drop_unfinished_reload(self) -> None:
        """A transfer that breaks off is never finished, and its remains would spoil the next."""
        if get_layerwise_info(self).can_load():
            self._failure = None
            for layer in self.model().modules():
                reloading.abandon(layer)
                reloading.finish(layer)

    def _outliving_failures(self, load_weights: Callable[..., Any]) -> Callable[..., Any]:
        """If the model's loader raised, vLLM would leave every open layer with no weights.

        So the error waits for the end of the reload, and tensors that come after it are dropped.
        """

        @functools.wraps(load_weights)
        def load(*args: Any, **kwargs: Any) -> Any:
            if not get_layerwise_info(self).can_load():
                return load_weights(*args, **kwargs)
            try:
                if self._failure is None:
                    return load_weights(*args, **kwargs)
            except Exception as error:
                self._failure = f"{type(error).__name__}: {error}"
                for layer in self.model().modules():
                    reloading.abandon(layer)
            return set()

        return load

    def process_weights_after_loading(self) -> None:
        model = self.model()
        # vLLM reloads a model directly if it has left this record on it.
        vars(model).pop("_ckpt_param_names", None)
        if reloads_directly(model):
            raise UnsupportedError("hybrid_fp4 needs VLLM_RELOAD_MODE=layerwise in this vLLM")
        errors = list(filter(None, map(reloading.finish, model.modules())))
        failure, self._failure = self._failure, None
        if not errors and not failure:
            self._draft_path = self._draft and self._draft.model
            return
        if self._draft:
            # The target is now not reloaded, and vLLM skips a draft whose path differs from its.
            self._draft.model = self._draft_path
        # The model's own hook comes after ours, and derives tensors from the new weights.
        if hook := getattr(model, "process_weights_after_loading", None):
            hook()
        if failure:
            raise ValueError(
                "the reload is incomplete: it stopped halfway, and the layers that vLLM had not "
                f"finished by then kept their old weights. The reason: {failure}"
            )
        raise ValueError(
            f"the reload is incomplete: {len(errors)} of the model's layers kept their old "
            f"weights, and the others have the new ones. The first reason: {errors[0]}"
        )
