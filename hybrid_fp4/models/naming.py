"""What today's transformers model calls a tensor that a checkpoint holds under an older name."""

import re
from collections.abc import Iterable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

# transformers renames these only while it joins the experts, which we never do.
_NUMBERED_PROJECTION = re.compile(r"(\.experts\.\d+\.)(w[123])(?=\.)")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def keys_by_model_name(keys: Iterable[str], model: Any) -> dict[str, str]:
    rules = [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightRenaming)]
    modules = dict(model.named_modules(remove_duplicate=False))

    def has_owner(name: str) -> bool:
        return name.rpartition(".")[0] in modules

    found: dict[str, str] = {}
    # Some rules hold only after another has matched, and count on this order.
    for key in sorted(keys):
        name = key
        for rule in rules:
            name, _ = rule.rename_source_key(name)
        if has_owner(key) and not has_owner(name):
            name = key
        name = _NUMBERED_PROJECTION.sub(lambda match: match[1] + _PROJECTIONS[match[2]], name)
        if found.setdefault(name, key) != key:
            raise ValueError(f"the checkpoint holds {name} twice, as {found[name]} and {key}")
    return found
