"""`quantize_model`."""

import fnmatch
import re
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from hybrid_fp4.api.arguments import check_group_count, check_operand
from hybrid_fp4.api.quantization import check_method
from hybrid_fp4.core.errors import describe, require_bool
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.models import experts, placement, recognition, sharing, weight_reads
from hybrid_fp4.models.calibration import measure_importance
from hybrid_fp4.models.labels import label, layers_of
from hybrid_fp4.models.recognition import is_layer
from hybrid_fp4.nn.projection import FLOATS, check_mode

Model = TypeVar("Model", bound=torch.nn.Module)

_IGNORED = "it is in `ignore`"
_NOT_REACHED = "the conversion was interrupted"
_DEFAULT_IGNORE = ("lm_head",)
_ROUTER = re.compile(r"(?P<block>.+?)\.(router|gate|shared_expert_gate)(\..+)?")


def quantize_model(
    model: Model,
    *,
    ignore: Iterable[str] = _DEFAULT_IGNORE,
    activations: str = "16bit",
    allow_fp8: bool = False,
    method: str = "amax",
    calibration: Iterable[Any] | None = None,
) -> Model:
    """Replaces the linear layers, gated MLPs and experts of `model` with NVFP4 ones, in place.

    An entry of `ignore` is a run of whole parts of a module's name, which may hold wildcards, or
    "re:" and a regular expression for all of it. `model.nvfp4_skipped` gives the reason for each
    layer that was left alone, and a warning names those that were not asked for. Another names the
    entries of `ignore` that match no layer.

    `method` is that of `quantize`. For "mse", `calibration` may yield inputs of the model: tensors,
    tuples of arguments or mappings of keywords. They show which columns of a weight matter most.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.nn.Linear):
        raise TypeError(f"model must be a module that holds layers, got {describe(model)}")
    check_mode(activations)
    require_bool("allow_fp8", allow_fp8)
    check_method(method, "calibration", calibration)
    if isinstance(calibration, (torch.Tensor, Mapping, str)):
        raise TypeError(f"calibration must be a list of inputs, got {describe(calibration)}")
    entries = [ignore] if isinstance(ignore, str) else list(ignore)
    patterns = list(map(_compile, entries))
    # Many models have no lm_head, and their users typed nothing.
    if ignore is not _DEFAULT_IGNORE:
        _warn_of_unmatched(model, dict(zip(entries, patterns, strict=True)))

    reads = weight_reads.find(model)
    aliases, skipped = _choose(model, patterns, reads)
    importance = {}
    if calibration is not None and aliases:
        importance = measure_importance(model, aliases, calibration)
    options: dict[str, Any] = {"activations": activations, "allow_fp8": allow_fp8}
    skipped |= {name: _NOT_REACHED for names in aliases.values() for name in names}
    # The quick method shows its progress only on a terminal.
    quiet = None if method == "amax" else False
    try:
        # Only names are held, so that each 16-bit weight is freed as soon as it is replaced.
        for group in tqdm(sharing.groups_of(aliases), "Quantizing", unit=" layers", disable=quiet):
            is_read = any(name in reads for first in group for name in aliases[first])
            for first, layer in _convert(model, group, method, importance, is_read, options):
                for name in aliases[first]:
                    placement.replace(model, name, layer)
                    del skipped[name]
        recognition.fuse_mlps(model)
    finally:
        # Half a conversion is a sound model too, and must be saved as what it is.
        label(model, skipped)
        for pretrained in filter(layers_of, _pretrained_models(model).values()):
            from hybrid_fp4.models.integration import prepare_for_saving

            prepare_for_saving(pretrained)
    if unasked := [f"{name} ({why})" for name, why in skipped.items() if why != _IGNORED]:
        more = f", and {len(unasked) - 5} more in model.nvfp4_skipped" * (len(unasked) > 5)
        warnings.warn(f"quantize_model left alone {', '.join(unasked[:5])}{more}", stacklevel=2)
    if groups := sharing.unshared(layers_of(model)):
        warnings.warn(
            f"{', '.join(groups[0])} were not quantized in one call, and differ in their global "
            "scales. They are right here, but an engine that joins them would compute garbage.",
            stacklevel=2,
        )
    return model


def _compile(entry: str) -> Any:
    if not isinstance(entry, str):
        raise TypeError(f"ignore must hold strings, got {describe(entry)}")
    if not entry.startswith("re:"):
        return lambda name: fnmatch.fnmatchcase(f".{name}.", f"*.{entry}.*")
    try:
        return re.compile(entry.removeprefix("re:")).fullmatch
    except re.error as error:
        raise ValueError(f"ignore holds {entry!r}, which is malformed: {error}") from None


def _warn_of_unmatched(model: torch.nn.Module, patterns: dict[str, Any]) -> None:
    """A regular expression for a mere container spares none of its layers, so it does not count."""
    names = [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if is_layer(module) or not any(map(is_layer, module.modules()))
    ]
    if unmatched := [entry for entry, matches in patterns.items() if not any(map(matches, names))]:
        warnings.warn(
            f"quantize_model found no layer for {', '.join(map(repr, unmatched))} in `ignore`: "
            "each entry must match a name from model.named_modules()",
            stacklevel=3,
        )


def _pretrained_models(model: torch.nn.Module, prefix: str = "") -> dict[str, torch.nn.Module]:
    """The outermost transformers models, which may lie in a wrapper, by their layers' prefix."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return {}
    if isinstance(model, library.PreTrainedModel):
        return {prefix: model}
    inner = (_pretrained_models(one, f"{prefix}{name}.") for name, one in model.named_children())
    return {name: one for found in inner for name, one in found.items()}


def _choose(
    model: torch.nn.Module, patterns: list[Any], reads: dict[str, bool]
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """All names of each layer to convert, by its first, and why each other layer is left alone."""
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if name and is_layer(module)}
    rearranged: set[str] = set()
    pretrained_models = _pretrained_models(model)
    for prefix, pretrained in pretrained_models.items():
        from hybrid_fp4.models.naming import converted_on_saving

        rearranged |= {prefix + name for name in converted_on_saving(pretrained)}
    names_of: dict[int, list[str]] = {}
    skipped: dict[str, str] = {}
    for name, module in layers.items():
        if any(pattern(name) for pattern in patterns):
            skipped[name] = _IGNORED
        elif obstacle := _obstacle(model, name, reads.get(name, False)):
            skipped[name] = obstacle
        elif name in rearranged:
            skipped[name] = "transformers rearranges or renames its weight on saving"
        elif name.startswith(tuple(pretrained_models)) and _is_router(model, name):
            skipped[name] = "it is a router, which serving engines expect unquantized"
        else:
            _check_weights(name, module)
            names_of.setdefault(id(module), []).append(name)
    return {names[0]: names for names in names_of.values()}, skipped


def _is_router(model: torch.nn.Module, name: str) -> bool:
    match = _ROUTER.fullmatch(name)
    return bool(match and hasattr(model.get_submodule(match["block"]), "experts"))


def _obstacle(model: torch.nn.Module, name: str, needs_floats: bool) -> str | None:
    module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    form = experts.form_of(module)
    if type(module) is not torch.nn.Linear and not form:
        return f"no NVFP4 layer matches {type(module).__name__}"
    if needs_floats or isinstance(parent, torch.nn.TransformerEncoderLayer):
        return "its parent reads the weight itself"
    if placement.has_hooks(module):
        return "it has hooks"
    if form and form.weights_on_input and (parent is model or placement.has_hooks(parent)):
        return "its parent cannot be replaced along with it"
    if placement.is_offloaded(module):
        return "it is offloaded"
    for parameter in module.parameters():
        if parameter.dtype not in FLOATS:
            return f"it is {parameter.dtype}"
    for weight in experts.weights_of(module).values():
        if weight.shape[-1] % BLOCK:
            return f"its K, {weight.shape[-1]}, is no multiple of {BLOCK}"
    return None


def _check_weights(name: str, module: torch.nn.Module) -> None:
    """Finds what would stop the conversion, before any layer is replaced."""
    for key, weight in experts.weights_of(module).items():
        check_operand(f"{name}.{key}", weight.shape)
        if weight.ndim == 3:
            check_group_count(len(weight))
    for key, weight in module.named_parameters(name):
        if weight.is_meta:
            raise ValueError(f"{key} must hold values, got a tensor on the meta device")
        if weight.numel() and not all(end.isfinite() for end in weight.detach().aminmax()):
            raise ValueError(f"{key} must be finite, got a NaN or an infinity")


def _convert(
    model: torch.nn.Module,
    group: list[str],
    method: str,
    importance: dict[str, torch.Tensor],
    is_read: bool,
    options: dict[str, Any],
) -> list[tuple[str, torch.nn.Module]]:
    """One module of experts, or linear layers that share a global scale."""
    modules: dict[str, Any] = {name: model.get_submodule(name) for name in group}
    name, module = next(iter(modules.items()))
    if form := experts.form_of(module):
        # ModelOpt keeps Llama 4's and GPT-OSS's fused, with one global scale for a whole stack.
        is_fused = form.weights_on_input or form.has_bias
        stacks = form.stacks_of(module)
        weights: dict[str, NVFP4Tensor] = {}
        for keys in form.parameters.values():
            given = [(stacks[key], importance.get(f"{name}.{key}")) for key in keys]
            weights |= dict(
                zip(keys, sharing.quantize_together(given, method, is_fused), strict=True)
            )
        return [(name, experts.build(module, form, weights, {}, is_fused=is_fused, **options))]
    given = [
        (one.weight.detach(), importance.get(f"{name}.weight")) for name, one in modules.items()
    ]
    return [
        (name, weight_reads.linear_for(modules[name], weight, is_read, **options))
        for name, weight in zip(group, sharing.quantize_together(given, method), strict=True)
    ]
