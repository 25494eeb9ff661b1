"""Which of a checkpoint's tensors make each module, found from the headers alone."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hybrid_fp4.models import claims, experts, naming
from hybrid_fp4.models.checkpoint import FP8, NVFP4, PLAIN, Checkpoint, Entry
from hybrid_fp4.models.experts import Form
from hybrid_fp4.nn.stored import BLOCK_SCALES, CODES, INPUT_SCALE

Parts = dict[tuple[int, str] | None, Entry]
"""The entries that make one target, by `naming.Place.part`."""


class Layer(NamedTuple):
    """A module with weights that transformers cannot load."""

    entries: dict[str, list[Entry]]
    """By parameter, its runs of rows. For experts stored one by one: by projection, each expert."""
    form: Form | None = None
    is_one_by_one: bool = False

    @property
    def parameters(self) -> list[str]:
        return list(self.form.parameters if self.form else self.entries)

    @property
    def kind(self) -> str:
        kinds = {entry.kind for entry in self.every_entry()}
        return next(kind for kind in (NVFP4, FP8, PLAIN) if kind in kinds)

    def every_entry(self) -> Iterator[Entry]:
        return (entry for several in self.entries.values() for entry in several)


class Plan(NamedTuple):
    layers: dict[str, Layer]
    passed_over: list[Entry]
    """What the model has no use for, and a save must hold all the same."""
    left_out: list[str]
    """The keys of a tower or a head that the model's class lacks."""


def plan(model: Any, checkpoint: Checkpoint, may_be_a_part: bool) -> Plan:
    """Also refuses a checkpoint whose other tensors are not exactly those of the model."""
    forms = {name: form for name, one in model.named_modules() if (form := experts.form_of(one))}
    places = naming.places_of(checkpoint.entries, model, forms)
    sources = _sources_by_target(checkpoint, places, forms)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    layers: dict[str, Layer] = {}
    present, used = set(sources), set()
    for name, form in forms.items():
        module = model.get_submodule(name)
        if name in sources:
            layers[name] = _experts_one_by_one(checkpoint, module, form, sources[name])
        elif fused := _fused_experts(name, form, sources):
            layers[name] = fused
        else:
            continue
        present |= {f"{name}.{parameter}" for parameter in form.parameters}
        used |= {entry.key for entry in layers[name].every_entry()}
        for target in (name, *(f"{name}.{parameter}" for parameter in form.parameters)):
            sources.pop(target, None)
    for name, parts in sources.items():
        entries = [parts[part] for part in sorted(parts, key=lambda part: part or (0, ""))]
        used |= {entry.key for entry in entries}
        if any(entry.kind != PLAIN for entry in entries):
            owner, _, parameter = name.rpartition(".")
            _check_quantized(checkpoint, model, name, entries)
            layers.setdefault(owner, Layer({})).entries[parameter] = entries
        elif None in parts and not places[parts[None].key].is_converted:
            checkpoint.require_shape(parts[None], shapes[name])
    claims.refuse_missing(model, present, layers)
    unused = [entry.key for entry in checkpoint.entries.values() if entry.key not in used]
    left_out = claims.refuse_unused(model, unused, may_be_a_part)
    for layer in layers.values():
        _check_kinds(layer)
    return Plan(layers, _passed_over(checkpoint, layers, used | set(left_out)), left_out)


def _passed_over(checkpoint: Checkpoint, layers: dict[str, Layer], taken: set[str]) -> list[Entry]:
    """An FP8 layer is saved in 16 bits, and an engine would refuse an input scale beside that."""
    entries = [entry for layer in layers.values() for entry in layer.every_entry()]
    for entry in entries:
        if entry.kind == FP8:
            start = entry.key.removesuffix(CODES) if entry.key.endswith(CODES) else f"{entry.key}_"
            taken.add(start + INPUT_SCALE)
    unread_scales = [
        Entry(NVFP4, {INPUT_SCALE: entry.keys[INPUT_SCALE]})
        for entry in entries
        if entry.kind == NVFP4 and not checkpoint.has_input_scale(entry)
    ]
    return [
        entry for entry in checkpoint.entries.values() if entry.key not in taken
    ] + unread_scales


def _sources_by_target(
    checkpoint: Checkpoint, places: dict[str, naming.Place], forms: dict[str, Form]
) -> dict[str, Parts]:
    sources: dict[str, Parts] = {}
    for key, place in places.items():
        entry = checkpoint.entries[key]
        checkpoint.require_whole(entry)
        if place.is_converted and entry.kind != PLAIN:
            # At most a fused stack is transposed, and the shapes of NVFP4 show which way it lies.
            owner = place.targets[0].rpartition(".")[0]
            if owner not in forms or entry.kind != NVFP4:
                raise entry.refusal(
                    f"no NVFP4 layer matches what transformers makes of it, {owner}"
                )
        for target in place.targets:
            parts = sources.setdefault(target, {})
            # Where transformers converts, any number of tensors may make one target.
            part = (len(parts), "") if place.is_converted and parts else place.part
            if (first := parts.setdefault(part, entry)) is not entry:
                raise ValueError(
                    f"the checkpoint holds {target} twice, as {first.key} and {entry.key}"
                )
    return sources


def _experts_one_by_one(checkpoint: Checkpoint, module: Any, form: Form, parts: Parts) -> Layer:
    entries: dict[str, list[Entry]] = {}
    for projection, stack in form.stacks_of(module).items():
        entries[projection] = []
        for index in range(len(stack)):
            if (entry := parts.get((index, projection))) is None:
                container = next(iter(parts.values())).key.rsplit(".", 3)[0]
                raise ValueError(f"the checkpoint lacks {container}.{index}.{projection}.weight")
            if entry.kind != NVFP4:
                checkpoint.require_shape(entry, stack.shape[1:])
            entries[projection].append(entry)
    return Layer(entries, form, is_one_by_one=True)


def _fused_experts(name: str, form: Form, sources: dict[str, Parts]) -> Layer | None:
    found = {one: list(sources.get(f"{name}.{one}", {}).values()) for one in form.parameters}
    if not any(entry.kind == NVFP4 for entries in found.values() for entry in entries):
        return None
    for parameter, entries in found.items():
        if not entries:
            raise ValueError(f"the checkpoint lacks {name}.{parameter}")
    return Layer(found, form)


def _check_quantized(checkpoint: Checkpoint, model: Any, name: str, entries: list[Entry]) -> None:
    owner, _, parameter = name.rpartition(".")
    module = model.get_submodule(owner)
    if entry := next((one for one in entries if one.kind == NVFP4), None):
        if type(module) is not torch.nn.Linear or parameter != "weight":
            raise entry.refusal(f"no NVFP4 layer matches {type(module).__name__}")
        if len(entries) > 1:
            raise entry.refusal(f"transformers joins it with others into {name}")
        return
    if (form := experts.form_of(module)) and form.transposed:
        for entry in entries:
            # One scale for each row of a transposed matrix would run along K. An exporter may mean
            # N, and no shape tells the two apart if the matrices are square.
            shape = checkpoint.shards.shape_of(entry.keys[BLOCK_SCALES])
            if len(shape) == 2 and shape[1] > 1:
                raise entry.refusal(f"its scales, {shape}, may run along either side")
    rows, *rest = getattr(module, parameter).shape
    for entry in entries:
        # The last run of rows must complete the weight.
        height = rows if entry is entries[-1] else checkpoint.shards.shape_of(entry.key)[0]
        checkpoint.require_shape(entry, (height, *rest))
        rows -= height


def _check_kinds(layer: Layer) -> None:
    for entry in layer.every_entry() if layer.kind == NVFP4 else ():
        if entry.kind != NVFP4:
            raise entry.refusal("it is one of a layer's experts, whose others are NVFP4")
