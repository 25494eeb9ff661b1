"""The base class of PTX kernels, which compiles and loads what `program` describes."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from hybrid_fp4.core.kernel import Binary, Runner
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target, target_of
from hybrid_fp4.ptx_kernels.runtime.compiler import compile_source, nvrtc_version
from hybrid_fp4.ptx_kernels.runtime.launch import Program

if TYPE_CHECKING:
    from hybrid_fp4.ptx_kernels.runtime.driver import LoadedProgram


class PtxKernel(ABC):
    backend = "ptx"

    @property
    def rounds_to_fp8(self) -> bool:
        return False

    @property
    def cluster(self) -> int:
        return 1

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def program(self, problem: Problem, target: Target) -> Program: ...

    def can_quantize_out(self, problem: Problem, target: Target) -> bool:
        """Whether it takes this problem with `quantizes_out`, given that it takes it without."""
        return False

    def build(self, problem: Problem, target: Target) -> list[Binary]:
        return build_program(self.program(problem, target), target)

    def load(self, problem: Problem, target: Target, device: torch.device) -> Runner:
        return load_program(self.program(problem, target), target, device)


def unaligned_rows(problem: Problem) -> str | None:
    """TMA and vector loads need rows of whole 16 bytes."""
    for _, _, k in problem.shapes:
        if k % 32:
            return f"K must be a multiple of 32, got {k}"
    return None


def oversized_cluster(cluster: int, target: Target) -> str | None:
    if cluster > target.max_cluster:
        return f"these SMs cannot hold a cluster of {cluster} CTAs"
    return None


def load_program(program: Program, target: Target, device: torch.device) -> "LoadedProgram":
    nvrtc_version()  # Explains a missing package better than the import below would.
    from hybrid_fp4.ptx_kernels.runtime.driver import LoadedProgram

    return LoadedProgram(*_as_compiled(program, target), device)


@functools.lru_cache(maxsize=4096)
def load_described(
    describe: Callable[..., Program], device: torch.device, *arguments: Hashable
) -> Callable[[list[int]], None]:
    """Starts the program `describe(*arguments, target)`, given a call's words."""
    target = target_of(device)
    return load_program(describe(*arguments, target), target, device).start


def build_program(program: Program, target: Target) -> list[Binary]:
    program, capability = _as_compiled(program, target)
    binaries = []
    for launch in program.launches:
        source = launch.source
        compiled = compile_source(source, capability)
        variant = hashlib.sha256(repr(source.defines).encode()).hexdigest()[:8]
        name = f"{source.entry}-{variant}"
        binaries.append(Binary(name, compiled.ptx, compiled.cubin, launch.smem_bytes))
    return binaries


def _as_compiled(program: Program, target: Target) -> tuple[Program, int]:
    """A stand-in compiles for itself, but keeps to the instructions of the target."""
    if target.stand_in is None:
        return program, target.capability
    limit = (("TARGET_ARCH", target.capability * 10),)
    launches = tuple(
        replace(launch, source=replace(launch.source, defines=launch.source.defines + limit))
        for launch in program.launches
    )
    return replace(program, launches=launches), target.stand_in.capability
