"""The checkpoint to be quantized: its config, its tensors and the files that go with them."""

import fnmatch
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from hybrid_fp4.checkpoint import files, quant_config
from hybrid_fp4.checkpoint.reader import FP8, Checkpoint
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.hf import model_config
from hybrid_fp4.nn.state_dict.modelopt import PARTS

CONFIG = "config.json"

# Tokenizers, chat templates, processors, licences, and the modules of sentence-transformers.
_COMPANIONS = (
    *(f"*.{suffix}" for suffix in ("json", "txt", "jinja", "model", "tiktoken", "spm", "codes")),
    "*.py",
    "*.model.v*",
    "LICEN[CS]E*",
    "NOTICE*",
    "USE_POLICY*",
    "additional_chat_templates/*",
    "*tokenizer*/*",
    "[0-9]_*/*",
)
# These describe the source's own weights. params.json is the config of Mistral's own format.
_NO_COMPANIONS = (CONFIG, quant_config.SIDE_FILE, "*.index.json", "params.json")
_FP8_INPUT_SCALES = (".input_scale", ".activation_scale")


class Source:
    """Fetches and checks all but the weights, which may take hours to download."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self.folder = self._locate()
        if (self.folder / "adapter_config.json").exists():
            raise UnsupportedError(f"{name} holds an adapter. Merge it into its model first.")
        is_pipeline = (self.folder / "model_index.json").exists()
        if not is_pipeline and not (self.folder / CONFIG).is_file():
            raise FileNotFoundError(f"{name} has no {CONFIG}, so it is no transformers model")
        if is_pipeline or "_class_name" in (content := files.read_json(self.folder / CONFIG)):
            raise UnsupportedError(
                f"{name} is a diffusers model. Load it, and call hybrid_fp4.quantize_model."
            )
        side_file = self.folder / quant_config.SIDE_FILE
        self._quantization = quant_config.find_settings(
            content, files.read_json(side_file) if side_file.exists() else {}
        )
        if self._quantization and self._quantization.get("quant_method") != "fp8":
            raise UnsupportedError(
                f"{name} is quantized already, by {self._quantization.get('quant_method')}. "
                "Start from the model in floats, or in transformers' own FP8 format."
            )
        self.config = model_config.build(content)

    def open_weights(self) -> "Weights":
        self.folder = self._locate(*files.tensor_files(self.folder))
        # Pages of a mapped file would stay in this process's memory once they had been read.
        shards = files.Shards(self.folder, backend="pread")
        return Weights(shards, self._quantization, self.config.dtype)

    def config_with(self, more: dict[str, Any]) -> dict[str, Any]:
        """Returns config.json as it was written, but with `more` in place of any quantization."""
        content = json.loads((self.folder / CONFIG).read_bytes())
        if isinstance(content.get("text_config"), dict):
            content["text_config"].pop("quantization_config", None)
        return content | more

    def companions(self) -> Iterator[Path]:
        """Yields the files to copy, relative to the folder."""
        for path in sorted({path for pattern in _COMPANIONS for path in self.folder.glob(pattern)}):
            own = path.relative_to(self.folder)
            is_replaced = any(fnmatch.fnmatch(own.as_posix(), name) for name in _NO_COMPANIONS)
            if path.is_file() and not is_replaced:
                yield own

    def _locate(self, *more: str) -> Path:
        return files.locate(self._name, [*_COMPANIONS, *more], "", revision=self._revision)


class Weights:
    """The source's tensors by their keys. An FP8 weight and its scales read as one float tensor."""

    def __init__(
        self, shards: files.Shards, quantization: quant_config.Settings, dtype: torch.dtype | None
    ) -> None:
        block = tuple(quantization.get("weight_block_size") or ())
        names = {part: part for part in PARTS}
        scheme = quant_config.Scheme(names, False, frozenset(), fp8_block=block)
        self._shards, self._checkpoint = shards, Checkpoint(shards, scheme)
        self._fp8 = {}
        for key, entry in self._checkpoint.entries.items():
            if entry.kind == FP8:
                self._checkpoint.require_whole(entry)
                self._fp8[key] = entry
            elif len(entry.keys) > 1:
                raise entry.refusal("it cannot be quantized again")
        # Engines refuse an input scale beside a weight that is no longer FP8.
        dropped = {
            key.removesuffix(".weight") + end for key in self._fp8 for end in _FP8_INPUT_SCALES
        }
        self.keys = [key for key in self._checkpoint.entries if key not in dropped]
        self.file_bytes = sum(path.stat().st_size for path in shards.paths)
        stored = (shards.type_of(key) for key in self.keys if len(self.shape(key)) > 1)
        self.dtype = dtype or next(filter(None, map(files.FLOAT_TYPES.get, stored)), torch.bfloat16)
        """The type that `from_pretrained` would give the model."""

    def shape(self, key: str) -> list[int]:
        return self._shards.shape_of(key)

    def nbytes(self, key: str) -> int:
        """The size of what `read` returns."""
        kind = self._shards.type_of(key)
        bits = next((bits for bits in (64, 32, 16) if kind.endswith(str(bits))), 8)
        size = self.dtype.itemsize if key in self._fp8 else bits // 8
        return torch.Size(self.shape(key)).numel() * size

    def check(self, key: str) -> None:
        """Raises for a weight of integers, which a cast would silently turn into nonsense."""
        self._checkpoint.require_whole(self._checkpoint.entries[key])

    def read(self, key: str) -> torch.Tensor:
        if key not in self._fp8:
            return self._shards.read(key)
        values = torch.empty(self.shape(key), dtype=self.dtype, device="cpu")
        self._checkpoint.read_into(values, self._fp8[key])
        return values
