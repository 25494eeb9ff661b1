"""One configuration of the skinny kernel, and how it shares out smem and registers."""

from typing import NamedTuple

from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_ROWS
from hybrid_fp4.core.schedule import Schedule
from hybrid_fp4.core.target import RESERVED_SMEM_BYTES, Target
from hybrid_fp4.ptx_kernels.constants import PANEL_TOKENS

BLOCK_K = 128
STRIP_ROWS = 16

_REGISTERS_PER_SM = 65536
_BARRIER_BYTES = 8


class TileConfig(NamedTuple):
    block_m: int
    weight_rows: int
    """In a dual GEMM, gate and up rows together."""
    warps: int

    @property
    def strips(self) -> int:
        return self.weight_rows // STRIP_ROWS

    @property
    def panels(self) -> int:
        return self.block_m // PANEL_TOKENS

    @property
    def stages(self) -> int:
        """Past three strips, one stage keeps enough bytes in flight."""
        return 2 if self.strips <= 3 else 1

    def registers(self, problem: Problem) -> int:
        """The limit, which leaves room for four, three or two warps on each scheduler."""
        needed = self.panels * (16 + 4 * self.strips) + 3 * self.strips
        needed += 8 * (problem.form == "list") + 4 * self.panels * (problem.a_format == "fp4")
        return 128 if needed <= 64 else 168 if needed <= 104 else 255

    def schedule(self, problem: Problem) -> Schedule:
        """A tile's rows are spread over an atom, so the tiles cover whole atoms."""
        block_n = self.weight_rows // (1 + problem.dual)
        return Schedule(self.block_m, block_n, n_alignment=ATOM_ROWS)

    @property
    def header_bytes(self) -> int:
        return round_up(self.weight_rows * 8 + self.block_m * 4 + _BARRIER_BYTES, 128)

    def warp_bytes(self, problem: Problem) -> int:
        """A warp's ring, which takes its sums after the main loop."""
        # Each of an NVFP4 token's four lanes has a word of scales.
        token_bytes = BLOCK_K // 2 + 16 if problem.a_format == "fp4" else BLOCK_K * 2
        stage = self.block_m * token_bytes + self.weight_rows * (BLOCK_K // 2 + BLOCK_K // BLOCK)
        return round_up(max(self.stages * stage, self._sums_bytes), 128)

    def smem_bytes(self, problem: Problem, split: int) -> int:
        rings = self.warps * self.warp_bytes(problem)
        return self.header_bytes + rings + (split - 1) * self._sums_bytes

    def ctas_per_sm(self, problem: Problem, target: Target, split: int) -> int:
        by_registers = _REGISTERS_PER_SM // (round_up(self.registers(problem), 8) * 32 * self.warps)
        room = target.smem_bytes + RESERVED_SMEM_BYTES
        return min(by_registers, room // (self.smem_bytes(problem, split) + RESERVED_SMEM_BYTES))

    @property
    def _sums_bytes(self) -> int:
        return self.block_m * (self.weight_rows + 4) * 4
