"""Loads the quantized weights of a model, after transformers has loaded all the others."""

import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm
from transformers.utils import logging

from hybrid_fp4.checkpoint import nvfp4, w4a4
from hybrid_fp4.checkpoint.reader import FP8, NVFP4, Checkpoint, Entry
from hybrid_fp4.core.formats import NVFP4_BYTES
from hybrid_fp4.hf import experts, private
from hybrid_fp4.hf.load_plan import PlannedLayer
from hybrid_fp4.nn.state_dict.modelopt import INPUT_SCALE, StoredMatrix
from hybrid_fp4.replace import install, readable, weight_reads
from hybrid_fp4.replace.layers import weight_matrix

_RESERVED = "nvfp4_reserved"


class WeightLoader:
    """Hides the weights of `layers` from transformers, and loads them afterwards.

    Each weight becomes a plain attribute on the meta device, which transformers neither loads nor
    initializes. A buffer of the weight's final size is registered in its place. So `device_map`
    counts the right bytes, and the buffer ends up on the layer's device.
    """

    def __init__(
        self,
        model: Any,
        checkpoint: Checkpoint,
        layers: dict[str, PlannedLayer],
        activations: str,
        allow_fp8: bool,
        dtype: torch.dtype,
    ) -> None:
        self._model, self._checkpoint, self._layers = model, checkpoint, layers
        self._activations, self._allow_fp8 = activations, allow_fp8
        self._read_weights = weight_reads.find(model)
        patterns = [pattern.replace("*", ".*") for pattern in private.fp32_globs(model, dtype)]
        self._in_fp32 = {
            name
            for name, layer in layers.items()
            for parameter in layer.parameters
            if any(re.search(pattern, f"{name}.{parameter}") for pattern in patterns)
        }
        self._w4a4 = {name for name, layer in layers.items() if self._can_run_w4a4(layer)}
        w4a4.refuse_weight_only(activations, bool(self._w4a4))
        for name, layer in layers.items():
            self._withhold(name, layer)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def load(self, device: torch.device | None) -> None:
        """With no `device`, each layer goes where `device_map` has put it."""
        # With a quantizer, transformers does not check the shapes of the tensors that it joins.
        for name, tensor in self._model.state_dict().items():
            if tensor.shape != (shape := self._shapes[name]):
                raise ValueError(f"{name} must be {list(shape)}, got {list(tensor.shape)}")
        added_bytes = []
        for name, layer in logging.tqdm(self._layers.items(), "Loading NVFP4", unit=" layers"):
            module = self._model.get_submodule(name)
            own_device = device or getattr(module, _RESERVED).device
            delattr(module, _RESERVED)
            if layer.kind == NVFP4:
                install.replace(self._model, name, self._nvfp4_layer(name, module, own_device))
            else:
                self._load_floats(module, layer, own_device)
            if layer.kind == FP8:
                added_bytes.append(self._bytes_added_by_dequantizing(module, layer))
        if added_bytes:
            warnings.warn(
                f"hybrid_fp4 dequantized {len(added_bytes)} FP8 layers, which now take "
                f"{tqdm.format_sizeof(sum(added_bytes), 'B')} more than in the checkpoint; "
                "model.nvfp4_skipped names them",
                stacklevel=2,
            )

    def _can_run_w4a4(self, layer: PlannedLayer) -> bool:
        if any(entry.kind != NVFP4 for entry in layer.every_entry()):
            return False
        keys = (entry.keys[INPUT_SCALE] for entry in layer.every_entry())
        input_scales = {key: key in self._checkpoint.shards for key in keys}
        return w4a4.is_possible(self._checkpoint.scheme, input_scales, self._activations)

    def _withhold(self, name: str, layer: PlannedLayer) -> None:
        module, size = self._model.get_submodule(name), 0.0
        for parameter in layer.parameters:
            like = getattr(module, parameter).detach()
            like = like.float() if name in self._in_fp32 else like
            delattr(module, parameter)
            setattr(module, parameter, like)
            size += like.numel() * (NVFP4_BYTES if layer.kind == NVFP4 else like.element_size())
        reserved = torch.empty(math.ceil(size), dtype=torch.uint8, device="meta")
        module.register_buffer(_RESERVED, reserved, persistent=False)

    def _nvfp4_layer(self, name: str, module: Any, device: torch.device) -> torch.nn.Module:
        layer = self._layers[name]
        options: dict[str, Any] = {
            "activations": w4a4.choose_activations(self._activations, name in self._w4a4, device),
            "allow_fp8": self._allow_fp8,
        }
        if layer.layout is None:
            matrices = self._read(layer.entries["weight"], weight_matrix(module).shape)
            weight, options["input_scale"] = nvfp4.join(matrices, stacked=False)
            is_read = name in self._read_weights
            built: Any = readable.linear_for(
                module, weight, is_read, in_fp32=name in self._in_fp32, **options
            )
        else:
            weights, input_scales = {}, {}
            for projection, matrices in self._read_experts(module, layer, layer.layout).items():
                weights[projection], input_scales[projection] = nvfp4.join(matrices, stacked=True)
            options["is_fused"] = not layer.is_unfused
            built = experts.build(module, layer.layout, weights, input_scales, **options)
        # A save reads this, so that a model that was loaded as W4A16 can still run W4A4 later.
        built.may_run_w4a4 = name in self._w4a4
        # A layer copies its weights, so it is built on the CPU, where memory is less scarce.
        return built.to(device)

    def _read_experts(
        self, module: Any, layer: PlannedLayer, layout: experts.Layout
    ) -> dict[str, list[StoredMatrix]]:
        if layer.is_unfused:
            stacks = layout.stacks_of(module).items()
            return {name: self._read(layer.entries[name], like.shape[1:]) for name, like in stacks}
        found: dict[str, Any] = {}
        for parameter, entries in layer.entries.items():
            for matrix in self._read(entries, layout.stack_of(module, parameter).shape):
                by_row = {
                    part: layout.split(parameter, tensor, 0)
                    for part, tensor in matrix.items()
                    if tensor.numel() > 1
                }
                for name in layout.parameters[parameter]:
                    own = {part: views[name] for part, views in by_row.items()}
                    found.setdefault(name, []).append({**matrix, **own})
        return found

    def _read(self, entries: list[Entry], shape: Sequence[int]) -> list[StoredMatrix]:
        return [matrix for entry in entries for matrix in self._checkpoint.read_nvfp4(entry, shape)]

    def _load_floats(self, module: Any, layer: PlannedLayer, device: torch.device) -> None:
        for name in layer.parameters:
            weight = torch.empty_like(getattr(module, name), device=device)
            setattr(module, name, torch.nn.Parameter(weight, requires_grad=False))
        for name, entries in layer.entries.items():
            if layer.layout:
                views = layer.layout.stacks_of(module)[name].unbind()
            else:
                heights = [self._checkpoint.shards.shape_of(entry.key)[0] for entry in entries]
                views = getattr(module, name).detach().split(heights)
            for view, entry in zip(views, entries, strict=True):
                self._checkpoint.read_into(view, entry)

    def _bytes_added_by_dequantizing(self, module: Any, layer: PlannedLayer) -> int:
        shards = self._checkpoint.shards
        keys = (key for entry in layer.every_entry() for key in entry.keys.values())
        held = sum(getattr(module, name).nbytes for name in layer.parameters)
        return held - sum(shards.read(key).nbytes for key in keys)
