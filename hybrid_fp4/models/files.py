"""A checkpoint's files: JSON and safetensors, and nothing that could hold code."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from hybrid_fp4.core.errors import UnsupportedError

_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"


def locate(source: str | os.PathLike[str], patterns: list[str], revision: str | None) -> Path:
    """The folder itself, or one that holds the matching files of a hub model."""
    if Path(source).expanduser().is_dir():
        return Path(source).expanduser()
    name = os.fspath(source)
    is_local = not isinstance(source, str) or name.startswith((".", "/", "~"))
    if is_local or name.count("/") > 1 or Path(name).exists():
        raise FileNotFoundError(f"{name} is no folder, and no name of a hub model")
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))


def read_json(path: Path) -> dict[str, Any]:
    """Bytes are parsed, so that a byte-order mark is understood."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(content).__name__}")
    return content


class Shards:
    """Every tensor of a checkpoint by name. Only the headers are read at first."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        weight_map = _weight_map(folder)
        files = {
            name: stack.enter_context(_open(folder / name))
            for name in (sorted(set(weight_map.values())) or [_SINGLE_FILE])
        }
        held = {name: set(file.keys()) for name, file in files.items()}
        self._files = {key: files[name] for name, keys in held.items() for key in sorted(keys)}
        for key, name in weight_map.items():
            if key not in held[name]:
                raise ValueError(f"{key} is missing from {folder / name}, where {_INDEX} puts it")
            self._files[key] = files[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def type_of(self, key: str) -> str:
        """In safetensors' words, such as BF16."""
        return self._files[key].get_slice(key).get_dtype()

    def read(self, key: str) -> torch.Tensor:
        """It may be a view of the file, so what is kept must be copied."""
        return self._files[key].get_tensor(key)


def _weight_map(folder: Path) -> dict[str, str]:
    """Empty for a single file."""
    if not (folder / _INDEX).exists():
        if not (folder / _SINGLE_FILE).exists() and any(folder.glob("*.bin")):
            raise UnsupportedError(f"{folder} holds .bin files, and only safetensors are read")
        return {}
    weight_map = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{folder / _INDEX} must have a weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or "/" in name or not name.endswith(".safetensors"):
            raise ValueError(f"{folder / _INDEX} must name safetensors beside it, got {name!r}")
    return weight_map


def _open(path: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"the checkpoint's file {path} is missing")
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from None
