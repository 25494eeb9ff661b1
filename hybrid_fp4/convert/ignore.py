"""Matches the names of modules against the `ignore` argument of `quantize_model`."""

import contextlib
import fnmatch
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from hybrid_fp4.convert import adapters
from hybrid_fp4.core.errors import describe
from hybrid_fp4.replace.layers import is_float_layer

HEAD = "lm_head"


class Ignore:
    """`name in Ignore(model, entries)` says whether an entry matches the module's name."""

    def __init__(self, model: torch.nn.Module, entries: Iterable[str]) -> None:
        entries = [entries] if isinstance(entries, str) else list(entries)
        tests = list(map(_compile, entries))
        self._tests = dict(zip(entries, tests, strict=True))
        if HEAD in self._tests:
            heads, by_name = _heads(model), self._tests[HEAD]
            self._tests[HEAD] = lambda name: name in heads or by_name(name)

    def __contains__(self, name: str) -> bool:
        names = name, adapters.plain_name(name)
        return any(any(map(matches, names)) for matches in self._tests.values())

    def unmatched(self, model: torch.nn.Module) -> list[str]:
        """This includes a regular expression that matches only a parent, and so spares no layer."""
        names = [
            spelling
            for name, module in model.named_modules(remove_duplicate=False)
            if is_float_layer(module) or not any(map(is_float_layer, module.modules()))
            for spelling in (name, adapters.plain_name(name))
        ]
        return [entry for entry, matches in self._tests.items() if not any(map(matches, names))]

    def warn_of_unmatched(self, model: torch.nn.Module) -> None:
        if unmatched := self.unmatched(model):
            warnings.warn(
                f"quantize_model found no layer for {', '.join(map(repr, unmatched))} in `ignore`: "
                "each entry must match a name from model.named_modules()",
                stacklevel=3,
            )


def _compile(entry: str) -> Callable[[str], Any]:
    if not isinstance(entry, str):
        raise TypeError(f"ignore must hold strings, got {describe(entry)}")
    if not entry.startswith("re:"):
        return lambda name: has_parts(name, entry)
    try:
        return re.compile(entry.removeprefix("re:")).fullmatch
    except re.error as error:
        raise ValueError(f"ignore holds {entry!r}, which is malformed: {error}") from None


def has_parts(name: str, parts: str) -> bool:
    """Whether `parts` matches whole parts of `name`: "mlp.gate" is not in "mlp.gate_proj"."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{parts}.*")


def _heads(model: torch.nn.Module) -> set[str]:
    """Returns the names of output embeddings, and of layers that share an embedding's weight."""
    heads: set[torch.nn.Module] = set()
    tables = set()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            tables.add(id(module.weight))
        if hasattr(type(module), "get_output_embeddings"):
            # Some models that have no head raise one of these, where the others return None.
            with contextlib.suppress(AttributeError, NotImplementedError):
                head = module.get_output_embeddings()  # type: ignore[operator]
                if isinstance(head, torch.nn.Module):
                    heads.update(head.modules())
    return {
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if module in heads or (isinstance(module, torch.nn.Linear) and id(module.weight) in tables)
    }
