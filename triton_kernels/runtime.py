"""Describes, compiles and runs Triton launches.

A launch is compiled from its description, not from its arguments' values. So the binary that is
built with no GPU is the one that runs, and a new M never causes a compile.
"""

import contextlib
import hashlib
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources, PTXASError
from triton.tools.tensor_descriptor import TensorDescriptor

from hybrid_fp4.core import private
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.kernel import Binary
from hybrid_fp4.core.launch_args import Template, Word, call_words
from hybrid_fp4.core.locks import cache_once
from hybrid_fp4.core.operands import Operands

Call = tuple[int | Word, ...]

_launcher_lock = threading.Lock()
_parser_lock = threading.Lock()
_this_thread = threading.local()


_DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "u8": torch.uint8,
}


class _Address(NamedTuple):
    """Stands in for the tensor behind a descriptor. Triton asks only for its address and type."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class Descriptor(NamedTuple):
    """A tensor descriptor, in elements and with the contiguous dimension last.

    It is made on the host, since a kernel that made it would need Triton's process-wide allocator.
    """

    base: Word
    dtype: str
    """The element type, as Triton's signatures spell it."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]

    @property
    def type(self) -> str:
        return f"tensordesc<{self.dtype}{list(self.block)}>"

    def bind(self, words: Sequence[int]) -> TensorDescriptor:
        base = _Address(words[self.base.position] + self.base.offset, _DTYPES[self.dtype])
        return TensorDescriptor(base, list(self.shape), list(self.strides), list(self.block))


@dataclass(frozen=True)
class Launch:
    """`function(call, spec, *descriptors)` on a one-dimensional grid.

    Every element of `call` is an int64. A descriptor that the kernel does not use is None.
    """

    function: Any
    blocks: int
    call: Call
    spec: Any
    """The compile-time argument, which is a frozen dataclass such as `Spec`."""
    warps: int = 4
    stages: int = 1
    max_registers: int | None = None
    descriptors: tuple[Descriptor | None, ...] = ()

    def values(self, words: Sequence[int]) -> tuple[int, ...]:
        return tuple(Template(self.call).fill(words))

    def compile(self, capability: int, device_index: int | None = None) -> Any:
        options = (
            ("num_warps", self.warps),
            ("num_stages", self.stages),
            ("maxnreg", self.max_registers),
            ("enable_fp_fusion", True),
        )
        descriptors = (
            descriptor.type if descriptor else "constexpr" for descriptor in self.descriptors
        )
        types = ("i64",) * len(self.call), "constexpr", *descriptors
        return _compile(self.function, types, self.spec, options, capability, device_index)

    def build(self, capability: int) -> Binary:
        compiled = self.compile(capability)
        variant = hashlib.sha256(repr((self.spec, self.warps, self.stages)).encode()).hexdigest()
        name = f"{compiled.name}-{variant[:8]}"
        return Binary(name, compiled.asm["ptx"], compiled.asm["cubin"], compiled.metadata.shared)


@dataclass(frozen=True)
class Program:
    launches: tuple[Launch, ...]
    scratch_bytes: int


class LoadedProgram:
    """A program that is compiled and loaded on a device. It is a `Runner`."""

    def __init__(self, program: Program, capability: int, device: torch.device) -> None:
        self._scratch_bytes = program.scratch_bytes
        self._device = device
        self._has_descriptors = any(any(launch.descriptors) for launch in program.launches)
        self._launches = [
            (_load(launch, capability, device), Template(launch.call).fill, launch)
            for launch in program.launches
        ]

    def __call__(self, groups: Sequence[Operands]) -> None:
        self.start(call_words(0, groups))

    def start(self, words: list[int]) -> None:
        """Queues the launches. It allocates the scratch buffer, and puts its address in word 0."""
        if self._scratch_bytes:
            # This may be freed once the launches are queued: torch reuses it only on this stream.
            scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
            words[0] = scratch.data_ptr()
        if self._has_descriptors and not vars(_this_thread):
            # A new thread has no CUDA context, and Triton encodes descriptors before it binds one.
            torch.cuda.set_device(self._device)
            _this_thread.has_context = True
        for start, fill, launch in self._launches:
            descriptors: Sequence[Any] = launch.descriptors
            if descriptors:
                descriptors = [descriptor and descriptor.bind(words) for descriptor in descriptors]
            start(tuple(fill(words)), launch.spec, *descriptors)


def _load(launch: Launch, capability: int, device: torch.device) -> Callable[..., None]:
    """Returns a function that queues the launch on the current stream, given its arguments."""
    blocks, index = launch.blocks, device.index
    if is_interpreted():
        return launch.function[blocks, 1, 1]
    kernel = launch.compile(capability, index)
    with _loading():
        # Indexing loads the kernel. The function that it gives would look up the stream, and build
        # a record for a profiler's hooks, in each call. So the launcher below it is called instead.
        kernel[blocks, 1, 1]
    run, metadata = kernel.run, kernel.packed_metadata

    def start(*arguments: Any) -> None:
        stream = private.current_stream(index)
        run(blocks, 1, 1, stream, kernel.function, metadata, None, None, None, *arguments)

    return start


def is_interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    """Surrounds Triton's loading of a kernel, and turns its failures into advice.

    Loading builds a small C module. Without the lock, every thread that asks would build it again.
    """
    try:
        with _launcher_lock:
            yield
    except OutOfResources as error:
        raise UnsupportedError(f"a Triton kernel does not fit on this GPU ({error})") from error
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        if isinstance(error, RuntimeError) and "C compiler" not in str(error):
            raise
        raise UnsupportedError(
            "the triton back end needs a C compiler and Python's headers: install gcc and "
            f"python3-dev, or point CC to a compiler ({error})"
        ) from error


class _Source(triton.compiler.ASTSource):
    """A kernel's source, which only one thread parses at a time.

    Both methods call `ast.parse`, which in early releases of Python 3.11 and 3.12 can fail if two
    threads are in it. They hold the GIL anyway, so taking turns costs nothing.
    """

    def hash(self) -> str:
        with _parser_lock:
            return super().hash()

    def make_ir(self, *arguments: Any) -> Any:
        with _parser_lock:
            return super().make_ir(*arguments)


@cache_once()
def _compile(
    function: Any,
    types: tuple[Any, ...],
    spec: Any,
    options: tuple[tuple[str, Any], ...],
    capability: int,
    device_index: int | None,
) -> Any:
    """`device_index` is only for the cache: Triton ties a kernel to the device it first runs on."""
    signature = dict(zip(function.arg_names, types, strict=True))
    constants = {name: None for name, kind in signature.items() if kind == "constexpr"}
    fields = {name: tl.constexpr(value) for name, value in asdict(spec).items()}
    source = _Source(function, signature, constants | {"spec": type(spec)(**fields)})
    try:
        return triton.compile(
            source, target=GPUTarget("cuda", capability, 32), options=dict(options)
        )
    except PTXASError as error:
        if "'gpu-name'" not in str(error):
            raise
        raise UnsupportedError(
            f"Triton {triton.__version__} cannot compile for sm_{capability}: install a later one"
        ) from error
