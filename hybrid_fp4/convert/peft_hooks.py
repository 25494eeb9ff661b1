"""Lets peft work on NVFP4 layers, with no registration call and without importing it.

torch calls a hook whenever a module gets a child. That shows when peft takes hold of a model with
NVFP4 layers, or wraps one of them. Only then is peft touched, and other models behave as before.
"""

import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hybrid_fp4.convert import adapter_loading, adapters, data_parallel, injection, merging, targets
from hybrid_fp4.hf.private import LOAD_STATE_FUNCTION
from hybrid_fp4.hf.wrapping import wrap
from hybrid_fp4.nn import Linear
from hybrid_fp4.nn.inputs import autocast_dtype
from hybrid_fp4.nn.projection import Projection
from hybrid_fp4.replace.layers import nvfp4_layers

Module = torch.nn.Module

_HOLDING_NAMES = (adapters.BASE_LAYER, adapters.ORIGINAL_MODULE, "model")


def _notice_child(parent: Any, name: str, child: Any) -> None:
    if name not in _HOLDING_NAMES or child is None:
        return
    if not adapters.is_from_peft(parent) or not nvfp4_layers(child):
        return
    _wrap_tuner()
    if name != adapters.BASE_LAYER:
        return
    for method in (merging.merge, merging.unmerge):
        if hasattr(type(parent), method.__name__):
            vars(parent)[method.__name__] = _Method(parent, method)
    if isinstance(child, Linear) and type(parent).__module__ == "peft.tuners.lora.layer":
        vars(parent)["_cast_input_dtype"] = _Method(parent, _cast_unless_autocast)


def _cast_unless_autocast(wrapper: Any, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """LoRA casts its input to fp32, and autocast would cast it straight back to the same bits.

    peft itself leaves out those two passes over the input only for bitsandbytes' layers.
    """
    is_enabled = getattr(wrapper, "cast_input_dtype_enabled", True)
    if not is_enabled or (dtype is torch.float32 and x.dtype is autocast_dtype(x)):
        return x
    return type(wrapper)._cast_input_dtype(wrapper, x, dtype)


class _Method:
    """A function as a method of one adapter layer. It follows copies and pickles.

    Its reference is weak, since a cycle would keep a deleted model in GPU memory.
    """

    def __init__(self, wrapper: Module, function: Callable[..., Any]) -> None:
        self._wrapper, self._function = weakref.ref(wrapper), function
        # Unpickling calls no hook.
        _wrap_tuner()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._wrapper(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self._wrapper(), self._function)


@functools.cache
def _wrap_tuner() -> None:
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner
    from peft.utils import ModulesToSaveWrapper

    wrap(BaseTuner, "inject_adapter", injection.inject)
    wrap(ModulesToSaveWrapper, "update", injection.copy_in_floats)
    for name in ("merge_and_unload", "unload"):
        wrap(BaseTuner, name, merging.unload)
    for kind in (PeftModel, PeftMixedModel):
        wrap(kind, "get_nb_trainable_parameters", _count_parameters)
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", data_parallel.initialize)
    modeling: Any = importlib.import_module("transformers.modeling_utils")
    if hasattr(modeling, LOAD_STATE_FUNCTION):  # peft also runs beside transformers 4.
        wrap(modeling, LOAD_STATE_FUNCTION, adapter_loading.load_state)
    # A release of peft that lacks this module rewrites no targets.
    with contextlib.suppress(ModuleNotFoundError):
        conversion: Any = importlib.import_module("peft.utils.transformers_weight_conversion")
        wrap(conversion, "convert_peft_config_for_transformers", targets.convert_config)


def _count_parameters(original: Callable[..., tuple[int, int]], model: Module) -> tuple[int, int]:
    """peft's total counts no buffers, and NVFP4 weights are buffers."""
    trainable, total = original(model)
    projections = (module for module in model.modules() if isinstance(module, Projection))
    return trainable, total + sum(own.current_weight().shape.numel() for own in projections)


torch.nn.modules.module.register_module_module_registration_hook(_notice_child)
