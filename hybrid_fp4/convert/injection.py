"""Watches peft add an adapter to a model with NVFP4 layers.

peft would take a weight's codes for its values. That is an error here, and any error leaves the
model as it was.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hybrid_fp4.convert import adapters, targets
from hybrid_fp4.convert.targets import KEEP_IN_FLOATS
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.hf import private
from hybrid_fp4.hf.dequantize import dequantize_model
from hybrid_fp4.nn import Experts, Linear
from hybrid_fp4.nn.sharding import ColumnParallelLinear, RowParallelLinear
from hybrid_fp4.replace.layers import nvfp4_layers

Module = torch.nn.Module

_DEVICE_MARKER = "_nvfp4_device_marker"


def inject(
    original: Callable[..., Any],
    tuner: Any,
    model: Module,
    adapter_name: str,
    *args: Any,
    **kw: Any,
) -> Any:
    """Stands for `BaseTuner.inject_adapter`."""
    layers = nvfp4_layers(model)
    if not layers:
        return original(tuner, model, adapter_name, *args, **kw)
    config = tuner.peft_config[adapter_name]
    linear = {layer for layer in layers.values() if isinstance(layer, Linear)}
    try:
        with _undone_on_error(model):
            targets.check(config, layers)
            _settle_float_types(model, linear)
            with _weights_hidden(model, linear, config), _with_a_parameter(model):
                result = original(tuner, model, adapter_name, *args, **kw)
            _check_outcome(config, model, set(layers.values()))
            targets.spell_out(config, model, layers)
    except Exception:
        # The refused adapter was listed before this call, in a table that earlier ones share.
        if len(tuner.peft_config) > 1:
            del tuner.peft_config[adapter_name]
        elif not hasattr(model, "peft_config"):
            private.forget_adapter(model)
        raise
    return result


def copy_in_floats(
    original: Callable[..., None], wrapper: Any, adapter_name: str, *args: Any, **kw: Any
) -> None:
    """Stands for the step that copies a module of `modules_to_save`, such as a classifier's head.

    A copy of an NVFP4 weight would be frozen too, so the copy is dequantized.
    """
    original(wrapper, adapter_name, *args, **kw)
    copies = wrapper.modules_to_save
    if nvfp4_layers(copies[adapter_name]):
        floats = dequantize_model(torch.nn.Sequential(copies[adapter_name]))[0]
        copies[adapter_name] = floats.requires_grad_(adapter_name in wrapper.active_adapters)


def _check_outcome(config: Any, model: Module, earlier: set[Linear | Experts]) -> None:
    for name, layer in nvfp4_layers(model).items():
        if layer not in earlier and adapters.is_in_adapter(model, name):
            raise UnsupportedError(
                f"peft would train a whole copy of a layer as {name}, but an NVFP4 weight is "
                f"frozen. Give it a LoRA adapter, {KEEP_IN_FLOATS}"
            )
        for wrapper in adapters.wrappers_of(model, name):
            if isinstance(layer, (ColumnParallelLinear, RowParallelLinear)):
                raise UnsupportedError(
                    f"{adapters.plain_name(name)} is one rank's part of an NVFP4 layer, and cannot "
                    "take an adapter"
                )
            if _is_about_a_weight(error := adapters.trial_error(wrapper)):
                raise _needs_floats(config) from error


def _is_about_a_weight(error: Exception | None) -> bool:
    """peft's errors about the hidden weight name its class, as the weight's own do."""
    return adapters.HiddenNVFP4Weight.__name__ in str(error)


def _needs_floats(config: Any) -> UnsupportedError:
    return UnsupportedError(
        f"this {type(config).__name__} reads or changes the weight under the adapter, as DoRA and "
        f"PiSSA do, and that weight is NVFP4. Use plain LoRA, {KEEP_IN_FLOATS}"
    )


def _settle_float_types(model: Module, layers: set[Linear]) -> None:
    """Gives each layer the type that its adapter, and later its merged weight, should have.

    A layer that was built by hand has none. And a model whose parameters were cast one by one, as
    `prepare_model_for_kbit_training` may do, has left its layers behind.
    """
    embeddings = (module for module in model.modules() if isinstance(module, torch.nn.Embedding))
    is_fp32 = {module.weight.dtype for module in embeddings} == {torch.float32}
    dtypes = [weight.dtype for weight in model.parameters() if weight.is_floating_point()]
    was_cast = is_fp32 and set(dtypes) == {torch.float32}
    for layer in layers:
        if layer.float_type is None or was_cast:
            layer.float_type = dtypes[0] if dtypes else torch.get_default_dtype()


@contextlib.contextmanager
def _weights_hidden(model: Module, layers: set[Linear], config: Any) -> Iterator[None]:
    """`weight.data` are a layer's codes, so for a while each layer gets a class that hides them.

    That class's name also shows in peft's message, if a method does not take the layer at all.
    """

    def hidden(layer: Linear) -> adapters.HiddenNVFP4Weight:
        return adapters.HiddenNVFP4Weight(layer.current_weight(), layer.float_type)

    hiding = {
        kind: type(f"NVFP4{kind.__name__}", (kind,), {"weight": property(hidden)})
        for kind in set(map(type, layers))
    }
    try:
        for layer in layers:
            layer.__class__ = hiding[type(layer)]
        yield
    except Exception as error:
        if _is_about_a_weight(error):
            raise _needs_floats(config) from error
        raise
    finally:
        # peft may have copied layers, or taken some out of the model.
        for module in (*layers, *model.modules()):
            if type(module) in hiding.values():
                module.__class__ = type(module).__bases__[0]


@contextlib.contextmanager
def _with_a_parameter(model: Module) -> Iterator[None]:
    """peft finds the device from the first parameter, and NVFP4 layers without biases have none."""
    if next(model.parameters(), None) is not None:
        yield
        return
    empty = torch.empty(0, device=next(model.buffers()).device)
    model.register_parameter(_DEVICE_MARKER, torch.nn.Parameter(empty, requires_grad=False))
    try:
        yield
    finally:
        delattr(model, _DEVICE_MARKER)


@contextlib.contextmanager
def _undone_on_error(model: Module) -> Iterator[None]:
    """peft changes modules' attributes, the tables among those, and which parameters train."""
    attributes = [vars(module) for module in model.modules()]
    tables = [value for own in attributes for value in own.values() if isinstance(value, dict)]
    before = [(table, copy.copy(table)) for table in (*attributes, *tables)]
    trained = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    except Exception:
        for table, content in before:
            table.clear()
            table.update(content)
        for parameter, requires_grad in trained:
            parameter.requires_grad_(requires_grad)
        raise
