"""The configurations of the two Triton families that read NVFP4 weights in their main loop."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.cost_model import constants_for, makespan, soft_max, tiles_of, traffic_of
from hybrid_fp4.core.kernel import Family
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_K
from hybrid_fp4.core.target import OLDEST_CAPABILITY, Target
from hybrid_fp4.triton_kernels.base import EVERY_GPU, TritonKernel
from hybrid_fp4.triton_kernels.releases import can_use_tma, uses_fp4_mma
from hybrid_fp4.triton_kernels.spec import Spec, takes_whole_atoms

if TYPE_CHECKING:
    from hybrid_fp4.triton_kernels.launch import Program

_SPARE_SMEM_BYTES = 16 * 1024
_MAX_PARTIAL_BYTES = 128 << 20


@dataclass(frozen=True)
class PackedKernel(TritonKernel):
    dequantizes: bool
    """`tl.dot` on dequantized tiles, rather than `tl.dot_scaled`."""
    block_m: int
    weight_rows: int
    warps: int
    split_k: int = 1
    max_stages: int = 4
    max_registers: int | None = None
    """On Hopper, so that two programs share an SM."""

    rounds_to_fp8 = False

    @property
    def name(self) -> str:
        # Tuning tables store these names, so "decode" still stands for dequantizing.
        prefix = "decode" if self.dequantizes else "scaled"
        suffix = f"_k{self.split_k}" * (self.split_k > 1)
        return f"{prefix}_{self.block_m}x{self.weight_rows}{suffix}"

    def declines(self, problem: Problem, target: Target) -> str | None:
        if problem.a_gathered:
            return "the Triton kernels do not gather tokens"
        if target.capability < OLDEST_CAPABILITY:
            return f"the Triton kernels need a GPU of sm_80 or later, not {target.arch}"
        native = uses_fp4_mma(problem, target)
        if self.dequantizes and native:
            return "tl.dot_scaled serves this problem"
        if not self.dequantizes and not native:
            return "tl.dot_scaled needs FP4 tensor cores and fp4 activations"
        if self.dequantizes and self.block_m >= 128 and target.has_tensor_memory:
            # Triton 3.6 gives each of a step's four dots its own accumulator.
            return "the tile does not fit in tensor memory"
        if self._stages(problem, target) < 2:
            return "the tile does not fit in shared memory"
        if (
            self.split_k > 1
            and self._own_spec(problem, target).partial_bytes(problem) > _MAX_PARTIAL_BYTES
        ):
            return "the partial sums would take too much memory"
        return None

    def estimate(self, problem: Problem, target: Target) -> float:
        """Fitted to the dequantizing kernels on Hopper, and a guess everywhere else."""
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

    def _describe(self, problem: Problem, target: Target) -> Program:
        from hybrid_fp4.triton_kernels import programs

        return programs.describe(
            problem,
            self._own_spec(problem, target),
            self.dequantizes,
            self.warps,
            self._stages(problem, target),
            self.max_registers if target.capability == 90 else None,
        )

    def _uses_tma(self, problem: Problem, target: Target) -> bool:
        """A list would need descriptors for each group, and a partial atom may be padded by NaN."""
        if self.dequantizes or problem.form == "list" or problem.shapes[0][2] % ATOM_K:
            return False
        if not can_use_tma(target):
            return False
        if problem.a_row_gap:
            # A small descriptor with gaps can fault on Blackwell, unless it is mended as in
            # ptx_kernels/runtime/driver.py. Triton 3.6 does not do that.
            return False
        # Triton 3.6 fails on two tcgen05 MMAs that share gathered scales.
        shares_gathered = problem.dual and not takes_whole_atoms(problem, self.block_m)
        return not (shares_gathered and target.has_tensor_memory)

    def _weight_rows(self, problem: Problem, target: Target) -> int:
        """TMA cannot interleave gate and up rows, so each matrix then has a whole tile."""
        return self.weight_rows * (1 + (problem.dual and self._uses_tma(problem, target)))

    def _block_k(self, problem: Problem, target: Target) -> int:
        """With the RTX cards' shared memory, steps of 256 would leave too few stages."""
        is_short = self.dequantizes or (
            self._uses_tma(problem, target) and target.smem_bytes < 128 << 10
        )
        return 128 if is_short else 256

    def _stages(self, problem: Problem, target: Target) -> int:
        block_k = self._block_k(problem, target)
        packed_row_bytes = block_k // 2 + block_k // 16
        token_bytes = block_k * 2 if self.dequantizes else packed_row_bytes
        stage_bytes = (
            self.block_m * token_bytes + self._weight_rows(problem, target) * packed_row_bytes
        )
        return min((target.smem_bytes - _SPARE_SMEM_BYTES) // stage_bytes, self.max_stages)

    def _own_spec(self, problem: Problem, target: Target) -> Spec:
        spec = self._spec(
            problem, self._weight_rows(problem, target), self._block_k(problem, target)
        )
        return replace(spec, split_k=self.split_k, use_tma=self._uses_tma(problem, target))


KERNELS = (
    *(PackedKernel(True, 16, 64, 4, split) for split in (1, 4, 8)),
    PackedKernel(True, 64, 64, 4, max_stages=3),
    *(PackedKernel(True, 64, 128, 4, split, max_stages=3) for split in (1, 4, 8)),
    *(
        PackedKernel(True, 128, 128, 8, split, max_stages=2, max_registers=128)
        for split in (1, 2, 4)
    ),
    PackedKernel(True, 128, 256, 8, max_stages=3),
    *(PackedKernel(False, 16, 128, 4, split) for split in (1, 4)),
    *(PackedKernel(False, 64, 128, 4, split) for split in (1, 4)),
    PackedKernel(False, 128, 128, 8),
)

FAMILIES = (
    Family(
        "dequantize", "triton", [k for k in KERNELS if k.dequantizes], EVERY_GPU, frozenset({90})
    ),
    Family("scaled", "triton", [k for k in KERNELS if not k.dequantizes], EVERY_GPU, frozenset()),
)
