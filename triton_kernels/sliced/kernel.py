"""The `sliced` family's configurations, and their time estimate."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from hybrid_fp4.core import fp8
from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.cost_model import constants_for, makespan, tiles_of, traffic_of
from hybrid_fp4.core.kernel import Family
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import ARCHITECTURES, Target
from hybrid_fp4.triton_kernels.base import EVERY_GPU, TritonKernel
from hybrid_fp4.triton_kernels.versions import can_use_tma, has_fp8_mma, uses_fp4_mma

if TYPE_CHECKING:
    from hybrid_fp4.triton_kernels.runtime import Program

MAX_SLICE_BYTES = 240 << 20

_FEWEST_TOKENS = 128


@dataclass(frozen=True)
class SlicedKernel(TritonKernel):
    block_m: int
    weight_rows: int
    stages: int
    rounds_to_fp8: bool = False

    @property
    def name(self) -> str:
        return f"sliced_{self.block_m}x{self.weight_rows}" + "_fp8" * self.rounds_to_fp8

    def block_n(self, problem: Problem) -> int:
        return self.weight_rows // (1 + problem.dual)

    def declines(self, problem: Problem, target: Target) -> str | None:
        if problem.a_gathered:
            return "the Triton kernels do not gather tokens"
        if problem.form == "list":
            return "slices are not made for lists"
        if uses_fp4_mma(problem, target):
            return "tl.dot_scaled serves this problem"
        if self.rounds_to_fp8 and not target.has_fp8_cores:
            return f"{target.arch} has no FP8 tensor cores"
        if self.rounds_to_fp8 and not has_fp8_mma(target):
            return f"this release of Triton has no FP8 MMA for {target.arch}"
        if self.rounds_to_fp8 and (reason := fp8.obstacle(problem)):
            return reason
        if not self._most_tiles_across(problem):
            return "the narrowest slice would take too much memory"
        return None

    def estimate(self, problem: Problem, target: Target) -> float:
        times = constants_for("sliced", target)
        _, n, k = problem.shapes[0]
        slices = ceil_div(n, self._slice_columns(problem))
        per_token = times.fp8_mma_token if self.rounds_to_fp8 else times.mma_token
        tile = k / 64 * (times.step / (1 + self.rounds_to_fp8) + per_token * self.block_m)
        tile += times.tile + times.written_token * self.block_m
        tiles = sum(run.number for run in tiles_of(problem, self.block_m, self.block_n(problem)))
        gemm = makespan([(ceil_div(tiles, slices), tile)], target.sms)
        launches = times.fp8_launches if self.rounds_to_fp8 else times.launches
        per_weight = times.fp8_weight if self.rounds_to_fp8 else times.weight
        prepass = per_weight * (1 + problem.dual) * problem.count * n * k
        if self.rounds_to_fp8 or problem.a_format == "fp4":
            traffic = traffic_of(problem)
            moved = traffic.a_bytes + traffic.a_values * self._value_bytes
            prepass += times.token_launch + times.token_byte * moved
        # The constants are Hopper's. Memory bandwidth goes roughly with the number of SMs.
        prepass *= ARCHITECTURES["sm_90"].sms / target.sms
        return prepass + slices * (launches + gemm)

    def _describe(self, problem: Problem, target: Target) -> Program:
        from hybrid_fp4.triton_kernels.sliced import launches

        # A step takes 128 bytes of each row if the stages then fit. On the RTX cards they do not.
        rows = self.stages * (self.block_m + self.weight_rows)
        row_bytes = 128 if rows * 128 <= target.smem_bytes else 64
        spec = replace(
            self._spec(problem, self.weight_rows, row_bytes // self._value_bytes),
            in_fp8=self.rounds_to_fp8,
            use_tma=can_use_tma(target),
            # A flattened loop keeps its stages during the epilogue, which needs shared memory too.
            flatten=problem.form == "dense" and can_use_tma(target) and row_bytes == 128,
        )
        return launches.describe(problem, target, spec, self._slice_columns(problem), self.stages)

    @property
    def _value_bytes(self) -> int:
        return 1 if self.rounds_to_fp8 else 2

    def _most_tiles_across(self, problem: Problem) -> int:
        """The width of the widest slice that fits in memory, in tiles.

        A slice holds the same output columns of every matrix, and in FP8 a scale for each row.
        """
        row_bytes = problem.shapes[0][2] * self._value_bytes + 4 * self.rounds_to_fp8
        return MAX_SLICE_BYTES // (problem.count * self.weight_rows * row_bytes)

    def _slice_columns(self, problem: Problem) -> int:
        """The width of each slice, when N is cut evenly into as few slices as memory allows."""
        block_n = self.block_n(problem)
        tiles = ceil_div(problem.shapes[0][1], block_n)
        slices = ceil_div(tiles, self._most_tiles_across(problem))
        return ceil_div(tiles, slices) * block_n


def _unsuited(problem: Problem, target: Target) -> str | None:
    if problem.tokens_per_matrix < _FEWEST_TOKENS:
        return "too few tokens share the cost of writing the weights out"
    return None


KERNELS = tuple(
    SlicedKernel(block_m, 128, stages, in_fp8)
    for in_fp8 in (False, True)
    for block_m, stages in ((256, 3), (128, 4))
)

FAMILY = Family("sliced", "triton", KERNELS, EVERY_GPU, frozenset({90}), _unsuited)
