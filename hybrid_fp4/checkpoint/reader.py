"""Groups a checkpoint's tensors into entries, and reads them."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from hybrid_fp4.checkpoint import fp8, mxfp4, nvfp4
from hybrid_fp4.checkpoint.files import Shards
from hybrid_fp4.checkpoint.quant_config import Scheme
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, CODES, INPUT_SCALE, PARTS, StoredMatrix

PLAIN, FP8, NVFP4, MXFP4 = "unquantized", "FP8", "NVFP4", "MXFP4"
FP4_KINDS = (NVFP4, MXFP4)
"""The kinds of entry that become NVFP4 layers."""

_FUSED_EXPERTS = re.compile(r"\.experts\.(gate_up|up|down)_proj$")
_MXFP4_EXPERTS = re.compile(_FUSED_EXPERTS.pattern.removesuffix("$") + "_blocks$")
_PLAIN_TYPES = ("BF16", "F16", "F32", "F64")
# The names that an FP8 weight's scale may have. All three multiply, even the one called inverse.
_FP8_SCALES = ("weight_scale", "weight_scale_inv", "scale")


class Entry(NamedTuple):
    """An unquantized tensor, or a quantized weight with its scales."""

    kind: str
    """`PLAIN`, `FP8`, `NVFP4`, `MXFP4`, or the type of a weight that is none of those."""
    keys: Mapping[str, str]
    """The key of each of its `modelopt.PARTS`. The files may lack some of these keys."""

    @property
    def key(self) -> str:
        return self.keys[CODES]

    def refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"the checkpoint's {self.key} is {self.kind}, and {reason}")


class Checkpoint:
    def __init__(self, shards: Shards, scheme: Scheme) -> None:
        self.shards, self.scheme = shards, scheme
        self.entries: dict[str, Entry] = {}
        """Each entry, by the key that it would have in an unquantized checkpoint."""
        packed = "." + scheme.names[CODES]
        for key in shards:
            if key.endswith((".weight", packed)):
                prefix = key.rpartition(".")[0] + "."
                self._add_if_quantized(prefix + "weight", key, prefix)
            elif _FUSED_EXPERTS.search(key):
                self._add_if_quantized(key, key, f"{key}_")
            elif scheme.has_mxfp4 and _MXFP4_EXPERTS.search(key):
                name = key.removesuffix("_blocks")
                self.entries[name] = Entry(MXFP4, {CODES: key, BLOCK_SCALES: f"{name}_scales"})
        taken = {key for entry in self.entries.values() for key in entry.keys.values()}
        for key in (key for key in shards if key not in taken):
            if key in self.entries:
                raise ValueError(f"the checkpoint holds both {key} and {self.entries[key].key}")
            self.entries[key] = Entry(PLAIN, {CODES: key})

    def _add_if_quantized(self, name: str, key: str, prefix: str) -> None:
        kind, keys = self.shards.type_of(key), {CODES: key}
        if kind in _PLAIN_TYPES:
            return
        nvfp4_scales = {part: prefix + self.scheme.names[part] for part in PARTS[1:]}
        if scale := self._mxfp4_scale(key, prefix):
            kind, keys[BLOCK_SCALES] = MXFP4, scale
        elif kind == "U8" and any(map(self.shards.__contains__, nvfp4_scales.values())):
            kind, keys = NVFP4, keys | nvfp4_scales
        elif kind in ("F8_E4M3", "F8_E5M2"):
            scales = [prefix + scale for scale in _FP8_SCALES]
            kind = FP8
            keys[BLOCK_SCALES] = next(filter(self.shards.__contains__, scales), scales[0])
        self.entries[name] = Entry(kind, keys)

    def _mxfp4_scale(self, key: str, prefix: str) -> str | None:
        """Returns the key that the weight's scales have or should have, if it is MXFP4."""
        if not self.scheme.has_mxfp4 or self.shards.type_of(key) not in ("U8", "I8"):
            return None
        scales = [prefix + scale for scale in _FP8_SCALES]
        scale = next(filter(self.shards.__contains__, scales), scales[0])
        is_nvfp4 = scale in self.shards and self.shards.type_of(scale) == "F8_E4M3"
        return None if is_nvfp4 else scale

    def require_whole(self, entry: Entry) -> None:
        if entry.kind not in (PLAIN, FP8, *FP4_KINDS):
            raise entry.refusal("hybrid_fp4 reads only floats, and FP4 or FP8 with its scales")
        for part, key in entry.keys.items():
            if part != INPUT_SCALE and key not in self.shards:
                raise ValueError(f"the checkpoint lacks {key}")

    def require_shape(self, entry: Entry, shape: Sequence[int]) -> None:
        if (found := self.shards.shape_of(entry.key)) != list(shape):
            raise ValueError(f"{entry.key} must be {list(shape)}, got {found}")

    def has_input_scale(self, entry: Entry) -> bool:
        key = entry.keys.get(INPUT_SCALE, "")
        return key in self.shards and self.scheme.reads_input_scale(key)

    def read_nvfp4(self, entry: Entry, shape: Sequence[int]) -> list[StoredMatrix]:
        """Reads one matrix if `shape` is [rows, K], or those of a fused stack [E, rows, K]."""
        if entry.kind == MXFP4:
            return self._read_mxfp4(entry, shape)
        wanted = PARTS if self.has_input_scale(entry) else PARTS[:-1]
        parts = {part: self.shards.read(entry.keys[part]) for part in wanted}
        names = {part: self._with_file(entry.keys[part]) for part in wanted}
        each = nvfp4.split_stack(parts, entry.key, *shape) if len(shape) == 3 else [parts]
        return [nvfp4.checked(matrix, names, self.scheme, *shape[-2:]) for matrix in each]

    def _read_mxfp4(self, entry: Entry, shape: Sequence[int]) -> list[StoredMatrix]:
        parts = {part: self.shards.read(key) for part, key in entry.keys.items()}
        names = {part: self._with_file(key) for part, key in entry.keys.items()}
        return [mxfp4.as_nvfp4(matrix, names) for matrix in mxfp4.matrices_in(parts, names, shape)]

    def read_into(self, out: torch.Tensor, entry: Entry) -> None:
        """Fills `out` from an unquantized or FP8 entry of the same shape."""
        values = self.shards.read(entry.key)
        if entry.kind == PLAIN:
            out.copy_(values)
            return
        scale = self.shards.read(entry.keys[BLOCK_SCALES])
        name = self._with_file(entry.keys[BLOCK_SCALES])
        is_stack = out.ndim == 3 and (scale.numel() == 1 or len(scale) == len(out))
        if out.ndim != 2 and not is_stack:
            raise entry.refusal("it is no matrix, nor a stack of them with scales for each")
        fp8.dequantize(values, scale, name, self.scheme.fp8_block, out)
        if out.numel() and not out.is_meta and not all(end.isfinite() for end in out.aminmax()):
            raise ValueError(f"{self._with_file(entry.key)} is not finite in {out.dtype}")

    def _with_file(self, key: str) -> str:
        return f"{key} in {self.shards.path_of(key)}"
