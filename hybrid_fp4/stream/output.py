"""Writes the new checkpoint, so that it is either whole or plainly not there."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch

from hybrid_fp4.checkpoint import files
from hybrid_fp4.stream.source import CONFIG

_UNFINISHED = "hybrid-fp4-unfinished"
_LOCK = "lock"


def refuse_inside(out: Path, source: Path) -> None:
    if out.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"{out} must lie outside the source, {source}, which is never written to")


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yields a folder whose files move to `out` if all goes well, and are deleted if not.

    It lies inside `out`, which may be a mount point or the only place that can be written. No
    loader takes a folder without config.json for a model, so that file moves last.
    """
    if out.exists() and (not out.is_dir() or {*os.listdir(out)} - {_UNFINISHED, "lost+found"}):
        raise FileExistsError(f"{out} exists, and is no empty folder. Delete it, or name another.")
    work, made = out / _UNFINISHED, [path for path in (out, *out.parents) if not path.exists()]
    lock = filelock.FileLock(work / _LOCK)
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"another hybrid-fp4 quantize is writing to {out}") from None
    except OSError as error:
        raise OSError(f"cannot write under {out}: {error.strerror}") from error
    moved: list[Path] = []
    try:
        # A run that was killed could not delete its files.
        _delete([path for path in work.iterdir() if path.name != _LOCK])
        yield work
        for path in work.rglob("*"):
            _sync(path)
        for name in sorted({*os.listdir(work)} - {_LOCK}, key=lambda name: name == CONFIG):
            moved.append(out / name)
            (work / name).rename(out / name)
        moved, made = [], []
    finally:
        _delete(moved[::-1])
        lock.release()
        shutil.rmtree(work, ignore_errors=True)
        for path in made:
            with contextlib.suppress(OSError):
                path.rmdir()


def _delete(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    """After a power cut, config.json must not stand beside weights that never reached the disk."""
    if path.is_file():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def require_space(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise OSError(f"{folder} needs {needed / 1e9:.2f} GB, and its disk has {free / 1e9:.2f} GB")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


class ShardWriter:
    """Collects tensors, and writes a safetensors file whenever it holds `shard_bytes` of them."""

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self._folder, self._shard_bytes = folder, shard_bytes
        self._waiting: dict[str, torch.Tensor] = {}
        self._waiting_bytes = self._total_bytes = 0
        self._keys_by_file: dict[Path, list[str]] = {}

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """These all go into one file, so that a loader finds a weight beside its scales."""
        self._waiting |= tensors
        self._waiting_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._waiting_bytes >= self._shard_bytes:
            self._flush()

    def finish(self) -> int:
        """Names the files as transformers does, and returns their size."""
        self._flush()
        size = sum(path.stat().st_size for path in self._keys_by_file)
        count = len(self._keys_by_file)
        weight_map: dict[str, str] = {}
        for number, (path, keys) in enumerate(self._keys_by_file.items(), 1):
            name = f"model-{number:05}-of-{count:05}.safetensors"
            path.rename(self._folder / (name if count > 1 else files.SINGLE_FILE))
            weight_map |= dict.fromkeys(keys, name)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            write_json(self._folder / files.INDEX, index)
        return size

    def _flush(self) -> None:
        if not self._waiting:
            return
        path = self._folder / f"{len(self._keys_by_file)}.part"
        # safetensors makes a file that only its owner can read, and a server may be another user.
        path.touch()
        mode = path.stat().st_mode
        try:
            safetensors.torch.save_file(self._waiting, path, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        path.chmod(mode)
        self._keys_by_file[path] = list(self._waiting)
        self._total_bytes += self._waiting_bytes
        self._waiting, self._waiting_bytes = {}, 0
