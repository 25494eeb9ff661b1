"""The verdicts of the self-check, which `auto` asks for where a family has never run on hardware.

They are kept on disk, by GPU model, kernel and version of the kernel's code.
"""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from hybrid_fp4 import ptx_kernels, triton_kernels
from hybrid_fp4.core.cache import cache_directory, write_atomically
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.kernel import Named
from hybrid_fp4.core.target import Target
from hybrid_fp4.dispatch import registry, self_check
from hybrid_fp4.dispatch.self_check import Verdict
from hybrid_fp4.ptx_kernels.runtime.compiler import nvrtc_version
from hybrid_fp4.triton_kernels.base import triton_version

_known: dict[Path, Verdict] = {}


def is_required(kernel: Named, target: Target) -> bool:
    if kernel.backend not in registry.GPU_BACKENDS:
        return False
    return target.capability not in registry.run_on(kernel)


def look_up(kernel: Named, target: Target) -> Verdict | None:
    path = _path(kernel, target)
    if path not in _known:
        with contextlib.suppress(OSError, ValueError, TypeError):
            _known[path] = Verdict(**json.loads(path.read_bytes()))
    return _known.get(path)


def check_and_store(
    kernels: Sequence[Named],
    target: Target,
    device: torch.device,
    timeout: float = self_check.DEFAULT_TIMEOUT,
) -> Iterator[Verdict]:
    """Checks the kernels, and keeps the verdicts that `auto` will ask for."""
    verdicts = self_check.check_kernels([kernel.name for kernel in kernels], device, timeout)
    for kernel, verdict in zip(kernels, verdicts, strict=True):
        if is_required(kernel, target):
            # With no compiler there is no version of the code to file the verdict under.
            with contextlib.suppress(OSError, UnsupportedError):
                path = _path(kernel, target)
                _known[path] = verdict
                write_atomically(path, json.dumps(verdict._asdict()).encode())
        yield verdict


def _path(kernel: Named, target: Target) -> Path:
    digest = hashlib.sha256(repr((target, _code_version(kernel.backend))).encode()).hexdigest()
    return cache_directory() / "checks" / f"{kernel.name}-{digest[:16]}.json"


@functools.cache
def _code_version(backend: str) -> str:
    """Changes with the back end's compiler, or with any of its sources."""
    package, compiler = (
        (ptx_kernels, nvrtc_version()) if backend == "ptx" else (triton_kernels, triton_version())
    )
    digest = hashlib.sha256(repr(compiler).encode())
    for path in sorted(Path(package.__path__[0]).rglob("*")):
        if path.suffix in (".py", ".cu", ".cuh"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
