"""Loads the quantized weights of a model, after transformers has loaded all the others."""

import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm
from transformers.utils import logging

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.formats import NVFP4_BYTES
from hybrid_fp4.core.target import target_of
from hybrid_fp4.models import experts, placement, weight_reads
from hybrid_fp4.models.checkpoint import FP8, NVFP4, Checkpoint, Entry
from hybrid_fp4.models.planning import Layer
from hybrid_fp4.nn import stored
from hybrid_fp4.nn.stored import BLOCK_SCALES, CODES, INPUT_SCALE, StoredMatrix

_RESERVED = "nvfp4_reserved"


class Filler:
    """Withholds the weights of `layers` from transformers, and later fills them in.

    Each becomes a plain attribute on the meta device, and a buffer of its final size takes its
    place. So `device_map` counts the right bytes, and the buffer lands where the layer belongs.
    """

    def __init__(
        self,
        model: Any,
        checkpoint: Checkpoint,
        layers: dict[str, Layer],
        activations: str,
        allow_fp8: bool,
        dtype: torch.dtype,
    ) -> None:
        self._model, self._checkpoint, self._layers = model, checkpoint, layers
        self._activations, self._allow_fp8 = activations, allow_fp8
        self._read_weights = weight_reads.find(model)
        patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
        self._in_fp32 = {
            name
            for name, layer in layers.items()
            for parameter in layer.parameters
            if any(re.search(pattern, f"{name}.{parameter}") for pattern in patterns)
        }
        self._w4a4 = {name for name, layer in layers.items() if self._can_run_w4a4(layer)}
        if activations == "fp4" and not self._w4a4:
            raise UnsupportedError(
                "activations='fp4' needs input scales, and the checkpoint is weight-only; "
                "use 'auto' or '16bit'"
            )
        for name, layer in layers.items():
            self._withhold(name, layer)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def fill(self, device: torch.device | None) -> None:
        """Without `device`, each layer goes where `device_map` has put it."""
        # Under a quantizer, transformers does not check the tensors that it has put together.
        for name, tensor in self._model.state_dict().items():
            if tensor.shape != (shape := self._shapes[name]):
                raise ValueError(f"{name} must be {list(shape)}, got {list(tensor.shape)}")
        added_bytes = []
        for name, layer in logging.tqdm(self._layers.items(), "Loading NVFP4", unit=" layers"):
            module = self._model.get_submodule(name)
            own_device = device or getattr(module, _RESERVED).device
            delattr(module, _RESERVED)
            if layer.kind == NVFP4:
                placement.replace(self._model, name, self._nvfp4_layer(name, module, own_device))
            else:
                self._fill_floats(module, layer, own_device)
            if layer.kind == FP8:
                added_bytes.append(self._bytes_added_by_dequantizing(module, layer))
        if added_bytes:
            warnings.warn(
                f"hybrid_fp4 dequantized {len(added_bytes)} FP8 layers, which now take "
                f"{tqdm.format_sizeof(sum(added_bytes), 'B')} more than in the checkpoint; "
                "model.nvfp4_skipped names them",
                stacklevel=2,
            )

    def _can_run_w4a4(self, layer: Layer) -> bool:
        if layer.kind != NVFP4:
            return False
        scheme, entries = self._checkpoint.scheme, list(layer.every_entry())
        lacking = [entry for entry in entries if not self._checkpoint.has_input_scale(entry)]
        if scheme.fits_input_scale(entries[0].key):
            return True
        if len(lacking) == len(entries):
            return False
        # "auto" refuses too, so that a checkpoint which loads on one GPU loads on all.
        if lacking and self._activations != "16bit":
            raise ValueError(
                f"the checkpoint lacks {lacking[0].keys[INPUT_SCALE]}, which W4A4 needs; "
                "use activations='16bit'"
            )
        return True

    def _withhold(self, name: str, layer: Layer) -> None:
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
        layer, mode = self._layers[name], self._activations
        if mode == "auto":
            mode = "fp4" if target_of(device).has_fp4_cores else "16bit"
        options: dict[str, Any] = {
            "activations": mode if name in self._w4a4 else "16bit",
            "allow_fp8": self._allow_fp8,
        }
        if layer.form is None:
            matrices = self._read(layer.entries["weight"], module.weight.shape)
            weight, options["input_scale"] = stored.join(matrices, stacked=False)
            is_read = name in self._read_weights
            built: Any = weight_reads.linear_for(
                module, weight, is_read, in_fp32=name in self._in_fp32, **options
            )
        else:
            weights, input_scales = {}, {}
            for projection, matrices in self._read_experts(module, layer, layer.form).items():
                weights[projection], input_scales[projection] = stored.join(matrices, stacked=True)
            options["is_fused"] = not layer.is_one_by_one
            built = experts.build(module, layer.form, weights, input_scales, **options)
        # Saving must not lose W4A4 only because this load ran in 16 bits.
        built.may_run_w4a4 = name in self._w4a4
        # A layer copies its weights, so it is built before they move to the scarcer memory.
        return built.to(device)

    def _read_experts(
        self, module: Any, layer: Layer, form: experts.Form
    ) -> dict[str, Sequence[StoredMatrix]]:
        if layer.is_one_by_one:
            stacks = form.stacks_of(module).items()
            return {name: self._read(layer.entries[name], like.shape[1:]) for name, like in stacks}
        found: dict[str, Any] = {}
        for parameter, entries in layer.entries.items():
            for matrix in self._read(entries, form.stack_of(module, parameter).shape):
                block_scales = form.split(parameter, matrix[BLOCK_SCALES], 0)
                for name, codes in form.split(parameter, matrix[CODES], 0).items():
                    own = {CODES: codes, BLOCK_SCALES: block_scales[name]}
                    found.setdefault(name, []).append({**matrix, **own})
        return found

    def _read(self, entries: list[Entry], shape: Sequence[int]) -> Sequence[StoredMatrix]:
        """An expert with no input scale takes the largest of the others', as engines do."""
        matrices = [one for entry in entries for one in self._checkpoint.read_nvfp4(entry, shape)]
        scales = [matrix[INPUT_SCALE] for matrix in matrices if INPUT_SCALE in matrix]
        default = {INPUT_SCALE: max(scales, key=float)} if scales else {}
        return [{**default, **matrix} for matrix in matrices]

    def _fill_floats(self, module: Any, layer: Layer, device: torch.device) -> None:
        for name in layer.parameters:
            weight = torch.empty_like(getattr(module, name), device=device)
            setattr(module, name, torch.nn.Parameter(weight, requires_grad=False))
        for name, entries in layer.entries.items():
            if layer.form:
                views = layer.form.stacks_of(module)[name].unbind()
            else:
                heights = [self._checkpoint.shards.shape_of(entry.key)[0] for entry in entries]
                views = getattr(module, name).detach().split(heights)
            for view, entry in zip(views, entries, strict=True):
                self._checkpoint.read_into(view, entry)

    def _bytes_added_by_dequantizing(self, module: Any, layer: Layer) -> int:
        shards = self._checkpoint.shards
        keys = (key for entry in layer.every_entry() for key in entry.keys.values())
        held = sum(getattr(module, name).nbytes for name in layer.parameters)
        return held - sum(shards.read(key).nbytes for key in keys)
