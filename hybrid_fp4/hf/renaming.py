"""Maps a checkpoint's keys to the model's tensors and back, by transformers' own rules."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from transformers import Concatenate, WeightConverter

from hybrid_fp4.hf import private
from hybrid_fp4.hf.experts import DOWN, GATE, UP, holds_experts
from hybrid_fp4.nn.state_dict.modelopt import PARTS
from hybrid_fp4.replace.layers import is_linear

_MIXTRAL_NAMES = {"w1": GATE, "w3": UP, "w2": DOWN}

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")


class Destination(NamedTuple):
    """Where a checkpoint's tensor goes in the model."""

    targets: tuple[str, ...]
    """The model's tensors that it becomes, or a part of. For one expert, the module of experts."""
    part: tuple[int, str] | None = None
    """Which part it is, if a target has several: (expert, projection), or (position, "") where
    transformers joins tensors along their rows."""
    is_converted: bool = False
    """Whether transformers changes the tensor in some way that `part` does not describe."""


def extra_rules(model: Any) -> list[Any]:
    """Returns renamings for names that exporters write, and transformers does not always know."""
    modules = {re.sub(r"\d+", "0", name) for name, _ in model.named_modules()}
    rules = []
    if "language_model" not in modules:
        text = "model.language_model." if "model.language_model" in modules else "model."
        rules += [(r"^language_model\.model\.", text), (r"^language_model\.lm_head\.", "lm_head.")]
    if not any(name.endswith(".moe") for name in modules):
        is_in_layer = any(name.endswith(".0.experts") for name in modules)
        rules += [(r"\.moe\.experts\.", ".experts." if is_in_layer else ".mlp.experts.")]
    return [private.renaming_rule(source, target) for source, target in rules]


def destinations_of(
    keys: Iterable[str], model: Any, expert_modules: Iterable[str]
) -> dict[str, Destination]:
    """Finds where transformers' loader would put each key. A key that fits nowhere is left out."""
    renamings, converters = _by_kind([*private.loading_rules(model), *extra_rules(model)])
    known = dict.fromkeys([*model.state_dict(), *expert_modules], True)

    def own_name(name: str) -> str | None:
        name = private.renamed(name, [], model.base_model_prefix, known)
        return name if name in known else None

    def destination_of(name: str) -> Destination | None:
        match = _ONE_EXPERT.fullmatch(name)
        if match and (module := own_name(match[1])):
            return Destination((module,), (int(match[2]), _MIXTRAL_NAMES.get(match[3], match[3])))
        for converter in converters:
            converted, pattern = converter.rename_source_key(name)
            if pattern and (target := own_name(converted)):
                return _converted(converter, pattern, target)
        return Destination((target,)) if (target := own_name(name)) else None

    destinations = {}
    # Some rules apply only once another has matched, and rely on sorted keys.
    for key in sorted(keys):
        if destination := destination_of(private.renamed(key, renamings)) or destination_of(key):
            destinations[key] = destination
    return destinations


def _converted(converter: WeightConverter, pattern: str, target: str) -> Destination:
    first, *_ = patterns = converter.target_patterns
    operations: list[Any] = converter.operations
    if list(map(type, operations)) == [Concatenate] and operations[0].dim == 0:
        return Destination((target,), (converter.source_patterns.index(pattern), ""))
    return Destination(tuple(target.replace(first, other) for other in patterns), is_converted=True)


def _reverse_rules(model: Any) -> tuple[list[Any], list[Any]]:
    """Returns the renamings and the converters that `save_pretrained` applies."""
    return _by_kind([rule.reverse_transform() for rule in reversed(private.saving_rules(model))])


def _by_kind(rules: list[Any]) -> tuple[list[Any], list[Any]]:
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    return [rule for rule in rules if not isinstance(rule, WeightConverter)], converters


def stored_names(model: Any, modules: Iterable[str]) -> list[str]:
    """Returns what `save_pretrained` will call these modules."""
    renamings, _ = _reverse_rules(model)
    return [private.renamed(f"{name}.weight", renamings).rpartition(".")[0] for name in modules]


def converted_on_saving(model: Any) -> set[str]:
    """Returns the layers whose codes and scales would not survive `save_pretrained`.

    It would split, join or permute them, or give the codes a name that does not end in `weight`.
    """
    renamings, converters = _reverse_rules(model)

    def survives(matrix: str) -> bool:
        key = f"{matrix}.weight"
        is_converted = any(rule.rename_source_key(key)[1] for rule in converters)
        return not is_converted and private.renamed(key, renamings).endswith(".weight")

    def matrices_of(name: str, module: torch.nn.Module) -> list[str]:
        if holds_experts(module):
            return [f"{name}.0.{projection}" for projection in (GATE, UP, DOWN)]
        return [name] if is_linear(module) else []

    modules = model.named_modules(remove_duplicate=False)
    return {name for name, module in modules if not all(map(survives, matrices_of(name, module)))}


def keep_scales_with_codes(model: Any, layers: Iterable[str]) -> None:
    """Adds saving rules for a layer's scales, where the model's rules rename only its weight."""
    renamings, _ = _reverse_rules(model)
    added = []
    for layer in layers:
        prefix = private.renamed(f"{layer}.weight", renamings).rpartition(".")[0]
        for part in PARTS[1:]:
            wanted, actual = f"{prefix}.{part}", private.renamed(f"{layer}.{part}", renamings)
            if actual != wanted:
                added.append(
                    private.renaming_rule(f"^{re.escape(wanted)}", f"^{re.escape(actual)}")
                )
    if added:
        # Saving undoes the rules from last to first.
        private.set_saving_rules(model, added + private.saving_rules(model))


def keep_mixtral_names(model: Any) -> None:
    """Adds saving rules that call an expert's projections `w1`, `w2` and `w3`, if the model's do.

    transformers restores those names only while it splits a 16-bit stack, and ours are split
    already.
    """
    rules = private.saving_rules(model)
    sources = [source for rule in rules for source in rule.source_patterns]
    if any(re.search(r"experts.*\*.*w2", source) for source in sources):
        added = [
            private.renaming_rule(rf"\.experts\.(\d+)\.{old}\.", rf".experts.\1.{new}.")
            for old, new in _MIXTRAL_NAMES.items()
        ]
        private.set_saving_rules(model, rules + added)
