"""Lists a model's layers, and records on the model which of them are NVFP4."""

import sys
from typing import Any

import torch

from hybrid_fp4.nn import Experts, Linear


def nvfp4_layers(model: torch.nn.Module) -> dict[str, Linear | Experts]:
    """A layer that the model uses in several places is listed under each of its names."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in modules if isinstance(layer, (Linear, Experts))}


def is_conv1d(module: torch.nn.Module) -> bool:
    """Whether it is transformers' `Conv1D`: the linear layer of GPT-2, whose weight is [K, N]."""
    library = sys.modules.get("transformers.pytorch_utils")
    return library is not None and type(module) is library.Conv1D


def is_linear(module: torch.nn.Module) -> bool:
    """Whether `Linear` can replace it. A subclass may compute something else."""
    return type(module) is torch.nn.Linear or is_conv1d(module)


def weight_matrix(module: Any) -> torch.Tensor:
    """Returns a view [N, K] of the weight of a linear layer."""
    weight = module.weight.detach()
    return weight.T if is_conv1d(module) else weight


def is_float_layer(module: torch.nn.Module) -> bool:
    """Whether it may multiply by an unquantized matrix of its own, as a convolution does too."""
    has_matrix = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
    return has_matrix and not isinstance(module, (torch.nn.Embedding, Experts))


def record_outcome(model: Any, skipped: dict[str, str]) -> None:
    """Sets the public attributes `nvfp4_activations` and `nvfp4_skipped`."""
    modes = {layer.activations for layer in nvfp4_layers(model).values()}
    model.nvfp4_activations = "mixed" if len(modes) > 1 else next(iter(modes), None)
    model.nvfp4_skipped = skipped
    if hasattr(model, "gradient_checkpointing_enable"):
        # peft's `prepare_model_for_kbit_training` turns on checkpointing, and keeps 16-bit types,
        # only for the formats that it lists. Of its marks, only this one has no other effect.
        model.hqq_quantized = bool(modes)


def forget_outcome(model: torch.nn.Module) -> None:
    """Undoes `record_outcome`."""
    if "nvfp4_skipped" in vars(model):
        for attribute in ("nvfp4_activations", "nvfp4_skipped", "hqq_quantized"):
            vars(model).pop(attribute, None)
