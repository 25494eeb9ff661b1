"""The tcgen05 family's kernels: each tile, with each way to split K."""

from dataclasses import dataclass

from hybrid_fp4.core.kernel import Family
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.base import PtxKernel, oversized_cluster, unaligned_rows
from hybrid_fp4.ptx_kernels.nvfp4_output.operands import fits_nvfp4_output
from hybrid_fp4.ptx_kernels.runtime.launch import Program
from hybrid_fp4.ptx_kernels.tcgen05 import launches, time_model
from hybrid_fp4.ptx_kernels.tcgen05.tile import TileConfig

_CAPABILITIES = frozenset({100, 103})


@dataclass(frozen=True)
class Tcgen05Kernel(PtxKernel):
    tile: TileConfig
    split: int = 1
    """CTAs in a cluster, which split the K of one tile."""

    @property
    def name(self) -> str:
        block_m, block_n, swap_ab = self.tile
        suffix = "_swap" * swap_ab + "_pair" * (self.tile.cta_group == 2)
        return f"tcgen05_{block_m}x{block_n}{suffix}" + f"_k{self.split}" * (self.split > 1)

    @property
    def cluster(self) -> int:
        return self.tile.cta_group * self.split

    def declines(self, problem: Problem, target: Target) -> str | None:
        if target.capability not in _CAPABILITIES:
            return f"tcgen05 needs sm_100 or sm_103, not {target.arch}"
        if problem.a_gathered:
            return "the tcgen05 kernels do not gather tokens"
        if problem.a_format != "fp4":
            return f"the tcgen05 kernels take NVFP4 activations, not {problem.a_format}"
        if reason := unaligned_rows(problem) or oversized_cluster(self.cluster, target):
            return reason
        if problem.dual and self.tile.mma_n > 128:
            return "two accumulators and their scales do not fit in tensor memory"
        if problem.dual and self.split > 1 and self.tile.mma_n > 64:
            return "the partial sums of two accumulators would leave too few stages"
        if target.sms < self.cluster:
            return f"a cluster of {self.cluster} needs as many SMs, not {target.sms}"
        return None

    def can_quantize_out(self, problem: Problem, target: Target) -> bool:
        return fits_nvfp4_output(problem)

    def estimate(self, problem: Problem, target: Target) -> float:
        return time_model.estimate(problem, target, self.tile, self.split)

    def program(self, problem: Problem, target: Target) -> Program:
        return launches.describe(problem, target, self.tile, self.split)


TILES = (
    *(TileConfig(block_m, 128, swap_ab=True) for block_m in (16, 32, 64, 128)),
    *(TileConfig(block_m, block_n) for block_m in (128, 256) for block_n in (64, 128, 256)),
)
KERNELS = tuple(Tcgen05Kernel(tile, split) for tile in TILES for split in tile.splits)

FAMILY = Family("tcgen05", "ptx", KERNELS, _CAPABILITIES, run_on=frozenset())
