"""Decides which layers become NVFP4, and what the new files call them."""

import fnmatch
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from hybrid_fp4.checkpoint import write_config
from hybrid_fp4.checkpoint.names import DECODER_LAYERS, OTHER_MODALITY, layer_of
from hybrid_fp4.convert import selection, shared_scales
from hybrid_fp4.convert.ignore import HEAD, Ignore
from hybrid_fp4.hf import experts, key_checks, renaming
from hybrid_fp4.replace import weight_reads
from hybrid_fp4.replace.layers import is_linear
from hybrid_fp4.stream.lazy_model import LazyModel

_TOWER = "it is in a vision or audio tower"
_DRAFT = re.compile(rf"^(.*\.)?mtp(?=[._])|^.*?{DECODER_LAYERS}\d+(?=\.)")


class Plan(NamedTuple):
    groups: list[list[str]]
    """The layers to quantize, grouped by the global scale that they share."""
    skipped: dict[str, str]
    """Why each other layer stays as it is."""
    stored: dict[str, list[str]]
    """What the files call each layer. Only a skipped one may have several parts there."""
    replaced: dict[str, list[str]]
    """The keys that each quantized layer replaces."""
    copied: list[str]
    """All other keys."""


def make_plan(lazy: LazyModel, ignore: Sequence[str]) -> Plan:
    """Raises if an entry of `ignore` matches nothing, or if no layer is left to quantize."""
    model = lazy.model
    if unmatched := Ignore(model, [entry for entry in ignore if entry != HEAD]).unmatched(model):
        example = next((name for name, layer in model.named_modules() if is_linear(layer)), None)
        hint = f" Layers have names such as {example}." if example else ""
        raise ValueError(f"no layer matches --ignore {' '.join(unmatched)}.{hint}")
    aliases, skipped = selection.choose(
        model, Ignore(model, [HEAD, *ignore]), weight_reads.find(model), has_values=False
    )
    by_user = Ignore(model, ignore)
    for name, reason in skipped.items():
        if reason == selection.IGNORED:
            skipped[name] = "--ignore matches it" if name in by_user else "it is the head"
        elif _is_in_a_tower(model, name):
            skipped[name] = _TOWER
    for name, names in aliases.items():
        if obstacle := _obstacle(lazy, name, names):
            skipped |= dict.fromkeys(names, obstacle)
    groups = []
    for group in shared_scales.groups_of([*aliases, *skipped.keys() - aliases.keys()]):
        chosen = [name for name in group if name not in skipped]
        if chosen == group:
            groups.append(group)
        else:
            skipped |= dict.fromkeys(chosen, "serving engines join it with a layer that is kept")
    if not groups:
        reasons = "; ".join(dict.fromkeys(skipped.values()))
        raise ValueError(f"no layer of {type(model).__name__} can be quantized: {reasons}")
    replaced = {name: _weight_keys(lazy, name) for group in groups for name in group}
    layers = [*replaced, *skipped]
    usual = dict(zip(layers, renaming.stored_names(model, layers), strict=True))
    stored = {name: _stored_names(lazy, name) or [usual[name]] for name in layers}
    taken = {key for keys in replaced.values() for key in keys}
    copied = [key for key in lazy.weights.keys if key not in taken]
    return Plan(groups, skipped, stored, replaced, copied)


def _obstacle(lazy: LazyModel, name: str, aliases: list[str]) -> str | None:
    """Adds to `quantize_model`'s reasons those of a checkpoint that other engines must load."""
    if _is_in_a_tower(lazy.model, name):
        return _TOWER
    parents = (name[: dot.start()] for dot in re.finditer(r"\.|$", name))
    if lazy.blocks and not any(parent in lazy.blocks for parent in parents):
        return "it is outside the repeated layers"
    if len(aliases) > 1 or lazy.is_tied(f"{name}.weight"):
        return "it shares its weight"
    if experts.layout_of(lazy.model.get_submodule(name)):
        return None
    if not lazy.is_stored_as_it_is(f"{name}.weight") or not _stored_names(lazy, name):
        return "transformers rearranges or renames its weight on loading"
    return None


def _is_in_a_tower(model: Any, name: str) -> bool:
    return model.main_input_name == "input_ids" and bool(OTHER_MODALITY.search(name))


def _weight_keys(lazy: LazyModel, name: str) -> list[str]:
    layout = experts.layout_of(lazy.model.get_submodule(name))
    parameters = layout.parameters if layout else ["weight"]
    return [key for own in parameters for key in lazy.keys_of.get(f"{name}.{own}", ())]


def _stored_names(lazy: LazyModel, name: str) -> list[str]:
    """The source's own names, where it has any, since those are what engines expect."""
    keys = _weight_keys(lazy, name)
    if experts.holds_experts(lazy.model.get_submodule(name)):
        matrices = [key.removesuffix(".weight") for key in keys]
        return [layer_of(matrix) for matrix in matrices[:1] if layer_of(matrix) != matrix]
    return [key.removesuffix(".weight") for key in keys if key.endswith(".weight")]


def config_entries(
    lazy: LazyModel, plan: Plan, scaled: Collection[str], activations: str
) -> dict[str, Any]:
    """Returns what config.json gains. `scaled` has the layers that were given input scales."""
    algorithms: write_config.Algorithms = {
        plan.stored[name][0]: write_config.W4A4 if name in scaled else write_config.W4A16
        for name in plan.replaced
    }
    dynamic = [name for name, kind in algorithms.items() if kind == write_config.W4A16]
    kept = [own for name in sorted(plan.skipped) for own in plan.stored[name]]
    kept += _unknown_layers(lazy, list(algorithms))
    algorithms |= {name: None for name in kept if name not in algorithms}
    settings = write_config.modelopt_settings(algorithms, dynamic if activations == "fp4" else [])
    entries: dict[str, Any] = {"quantization_config": settings}
    if unexplained := key_checks.unexplained(lazy.model, lazy.unknown_keys):
        listed = getattr(lazy.model.config, key_checks.CARRIED_OVER, None) or []
        entries[key_checks.CARRIED_OVER] = listed + unexplained
    return entries


def _unknown_layers(lazy: LazyModel, quantized: list[str]) -> Iterator[str]:
    """Engines rename the parts of a draft layer, so a pattern for the whole is listed too."""
    matrices = dict.fromkeys(key for key in lazy.unknown_keys if len(lazy.weights.shape(key)) > 1)
    names = (layer_of(key.removesuffix(".weight")) for key in matrices)
    layers = [name for name in dict.fromkeys(names) if name not in matrices]
    yield from layers
    patterns = {f"{match[0]}*" for name in layers if (match := _DRAFT.search(name))}
    yield from (pattern for pattern in sorted(patterns) if not fnmatch.filter(quantized, pattern))
