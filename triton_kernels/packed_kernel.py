"""What the `dequantize` and `scaled` families share: a tile's limits, and the time estimate.

Both read the packed NVFP4 weights in their main loop, whereas `sliced` unpacks them beforehand.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.cost_model import constants_for, makespan, soft_max, tiles_of, traffic_of
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import OLDEST_CAPABILITY, Target
from hybrid_fp4.triton_kernels.base import TritonKernel
from hybrid_fp4.triton_kernels.constexprs import Spec

_SPARE_SMEM_BYTES = 16 * 1024
_MAX_PARTIAL_BYTES = 128 << 20


def nvfp4_bytes(values: int) -> int:
    """The bytes that hold the codes and the block scales of so many values."""
    return values // 2 + values // 16


@dataclass(frozen=True)
class PackedKernel(TritonKernel):
    block_m: int
    weight_rows: int
    warps: int
    split_k: int = 1
    max_stages: int = 4

    name_prefix: ClassVar[str]
    rounds_to_fp8 = False

    @property
    def name(self) -> str:
        suffix = f"_k{self.split_k}" * (self.split_k > 1)
        return f"{self.name_prefix}_{self.block_m}x{self.weight_rows}{suffix}"

    def declines(self, problem: Problem, target: Target) -> str | None:
        if problem.a_gathered:
            return "the Triton kernels do not gather tokens"
        if target.capability < OLDEST_CAPABILITY:
            return f"the Triton kernels need a GPU of sm_80 or later, not {target.arch}"
        if reason := self._obstacle(problem, target):
            return reason
        if self._stages(problem, target) < 2:
            return "the tile does not fit in shared memory"
        if (
            self.split_k > 1
            and self._gemm_spec(problem, target).partial_bytes(problem) > _MAX_PARTIAL_BYTES
        ):
            return "the partial sums would take too much memory"
        return None

    def estimate(self, problem: Problem, target: Target) -> float:
        """The constants come from timing `dequantize` on Hopper. Elsewhere they are a guess."""
        times = constants_for("dequantize", target)
        weight_rows = self._weight_rows(problem, target)
        slabs = weight_rows // 64
        step = slabs * (times.slab + times.slab_token * self.block_m) + times.token * self.block_m
        runs, programs, partials = [], 0, 0
        for number, tokens, k in tiles_of(problem, self.block_m, weight_rows // (1 + problem.dual)):
            runs.append((number * self.split_k, ceil_div(k, 128 * self.split_k)))
            programs += number * self.split_k
            partials += number * self.split_k * tokens * weight_rows
        # Programs that share an SM hide each other's waits.
        sharing = min(ceil_div(programs, target.sms), max(256 // weight_rows, 1))
        busy = makespan([(n, s * step + times.tile) for n, s in runs], target.sms)
        waiting = makespan([(n, s * times.wait) for n, s in runs], target.sms * sharing)
        reading = times.dram_byte * traffic_of(problem).weight_bytes
        time = soft_max(busy + waiting, reading, 6) + times.launch
        return time + (times.split + times.partial * partials if self.split_k > 1 else 0)

    @abstractmethod
    def _obstacle(self, problem: Problem, target: Target) -> str | None:
        """Why the family's main loop cannot run the problem, or None if it can."""

    @abstractmethod
    def _block_k(self, problem: Problem, target: Target) -> int:
        """The values of K in one step of the main loop."""

    @abstractmethod
    def _token_bytes(self, block_k: int) -> int:
        """The shared memory that one token takes in one stage."""

    def _weight_rows(self, problem: Problem, target: Target) -> int:
        return self.weight_rows

    def _stages(self, problem: Problem, target: Target) -> int:
        block_k = self._block_k(problem, target)
        stage_bytes = self.block_m * self._token_bytes(block_k)
        stage_bytes += self._weight_rows(problem, target) * nvfp4_bytes(block_k)
        return min((target.smem_bytes - _SPARE_SMEM_BYTES) // stage_bytes, self.max_stages)

    def _gemm_spec(self, problem: Problem, target: Target) -> Spec:
        weight_rows, block_k = self._weight_rows(problem, target), self._block_k(problem, target)
        return replace(self._spec(problem, weight_rows, block_k), split_k=self.split_k)
