"""`dequantize_model`: puts float layers back in the place of NVFP4 ones."""

import collections
import sys
import weakref
from typing import Any, TypeVar

import torch

from hybrid_fp4.core.errors import UnsupportedError, describe
from hybrid_fp4.core.tensor import matrix_of
from hybrid_fp4.hf.experts import Layout
from hybrid_fp4.hf.float_layers import FloatExperts, FloatMLP
from hybrid_fp4.nn import Experts, GatedMLP, Linear
from hybrid_fp4.nn.projection import FLOATS
from hybrid_fp4.replace import install, originals
from hybrid_fp4.replace.install import Llama4Moe
from hybrid_fp4.replace.layers import forget_outcome, is_conv1d, nvfp4_layers
from hybrid_fp4.replace.readable import Fp32Linear, ReadableLinear

Module = torch.nn.Module
Model = TypeVar("Model", bound=Module)

_OURS = (Linear, ReadableLinear, Fp32Linear, Experts, GatedMLP, Llama4Moe)


def dequantize_model(model: Model) -> Model:
    """Replace a model's NVFP4 layers with float ones that hold the same values, in place.

    Each layer gets back the class that it replaced, such as `torch.nn.Linear` or a model's own
    experts. Its weight takes the model's type, so cast the model to fp32 first to lose no bit.

    Args:
        model: Any module that holds NVFP4 layers. It may be a part of a larger model.

    Returns:
        `model`, which can then be trained, merged with an adapter, saved in floats or quantized
        again. The new weights need gradients unless the rest of the model is frozen.

    Raises:
        UnsupportedError: A layer is a subclass of ours, such as one rank's part from `nn.shard`.

    Example:
        >>> model = fp4.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 32)))
        >>> fp4.dequantize_model(model)[0]
        Linear(in_features=64, out_features=32, bias=True)
    """
    if not isinstance(model, Module) or isinstance(model, _OURS):
        raise TypeError(
            f"model must be a module that holds layers, got {describe(model)}. For one layer, "
            "put it in a torch.nn.Sequential, or use its weight.dequantize()."
        )
    names = []
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, _OURS):
            _refuse_subclass(name, module)
            names.append(name)
    # Under a merged adapter, the NVFP4 layer is not among the model's modules.
    wrappers = [module for module in model.modules() if _adapts_nvfp4(module)]
    if not names and not wrappers:
        return model
    restorer = _Restorer(model)
    # Only names are held, so that each NVFP4 weight is freed as soon as it is replaced.
    for name in names:
        restorer.restore(name)
    for wrapper in wrappers:
        _release_adapter(wrapper)
    for module in model.modules():
        forget_outcome(module)
    if "transformers.modeling_utils" in sys.modules:
        from hybrid_fp4.hf import float_model

        float_model.forget_quantization(model)
    return model


def _refuse_subclass(name: str, module: Module) -> None:
    if type(module).forward not in [kind.forward for kind in _OURS]:
        raise UnsupportedError(
            f"{name} is a {type(module).__name__}, whose forward no float layer matches. "
            "Dequantize the model before you shard or subclass its layers."
        )


class _Restorer:
    def __init__(self, model: Module) -> None:
        self._model = model
        ours = {id(bias) for layer in nvfp4_layers(model).values() for bias in layer.parameters()}
        others = [parameter for parameter in model.parameters() if id(parameter) not in ours]
        sizes: collections.Counter[torch.dtype] = collections.Counter()
        for parameter in model.parameters():
            sizes[parameter.dtype] += parameter.numel()
        usual = (dtype for dtype, _ in sizes.most_common() if dtype in FLOATS)
        self._usual_dtype = next(usual, torch.get_default_dtype())
        is_frozen = bool(others) and not any(parameter.requires_grad for parameter in others)
        self._trains = not is_frozen and not any(map(_is_adapter, model.modules()))
        # A layer that the model uses in several places stays one layer.
        self._done: weakref.WeakKeyDictionary[Module, Module] = weakref.WeakKeyDictionary()

    def restore(self, name: str) -> None:
        """Replaces the module if it is still ours, after those inside it."""
        layer: Any = self._model.get_submodule(name)
        if not isinstance(layer, _OURS):
            return
        if layer not in self._done:
            self._done[layer] = self._float_form(name, layer)
        restored = self._done[layer]
        if restored is layer:
            return
        self._share_config(name, restored)
        install.put_back(self._model, name, restored)

    def _float_form(self, name: str, layer: Any) -> Module:
        if isinstance(layer, Linear):
            floats = originals.float_linear(layer, layer.float_type or self._usual_dtype)
            return floats.requires_grad_(self._trains)
        if isinstance(layer, Experts):
            return self._experts(layer)
        for child in list(layer._modules):
            self.restore(f"{name}.{child}")
        restored = originals.of(layer)
        if isinstance(layer, GatedMLP):
            restored = FloatMLP(layer.activation) if restored is None else restored
        elif restored is None or isinstance(layer.experts, FloatExperts):
            # Llama 4's own block cannot call other experts than its own.
            return layer
        restored._modules.update(layer._modules)
        return restored

    def _experts(self, layer: Any) -> Module:
        layout = getattr(layer, "source_layout", None) or getattr(layer, "fused_layout", None)
        layout = (layout or Layout(layer.activation))._replace(
            activation=layer.activation,
            gated=layer.gate_proj is not None,
            has_bias=bool(list(layer.parameters())),
            weights_on_input=layer.weights_on_input,
        )
        restored = originals.of(layer)
        restored = FloatExperts(layout) if restored is None else restored
        up = layer.up_proj.current_weight()
        options = {"dtype": up.float_type or self._usual_dtype, "device": up.device}
        for parameter, names in layout.parameters.items():
            weights = {name: getattr(layer, name).current_weight() for name in names}
            count, rows, k = weights[names[0]].shape
            sides = (k, rows * len(names)) if layout.transposed else (rows * len(names), k)
            setattr(restored, parameter, self._parameter(torch.empty(count, *sides, **options)))
            for name, stack in layout.split(
                parameter, layout.stack_of(restored, parameter), 1
            ).items():
                for index, out in enumerate(stack):
                    out.copy_(matrix_of(weights[name], index).dequantize(out.dtype))
            if layout.has_bias:
                bias = torch.zeros(count, rows * len(names), **options)
                for name, out in layout.split(parameter, bias, 1).items():
                    if (own := getattr(layer, f"{name}_bias")) is not None:
                        out.copy_(own.detach())
                setattr(restored, f"{parameter}_bias", self._parameter(bias))
        return restored.to(up.device)

    def _parameter(self, values: torch.Tensor) -> torch.nn.Parameter:
        return torch.nn.Parameter(values, requires_grad=self._trains)

    def _share_config(self, name: str, restored: Module) -> None:
        """The model may have copied its config since, and settings must still reach the module."""
        while name and (own := vars(restored).get("config")) is not None:
            name = name.rpartition(".")[0]
            if type(config := vars(self._model.get_submodule(name)).get("config")) is type(own):
                vars(restored)["config"] = config
                return


def _adapts_nvfp4(module: Module) -> bool:
    """Such an adapter was given a `merge` of its own, in the place of its class's."""
    return _is_adapter(module) and "merge" in vars(module)


def _release_adapter(wrapper: Any) -> None:
    """Takes off what this library put on the adapter, whose layer now holds floats.

    That is its methods, and the NVFP4 layer that a merge set aside and unmerging would bring back.
    """
    for key, value in list(vars(wrapper).items()):
        if isinstance(value, Linear) or type(value).__module__.startswith("hybrid_fp4."):
            del vars(wrapper)[key]
    # An adapter that came after the conversion saw a weight of [N, K].
    if hasattr(wrapper, "fan_in_fan_out") and is_conv1d(wrapper.get_base_layer()):
        wrapper.fan_in_fan_out = True


def _is_adapter(module: Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")
