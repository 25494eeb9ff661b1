"""One tile of the wgmma kernel, and how it shares out smem and registers."""

from typing import Literal, NamedTuple

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_BYTES, ATOM_K
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.constants import FP8_TABLE_BYTES, PANEL_TOKENS
from hybrid_fp4.ptx_kernels.groups import atom_rows_spanned, has_wide_stores
from hybrid_fp4.ptx_kernels.prepass import Prepass

WARPGROUP_ROWS = 64
WIDTH_STEP = 16

_WARPGROUP_WARPS = 4
_WARP_ROWS = WARPGROUP_ROWS // _WARPGROUP_WARPS
_BARRIER_BYTES = 1024
_FP8_TABLES_BYTES = FP8_TABLE_BYTES + 2048  # The tokens' scales follow the table.
_MOST_STAGES = 12
_EXPERT_BOX_ROWS = 32
# With a smaller block_m, tiles would spend most of their time repeating the dequantization.
_LOWEST_TILE = 64

Route = Literal["plain", "fused", "permuted", "fp8"]
"""How tokens reach the MMAs.

- "plain": 16-bit tokens as they are. NVFP4 tokens and gathered ones come from the prepass.
- "fused": the kernel permutes or dequantizes them itself, once for every tile.
- "permuted": the prepass permutes 16-bit tokens, which makes the weights cheaper to dequantize.
- "fp8": the prepass rounds them to e4m3.
"""


class Memory(NamedTuple):
    """The dynamic smem of one launch."""

    stages: int
    buffer_offset: int
    size: int


class Registers(NamedTuple):
    fragments: int
    """How many MMAs' weights a consumer has room for."""
    producer: int
    consumer: int
    """`producer` and `consumer` go to setmaxnreg. 0 if the consumers need no more registers."""


class TileConfig(NamedTuple):
    block_m: int
    weight_rows: int
    """In a dual GEMM, gate and up rows together."""
    route: Route = "plain"
    overlaps: bool = False
    """Whether the tiles of two CTAs overlap by one warpgroup. See `csrc/wgmma/overlap.cuh`."""

    @property
    def row_warpgroups(self) -> int:
        return self.weight_rows // WARPGROUP_ROWS

    @property
    def k_warpgroups(self) -> int:
        """One warpgroup cannot keep an SM busy, so two share the rows of the smallest tile."""
        return 2 if self.row_warpgroups == 1 else 1

    @property
    def consumers(self) -> int:
        return self.row_warpgroups * self.k_warpgroups

    @property
    def fewest_stages(self) -> int:
        """A warpgroup holds two stages at a time, while a third is on its way.

        In a fused kernel each of four producer warps needs a stage, and two if it converts late.
        """
        return (4 if self.route == "fused" else 3) * self.k_warpgroups

    @property
    def uses_wgmma(self) -> bool:
        """`mma.sync` is faster for one or two panels."""
        return self.block_m > 16

    @property
    def _commits_whole_stages(self) -> bool:
        """One commit group for each stage needs all its fragments in registers, which only FP8
        has room for, and three warpgroups to hide each other's dequantization."""
        return self.route == "fp8" and self.row_warpgroups == 3

    def mma_format(self, problem: Problem) -> str:
        if self.route == "fp8":
            return "e4m3"
        return "bf16" if problem.a_format == "bf16" else "fp16"

    def block_k(self, problem: Problem) -> int:
        """The widest tiles take 64. At 128 only three stages would fit, and no staging buffer."""
        return 64 if self.block_m > 192 and self.route == "plain" else 128

    def block_n(self, problem: Problem) -> int:
        return self.weight_rows // (1 + problem.dual)

    def cluster_n(self, problem: Problem) -> int:
        """The columns that the CTAs of one cluster cover together."""
        rows = self.weight_rows + self.overlaps * (self.weight_rows - WARPGROUP_ROWS)
        return rows // (1 + problem.dual)

    def atom_rows(self, problem: Problem) -> int:
        step = WARPGROUP_ROWS // (1 + problem.dual) if self.overlaps else None
        return atom_rows_spanned(self.block_n(problem), step)

    def widths(self, problem: Problem) -> range:
        """The MMA N sizes that are compiled. A tile runs the main loop of the first that fits.

        Where warpgroups split K, ptxas would serialize the MMAs of several loops.
        """
        if problem.form == "dense" or self.k_warpgroups > 1 or self.block_m % WIDTH_STEP:
            return range(self.block_m, self.block_m + 1)
        # A tile for many tokens seldom gets so few that a loop for 16 would pay.
        narrowest = WIDTH_STEP if self.block_m <= 64 else 2 * WIDTH_STEP
        return range(narrowest, self.block_m + 1, WIDTH_STEP)

    def heights(self, problem: Problem) -> range:
        """With few experts, the kernel picks the smallest of these `block_m` that adds no wave."""
        lowers = problem.form == "experts" and self.k_warpgroups == 1
        lowest = min(self.block_m, _LOWEST_TILE) if lowers else self.block_m
        return range(lowest, self.block_m + 1, WIDTH_STEP)

    def height(self, problem: Problem, m: int) -> int:
        """The tokens in each tile but the last, when `Tiling::place` cuts up `m` of them."""
        even = ceil_div(m, ceil_div(m, self.block_m))
        narrows = len(self.widths(problem)) > 1
        return round_up(even, WIDTH_STEP) if narrows and m > self.block_m else even

    def a_box_rows(self, problem: Problem, m: int) -> int:
        """The tokens of one TMA load. Loads have a fixed cost, so only large expert tiles split."""
        if problem.form != "experts":
            return self.height(problem, m)
        return _EXPERT_BOX_ROWS if self.block_m >= 128 else min(self.block_m, m)

    def has_prepass(self, problem: Problem) -> bool:
        if self.route == "plain":
            return problem.a_format == "fp4" or problem.a_gathered
        return self.route != "fused"

    def prepass(self, problem: Problem) -> Prepass | None:
        in_fp8 = self.route == "fp8"
        return Prepass(in_fp8, self.is_permuted(problem)) if self.has_prepass(problem) else None

    def is_permuted(self, problem: Problem) -> bool:
        """Whether K is permuted. Where a prepass runs anyway, that costs nothing."""
        return self.route != "plain" or (self.has_prepass(problem) and self.block_k(problem) == 128)

    @property
    def token_bytes(self) -> int:
        """The size of one value of a token, as the MMAs read it."""
        return 1 if self.route == "fp8" else 2

    @property
    def header_bytes(self) -> int:
        return _BARRIER_BYTES + _FP8_TABLES_BYTES * (self.route == "fp8")

    def stage_bytes(self, problem: Problem) -> int:
        code_rows, atom_rows = (
            self.weight_rows,
            (1 + problem.dual) * self.atom_rows(problem),
        )
        if self.route == "fused" and problem.a_format == "fp4":
            code_rows, atom_rows = code_rows + self.block_m, atom_rows + 2
        per_value = self.block_m * self.token_bytes + atom_rows * ATOM_BYTES // ATOM_K
        return round_up(
            self.block_k(problem) * per_value + self.block_k(problem) // 2 * code_rows, 1024
        )

    def stages(self, problem: Problem, target: Target, buffer_bytes: int = 0) -> int:
        room = target.smem_bytes - self.header_bytes - buffer_bytes
        stages = min(room // self.stage_bytes(problem), _MOST_STAGES)
        return stages - stages % self.k_warpgroups

    def staging_tokens(self, problem: Problem, target: Target) -> int:
        """The tokens of one TMA store. 0 for a tile so small that direct stores end sooner."""
        always_splits = self.k_warpgroups > 1 or self.overlaps
        if self.block_m < 64 or always_splits or not has_wide_stores(problem):
            return 0
        whole, half = (
            self.stages(problem, target, tokens * self.block_n(problem) * 2)
            for tokens in (self.block_m, self.block_m // 2)
        )
        return self.block_m if whole >= min(half, 4) else self.block_m // 2

    @property
    def _split_panels(self) -> int:
        """What a warp has once warpgroups that split K have swapped halves."""
        return ceil_div(self.block_m // PANEL_TOKENS, self.k_warpgroups)

    @property
    def split_runs(self) -> int:
        """Into how many runs a warp cuts those panels, each of which one CTA adds up."""
        panels = self._split_panels
        return 4 if panels >= 12 and panels % 4 == 0 else 2 if panels >= 4 else 1

    def partial_bytes(self, problem: Problem, split: int) -> int:
        """The buffer of `csrc/wgmma/split_k.cuh`, in a cluster of `split` CTAs."""
        panels, runs = self._split_panels, self.split_runs
        warps = (1 if self.overlaps else self.consumers) * _WARPGROUP_WARPS
        swapped = warps * panels * (self.k_warpgroups > 1)
        received = ceil_div(warps * runs, split) * (split - 1) * ceil_div(panels, runs)
        return (swapped + received) * PANEL_TOKENS * _WARP_ROWS * 4

    def memory(self, problem: Problem, target: Target, split: int) -> Memory:
        """Partial sums reuse the stages' memory if a buffer of their own would leave too few."""
        buffer = self.staging_tokens(problem, target) * self.block_n(problem) * 2
        if split * self.k_warpgroups > 1:
            buffer = self.partial_bytes(problem, split)
            stages = self.stages(problem, target)
            if self.stages(problem, target, buffer) < self.fewest_stages:
                size = max(stages * self.stage_bytes(problem), buffer)
                return Memory(stages, self.header_bytes, self.header_bytes + size)
        stages = self.stages(problem, target, buffer)
        end = self.header_bytes + stages * self.stage_bytes(problem)
        # Two CTAs must not fit on one SM, or an early launch would pair them up while others idle.
        return Memory(stages, end, max(end + buffer, target.smem_bytes // 2))

    def registers(self, problem: Problem) -> Registers:
        at_launch = 512 // (self.consumers + 1) // 8 * 8
        producer = {"dense": 32, "list": 40, "experts": 56}[problem.form]
        if self.route == "fused":
            producer = 64 if self.consumers == 4 else 56
        elif problem.a_gathered and self.consumers == 2:
            producer = 72  # A gather holds an address for each panel.
        most = (at_launch * (self.consumers + 1) - producer) // self.consumers // 8 * 8
        needed = self.block_m // 2 + (48 if self.is_permuted(problem) else 64)
        needed += 12 * (self.route == "fp8") + 4 * problem.a_row_scales
        mmas_per_stage = self.block_k(problem) * self.token_bytes // 32
        fragments = 8 if mmas_per_stage == 8 and needed + 32 <= most else 4
        if self.consumers == 4 and self.block_m > 96:
            fragments = 2  # With more beside so many accumulators, ptxas serializes the MMAs.
        # GELU's epilogue can take more registers than the main loop.
        needed += 4 * fragments + 24 * (problem.epilogue.activation == "gelu")
        return Registers(fragments, producer, 0 if needed < at_launch else most)

    def commit_groups(self, problem: Problem) -> tuple[int, int]:
        """The MMAs in each, and how many groups are in flight. The choices were timed on Hopper.

        Smaller groups spread the dequantization better between the MMAs. But narrow MMAs leave no
        time for the further waits.
        """
        fragments = self.registers(problem).fragments
        if self._commits_whole_stages:
            return fragments, 1
        if self.block_m < 80:
            return fragments // 2, 2
        if self.row_warpgroups == 2 and self.block_k(problem) == 128:
            return fragments // 4, 4
        if self.block_m <= 96 and not self.is_permuted(problem):
            return 2, 2
        return fragments // 2, 2
