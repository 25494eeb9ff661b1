"""PTX kernels that have never run on hardware must pass a self-check before `auto` relies on them.

Verdicts are kept on disk, by GPU model, kernel and version of the kernel's code.
"""

import contextlib
import hashlib
import json
from pathlib import Path

import torch

from hybrid_fp4.core.kernel import Kernel
from hybrid_fp4.core.storage import cache_directory, write_atomically
from hybrid_fp4.core.target import Target
from hybrid_fp4.dispatch import self_check
from hybrid_fp4.dispatch.self_check import Verdict
from hybrid_fp4.ptx_kernels.runtime.compiler import code_version

RUN_ON_HARDWARE = frozenset({90})

_known: dict[Path, Verdict] = {}


def applies_to(kernel: Kernel, target: Target) -> bool:
    return kernel.backend == "ptx" and target.capability not in RUN_ON_HARDWARE


def recall(kernel: Kernel, target: Target) -> Verdict | None:
    path = _path(kernel.name, target)
    if path not in _known:
        with contextlib.suppress(OSError, ValueError, TypeError):
            _known[path] = Verdict(**json.loads(path.read_bytes()))
    return _known.get(path)


def remember(verdict: Verdict, target: Target) -> None:
    path = _path(verdict.kernel, target)
    _known[path] = verdict
    with contextlib.suppress(OSError):
        write_atomically(path, json.dumps(verdict._asdict()).encode())


def examine(kernel: Kernel, target: Target, device: torch.device) -> Verdict:
    (verdict,) = self_check.check_kernels([kernel.name], device, self_check.DEFAULT_TIMEOUT)
    remember(verdict, target)
    return verdict


def _path(name: str, target: Target) -> Path:
    digest = hashlib.sha256(repr((target, code_version())).encode()).hexdigest()
    return cache_directory() / "checks" / f"{name}-{digest[:16]}.json"
