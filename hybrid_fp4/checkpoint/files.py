"""Finds and opens a checkpoint's files. Only JSON and safetensors are read, which hold no code."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from hybrid_fp4.core.errors import UnsupportedError

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
"""By the names that `Shards.type_of` returns."""
_SAVED_SHARD = re.compile(r"model.*-\d{5}-of-\d{5}\.safetensors")


def locate(
    source: str | os.PathLike[str], patterns: list[str], subfolder: str, **hub_options: Any
) -> Path:
    """Returns the checkpoint's folder. For a hub name, it downloads the files in `patterns`."""
    if Path(source).expanduser().is_dir():
        return Path(source).expanduser() / subfolder
    name = os.fspath(source)
    is_local = not isinstance(source, str) or name.startswith((".", "/", "~"))
    if is_local or name.count("/") > 1 or Path(name).exists():
        raise FileNotFoundError(f"{name} is no folder, and no name of a hub model")
    from huggingface_hub import errors, snapshot_download

    patterns = [Path(subfolder, pattern).as_posix() for pattern in patterns]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, **hub_options)) / subfolder
    except (errors.HfHubHTTPError, errors.HFValidationError, FileNotFoundError) as error:
        raise FileNotFoundError(
            f"{name} is no folder in {Path.cwd()}, and the hub gave no such model: {error}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    """Parses bytes and not text, so that a byte-order mark is understood."""
    try:
        content = json.loads(path.read_bytes(), object_hook=_decode_special_float)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(content).__name__}")
    return content


def _decode_special_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity and NaN as {"__float__": ...}, since JSON has neither."""
    return float(str(value["__float__"])) if list(value) == ["__float__"] else value


class Shards:
    """A checkpoint's safetensors files, as one collection of tensors that are read on demand."""

    def __init__(self, folder: Path, names: Sequence[str] = (), backend: str = "mmap") -> None:
        """`names` are the files to read, by default those that the folder's index lists.

        `backend` is that of safetensors. With "pread", each tensor that is read is a copy.
        """
        weight_map = {} if names else _weight_map(folder)
        names = names or sorted(set(weight_map.values())) or [SINGLE_FILE]
        self.paths = [folder / name for name in names]
        self._files = {path: _open(path, backend) for path in self.paths}
        held = {path: set(file.keys()) for path, file in self._files.items()}
        self._paths = {key: path for path, keys in held.items() for key in sorted(keys)}
        path_of = dict(zip(names, self.paths, strict=True))
        for key, name in weight_map.items():
            if key not in held[path_of[name]]:
                raise ValueError(f"{key} is missing from {folder / name}, where {INDEX} puts it")
            self._paths[key] = path_of[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __contains__(self, key: str) -> bool:
        return key in self._paths

    def refuse_conflicts(self) -> None:
        """Raises if two files differ in a tensor, since transformers might take either copy."""
        for path, file in self._files.items():
            for key in file.offset_keys():
                is_copy = path != self._paths[key]
                if is_copy and not _bytes(file.get_tensor(key)).equal(_bytes(self.read(key))):
                    raise ValueError(
                        f"{path} and {self._paths[key]} differ in {key}, and from_pretrained "
                        f"could take either. Use load_model, which follows {INDEX}."
                    )

    def path_of(self, key: str) -> Path:
        return self._paths[key]

    def type_of(self, key: str) -> str:
        """Returns the type as safetensors names it, such as "BF16"."""
        return self._files[self._paths[key]].get_slice(key).get_dtype()

    def shape_of(self, key: str) -> list[int]:
        return self._files[self._paths[key]].get_slice(key).get_shape()

    def read(self, key: str) -> torch.Tensor:
        """The result may be a view of the file, so a caller who keeps it must copy it."""
        return self._files[self._paths[key]].get_tensor(key)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().view(torch.uint8)


def tensor_files(folder: Path) -> list[str]:
    """Lists the files that `Shards` may read. A repository may hold other copies of the weights."""
    return sorted({SINGLE_FILE, *_read_index(folder).values()})


def indexed_files(folder: Path, index: str) -> list[str]:
    """Lists the files that an index of this name holds, or none if the folder has no such index."""
    return sorted(set(_read_index(folder, index).values()))


@contextlib.contextmanager
def replacing_weights(folder: Path, variant: str | None) -> Iterator[None]:
    """Wraps a save into `folder`, and afterwards deletes the old weight files that are left.

    `save_pretrained` leaves a single file beside new shards, an index beside a new single file, and
    any shard that is not named like its own. Another reader could take those for the model.
    """
    suffix = f".{variant}" if variant else ""
    single, index = f"model{suffix}.safetensors", f"model.safetensors.index{suffix}.json"
    old = {single, index}
    with contextlib.suppress(ValueError):  # A damaged index names no files to delete.
        old.update(_read_index(folder, index).values())
    yield
    shard = re.compile(rf"model{re.escape(suffix)}-\d{{5}}-of-\d{{5}}\.safetensors")
    shards = [path.name for path in folder.iterdir() if shard.fullmatch(path.name)]
    for name in old - ({index, *shards} if shards else {single}):
        (folder / name).unlink(missing_ok=True)


def _weight_map(folder: Path) -> dict[str, str]:
    """Returns the file of each tensor, or nothing if the single file is the one to read."""
    weight_map = _read_index(folder)
    if (folder / SINGLE_FILE).exists():
        return {} if _is_stale(weight_map, folder) else weight_map
    if not weight_map and (shard := min(folder.glob("*.safetensors"), default=None)):
        raise FileNotFoundError(f"{folder} holds {shard.name}, but no {INDEX} or {SINGLE_FILE}")
    if not weight_map and any(folder.glob("*.bin")):
        raise UnsupportedError(f"{folder} holds .bin files, and only safetensors are read")
    return weight_map


def _read_index(folder: Path, index: str = INDEX) -> dict[str, str]:
    if not (folder / index).exists():
        return {}
    weight_map = read_json(folder / index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{folder / index} must have a weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or "/" in name or not name.endswith(".safetensors"):
            raise ValueError(f"{folder / index} must name safetensors beside it, got {name!r}")
    return weight_map


def _is_stale(weight_map: dict[str, str], folder: Path) -> bool:
    """Whether the single file was saved after this index.

    `save_pretrained` deletes old shards that are named like its own. So if such a shard is still
    there, the single file is the older of the two.
    """
    names = set(weight_map.values())
    if not names or any(
        _SAVED_SHARD.fullmatch(name) and (folder / name).exists() for name in names
    ):
        return False
    held = set(_open(folder / SINGLE_FILE).keys())
    return any((key in held) != (name == SINGLE_FILE) for key, name in weight_map.items())


def _open(path: Path, backend: str = "mmap") -> Any:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"the checkpoint's file {path} is missing")
    try:
        file = safe_open(path, "pt", backend=backend)
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off, damaged or only a Git LFS pointer: {error}") from None
    # An interrupted download can leave a file of zeros. A file of only biases may rightly be one.
    shapes = (file.get_slice(key).get_shape() for key in file.offset_keys())
    if _has_only_zeros(path) and any(len(shape) > 1 for shape in shapes):
        raise ValueError(f"{path} is damaged: it holds only zeros after its header")
    return file


def _has_only_zeros(path: Path) -> bool:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        file.seek(header_bytes, os.SEEK_CUR)
        return all(chunk.count(0) == len(chunk) for chunk in iter(lambda: file.read(1 << 16), b""))
