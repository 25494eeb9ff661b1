"""The ring family's kernels, and the problems that they suit."""

from dataclasses import dataclass

from hybrid_fp4.core import fp8
from hybrid_fp4.core.kernel import Family
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.schedule import Schedule
from hybrid_fp4.core.target import ARCHITECTURES, Target
from hybrid_fp4.ptx_kernels.base import PtxKernel, unaligned_rows
from hybrid_fp4.ptx_kernels.ring import launches, time_model
from hybrid_fp4.ptx_kernels.ring.tile import TileConfig
from hybrid_fp4.ptx_kernels.runtime.launch import Program

_CAPABILITIES = frozenset(target.capability for target in ARCHITECTURES.values())
_FP8_MMA = (89, 120, 121)  # On sm_90 to sm_110, ptxas emulates it in fp16.
# About where the estimates of `sliced` overtake these kernels' on a B200.
_SLICED_TOKENS, _SLICED_FLOPS = 512, 1e10
_SCALED_TOKENS = 256


@dataclass(frozen=True)
class RingKernel(PtxKernel):
    tile: TileConfig
    streams: bool = False
    """Stream-K for the tiles that do not fill a wave."""

    @property
    def name(self) -> str:
        tile = self.tile
        name = f"ring_{tile.block_m}x{tile.weight_rows}_w{tile.warps}"
        return name + "_fp8" * tile.in_fp8 + "_streamk" * self.streams

    @property
    def rounds_to_fp8(self) -> bool:
        return self.tile.in_fp8

    def declines(self, problem: Problem, target: Target) -> str | None:
        if target.capability not in _CAPABILITIES:
            return f"the ring kernels are not built for {target.arch}"
        if reason := unaligned_rows(problem):
            return reason
        if self.rounds_to_fp8 and target.capability not in _FP8_MMA:
            return f"{target.arch} has no FP8 mma.sync"
        if self.rounds_to_fp8 and (reason := fp8.obstacle(problem)):
            return reason
        size = self.tile.block_m, self.tile.weight_rows
        if problem.form == "experts" and size == (40, 256):
            return "the tile leaves no registers for the search through the offsets"
        if problem.a_gathered and size == (128, 256):
            return "the tile leaves no registers for a gather"
        if not self.tile.fits(problem, target):
            return "too few stages of the tile fit in smem"
        if not self.tile.shares_out_copies(problem, target):
            return "the tile's warps cannot share out the copies of a stage this deep"
        if self.streams and problem.form != "dense":
            return "stream-K is for plain and dual GEMMs"
        schedule = Schedule(self.tile.block_m, self.tile.block_n(problem))
        if sum(schedule.tiles(problem, group) for group in range(len(problem.shapes))) > 1 << 30:
            return "a 32-bit index cannot count so many tiles"
        return None

    def estimate(self, problem: Problem, target: Target) -> float:
        return time_model.estimate(problem, target, self.tile, self.streams)

    def program(self, problem: Problem, target: Target) -> Program:
        return launches.describe(problem, target, self.tile, self.streams)


_NARROW_TILES = (
    TileConfig(8, 16, row_warps=1, k_warps=8),
    *(TileConfig(m, 48, row_warps=3, k_warps=4) for m in (16, 32, 40)),
    *(TileConfig(m, 64, row_warps=2, k_warps=4) for m in (32, 40)),
    TileConfig(64, 64, row_warps=4, k_warps=2),
)
"""They fill the card from a small N, with no second launch."""

_SHARING_TILES = tuple(
    TileConfig(m, 128, row_warps=4, ctas_per_sm=ctas)
    for m, ctas in ((16, 4), (32, 3), (48, 3), (80, 2))
)
"""CTAs that share an SM hide each other's start and end, which matters where K is short."""

_STREAMED_TILES = (
    *(TileConfig(m, 32, row_warps=2, k_warps=4) for m in (16, 32)),
    *(TileConfig(m, 128, row_warps=4, k_warps=2) for m in (32, 48, 64)),
    *(TileConfig(m, 256, row_warps=8, k_warps=2) for m in (16, 40)),
    TileConfig(64, 192, row_warps=6, k_warps=2),
    *(TileConfig(m, 256, row_warps=8) for m in (64, 96, 128)),
    TileConfig(64, 128, row_warps=4, k_warps=2, in_fp8=True),
    *(TileConfig(m, 256, row_warps=8, in_fp8=True) for m in (64, 96)),
)
"""These come with and without stream-K."""

TILES = _NARROW_TILES + _SHARING_TILES + _STREAMED_TILES
KERNELS = (*map(RingKernel, TILES), *(RingKernel(tile, streams=True) for tile in _STREAMED_TILES))


def _unsuited(problem: Problem, target: Target) -> str | None:
    if target.capability == 90:
        return "wgmma is faster"
    if problem.a_format == "fp4" and target.has_tensor_memory and target.has_fp4_cores:
        return "tcgen05 multiplies NVFP4 tokens as they are"
    if problem.form == "list":
        return None
    tokens = problem.tokens_per_matrix
    if target.has_tensor_memory and tokens > _SLICED_TOKENS and problem.flops > _SLICED_FLOPS:
        return f"over {_SLICED_TOKENS} tokens, dequantizing once for tcgen05 should win"
    # Triton issues the same MMA there. For sm_121 it does so only from release 3.8.
    is_scaled = target.capability == 120 and problem.a_format == "fp4"
    if is_scaled and problem.form == "dense" and tokens > _SCALED_TOKENS:
        return f"over {_SCALED_TOKENS} tokens, tl.dot_scaled should be as fast"
    return None


FAMILY = Family(
    "ring",
    "ptx",
    KERNELS,
    _CAPABILITIES,
    run_on=frozenset({90}),
    unsuited=_unsuited,
    copy_time=time_model.copy_time,
)
