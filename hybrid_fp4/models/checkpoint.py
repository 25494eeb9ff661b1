"""A checkpoint's tensors under a model's names, with both exporters' conventions made one."""

import re
from collections.abc import Mapping, Sequence

import torch

from hybrid_fp4.core.errors import UnsupportedError, describe
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.models.files import Shards
from hybrid_fp4.models.scheme import Scheme
from hybrid_fp4.nn import stored

_FUSED_EXPERTS = re.compile(r"\.experts\.(gate_up|down)_proj")
_PLAIN_TYPES = ("BF16", "F16", "F32", "F64")
# The key-value cache stays in 16 bits and needs no scales. Rotary frequencies are computed.
_NEEDLESS = (r"\.[kv]_scale$", r"\.rotary_emb\.inv_freq$")


class Checkpoint:
    """Tensors are claimed first and read later, so that most faults show before any reading."""

    def __init__(self, shards: Shards, scheme: Scheme, keys: Mapping[str, str]) -> None:
        """`keys` leads from the model's names to those in `shards`."""
        self._shards, self._scheme, self._keys = shards, scheme, keys
        self._unclaimed = dict(self._keys)
        for key in filter(_FUSED_EXPERTS.search, shards):
            if (kind := shards.type_of(key)) not in _PLAIN_TYPES:
                raise _unsupported_type(key, kind)
        input_scale = "." + scheme.names[stored.INPUT_SCALE]
        self.has_input_scales = True in scheme.quantizes_inputs and any(
            name.endswith(input_scale) for name in self._keys
        )

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def is_quantized(self, layer: str) -> bool:
        weight = self._keys.get(f"{layer}.weight")
        kind = weight and self._shards.type_of(weight)
        if kind and kind not in (*_PLAIN_TYPES, "U8"):
            raise _unsupported_type(weight, kind)
        parts = (self._name(layer, part) for part in stored.PARTS[:-1])
        return kind == "U8" or any(name in self for name in parts if name != f"{layer}.weight")

    def claim_plain(self, name: str) -> None:
        self._claim(name)
        kind = self._shards.type_of(self._keys[name])
        if kind.startswith(("F8", "F4", "U8")):
            raise _unsupported_type(self._keys[name], kind)

    def claim_matrices(self, layers: Sequence[str]) -> Sequence[str]:
        """Returns the parts to read. Input scales are among them for all `layers` or for none."""
        input_scales = [self._name(layer, stored.INPUT_SCALE) for layer in layers]
        is_optional = False in self._scheme.quantizes_inputs
        wanted = self.has_input_scales and (not is_optional or any(n in self for n in input_scales))
        parts = stored.PARTS if wanted else stored.PARTS[:-1]
        for layer, input_scale in zip(layers, input_scales, strict=True):
            for part in parts:
                self._claim(self._name(layer, part))
            self._unclaimed.pop(input_scale, None)
        return parts

    def refuse_unclaimed(self, needless: Sequence[str]) -> None:
        pattern = re.compile("|".join((*_NEEDLESS, *needless)))
        if left := [key for key in self._unclaimed.values() if not pattern.search(key)]:
            more = f" and {len(left) - 3} more" * (len(left) > 3)
            raise UnsupportedError(
                f"hybrid_fp4 cannot apply the checkpoint's {', '.join(left[:3])}{more}, "
                "and the model would be wrong without"
            )

    def read_plain(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        tensor = self._shards.read(self._keys[name])
        if list(tensor.shape) != list(shape):
            raise ValueError(f"{self._keys[name]} must be {list(shape)}, got {describe(tensor)}")
        return tensor

    def read_matrices(
        self, layers: Sequence[str], parts: Sequence[str], shape: Sequence[int]
    ) -> tuple[NVFP4Tensor, torch.Tensor | None]:
        """The weight of this shape that the `layers` make up, and its input scales."""
        matrices = [
            {part: self._read_part(layer, part, *shape[-2:]) for part in parts} for layer in layers
        ]
        return stored.join(matrices, stacked=len(shape) == 3)

    def _read_part(self, layer: str, part: str, rows: int, k: int) -> torch.Tensor:
        key = self._keys[self._name(layer, part)]
        tensor = self._shards.read(key)
        is_global = part in (stored.GLOBAL_SCALE, stored.INPUT_SCALE)
        if is_global and self._scheme.divides and tensor.is_floating_point():
            tensor = 1 / tensor.float()
            if part == stored.INPUT_SCALE:
                tensor = tensor.masked_fill(tensor.isposinf(), 0)  # Never calibrated.
            key = f"1 / {key}"
        try:
            stored.check_part(part, key, tensor, rows, k)
        except TypeError as error:
            raise ValueError(str(error)) from None
        return tensor

    def _name(self, layer: str, part: str) -> str:
        return f"{layer}.{self._scheme.names[part]}"

    def _claim(self, name: str) -> None:
        if name not in self:
            layer, _, part = name.rpartition(".")
            holders = {own.rpartition(".")[0]: key for own, key in self._keys.items()}
            stored_as = holders.get(layer, name).rpartition(".")[0]
            raise ValueError(f"the checkpoint lacks {stored_as}.{part}")
        self._unclaimed.pop(name, None)


def _unsupported_type(key: str | None, kind: str) -> UnsupportedError:
    kind = f"FP8 ({kind})" if kind.startswith("F8") else kind
    return UnsupportedError(
        f"the checkpoint's {key} is {kind}. hybrid_fp4 runs NVFP4 in linear layers and in experts "
        "that are stored one by one, not fused, and everything else in 16 or 32 bits"
    )
