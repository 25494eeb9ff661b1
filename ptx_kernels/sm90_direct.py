"""Hopper: the configurations of `csrc/sm90/direct/direct_gemm.cu`, and their launches."""

from dataclasses import dataclass

from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_ROWS
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.base import PtxKernel, unaligned_rows
from hybrid_fp4.ptx_kernels.groups import ProgramBuilder, group_struct, problem_defines
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source, Struct

_COMB_ROWS = 32
_STEP_DEPTH = 128


@dataclass(frozen=True)
class DirectKernel(PtxKernel):
    tokens: int
    weight_rows: int
    warps: int
    loads_ahead: bool = True
    """Twice the registers, so half as many blocks on an SM."""

    @property
    def name(self) -> str:
        return f"direct_{self.tokens}x{self.weight_rows}_w{self.warps}" + "_lean" * (not self.loads_ahead)

    @property
    def blocks_per_sm(self) -> int:
        registers = 64 * self.weight_rows // _COMB_ROWS * (1 + self.loads_ahead)
        return 2048 // registers // self.warps

    def columns(self, problem: Problem) -> int:
        return self.weight_rows // (1 + problem.dual)

    def declines(self, problem: Problem, target: Target) -> str | None:
        if target.capability != 90:
            return f"this kernel needs sm_90, not {target.arch}"
        if reason := unaligned_rows(problem):
            return reason
        if self.columns(problem) < _COMB_ROWS:
            return "the tile is too narrow for a gate and an up matrix"
        return None

    def estimate(self, problem: Problem, target: Target) -> float:
        return 1e9

    def program(self, problem: Problem, target: Target) -> Program:
        builder = ProgramBuilder(problem)
        records, tiles = [], 0
        for index, (m, n, _) in enumerate(problem.shapes):
            column_tiles = round_up(n, ATOM_ROWS) // self.columns(problem)
            tiles += problem.token_tiles(index, self.tokens) * column_tiles
            records.append(Struct((group_struct(problem, index), m + problem.a_row_gap, tiles)))
        shared_bytes = self.warps * self.tokens * (self.weight_rows + 4) * 4
        defines = problem_defines(problem) | {
            "TOKENS": self.tokens,
            "COMBS": self.weight_rows // _COMB_ROWS,
            "WARPS": self.warps,
            "BLOCKS_PER_SM": self.blocks_per_sm,
            "LOADS_AHEAD": int(self.loads_ahead),
            "WHOLE_STEPS": int(all(k % _STEP_DEPTH == 0 for _, _, k in problem.shapes)),
            "SHARED_BYTES": shared_bytes,
        }
        product = Launch(
            Source("sm90/direct/direct_gemm.cu", tuple(defines.items())),
            blocks=tiles,
            threads=self.warps * 32,
            params=builder.table(records),
            shared_bytes=shared_bytes,
            starts_early=True,
        )
        return builder.finish(product)


KERNELS = (
    *(DirectKernel(8, 32, warps, ahead) for warps in (2, 4, 8, 16) for ahead in (True, False)),
    *(DirectKernel(8, 64, warps, ahead) for warps in (2, 4, 8) for ahead in (True, False)),
    *(DirectKernel(16, 32, warps) for warps in (4, 8, 16)),
    *(DirectKernel(16, 64, warps) for warps in (4, 8)),
)
