"""Wraps the methods of diffusers' models that must know of NVFP4 layers.

They are wrapped on their classes, since `quantize_model` may be given a part of a model and cannot
reach the whole. A model with no NVFP4 layer behaves as before.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from hybrid_fp4.hf.dequantize import dequantize_model
from hybrid_fp4.hf.diffusion import fusing, save
from hybrid_fp4.hf.wrapping import wrap
from hybrid_fp4.replace.layers import nvfp4_layers

ATTRIBUTE = "_nvfp4_diffusers"


class WrapsOnUnpickling:
    """An attribute that wraps the methods in whichever process unpickles its module."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        _wrap_models()
        if hasattr(kind, fusing.METHOD):
            _wrap_attention(next(base for base in kind.__mro__ if fusing.METHOD in vars(base)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._kind,)


def prepare(root: torch.nn.Module) -> None:
    """Call this once `root` has NVFP4 layers. It may be a model, hold one, or be a part of one."""
    if "diffusers.models.modeling_utils" not in sys.modules:
        return
    _wrap_models()
    for module in root.modules():
        kind = type(module)
        is_from_diffusers = any(base.__module__.startswith("diffusers.") for base in kind.__mro__)
        has_methods = hasattr(kind, "save_pretrained") or hasattr(kind, fusing.METHOD)
        if is_from_diffusers and (has_methods or module is root):
            vars(module)[ATTRIBUTE] = WrapsOnUnpickling(kind)


@functools.cache
def _wrap_models() -> None:
    from diffusers import ModelMixin

    wrap(ModelMixin, "save_pretrained", _save_pretrained)
    wrap(ModelMixin, "dequantize", _dequantize)


@functools.cache
def _wrap_attention(kind: type) -> None:
    wrap(kind, fusing.METHOD, fusing.fuse_projections)


def _save_pretrained(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not nvfp4_layers(model):
        return original(model, *args, **kwargs)
    call = inspect.signature(original).bind(model, *args, **kwargs)
    call.apply_defaults()
    if not call.arguments["safe_serialization"] or call.arguments.get("use_flashpack"):
        raise ValueError("an NVFP4 model is saved only as safetensors, which load_model reads")
    return original(save.with_quantization_config(model), *args, **kwargs)


def _dequantize(original: Callable[..., Any], model: Any) -> Any:
    return dequantize_model(model) if nvfp4_layers(model) else original(model)
