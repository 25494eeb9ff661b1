"""Stream-K: which tiles are shared out along K, and the launch that adds their parts up.

`csrc/stream_k` has the device side.
"""

from typing import NamedTuple

from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.schedule import Schedule
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.groups import has_wide_stores, problem_defines
from hybrid_fp4.ptx_kernels.prepass import GroupInputs
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Struct

_MOST_PARTS = 16
_FEWEST_K_BLOCKS = 2


class StreamK(NamedTuple):
    first_tile: int = 0
    tiles: int = 0
    k_blocks: int = 0
    workers: int = 0
    """0 if no tile is streamed."""

    @property
    def slots(self) -> int:
        """Room for every worker's part of every tile that it touches."""
        return self.workers + self.tiles


def stream_last_wave(tiles: int, k_blocks: int, wave: int) -> StreamK:
    """`wave` is the number of CTAs that the GPU runs at once."""
    rest = tiles % wave
    workers = min(wave, rest * min(k_blocks // _FEWEST_K_BLOCKS, _MOST_PARTS))
    if workers <= rest:
        return StreamK()
    # If the workers divide evenly among the tiles, none of them writes partial sums for two tiles.
    # That is worth a few idle SMs.
    even = workers // rest * rest
    if even > rest and even >= 0.9 * workers:
        workers = even
    return StreamK(tiles - rest, rest, k_blocks, workers)


def describe_reduce(
    problem: Problem,
    target: Target,
    schedule: Schedule,
    inputs: GroupInputs,
    stream_k: Struct,
    mma_format: str,
) -> Launch:
    """One large CTA for each SM, since small ones would crowd onto those that finish first."""
    wide_stores = has_wide_stores(problem)
    # With 32 warps a thread has 64 registers, which is too few for these two epilogues.
    warps = 24 if problem.dual or (problem.a_row_scales and not wide_stores) else 32
    defines: dict[str, int | str] = {
        **problem_defines(problem),
        "MMA_FORMAT": mma_format,
        "WIDE_STORES": int(wide_stores),
        "WARPS": warps,
    }
    return Launch(
        Source("stream_k/reduce.cu", tuple(defines.items())),
        blocks=target.sms,
        threads=warps * 32,
        params=Struct(
            group=inputs.group,
            fp8_scales=inputs.fp8_scales,
            stream_k=stream_k,
            block_m=schedule.block_m,
            block_n=schedule.block_n,
        ),
        use_pdl=target.has_dependent_launch,
        smem_carveout=target.most_carveout,
    )
