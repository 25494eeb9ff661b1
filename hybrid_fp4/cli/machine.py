"""What commands need of this machine: a GPU, folders to write in, and packages."""

import argparse
import importlib.metadata
import os
import platform
import tempfile
from pathlib import Path

import torch
from torch.utils import collect_env

from hybrid_fp4.bench import stand_in
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.target import OLDEST_CAPABILITY, Target, default_device, missing_gpu, target_of


def here() -> tuple[torch.device, Target]:
    device = default_device()
    return device, target_of(device)


def require_gpu(command: str) -> tuple[torch.device, Target]:
    device, target = here()
    if target.capability < OLDEST_CAPABILITY:
        raise UnsupportedError(f"{command} needs an NVIDIA GPU, and {missing_gpu(target)}")
    return device, target


def add_stand_in_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--as",
        dest="stand_in_for",
        choices=stand_in.ARCHITECTURES_WITH_STAND_IN,
        help="time that architecture's kernels on this GPU, within its limits",
    )


def require_stand_in(arch: str) -> tuple[torch.device, Target]:
    """From here on, this process runs only the instructions of `arch`."""
    device, card = require_gpu("--as")
    target = stand_in.target_for(arch, card)
    stand_in.restrict_process(target)
    return device, target


def require_writable_folder(folder: Path) -> None:
    """Makes the folder, and tries it before the slow work whose results go there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"cannot write under {folder}: {error.strerror}") from error


def require_writable_file(path: Path) -> None:
    if not path.exists():
        require_writable_folder(path.parent)
    elif path.is_dir() or not os.access(path, os.W_OK):
        raise OSError(f"cannot write {path}: it is a folder, or read-only")


def facts(target: Target) -> dict[str, str]:
    """What a bug report needs. None of it names the user or the host."""
    return {
        "GPU": f"{target.name}, {target.arch}, {target.sms} SMs",
        "driver": str(collect_env.get_nvidia_driver_version(collect_env.run)),
        "CUDA": str(torch.version.cuda),
        "Python": platform.python_version(),
        "system": platform.platform(),
    } | _versions(
        "hybrid-fp4",
        "torch",
        "triton",
        "cuda-bindings",
        "nvidia-cuda-nvrtc",
        "nvidia-cuda-nvrtc-cu12",
    )


def library_versions() -> dict[str, str]:
    """The libraries that the benchmark times."""
    return _versions("torch", "triton", "humming-kernels", "vllm")


def _versions(*names: str) -> dict[str, str]:
    versions = {}
    for name in names:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions
