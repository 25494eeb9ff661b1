"""Keeps what a checkpoint holds for other engines: draft layers, and an FP8 cache's scales.

The model does not use these tensors. It keeps a copy on the CPU, so that a save has them too.
"""

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from hybrid_fp4.checkpoint import nvfp4
from hybrid_fp4.checkpoint.names import DECODER_LAYERS, OTHER_MODALITY, layer_of
from hybrid_fp4.checkpoint.quant_config import CACHE_KEYS, Settings
from hybrid_fp4.checkpoint.reader import FP8, NVFP4, Checkpoint, Entry
from hybrid_fp4.checkpoint.write_config import W4A4, W4A16, Algorithms
from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, CODES, GLOBAL_SCALE, INPUT_SCALE

Value = TypeVar("Value")

ATTRIBUTE = "_nvfp4_extra_tensors"
_NUMBER_AT_LOAD = "_nvfp4_number_at_load"
_LAYER_NUMBER = re.compile(DECODER_LAYERS + r"(?P<number>\d+)(?=\.)")
_FP8_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}


@dataclass(eq=False, repr=False)
class ExtraTensors:
    tensors: dict[str, torch.Tensor]
    """The tensors by their keys, with NVFP4 layers converted to ModelOpt's conventions."""
    algorithms: Algorithms
    """The algorithm of each layer among `tensors`."""
    settings: dict[str, Any]
    """What the checkpoint's config says about the cache and about FP8 blocks."""
    ignore: list[str]
    """The checkpoint's ignore list. Engines rename draft layers, and match them by its patterns."""
    folder: Path
    """Where the checkpoint was read from."""
    left_out: list[str]
    """The keys of a tower or a head that the model's class lacks. Those tensors are not kept."""
    layer_count: int = 0
    """The number of decoder layers at load time."""
    use_mtp: bool = False
    """Whether the generation config asked for the draft layers."""

    def attach_to(self, model: Any) -> None:
        layers = _decoder_layers(model)
        self.layer_count = len(layers)
        for number, layer in enumerate(layers):
            setattr(layer, _NUMBER_AT_LOAD, number)
        # MiniMax's config asks for draft layers, which the model lacks, and `generate` would stop.
        if getattr(getattr(model, "generation_config", None), "use_mtp", False):
            self.use_mtp, model.generation_config.use_mtp = True, False
        setattr(model, ATTRIBUTE, self)

    def renumbered(self, model: Any, by_name: Mapping[str, Value]) -> dict[str, Value]:
        """Renames keys to follow decoder layers that were deleted, moved or repeated since."""
        origins = [getattr(layer, _NUMBER_AT_LOAD, None) for layer in _decoder_layers(model)]
        result = {}
        for name, value in by_name.items():
            match = None if OTHER_MODALITY.search(name) else _LAYER_NUMBER.search(name)
            if match is None:
                result[name] = value
                continue
            old = int(match["number"])
            numbers = [new for new, origin in enumerate(origins) if origin == old]
            if old >= self.layer_count:  # Draft layers are numbered after the real ones.
                numbers = [old - self.layer_count + len(origins)]
            for number in numbers:
                result[f"{name[: match.start('number')]}{number}{name[match.end() :]}"] = value
        return result

    def ignore_patterns(self, drafts: Collection[str], algorithms: Algorithms) -> list[str]:
        """The checkpoint's patterns that still match a draft layer, and no quantized layer."""
        quantized = [name for name, algorithm in algorithms.items() if algorithm]
        return [
            pattern
            for pattern in self.ignore
            if "*" in pattern
            and fnmatch.filter(drafts, pattern)
            and not fnmatch.filter(quantized, pattern)
        ]


def read(
    checkpoint: Checkpoint, entries: Sequence[Entry], left_out: list[str], settings: Settings
) -> ExtraTensors:
    """Copies these entries, since the files may be overwritten or deleted before a save."""
    tensors: dict[str, torch.Tensor] = {}
    algorithms: Algorithms = {}
    for entry in entries:
        tensors |= _as_modelopt(checkpoint, entry)
        if CODES not in entry.keys:  # An unused input scale of one of the model's layers.
            continue
        matrix = re.sub(r"\.weight(_packed)?$", "", entry.key)
        is_matrix = matrix != entry.key or layer_of(matrix) != matrix
        if is_matrix and len(checkpoint.shards.shape_of(entry.key)) > 1:
            layer = layer_of(matrix)
            if algorithms.get(layer) != W4A16:
                algorithms[layer] = _algorithm(checkpoint, entry, matrix, settings)
    kept_settings = _cache_settings(settings)
    if checkpoint.scheme.fp8_block and any(entry.kind == FP8 for entry in entries):
        kept_settings["weight_block_size"] = list(checkpoint.scheme.fp8_block)
    ignore = settings.get("ignore") or settings.get("exclude_modules") or ()
    patterns = [pattern for pattern in ignore if isinstance(pattern, str)]
    folder = checkpoint.shards.paths[0].parent.resolve()
    return ExtraTensors(tensors, algorithms, kept_settings, patterns, folder, left_out)


def _as_modelopt(checkpoint: Checkpoint, entry: Entry) -> dict[str, torch.Tensor]:
    shards, scheme, tensors = checkpoint.shards, checkpoint.scheme, {}
    for part, key in entry.keys.items():
        if key not in shards:
            continue
        tensor = shards.read(key).clone()
        if entry.kind == NVFP4 and key.endswith(scheme.names[part]):
            key = key.removesuffix(scheme.names[part]) + part
            if scheme.divides and part in (GLOBAL_SCALE, INPUT_SCALE):
                tensor = nvfp4.inverted(part, tensor).squeeze()
        tensors[key] = tensor
    return tensors


def _algorithm(checkpoint: Checkpoint, entry: Entry, matrix: str, settings: Settings) -> str | None:
    if entry.kind == NVFP4:
        return W4A4 if checkpoint.has_input_scale(entry) else W4A16
    if entry.kind != FP8:
        return None
    if not checkpoint.scheme.divides:  # A ModelOpt config names the algorithm itself.
        listed = settings.get("quantized_layers") or {}
        return (listed.get(matrix) or listed.get(layer_of(matrix)) or {}).get("quant_algo")
    if (scale := entry.keys[BLOCK_SCALES]) not in checkpoint.shards:
        return None
    count = torch.Size(checkpoint.shards.shape_of(scale)).numel()
    rows = checkpoint.shards.shape_of(entry.keys[CODES])[0]
    return {rows: "FP8_PER_CHANNEL_PER_TOKEN", 1: "FP8"}.get(count, "FP8_PB_WO")


def _cache_settings(settings: Settings) -> dict[str, Any]:
    """config.json and hf_quant_config.json each have their own way to name an FP8 cache."""
    cache = {key: settings[key] for key in CACHE_KEYS if settings.get(key)}
    scheme = cache.get("kv_cache_scheme")
    if isinstance(scheme, Mapping) and (scheme.get("num_bits"), scheme.get("type")) == (8, "float"):
        cache.setdefault("kv_cache_quant_algo", "FP8")
    if str(cache.get("kv_cache_quant_algo")).upper() == "FP8":
        cache.setdefault("kv_cache_scheme", dict(_FP8_CACHE))
    return cache


def _decoder_layers(model: torch.nn.Module) -> Sequence[torch.nn.Module]:
    for name, module in model.named_modules():
        is_text = not OTHER_MODALITY.search(name)
        if is_text and re.search(DECODER_LAYERS + "$", f"{name}."):
            return list(module.children())
    return []
