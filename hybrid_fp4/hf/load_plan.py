"""Finds, from the files' headers alone, which entries of a checkpoint make each module."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hybrid_fp4.checkpoint.reader import FP4_KINDS, FP8, NVFP4, PLAIN, Checkpoint, Entry
from hybrid_fp4.hf import experts, key_checks, renaming
from hybrid_fp4.hf.experts import Layout
from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, CODES, INPUT_SCALE
from hybrid_fp4.replace.layers import is_linear

Parts = dict[tuple[int, str] | None, Entry]
"""The entries that make one target, by `renaming.Destination.part`."""


class PlannedLayer(NamedTuple):
    """A module whose weights we load, since transformers cannot."""

    entries: dict[str, list[Entry]]
    """For each parameter, the entries whose rows it joins. If `is_unfused`: for each projection,
    the entry of each expert."""
    layout: Layout | None = None
    """None unless the module holds experts."""
    is_unfused: bool = False
    """Whether the checkpoint stores each expert on its own, and not whole stacks."""

    @property
    def parameters(self) -> list[str]:
        return list(self.layout.parameters if self.layout else self.entries)

    @property
    def kind(self) -> str:
        """MXFP4 counts as NVFP4, which it becomes."""
        kinds = {NVFP4 if entry.kind in FP4_KINDS else entry.kind for entry in self.every_entry()}
        return next(kind for kind in (NVFP4, FP8, PLAIN) if kind in kinds)

    def every_entry(self) -> Iterator[Entry]:
        return (entry for entries in self.entries.values() for entry in entries)


class Plan(NamedTuple):
    layers: dict[str, PlannedLayer]
    extras: list[Entry]
    """What the model does not use, and keeps only to save it again."""
    left_out: list[str]
    """The keys of a tower or a head that the model's class lacks."""


def plan(model: Any, checkpoint: Checkpoint, user_chose_class: bool) -> Plan:
    """Plans the quantized layers, and checks that the other tensors are exactly the model's."""
    layouts = {
        name: layout
        for name, module in model.named_modules()
        if (layout := experts.layout_of(module))
    }
    destinations = renaming.destinations_of(checkpoint.entries, model, layouts)
    sources = _sources_by_target(checkpoint, destinations, layouts)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    layers: dict[str, PlannedLayer] = {}
    present, used = set(sources), set()
    for name, layout in layouts.items():
        module = model.get_submodule(name)
        if name in sources:
            layers[name] = _unfused_experts(checkpoint, module, layout, sources[name])
        elif fused := _fused_experts(name, layout, sources):
            layers[name] = fused
        else:
            continue
        present |= {f"{name}.{parameter}" for parameter in layout.parameters}
        used |= {entry.key for entry in layers[name].every_entry()}
        for target in (name, *(f"{name}.{parameter}" for parameter in layout.parameters)):
            sources.pop(target, None)
    for name, parts in sources.items():
        entries = [parts[part] for part in sorted(parts, key=lambda part: part or (0, ""))]
        used |= {entry.key for entry in entries}
        if any(entry.kind != PLAIN for entry in entries):
            owner, _, parameter = name.rpartition(".")
            _check_quantized(checkpoint, model, name, entries)
            layers.setdefault(owner, PlannedLayer({})).entries[parameter] = entries
        elif None in parts and not destinations[parts[None].key].is_converted:
            checkpoint.require_shape(parts[None], shapes[name])
    key_checks.refuse_missing(model, present, layers)
    unused = [entry.key for entry in checkpoint.entries.values() if entry.key not in used]
    left_out = key_checks.refuse_unused(model, unused, user_chose_class)
    for layer in (layer for layer in layers.values() if layer.kind == NVFP4):
        for entry in layer.every_entry():
            if entry.kind not in FP4_KINDS:
                raise entry.refusal("it is one of a layer's experts, whose others are NVFP4")
    return Plan(layers, _extras(checkpoint, layers, used | set(left_out)), left_out)


def _extras(
    checkpoint: Checkpoint, layers: dict[str, PlannedLayer], taken: set[str]
) -> list[Entry]:
    """An FP8 layer's input scale is left out: engines refuse one beside a 16-bit weight."""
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
    unused = [entry for entry in checkpoint.entries.values() if entry.key not in taken]
    return unused + unread_scales


def _sources_by_target(
    checkpoint: Checkpoint,
    destinations: dict[str, renaming.Destination],
    layouts: dict[str, Layout],
) -> dict[str, Parts]:
    sources: dict[str, Parts] = {}
    for key, destination in destinations.items():
        entry = checkpoint.entries[key]
        checkpoint.require_whole(entry)
        if destination.is_converted and entry.kind != PLAIN:
            # The one conversion that we can follow transposes a fused stack of NVFP4 experts,
            # whose shapes show which way it is stored.
            owner = destination.targets[0].rpartition(".")[0]
            if owner not in layouts or entry.kind not in FP4_KINDS:
                raise entry.refusal(
                    f"no NVFP4 layer matches what transformers makes of it, {owner}"
                )
        for target in destination.targets:
            parts = sources.setdefault(target, {})
            # A converter may make one target from any number of tensors.
            part = (len(parts), "") if destination.is_converted and parts else destination.part
            if (first := parts.setdefault(part, entry)) is not entry:
                raise ValueError(
                    f"the checkpoint holds {target} twice, as {first.key} and {entry.key}"
                )
    return sources


def _unfused_experts(
    checkpoint: Checkpoint, module: Any, layout: Layout, parts: Parts
) -> PlannedLayer:
    entries: dict[str, list[Entry]] = {}
    for projection, stack in layout.stacks_of(module).items():
        entries[projection] = []
        for index in range(len(stack)):
            if (entry := parts.get((index, projection))) is None:
                container = next(iter(parts.values())).key.rsplit(".", 3)[0]
                raise ValueError(f"the checkpoint lacks {container}.{index}.{projection}.weight")
            if entry.kind not in FP4_KINDS:
                checkpoint.require_shape(entry, stack.shape[1:])
            entries[projection].append(entry)
    return PlannedLayer(entries, layout, is_unfused=True)


def _fused_experts(name: str, layout: Layout, sources: dict[str, Parts]) -> PlannedLayer | None:
    found = {key: list(sources.get(f"{name}.{key}", {}).values()) for key in layout.parameters}
    if not any(entry.kind in FP4_KINDS for entries in found.values() for entry in entries):
        return None
    for parameter, entries in found.items():
        if not entries:
            raise ValueError(f"the checkpoint lacks {name}.{parameter}")
    return PlannedLayer(found, layout)


def _check_quantized(checkpoint: Checkpoint, model: Any, name: str, entries: list[Entry]) -> None:
    owner, _, parameter = name.rpartition(".")
    module = model.get_submodule(owner)
    if packed := next((entry for entry in entries if entry.kind in FP4_KINDS), None):
        if not is_linear(module) or parameter != "weight":
            raise packed.refusal(f"no NVFP4 layer matches {type(module).__name__}")
        if len(entries) > 1:
            raise packed.refusal(f"transformers joins it with others into {name}")
        return
    if (layout := experts.layout_of(module)) and layout.transposed:
        for entry in entries:
            # Scales for the rows of a transposed matrix run along K, but an exporter may have
            # meant N. If the matrices are square, no shape tells which.
            shape = checkpoint.shards.shape_of(entry.keys[BLOCK_SCALES])
            if len(shape) == 2 and shape[1] > 1:
                raise entry.refusal(f"its scales, {shape}, may run along either side")
    rows, *rest = getattr(module, parameter).shape
    for entry in entries:
        # The last entry must have exactly the rows that remain.
        height = rows if entry is entries[-1] else checkpoint.shards.shape_of(entry.key)[0]
        checkpoint.require_shape(entry, (height, *rest))
        rows -= height
