"""Which layers `quantize_model` converts, and why it leaves each other one alone."""

import contextlib
import fnmatch
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from hybrid_fp4.api.validate import check_group_count, check_operand
from hybrid_fp4.core.errors import describe
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.models import adapters, experts, foreign, placement
from hybrid_fp4.models.recognition import is_layer
from hybrid_fp4.nn.projection import FLOATS

HEAD = "lm_head"
IGNORED = "it is in `ignore`"
ADAPTER = "it belongs to an adapter"

_ROUTER = re.compile(r"(?P<block>.+?)\.(router|gate|shared_expert_gate)(\..+)?")
_FP32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


class Ignore:
    """The argument `ignore`, as a container of the names of modules."""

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

    def warn_of_unmatched(self, model: torch.nn.Module) -> None:
        """A regular expression for a mere container spares no layer, so it does not count."""
        names = [
            spelling
            for name, module in model.named_modules(remove_duplicate=False)
            if is_layer(module) or not any(map(is_layer, module.modules()))
            for spelling in (name, adapters.plain_name(name))
        ]
        tests = self._tests.items()
        if unmatched := [entry for entry, matches in tests if not any(map(matches, names))]:
            warnings.warn(
                f"quantize_model found no layer for {', '.join(map(repr, unmatched))} in `ignore`: "
                "each entry must match a name from model.named_modules()",
                stacklevel=3,
            )


def _compile(entry: str) -> Callable[[str], Any]:
    if not isinstance(entry, str):
        raise TypeError(f"ignore must hold strings, got {describe(entry)}")
    if not entry.startswith("re:"):
        return lambda name: _has_run(name, entry)
    try:
        return re.compile(entry.removeprefix("re:")).fullmatch
    except re.error as error:
        raise ValueError(f"ignore holds {entry!r}, which is malformed: {error}") from None


def _has_run(name: str, parts: str) -> bool:
    return fnmatch.fnmatchcase(f".{name}.", f"*.{parts}.*")


def _heads(model: torch.nn.Module) -> set[str]:
    """The names of the output embeddings, and of other layers that share an embedding's weight."""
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


def pretrained_models(model: torch.nn.Module, prefix: str = "") -> dict[str, Any]:
    """The outermost transformers models, which may lie in a wrapper, by their layers' prefix."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return {}
    if isinstance(model, library.PreTrainedModel):
        return {prefix: model}
    found: dict[str, Any] = {}
    for name, child in model.named_children():
        found |= pretrained_models(child, f"{prefix}{name}.")
    return found


def choose(
    model: torch.nn.Module, ignore: Ignore, reads: dict[str, bool]
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """All names of each layer to convert, by its first, and why each other layer is left alone."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if name and is_layer(module)}
    rearranged: set[str] = set()
    pretrained = pretrained_models(model)
    for prefix, inner in pretrained.items():
        from hybrid_fp4.models.naming import converted_on_saving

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
        elif obstacle := _obstacle(model, name, reads.get(plain_name, False)):
            skipped[name] = obstacle
        elif name in rearranged:
            skipped[name] = "transformers rearranges or renames its weight on saving"
        elif name.startswith(tuple(pretrained)) and _is_router(model, plain_name):
            skipped[name] = "it is a router, which serving engines expect unquantized"
        elif name in in_fp32:
            skipped[name] = "the model keeps it in fp32"
        else:
            _check_weights(name, module)
            names_of.setdefault(id(module), []).append(name)
    advice = "Convert a model of floats, or add the layer to `ignore` if you will not save."
    for name, module in modules.items() if names_of else ():
        if name.startswith(tuple(pretrained)) and name not in ignore:
            foreign.refuse_unsavable(name, module, advice)
    return {names[0]: names for names in names_of.values()}, skipped


def _kept_in_fp32(
    modules: dict[str, torch.nn.Module], layers: dict[str, torch.nn.Module], reads: dict[str, bool]
) -> set[str]:
    """The layers whose results may not fit in fp16.

    Models of transformers and diffusers list them. They are spared in a bf16 model too, which may
    be cast or loaded in fp16 later. An unlisted fp32 layer among fp16 ones counts if its parent
    reads its weight, which is how a parent finds the type for the layer's input.
    """
    dtypes = {name: next(layer.parameters()).dtype for name, layer in layers.items()}
    has_fp16 = torch.float16 in dtypes.values()
    kept = {
        name
        for name, dtype in dtypes.items()
        if has_fp16 and dtype is torch.float32 and adapters.plain_name(name) in reads
    }
    for owner, module in modules.items():
        # peft's wrappers hand on the attributes of the model inside, whose own turn comes later.
        lists = [vars(module).get(key) or getattr(type(module), key, None) for key in _FP32_LISTS]
        entries = [
            entry
            for listed in lists
            for entry in ([listed] if isinstance(listed, str) else listed or ())
        ]
        prefix = owner and f"{owner}."
        for name in layers if entries else ():
            weight = adapters.plain_name(name).removeprefix(prefix) + ".weight"
            if name.startswith(prefix) and any(_has_run(weight, entry) for entry in entries):
                kept.add(name)
    return kept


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
    if any(map(adapters.needs_float_weight, adapters.wrappers_of(model, name))):
        return "its adapter reads the weight itself"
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
