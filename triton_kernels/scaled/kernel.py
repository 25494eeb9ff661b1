"""The `scaled` family's configurations, and the problems for which they load through TMA."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from hybrid_fp4.core.kernel import Family
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_K
from hybrid_fp4.core.target import Target
from hybrid_fp4.triton_kernels.base import EVERY_GPU
from hybrid_fp4.triton_kernels.constexprs import takes_whole_atoms
from hybrid_fp4.triton_kernels.packed_kernel import PackedKernel, nvfp4_bytes
from hybrid_fp4.triton_kernels.versions import can_use_tma, uses_fp4_mma

if TYPE_CHECKING:
    from hybrid_fp4.triton_kernels.runtime import Program


@dataclass(frozen=True)
class ScaledKernel(PackedKernel):
    name_prefix = "scaled"

    def _obstacle(self, problem: Problem, target: Target) -> str | None:
        if not uses_fp4_mma(problem, target):
            return "tl.dot_scaled needs FP4 tensor cores and fp4 activations"
        return None

    def _uses_tma(self, problem: Problem, target: Target) -> bool:
        # A list would need descriptors for each group. And if K ends inside an atom, TMA would also
        # load the atom's padding, which may be NaN.
        if problem.form == "list" or problem.shapes[0][2] % ATOM_K or not can_use_tma(target):
            return False
        if problem.a_row_gap:
            # A small descriptor with gaps can fault on Blackwell, unless it is mended as in
            # ptx_kernels/runtime/driver.py. Triton 3.6 does not do that.
            return False
        # Triton 3.6 fails on two tcgen05 MMAs that share gathered scales.
        shares_gathered = problem.dual and not takes_whole_atoms(problem, self.block_m)
        return not (shares_gathered and target.has_tensor_memory)

    def _weight_rows(self, problem: Problem, target: Target) -> int:
        """TMA cannot interleave gate and up rows, so with TMA each matrix gets a whole tile."""
        return self.weight_rows * (1 + (problem.dual and self._uses_tma(problem, target)))

    def _block_k(self, problem: Problem, target: Target) -> int:
        """With the RTX cards' shared memory, steps of 256 would leave TMA too few stages."""
        return 128 if self._uses_tma(problem, target) and target.smem_bytes < 128 << 10 else 256

    def _token_bytes(self, block_k: int) -> int:
        return nvfp4_bytes(block_k)

    def _describe(self, problem: Problem, target: Target) -> Program:
        from hybrid_fp4.triton_kernels.scaled import launches

        spec = replace(self._gemm_spec(problem, target), use_tma=self._uses_tma(problem, target))
        return launches.describe(problem, spec, self.warps, self._stages(problem, target))


KERNELS = (
    *(ScaledKernel(16, 128, 4, split) for split in (1, 4)),
    *(ScaledKernel(64, 128, 4, split) for split in (1, 4)),
    ScaledKernel(128, 128, 8),
)

FAMILY = Family("scaled", "triton", KERNELS, EVERY_GPU, run_on=frozenset())
