"""The wgmma family's kernels: each tile, with each way to split K."""

from dataclasses import dataclass

from hybrid_fp4.core import fp8
from hybrid_fp4.core.kernel import Family
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.base import PtxKernel, oversized_cluster, unaligned_rows
from hybrid_fp4.ptx_kernels.groups import has_wide_stores
from hybrid_fp4.ptx_kernels.nvfp4_output.operands import fits_nvfp4_output
from hybrid_fp4.ptx_kernels.runtime.launch import Program
from hybrid_fp4.ptx_kernels.wgmma import launches, time_model
from hybrid_fp4.ptx_kernels.wgmma.tile import WIDTH_STEP, TileConfig


@dataclass(frozen=True)
class WgmmaKernel(PtxKernel):
    tile: TileConfig
    split: int = 1
    """CTAs in a cluster, which split the K of one tile, or of their tiles' overlap."""
    streams: bool = False
    """Stream-K for the tiles that do not fill a wave."""

    @property
    def name(self) -> str:
        block_m, weight_rows, route, overlaps = self.tile
        name = f"{'wgmma' if self.tile.uses_wgmma else 'mma'}_{block_m}x{weight_rows}"
        name += f"_{route}" * (route != "plain")
        if overlaps:
            return name + "_overlap"
        return name + f"_k{self.split}" * (self.split > 1) + "_streamk" * self.streams

    @property
    def rounds_to_fp8(self) -> bool:
        return self.tile.route == "fp8"

    @property
    def cluster(self) -> int:
        return self.split

    @property
    def takes_groups(self) -> bool:
        # A group's tiles narrow their MMAs in steps, and need no sizes between those.
        is_between_steps = self.tile.uses_wgmma and self.tile.block_m % WIDTH_STEP > 0
        shares_tiles = self.streams or self.tile.overlaps
        return not (is_between_steps or shares_tiles or self.tile in _DENSE_TILES)

    def declines(self, problem: Problem, target: Target) -> str | None:
        if target.capability != 90:
            return f"wgmma needs sm_90, not {target.arch}"
        if reason := unaligned_rows(problem) or oversized_cluster(self.cluster, target):
            return reason
        if self.rounds_to_fp8 and (reason := fp8.obstacle(problem)):
            return reason
        if problem.form != "dense" and not self.takes_groups:
            return "the kernel is for plain and dual GEMMs"
        if problem.a_gathered:
            prepass = self.tile.prepass(problem)
            if prepass is None:
                return "only tokens from the prepass are gathered"
            if prepass.token_bytes(problem, 0) > 1 << 32:
                return "a gather reaches only 4 GiB of tokens"
        plain = self.tile._replace(route="plain", overlaps=False)
        if self.tile.route == "permuted" and plain in TILES and plain.is_permuted(problem):
            return "the plain route permutes these tokens too"
        if reason := _lack_of_registers(self.tile, problem):
            return reason
        if self.tile.stages(problem, target) < self.tile.fewest_stages:
            return "too few stages of the tile fit in smem"
        return None

    def can_quantize_out(self, problem: Problem, target: Target) -> bool:
        is_staged = self.tile.staging_tokens(problem, target) > 0 and self.split == 1
        has_registers = self.tile[:2] != (96, 256)
        return is_staged and has_registers and not self.streams and fits_nvfp4_output(problem)

    def estimate(self, problem: Problem, target: Target) -> float:
        return time_model.estimate(problem, target, self.tile, self.split, self.streams)

    def program(self, problem: Problem, target: Target) -> Program:
        return launches.describe(problem, target, self.tile, self.split, self.streams)


def _lack_of_registers(tile: TileConfig, problem: Problem) -> str | None:
    if problem.a_gathered and tile.weight_rows == 256:
        return "the tile leaves no registers for a gather"
    if problem.form == "experts" and tile[:2] == (96, 256):
        return "the tile leaves no registers for the search through the offsets"
    if tile[:3] == (128, 256, "fp8") and not has_wide_stores(problem):
        return "the tile leaves no registers for stores of single values"
    if problem.epilogue.activation != "gelu":
        return None
    if tile.route == "permuted" and tile.block_m > 96 and tile.weight_rows > 128:
        return "the tile leaves no registers for GELU"
    if tile[:2] in ((80, 256), (96, 256), (160, 192)) and problem.a_row_scales:
        return "the tile leaves no registers for GELU and a scale for each token"
    return None


# These have been timed only in plain and dual GEMMs, so groups do not get them.
_DENSE_TILES = (
    *(TileConfig(144, 128, route) for route in ("plain", "fp8")),
    *(TileConfig(m, 192, "permuted") for m in (64, 80, 96, 112)),
    *(TileConfig(m, 256, "permuted") for m in (112, 128)),
    TileConfig(128, 256, "fp8"),
)
TILES = (
    TileConfig(24, 64, "fused"),
    *(TileConfig(m, 128, "fused") for m in (8, 32)),
    *(TileConfig(m, 192, "fused") for m in (8, 24, 32, 40, 48)),
    *(TileConfig(m, 256, "fused") for m in (8, 24, 32, 40, 48, 64)),
    *(TileConfig(m, 64) for m in (24, 32, 40, 48, 56, 64, 80, 96, 128)),
    *(TileConfig(m, 128) for m in (64, 80, 96, 112, 128, 160, 192, 224, 256)),
    *(TileConfig(m, 192) for m in (64, 80, 96, 128, 160)),
    *(TileConfig(m, 64, "permuted") for m in (32, 40, 48)),
    TileConfig(128, 128, "permuted"),
    *(TileConfig(m, 256, "permuted") for m in (64, 80, 96)),
    *(TileConfig(m, 64, "fp8") for m in (48, 64, 96, 128, 160)),
    *(TileConfig(m, 128, "fp8") for m in (96, 128, 160, 192, 224, 256)),
    *(TileConfig(m, 192, "fp8") for m in (64, 80, 96, 128, 160)),
    *(TileConfig(m, 256, "fp8") for m in (48, 64, 80, 96)),
    *_DENSE_TILES,
)


def _ways_to_split(tile: TileConfig) -> list[WgmmaKernel]:
    kernels = [WgmmaKernel(tile, split) for split in time_model.BUSY_SHARE]
    if tile.k_warpgroups == 1:
        kernels.append(WgmmaKernel(tile, streams=True))
    # Of two warpgroups one works alone half the time, which only wide MMAs make up for. The widest
    # leave too few registers.
    fewest_warpgroups = 2 if 112 <= tile.block_m <= 224 else 3
    # On an H200 this tile is no faster with an overlap, though its estimate would be.
    gains = tile != TileConfig(128, 256, "fp8")
    if tile.uses_wgmma and tile.row_warpgroups >= fewest_warpgroups and gains:
        kernels.append(WgmmaKernel(tile._replace(overlaps=True), split=2))
    return kernels


FAMILY = Family(
    "wgmma",
    "ptx",
    tuple(kernel for tile in TILES for kernel in _ways_to_split(tile)),
    capabilities=frozenset({90}),
    run_on=frozenset({90}),
    copy_time=time_model.copy_time,
)
