"""The `direct` family: the configurations of `csrc/direct/direct_gemm.cu`, and their launches."""

from dataclasses import dataclass

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.estimates import CONSTANTS, makespan, soft_max, tiles_of, traffic_of
from hybrid_fp4.core.kernel import Family
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_ROWS
from hybrid_fp4.core.schedule import Schedule
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.base import PtxKernel, unaligned_rows
from hybrid_fp4.ptx_kernels.groups import ProgramBuilder, group_struct, problem_defines
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Struct

_COMB_ROWS = 32
_BLOCK_K = 128
_RESERVED_BYTES = 1024  # Of shared memory, for each CTA.
_CAPABILITIES = frozenset({80, 86, 89, 90, 100, 103, 120, 121})
_TALLEST_TILE = 16

_TIMES = CONSTANTS["ptx"]["direct"]


@dataclass(frozen=True)
class DirectKernel(PtxKernel):
    block_m: int
    weight_rows: int
    warps: int

    @property
    def name(self) -> str:
        return f"direct_{self.block_m}x{self.weight_rows}_w{self.warps}"

    def loads_ahead(self, target: Target) -> bool:
        """It takes twice the registers. The 8x64 tile gains more from twice as many CTAs, and the
        16x32 tile would spill before sm_90."""
        tile = self.block_m, self.weight_rows
        return tile != (8, 64) and (tile != (16, 32) or target.capability >= 90)

    @property
    def ctas_per_sm(self) -> int:
        registers = 256 if (self.block_m, self.weight_rows) == (16, 64) else 128
        return 2048 // registers // self.warps

    def block_n(self, problem: Problem) -> int:
        return self.weight_rows // (1 + problem.dual)

    def declines(self, problem: Problem, target: Target) -> str | None:
        if target.capability not in _CAPABILITIES:
            return f"the direct kernels are not built for {target.arch}"
        if reason := unaligned_rows(problem):
            return reason
        if problem.a_gathered:
            return "the direct kernels do not gather tokens"
        if self.block_n(problem) < _COMB_ROWS:
            return "the tile is too narrow for a gate and an up matrix"
        return None

    def estimate(self, problem: Problem, target: Target) -> float:
        """The longest of three times: to read the weights, for the busiest SM to issue its
        instructions, and for the CTAs to wait on their loads one after the other."""
        runs = tiles_of(problem, self.block_m, self.block_n(problem))
        issues, waits = [], []
        # Every CTA searches for its own tile, so the cost grows with the number of waves.
        start = _TIMES.cta + _TIMES.search * (problem.form != "dense")
        tiles, places = sum(number for number, _, _ in runs), target.sms * self.ctas_per_sm
        resident_warps = self.warps * min(self.ctas_per_sm, ceil_div(tiles, target.sms))
        wait = _TIMES.wait if self.loads_ahead(target) else _TIMES.unhidden_wait
        for number, tokens, k in runs:
            steps = ceil_div(k, _BLOCK_K)
            step = self._step_time(tokens, problem.a_format, resident_warps)
            issues.append((number, steps * step + _TIMES.warp * self.warps))
            turns = ceil_div(steps, self.warps)
            waits.append((number, start + turns * (wait + _TIMES.lone_step * step)))
        issuing = makespan(issues, target.sms)
        waiting = makespan(waits, places)
        reading = _TIMES.dram_byte * traffic_of(problem).weight_bytes
        # A CTA starts early only if the launch before, probably a similar one, leaves it room.
        launch = _TIMES.launch + _TIMES.late_start * (2 * tiles > places)
        return launch + soft_max(soft_max(issuing, waiting, 3), reading, _TIMES.sharpness)

    def _step_time(self, tokens: int, a_format: str, resident_warps: int) -> float:
        combs, panels = self.weight_rows // _COMB_ROWS, self.block_m // 8
        loading = _TIMES.packed_panel * panels
        if a_format != "fp4":
            # L1 serves 16-bit tokens worse the more of them the SM's warps are reading.
            loading = tokens * (_TIMES.token + _TIMES.l1_token * tokens * resident_warps)
        return combs * (_TIMES.comb + _TIMES.mma * panels) + loading

    def program(self, problem: Problem, target: Target) -> Program:
        builder = ProgramBuilder(problem)
        records, tiles = [], 0
        schedule = Schedule(self.block_m, self.block_n(problem), n_alignment=ATOM_ROWS)
        for index, (m, _, _) in enumerate(problem.shapes):
            tiles += schedule.tiles(problem, index)
            group = group_struct(problem, index)
            records.append(Struct(group=group, a_matrix_rows=m + problem.a_row_gap, work_end=tiles))
        smem_bytes = self.warps * self.block_m * (self.weight_rows + 4) * 4
        defines = problem_defines(problem) | {
            "BLOCK_M": self.block_m,
            "COMBS": self.weight_rows // _COMB_ROWS,
            "WARPS": self.warps,
            "CTAS_PER_SM": self.ctas_per_sm,
            "LOADS_AHEAD": int(self.loads_ahead(target)),
            "WHOLE_K_BLOCKS": int(all(k % _BLOCK_K == 0 for _, _, k in problem.shapes)),
            "SMEM_BYTES": smem_bytes,
        }
        # The tokens need L1. Asking for only as much smem as an even spread of the CTAs takes also
        # keeps them from crowding onto the SMs that the launch before frees first.
        resident = min(self.ctas_per_sm, ceil_div(tiles, target.sms))
        needed_bytes = resident * (smem_bytes + _RESERVED_BYTES)
        product = Launch(
            Source("direct/direct_gemm.cu", tuple(defines.items())),
            blocks=tiles,
            threads=self.warps * 32,
            params=builder.table(records),
            smem_bytes=smem_bytes,
            use_pdl=target.has_dependent_launch,
            smem_carveout=ceil_div(100 * needed_bytes, target.smem_bytes + _RESERVED_BYTES),
        )
        return builder.finish(product)


KERNELS = (
    *(DirectKernel(8, 32, warps) for warps in (2, 4, 8, 16)),
    *(DirectKernel(8, 64, warps) for warps in (2, 4, 8)),
    *(DirectKernel(16, 32, warps) for warps in (4, 8, 16)),
    *(DirectKernel(16, 64, warps) for warps in (4, 8)),
)


def _unsuited(problem: Problem, target: Target) -> str | None:
    """Every tile of tokens reads and dequantizes the weights again.

    On Hopper, one tile takes about half the time of Triton's kernels, so two should not lose to
    them. FP4 tensor cores need no dequantization, and leave room for one tile at most.
    """
    if target.capability == 90:
        return None  # The estimates decide, since they were fitted together with wgmma's.
    most = 2 * _TALLEST_TILE
    if problem.a_format == "fp4" and target.has_fp4_cores:
        if target.has_tensor_memory:
            return "memory is faster than dequantization here, so FP4 tensor cores should win"
        most = _TALLEST_TILE
    if problem.form == "experts":
        # Routing is uneven, so the mean stays at half of what a matrix may have.
        most = max(most, problem.count * most // 2)
    if sum(m for m, _, _ in problem.shapes) > most * len(problem.shapes):
        return f"more than {most} tokens"
    return None


FAMILY = Family("direct", "ptx", KERNELS, _CAPABILITIES, run_on=frozenset({90}), unsuited=_unsuited)
