"""Chooses the layers that `quantize_model` converts, and says why it leaves each other one."""

import re
import sys
from typing import Any

import torch

from hybrid_fp4.api.validate import check_group_count, check_operand
from hybrid_fp4.convert import adapters
from hybrid_fp4.convert.ignore import Ignore, has_parts
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.hf import experts, other_formats, private
from hybrid_fp4.nn.projection import FLOATS
from hybrid_fp4.replace import install
from hybrid_fp4.replace.layers import is_conv1d, is_float_layer, is_linear

IGNORED = "it is in `ignore`"
ADAPTER = "it belongs to an adapter"

_ROUTER = re.compile(r"(?P<block>.+?)\.(router|gate|shared_expert_gate)(\..+)?")


def pretrained_models(model: torch.nn.Module, prefix: str = "") -> dict[str, Any]:
    """Returns the outermost transformers models in `model`, by their modules' name prefix."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return {}
    if isinstance(model, library.PreTrainedModel):
        return {prefix: model}
    found: dict[str, Any] = {}
    for name, child in model.named_children():
        found |= pretrained_models(child, f"{prefix}{name}.")
    return found


def choose(
    model: torch.nn.Module, ignore: Ignore, reads: dict[str, bool], has_values: bool = True
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Returns the layers to convert, and the reason to skip each other one.

    A layer may have several names, so the first result maps its first name to all of them. `reads`
    comes from `weight_reads.find`. Without `has_values`, the weights may be on the meta device.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if name and is_float_layer(module)}
    rearranged: set[str] = set()
    pretrained = pretrained_models(model)
    for prefix, inner in pretrained.items():
        from hybrid_fp4.hf.renaming import converted_on_saving

        rearranged |= {prefix + name for name in converted_on_saving(inner)}
    in_fp32 = _kept_in_fp32(modules, layers, reads)
    names_of: dict[int, list[str]] = {}
    skipped: dict[str, str] = {}
    for name, module in layers.items():
        plain_name = adapters.plain_name(name)
        if name in ignore:
            skipped[name] = IGNORED
        elif adapters.is_in_adapter(model, name):
            skipped[name] = ADAPTER
        elif obstacle := _obstacle(model, name, _needs_floats(module, plain_name, reads)):
            skipped[name] = obstacle
        elif name in rearranged:
            skipped[name] = "transformers rearranges or renames its weight on saving"
        elif name.startswith(tuple(pretrained)) and _is_router(model, plain_name):
            skipped[name] = "it is a router, which serving engines expect unquantized"
        elif name in in_fp32:
            skipped[name] = "the model keeps it in fp32"
        else:
            _check_weights(name, module, has_values)
            names_of.setdefault(id(module), []).append(name)
    advice = "Convert a model of floats, or add the layer to `ignore` if you will not save."
    for name, module in modules.items() if names_of else ():
        if name.startswith(tuple(pretrained)) and name not in ignore:
            other_formats.refuse_unsavable(name, module, advice)
    return {names[0]: names for names in names_of.values()}, skipped


def _kept_in_fp32(
    modules: dict[str, torch.nn.Module], layers: dict[str, torch.nn.Module], reads: dict[str, bool]
) -> set[str]:
    """Returns the layers whose results may overflow fp16.

    Models of transformers and diffusers list them. They are spared in a bf16 model too, which may
    later be cast to fp16. An unlisted fp32 layer among fp16 ones also counts if its parent reads
    its weight, since that is how a parent finds the type to cast the layer's input to.
    """
    dtypes = {name: next(layer.parameters()).dtype for name, layer in layers.items()}
    has_fp16 = torch.float16 in dtypes.values()
    kept = {
        name
        for name, dtype in dtypes.items()
        if has_fp16 and dtype is torch.float32 and adapters.plain_name(name) in reads
    }
    for owner, module in modules.items():
        entries = private.fp32_module_names(module)
        prefix = owner and f"{owner}."
        for name in layers if entries else ():
            weight = adapters.plain_name(name).removeprefix(prefix) + ".weight"
            if name.startswith(prefix) and any(has_parts(weight, entry) for entry in entries):
                kept.add(name)
    return kept


def _is_router(model: torch.nn.Module, name: str) -> bool:
    match = _ROUTER.fullmatch(name)
    return bool(match and hasattr(model.get_submodule(match["block"]), "experts"))


def _needs_floats(module: torch.nn.Module, name: str, reads: dict[str, bool]) -> bool:
    """Code that reads the weight of a Conv1D expects it transposed, so any read counts."""
    return name in reads and (reads[name] or is_conv1d(module))


def _obstacle(model: torch.nn.Module, name: str, needs_floats: bool) -> str | None:
    """Says why the layer cannot be replaced, if it cannot."""
    module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    layout = experts.layout_of(module)
    if not is_linear(module) and not layout:
        return f"no NVFP4 layer matches {type(module).__name__}"
    if needs_floats or isinstance(parent, torch.nn.TransformerEncoderLayer):
        return "its parent reads the weight itself"
    if install.has_hooks(module):
        return "it has hooks"
    if layout and layout.weights_on_input and (parent is model or install.has_hooks(parent)):
        return "its parent cannot be replaced along with it"
    if install.is_offloaded(module):
        return "it is offloaded"
    for parameter in module.parameters():
        if parameter.dtype not in FLOATS:
            return f"it is {parameter.dtype}"
    for weight in experts.weights_of(module).values():
        if weight.shape[-1] % BLOCK:
            return f"its K, {weight.shape[-1]}, is no multiple of {BLOCK}"
    if any(map(adapters.needs_float_weight, adapters.wrappers_of(model, name))):
        return "its adapter reads the weight itself"
    return None


def _check_weights(name: str, module: torch.nn.Module, has_values: bool) -> None:
    """Raises for whatever would stop the conversion halfway."""
    for key, weight in experts.weights_of(module).items():
        check_operand(f"{name}.{key}", weight.shape)
        if weight.ndim == 3:
            check_group_count(len(weight))
    for key, weight in module.named_parameters(name) if has_values else ():
        if weight.is_meta:
            raise ValueError(f"{key} must hold values, got a tensor on the meta device")
        if weight.numel() and not all(end.isfinite() for end in weight.detach().aminmax()):
            raise ValueError(f"{key} must be finite, got a NaN or an infinity")
