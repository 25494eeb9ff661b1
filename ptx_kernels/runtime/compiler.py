"""Compiles a `Source` with NVRTC, which needs neither nvcc nor a driver."""

import contextlib
import ctypes
import functools
import importlib.metadata
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.locks import cache_once
from hybrid_fp4.ptx_kernels.runtime import disk_cache, register_lists
from hybrid_fp4.ptx_kernels.runtime.launch import Source

_CSRC = Path(__file__).resolve().parent.parent / "csrc"
_OLDEST_TESTED = (12, 9)

# A cache keeps no exception, and every new M would ask for the same source again.
_refused: dict[tuple[Source, int], str] = {}


class Compiled(NamedTuple):
    ptx: str
    log: str
    """Holds ptxas's report of registers and spills."""
    cubin: bytes


@cache_once(maxsize=256)
def compile_source(source: Source, capability: int) -> Compiled:
    _require_architecture(capability)
    if refusal := _refused.get((source, capability)):
        raise UnsupportedError(refusal)
    options = [
        f"--gpu-architecture=sm_{capability}{'a' if capability >= 90 else ''}",
        "--std=c++20",
        "--ptxas-options=--verbose",
        # The driver's own cache would answer without ptxas's report. Before 12.9 there is none.
        *["--no-cache"] * (nvrtc_version() >= _OLDEST_TESTED),
        *(f"-D{name}={value}" for name, value in source.defines),
    ]
    text = (_CSRC / source.file).read_text() + _assertions(source)
    key = json.dumps([text, _included_by(text), options, nvrtc_version()])
    try:
        entry = disk_cache.cached(key, lambda: _run_nvrtc(source.file, text, options))
    except UnsupportedError as error:
        _refused[source, capability] = str(error)
        raise
    ptx, log, cubin = entry.split(b"\0", 2)
    return Compiled(ptx.decode(), log.decode(), cubin)


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    try:
        from cuda import bindings
        from cuda.bindings import nvrtc

        if bindings.__version__.startswith("12."):
            _load_nvrtc_12()
        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise UnsupportedError(
            "the ptx back end needs NVRTC: "
            "pip install 'cuda-bindings>=12.9.4,<14' and, to match its major version, "
            f"nvidia-cuda-nvrtc-cu12 or 'nvidia-cuda-nvrtc>=13,<14' ({error})"
        ) from error
    return major, minor


def _load_nvrtc_12() -> None:
    """A CUDA 12 torch brings it. The bindings keep to an NVRTC that is loaded already, and would
    otherwise take the latest that is installed, for which the driver may be too old."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("nvidia-cuda-nvrtc-cu12") or ():
            if file.name == "libnvrtc.so.12":
                ctypes.CDLL(str(file.locate()))


@functools.cache
def _require_architecture(capability: int) -> None:
    """A CUDA 12 build of torch may bring an NVRTC that is older than the GPU."""
    major, minor = nvrtc_version()
    from cuda.bindings import nvrtc

    if capability not in nvrtc.nvrtcGetSupportedArchs()[1]:
        raise UnsupportedError(
            f"NVRTC {major}.{minor} cannot compile for sm_{capability}: "
            "install a build of torch for a later CUDA"
        )


@functools.cache
def _headers() -> dict[str, str]:
    files = sorted(_CSRC.rglob("*.cuh"))
    headers = {path.relative_to(_CSRC).as_posix(): path.read_text() for path in files}
    return headers | {"register_lists.h": register_lists.header()}


def _included_by(text: str) -> dict[str, str]:
    """The headers in a source's cache key, so that editing one recompiles only its users."""
    included: dict[str, str] = {}
    unread = [text]
    while unread:
        for name in re.findall(r'^#include "(.+)"', unread.pop(), re.MULTILINE):
            if name not in included:
                included[name] = _headers()[name]
                unread.append(included[name])
    return included


def _assertions(source: Source) -> str:
    """NVRTC has no `offsetof`, so this uses the built-in behind it."""
    return "".join(
        f"static_assert(__INTADDR__(&((Params*)0)->{path}) == {offset} && "
        f'sizeof(((Params*)0)->{path}) == {size}, "the host lays out {path} otherwise");\n'
        for path, offset, size in source.members
    )


def _run_nvrtc(name: str, text: str, options: list[str]) -> bytes:
    """The PTX, the log and the cubin, joined by zero bytes."""
    from cuda.bindings import nvrtc

    def checked(status: Any, *results: Any) -> Any:
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC failed on {name}: {status!r}")
        return results[0] if results else None

    def fetch(get_size: Any, get: Any) -> bytes:
        buffer = bytearray(checked(*get_size(program)))
        checked(*get(program, buffer))
        return bytes(buffer)

    headers = _headers()
    program = checked(
        *nvrtc.nvrtcCreateProgram(
            text.encode(),
            Path(name).name.encode(),
            len(headers),
            [content.encode() for content in headers.values()],
            [path.encode() for path in headers],
        )
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).replace(b"\0", b"")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            if nvrtc_version() < _OLDEST_TESTED:
                raise UnsupportedError(
                    f"NVRTC {'.'.join(map(str, nvrtc_version()))} is too old for {name}: "
                    "install a build of torch for CUDA 12.9 or later"
                ) from RuntimeError(log.decode())
            raise RuntimeError(f"NVRTC failed on {name} {' '.join(options)}:\n{log.decode()}")
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0")
        return b"\0".join((ptx, log, fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
