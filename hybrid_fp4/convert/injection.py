"""Watches peft add an adapter to a model with NVFP4 layers.

peft skips some targets that it cannot find, and would take a weight's codes for its values. Either
is an error here, and leaves the model as it was.
"""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hybrid_fp4.convert import adapters
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.hf import private
from hybrid_fp4.hf.experts import GATE_UP, holds_experts
from hybrid_fp4.nn import Experts, Linear
from hybrid_fp4.nn.experts import PROJECTIONS
from hybrid_fp4.nn.sharding import ColumnParallelLinear, RowParallelLinear
from hybrid_fp4.replace.layers import is_float_layer, nvfp4_layers

Module = torch.nn.Module

# What adapters call an expert's matrices. The last three are Mixtral's names.
_EXPERT_MATRICES = (*PROJECTIONS, GATE_UP, "w1", "w2", "w3")
_DEVICE_MARKER = "_nvfp4_device_marker"
_KEEP_IN_FLOATS = "or keep the layer in floats with `ignore` of quantize_model"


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
            _check_targets(config, model, layers)
            _settle_float_types(model, linear)
            with _weights_hidden(model, linear, config), _with_a_parameter(model):
                result = original(tuner, model, adapter_name, *args, **kw)
            _check_outcome(config, model, set(layers.values()))
    except UnsupportedError:
        # The refused adapter was listed before this call, in a table that earlier ones share.
        if len(tuner.peft_config) > 1:
            del tuner.peft_config[adapter_name]
        elif not hasattr(model, "peft_config"):
            private.forget_adapter(model)
        raise
    return result


def convert_config(original: Callable[..., None], config: Any, model: Module, **kw: Any) -> None:
    """Stands for peft's rewriting of an MoE model's targets into the names of fused parameters.

    NVFP4 experts have no such parameters, and the rewriting would also take away the linear layers
    of the same names. So it runs only if there are routers or float experts that need it.
    """
    modules = dict(model.named_modules())
    if not any(isinstance(module, Experts) for module in modules.values()) or any(
        holds_experts(module) or _targets(config, name)
        for name, module in modules.items()
        if is_float_layer(module) and not isinstance(module, torch.nn.Linear)
    ):
        original(config, model=model, **kw)


def _targets(config: Any, name: str) -> bool:
    from peft.tuners.tuners_utils import check_target_module_exists

    has_targets = getattr(config, "target_modules", None)
    return bool(has_targets and check_target_module_exists(config, name))


def _check_targets(config: Any, model: Module, layers: dict[str, Linear | Experts]) -> None:
    parameters = tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ())
    wants_all = str(getattr(config, "target_modules", None)).lower() == "all-linear"
    for name, layer in layers.items():
        name = adapters.plain_name(name)
        own = ["weight"] if isinstance(layer, Linear) else _EXPERT_MATRICES
        if any(f".{name}.{part}".endswith(parameters) for part in own):
            raise UnsupportedError(
                f"target_parameters names a weight of {name}, which is NVFP4 and no parameter. "
                f"Leave it out, {_KEEP_IN_FLOATS}"
            )
        if isinstance(layer, Experts):
            numbers = ["", *(f".{index}" for index in range(layer.num_experts))]
            keys = (f"{name}{number}.{part}" for number in numbers for part in _EXPERT_MATRICES)
            if not wants_all and any(_targets(config, key) for key in (name, *keys)):
                raise UnsupportedError(
                    f"target_modules matches {name}, and NVFP4 experts cannot take an adapter. "
                    f'Use "all-linear" or longer names, {_KEEP_IN_FLOATS}'
                )
    if wants_all and any(isinstance(layer, Experts) for layer in layers.values()):
        warnings.warn('"all-linear" leaves the NVFP4 experts without an adapter', stacklevel=2)


def _check_outcome(config: Any, model: Module, earlier: set[Linear | Experts]) -> None:
    for name, layer in nvfp4_layers(model).items():
        if layer not in earlier and adapters.is_in_adapter(model, name):
            raise UnsupportedError(
                f"peft would train a whole copy of a layer as {name}, but an NVFP4 weight is "
                f"frozen. Give it a LoRA adapter, {_KEEP_IN_FLOATS}"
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
        f"PiSSA do, and that weight is NVFP4. Use plain LoRA, {_KEEP_IN_FLOATS}"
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
