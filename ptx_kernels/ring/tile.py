"""One tile of the ring kernel, and how it shares out smem and registers."""

from typing import NamedTuple

from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_BYTES, ATOM_K
from hybrid_fp4.core.target import RESERVED_SMEM_BYTES, Target
from hybrid_fp4.ptx_kernels.constants import FP8_TABLE_BYTES, PANEL_TOKENS
from hybrid_fp4.ptx_kernels.groups import atom_rows_spanned
from hybrid_fp4.ptx_kernels.prepass import Prepass

MMA_ROWS = 16

_MOST_STAGES = 8
_BLOCK_SCALED_MMA = (120, 121)


class TileConfig(NamedTuple):
    block_m: int
    weight_rows: int
    """In a dual GEMM, gate and up rows together."""
    row_warps: int
    """Warps with weight rows of their own."""
    k_warps: int = 1
    """Warps that split the K of the same rows."""
    ctas_per_sm: int = 1
    in_fp8: bool = False

    @property
    def warps(self) -> int:
        return self.row_warps * self.k_warps

    @property
    def warp_row_tiles(self) -> int:
        return self.weight_rows // self.row_warps // MMA_ROWS

    def block_n(self, problem: Problem) -> int:
        return self.weight_rows // (1 + problem.dual)

    def mma_format(self, problem: Problem, target: Target) -> str:
        if self.in_fp8:
            return "e4m3"
        if problem.a_format == "fp4" and target.capability not in _BLOCK_SCALED_MMA:
            return "fp16"
        return problem.a_format

    def prepass(self, problem: Problem, target: Target) -> Prepass | None:
        converts = self.mma_format(problem, target) != problem.a_format
        return Prepass(self.in_fp8, permuted=False) if converts else None

    def block_k(self, problem: Problem, target: Target) -> int:
        """A step covers one atom in 16 bits, and two with the narrower MMAs."""
        step_atoms = 2 if self.mma_format(problem, target) in ("e4m3", "fp4") else 1
        return self.k_warps * step_atoms * ATOM_K

    def widths(self, problem: Problem) -> range:
        """The numbers of tokens that have a main loop. A tile runs the narrowest that holds it.

        A dense GEMM gets no loop for half of `block_m` or less, since a smaller tile serves that.
        """
        step = PANEL_TOKENS if self.block_m <= 48 else 2 * PANEL_TOKENS
        if problem.form == "dense":
            step = PANEL_TOKENS if self.block_m <= 64 else 2 * PANEL_TOKENS
            return range(round_up(self.block_m // 2 + 1, step), self.block_m + 1, step)
        return range(step, self.block_m + 1, step)

    def stage_bytes(self, problem: Problem, target: Target, tokens: int = 0) -> int:
        """`Stage` in `csrc/ring/config.cuh` asserts this. With `tokens`, only the part in use."""
        atoms = self.block_k(problem, target) // ATOM_K
        token_bytes = {"fp4": 36, "e4m3": 64}.get(self.mma_format(problem, target), 128)
        scales = (1 + problem.dual) * atom_rows_spanned(self.block_n(problem)) * ATOM_BYTES
        padding = {1: 0, 2: 64}.get(atoms, 32)
        codes = self.weight_rows * ATOM_K // 2 + padding
        per_atom = (tokens or self.block_m) * token_bytes + scales + codes
        return round_up(atoms * per_atom, 128)

    def stages(self, problem: Problem, target: Target) -> int:
        return min(self._room(target) // self.stage_bytes(problem, target), _MOST_STAGES)

    def fits(self, problem: Problem, target: Target) -> bool:
        return self.stages(problem, target) >= 2 and self._partial_bytes <= self._room(target)

    def shares_out_copies(self, problem: Problem, target: Target) -> bool:
        """The loader gives each atom of a row of scales to one warp."""
        return self.warps % (self.block_k(problem, target) // ATOM_K) == 0

    def smem_bytes(self, problem: Problem, target: Target) -> int:
        ring = self.stages(problem, target) * self.stage_bytes(problem, target)
        return self.in_fp8 * FP8_TABLE_BYTES + max(ring, self._partial_bytes)

    @property
    def _partial_bytes(self) -> int:
        """Warps that split K add up their sums in the stages' memory."""
        return (self.k_warps > 1) * self.k_warps * self.block_m * self.weight_rows * 4

    def _room(self, target: Target) -> int:
        share = (target.smem_bytes + RESERVED_SMEM_BYTES) // self.ctas_per_sm - RESERVED_SMEM_BYTES
        return share - self.in_fp8 * FP8_TABLE_BYTES
