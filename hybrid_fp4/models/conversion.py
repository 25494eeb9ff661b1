"""`quantize_model`."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from hybrid_fp4.api.quantize import check_method
from hybrid_fp4.core.errors import describe, require_bool
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.models import (
    adapters,
    experts,
    placement,
    recognition,
    selection,
    sharing,
    weight_reads,
)
from hybrid_fp4.models.calibration import measure_importance
from hybrid_fp4.models.labels import label, layers_of
from hybrid_fp4.nn import Experts, GatedMLP, Linear
from hybrid_fp4.nn.projection import check_mode

Model = TypeVar("Model", bound=torch.nn.Module)


class _NotGiven(str):
    """A default that can be told from the same word in a call."""


_NOT_REACHED = "the conversion was interrupted"
_DEFAULT_IGNORE = (selection.HEAD,)
_DEFAULT_MODE = _NotGiven("16bit")


def quantize_model(
    model: Model,
    *,
    ignore: Iterable[str] = _DEFAULT_IGNORE,
    activations: str = _DEFAULT_MODE,
    allow_fp8: bool | None = None,
    method: str = "amax",
    calibration: Iterable[Any] | None = None,
) -> Model:
    """Replaces the linear layers, gated MLPs and experts of `model` with NVFP4 ones, in place.

    An entry of `ignore` is a run of whole parts of a module's name, which may hold wildcards, or
    "re:" and a regular expression for all of it. "lm_head" also stands for an output embedding of
    any other name. `model.nvfp4_skipped` gives the reason for each layer that was left alone, and a
    warning names those that were not asked for. Another names the entries that match no layer.

    If `activations` or `allow_fp8` is given, it is also set on the layers that are NVFP4 already,
    unless `ignore` holds them. By default they stay as they are, and new layers get no FP8.

    `method` is that of `quantize`. For "mse", `calibration` may yield inputs of the model: tensors,
    tuples of arguments or mappings of keywords. They show which columns of a weight matter most.
    Tokens that an attention mask marks as padding do not count.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.nn.Linear):
        raise TypeError(f"model must be a module that holds layers, got {describe(model)}")
    check_mode(activations)
    given: dict[str, Any] = {} if activations is _DEFAULT_MODE else {"activations": activations}
    if allow_fp8 is not None:
        require_bool("allow_fp8", allow_fp8)
        given["allow_fp8"] = allow_fp8
    check_method(method, "calibration", calibration)
    if isinstance(calibration, (torch.Tensor, Mapping, str)):
        raise TypeError(f"calibration must be a list of inputs, got {describe(calibration)}")
    ignored = selection.Ignore(model, ignore)
    # Many models have no lm_head, and their users typed nothing.
    if ignore is not _DEFAULT_IGNORE:
        ignored.warn_of_unmatched(model)

    reads = weight_reads.find(model)
    aliases, skipped = selection.choose(model, ignored, reads)
    earlier = {layer for name, layer in layers_of(model).items() if name not in ignored}
    if earlier and not aliases and method != "amax":
        raise ValueError(
            f"method={method!r} needs float weights, and the model's layers are NVFP4 already. "
            "Convert the original model."
        )
    if "activations" in given:
        _check_mlps_can_switch(model, earlier, activations)
    importance = {}
    if calibration is not None and aliases:
        importance = measure_importance(model, aliases, calibration)
    for layer in earlier:
        layer._activations = given.get("activations", layer.activations)
        layer.allow_fp8 = given.get("allow_fp8", layer.allow_fp8)
    skipped |= {name: _NOT_REACHED for names in aliases.values() for name in names}
    # The quick method shows its progress only on a terminal.
    quiet = None if method == "amax" else False
    try:
        # Only names are held, so that each 16-bit weight is freed as soon as it is replaced.
        for group in tqdm(sharing.groups_of(aliases), "Quantizing", unit=" layers", disable=quiet):
            # peft reads the type of the weight under an adapter.
            is_read = any(
                name in reads or adapters.wrappers_of(model, name)
                for first in group
                for name in aliases[first]
            )
            for first, converted in _convert(model, group, method, importance, is_read, given):
                for name in aliases[first]:
                    placement.replace(model, name, converted)
                    del skipped[name]
                    for wrapper in adapters.wrappers_of(model, name):
                        adapters.forbid_merging(wrapper)
        recognition.fuse_mlps(model)
    finally:
        # Half a conversion is a sound model too, and must be saved as what it is.
        label(model, skipped)
        _tell_transformers(model)
    _warn_of_outcome(model, skipped)
    return model


def _check_mlps_can_switch(
    model: torch.nn.Module, earlier: set[Linear | Experts], mode: str
) -> None:
    for name, module in model.named_modules():
        if isinstance(module, GatedMLP):
            pair = [part for part in (module.gate_proj, module.up_proj) if isinstance(part, Linear)]
            if len({mode if part in earlier else part.activations for part in pair}) > 1:
                raise ValueError(
                    f"ignore must hold both gate_proj and up_proj of {name or 'the model'} or "
                    "neither, since they share their activations"
                )


def _tell_transformers(model: torch.nn.Module) -> None:
    if "transformers.modeling_utils" not in sys.modules or not layers_of(model):
        return
    from hybrid_fp4.models import integration, saving

    integration.register_quantizer()
    saving.prepare(model)
    for pretrained in selection.pretrained_models(model).values():
        # A model with no head is often part of one that has, and the two must keep one config.
        has_head = pretrained.base_model is not pretrained or pretrained.can_generate()
        if has_head and layers_of(pretrained):
            saving.relabel(pretrained, model)


def _warn_of_outcome(model: torch.nn.Module, skipped: dict[str, str]) -> None:
    expected = selection.IGNORED, selection.ADAPTER
    if unasked := [f"{name} ({why})" for name, why in skipped.items() if why not in expected]:
        more = f", and {len(unasked) - 5} more in model.nvfp4_skipped" * (len(unasked) > 5)
        warnings.warn(f"quantize_model left alone {', '.join(unasked[:5])}{more}", stacklevel=3)
    elif not layers_of(model) and selection.IGNORED not in skipped.values():
        warnings.warn("quantize_model found no layer to convert", stacklevel=3)
    if groups := sharing.unshared(layers_of(model)):
        warnings.warn(
            f"{', '.join(groups[0])} were not quantized in one call, and differ in their global "
            "scales. They are right here, but an engine that joins them would compute garbage.",
            stacklevel=3,
        )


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
        is_fused = form.is_usually_fused
        stacks = form.stacks_of(module)
        weights: dict[str, NVFP4Tensor] = {}
        for keys in form.parameters.values():
            given = [(stacks[key], importance.get(f"{name}.{key}")) for key in keys]
            weights |= dict(
                zip(keys, sharing.quantize_together(given, method, is_fused), strict=True)
            )
        return [(name, experts.build(module, form, weights, {}, is_fused=is_fused, **options))]
    given = [(modules[name].weight.detach(), importance.get(f"{name}.weight")) for name in group]
    return [
        (name, weight_reads.linear_for(modules[name], weight, is_read, **options))
        for name, weight in zip(group, sharing.quantize_together(given, method), strict=True)
    ]
