"""Describes, compiles and runs Triton launches.

A launch is compiled from its description, not from its arguments' values. So the binary that is
built with no GPU is the one that runs, and a new M never causes a compile.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from hybrid_fp4.core.kernel import Binary
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.words import Word, allocate_scratch, call_words


@dataclass(frozen=True)
class Launch:
    """`function(call, spec)` on a one-dimensional grid. Every element of `call` is an int64."""

    function: Any
    blocks: int
    call: tuple[int | Word, ...]
    spec: Any
    """A frozen dataclass."""
    warps: int = 4
    stages: int = 1
    most_registers: int | None = None

    def values(self, words: Sequence[int]) -> tuple[int, ...]:
        return tuple([x if isinstance(x, int) else words[x.index] + x.offset for x in self.call])

    def compile(self, capability: int, device_index: int | None = None) -> Any:
        options = (
            ("num_warps", self.warps),
            ("num_stages", self.stages),
            ("maxnreg", self.most_registers),
            ("enable_fp_fusion", True),
        )
        return _compile(self.function, len(self.call), self.spec, options, capability, device_index)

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
    """A `Runner`."""

    def __init__(self, program: Program, capability: int, device: torch.device) -> None:
        self._program = program
        self._device = device
        self._starters = []
        for launch in program.launches:
            grid = (launch.blocks, 1, 1)
            if is_interpreted():
                self._starters.append(launch.function[grid])
            else:
                self._starters.append(launch.compile(capability, device.index)[grid])

    def __call__(self, groups: Sequence[Operands]) -> None:
        scratch = allocate_scratch(self._program.scratch_bytes, self._device)
        self.start(call_words(0 if scratch is None else scratch.data_ptr(), groups))

    def start(self, words: Sequence[int]) -> None:
        for launch, start in zip(self._program.launches, self._starters, strict=True):
            start(launch.values(words), launch.spec)


def is_interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


@functools.cache
def _compile(
    function: Any,
    words: int,
    spec: Any,
    options: tuple[tuple[str, Any], ...],
    capability: int,
    device_index: int | None,
) -> Any:
    """A compiled kernel belongs to the device on which it first runs, hence the last argument."""
    signature = {"call": ("i64",) * words, "spec": "constexpr"}
    fields = {name: tl.constexpr(value) for name, value in asdict(spec).items()}
    return triton.compile(
        triton.compiler.ASTSource(function, signature, {"spec": type(spec)(**fields)}),
        target=GPUTarget("cuda", capability, 32),
        options=dict(options),
    )
