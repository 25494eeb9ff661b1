"""`quantize_model`: checks its arguments, then converts the chosen layers group by group."""

import sys
import warnings
from collections.abc import Container, Iterable, Mapping
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from hybrid_fp4.api.quantize import check_method
from hybrid_fp4.convert import adapters, input_scales, selection, shared_scales
from hybrid_fp4.convert.calibration import NOTHING_MEASURED, measure
from hybrid_fp4.convert.ignore import HEAD, Ignore
from hybrid_fp4.core.errors import describe, first_few, require_bool
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.hf import experts
from hybrid_fp4.hf.diffusion import methods as diffusers_methods
from hybrid_fp4.nn import Experts, GatedMLP, Linear
from hybrid_fp4.nn.attributes import check_mode
from hybrid_fp4.replace import gated_mlp, install, readable, weight_reads
from hybrid_fp4.replace.layers import nvfp4_layers, record_outcome, weight_matrix

Model = TypeVar("Model", bound=torch.nn.Module)


class _NotGiven(str):
    """A default that `is` can tell from an equal string that the caller passed."""


_NOT_REACHED = "the conversion was interrupted"
_DEFAULT_IGNORE = (HEAD,)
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
    """Replace a model's linear layers, gated MLPs and experts with NVFP4 ones, in place.

    Args:
        model: Any module that holds layers. It may be a part of a larger model.
        ignore: The layers to leave alone. An entry matches whole parts of a module's name, and
            may hold wildcards. With "re:" before it, it is a regular expression for the whole
            name. "lm_head" also stands for an output embedding of any other name.
        activations: "16bit" for W4A16, or "fp4" for W4A4, with input scales from `calibration` or
            else dynamic ones. If given, it is also set on the layers that are NVFP4 already,
            unless `ignore` matches them.
        allow_fp8: As in `gemm`, and False for new layers by default. If given, it is also set on
            existing layers, like `activations`.
        method: "amax" or "mse", as in `quantize`.
        calibration: Inputs of the model: tensors, tuples of arguments or mappings of keywords.
            They show "mse" which columns of a weight matter most, and give "fp4" its input
            scales. Tokens that an attention mask marks as padding do not count.

    Returns:
        `model`. Its `nvfp4_skipped` says why each layer was left alone, and a warning names
        those that `ignore` did not ask for.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 8))
        >>> fp4.quantize_model(model, ignore=["1"]).nvfp4_skipped
        {'1': 'it is in `ignore`'}
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.nn.Linear):
        raise TypeError(f"model must be a module that holds layers, got {describe(model)}")
    check_mode(activations)
    given: dict[str, Any] = {} if activations is _DEFAULT_MODE else {"activations": activations}
    if allow_fp8 is not None:
        require_bool("allow_fp8", allow_fp8)
        given["allow_fp8"] = allow_fp8
    check_method(method, "calibration", None)
    if calibration is not None and method != "mse" and activations != "fp4":
        raise ValueError(
            "calibration must be None unless method='mse' or activations='fp4', "
            f"got {describe(calibration)}"
        )
    if isinstance(calibration, (torch.Tensor, Mapping, str)):
        raise TypeError(f"calibration must be a list of inputs, got {describe(calibration)}")
    ignored = Ignore(model, ignore)
    # The default gets no warning, since many models have no lm_head.
    if ignore is not _DEFAULT_IGNORE:
        ignored.warn_of_unmatched(model)

    reads = weight_reads.find(model)
    aliases, skipped = selection.choose(model, ignored, reads)
    existing = {layer: name for name, layer in nvfp4_layers(model).items() if name not in ignored}
    if existing and not aliases and method != "amax":
        raise ValueError(
            f"method={method!r} needs float weights, and the model's layers are NVFP4 already. "
            "Convert the original model."
        )
    if "activations" in given:
        _check_mlps_can_switch(model, existing, activations)
    is_w4a4, measured = activations == "fp4", NOTHING_MEASURED
    to_measure = [*aliases, *(existing.values() if is_w4a4 else ())]
    if calibration is not None and to_measure:
        measured = measure(model, to_measure, calibration)
    importance = measured.importance if method == "mse" else {}
    scales = measured.input_scales if is_w4a4 else {}
    for layer, name in existing.items():
        input_scales.assign(layer, name, scales)
        for option, value in given.items():
            setattr(layer, option, value)
    skipped |= {name: _NOT_REACHED for names in aliases.values() for name in names}
    # "amax" is quick, so it shows its progress only on a terminal.
    quiet = None if method == "amax" else False
    try:
        # Only names are held, so that each 16-bit weight is freed as soon as it is replaced.
        for group in tqdm(
            shared_scales.groups_of(aliases), "Quantizing", unit=" layers", disable=quiet
        ):
            # peft reads the dtype of the weight under an adapter.
            is_read = any(
                name in reads or adapters.wrappers_of(model, name)
                for first in group
                for name in aliases[first]
            )
            for first, converted in convert(model, group, method, importance, is_read, given):
                input_scales.assign(converted, first, scales)
                for name in aliases[first]:
                    install.replace(model, name, converted)
                    del skipped[name]
        gated_mlp.fuse_mlps(model)
    finally:
        # An interrupted conversion leaves a working model, whose config must describe it.
        record_outcome(model, skipped)
        _prepare_for_saving(model)
    _warn_of_outcome(model, skipped)
    if is_w4a4 and (unreached := measured.unreached):
        warnings.warn(
            f"calibration never reached {first_few(unreached)}, and gave no input scale there. "
            "Without one, a layer uses dynamic scales here, and is W4A16 in other engines.",
            stacklevel=2,
        )
    return model


def _check_mlps_can_switch(
    model: torch.nn.Module, existing: Container[Linear | Experts], mode: str
) -> None:
    for name, module in model.named_modules():
        if isinstance(module, GatedMLP):
            pair = [part for part in (module.gate_proj, module.up_proj) if isinstance(part, Linear)]
            if len({mode if part in existing else part.activations for part in pair}) > 1:
                raise ValueError(
                    f"ignore must hold both gate_proj and up_proj of {name or 'the model'} or "
                    "neither, since they share their activations"
                )


def _prepare_for_saving(model: torch.nn.Module) -> None:
    diffusers_methods.prepare(model)
    if "transformers.modeling_utils" not in sys.modules or not nvfp4_layers(model):
        return
    from hybrid_fp4.hf import quantizer, save

    quantizer.register_quantizer()
    save.prepare(model)
    for pretrained in selection.pretrained_models(model).values():
        # A model with no head is often part of a larger one, and must go on sharing its config.
        has_head = pretrained.base_model is not pretrained or pretrained.can_generate()
        if has_head and nvfp4_layers(pretrained):
            save.update_config(pretrained, model)


def _warn_of_outcome(model: torch.nn.Module, skipped: dict[str, str]) -> None:
    expected = selection.IGNORED, selection.ADAPTER
    if unasked := [f"{name} ({why})" for name, why in skipped.items() if why not in expected]:
        more = f", and {len(unasked) - 5} more in model.nvfp4_skipped" * (len(unasked) > 5)
        warnings.warn(f"quantize_model left alone {', '.join(unasked[:5])}{more}", stacklevel=3)
    elif not nvfp4_layers(model) and selection.IGNORED not in skipped.values():
        warnings.warn("quantize_model found no layer to convert", stacklevel=3)
    if groups := shared_scales.unshared(nvfp4_layers(model)):
        warnings.warn(
            f"{', '.join(groups[0])} were not quantized in one call, and differ in their global "
            "scales. They are right here, but an engine that joins them would compute garbage.",
            stacklevel=3,
        )


def convert(
    model: torch.nn.Module,
    group: list[str],
    method: str,
    importance: dict[str, torch.Tensor],
    is_read: bool,
    options: dict[str, Any],
) -> list[tuple[str, torch.nn.Module]]:
    """Builds the layers for one module of experts, or for linear layers that share a scale."""
    modules: dict[str, Any] = {name: model.get_submodule(name) for name in group}
    name, module = next(iter(modules.items()))
    if layout := experts.layout_of(module):
        is_fused = layout.is_usually_fused
        stacks = layout.stacks_of(module)
        weights: dict[str, NVFP4Tensor] = {}
        for keys in layout.parameters.values():
            given = [(stacks[key], importance.get(f"{name}.{key}")) for key in keys]
            weights |= dict(
                zip(keys, shared_scales.quantize_together(given, method, is_fused), strict=True)
            )
        return [(name, experts.build(module, layout, weights, {}, is_fused=is_fused, **options))]
    given = [(weight_matrix(modules[name]), importance.get(f"{name}.weight")) for name in group]
    return [
        (name, readable.linear_for(modules[name], weight, is_read, **options))
        for name, weight in zip(group, shared_scales.quantize_together(given, method), strict=True)
    ]
