"""Hopper: the configurations of `csrc/sm90/wgmma_gemm.cu`, and their launches."""

import math
from dataclasses import dataclass

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.operands import Field
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_ROWS
from hybrid_fp4.core.target import Target
from hybrid_fp4.core.words import Word, operand, scratch
from hybrid_fp4.ptx_kernels.base import PtxKernel
from hybrid_fp4.ptx_kernels.groups import (
    ProgramBuilder,
    group_struct,
    problem_defines,
    table_capacity,
)
from hybrid_fp4.ptx_kernels.runtime.launch import (
    Launch,
    Program,
    Source,
    Struct,
    TensorMap,
)

_STAGE_DEPTH = 128
_PACKED_ROW_BYTES = _STAGE_DEPTH // 2
_STAGE_ATOM_BYTES = 1024
_PANEL_TOKENS = 8
_PANEL_BYTES = 2048
_EXPAND_WARPS = 8
_MOST_STAGES = 12
_RESERVED_SHARED_BYTES = 1024


@dataclass(frozen=True)
class WgmmaKernel(PtxKernel):
    tokens: int
    warpgroups: int
    slabs: int = 1
    """Runs of 64 weight rows per warpgroup."""
    split: int = 1
    """Blocks in a cluster, which split K."""
    expands: bool = False
    """One launch: the kernel expands the activations itself, once per tile."""
    blocks_per_sm: int = 1
    experiment: int = 0
    batch_words: int = 2
    fine: int = 0

    @property
    def name(self) -> str:
        return (
            f"wgmma_{self.tokens}x{self.weight_rows}_w{self.warpgroups}"
            + "_fused" * self.expands
            + "_x2" * (self.blocks_per_sm == 2)
            + f"_k{self.split}" * (self.split > 1)
            + f"_e{self.experiment}" * (self.experiment > 0)
            + "_b1" * (self.batch_words == 1)
            + "_fine" * self.fine
        )

    @property
    def weight_rows(self) -> int:
        return self.warpgroups * self.slabs * 64

    def columns(self, problem: Problem) -> int:
        return self.weight_rows // (1 + problem.dual)

    def token_step(self, problem: Problem) -> int:
        """Ragged tiles choose among this many widths at run time."""
        if problem.form == "dense" or self.tokens <= 16:
            return self.tokens
        return 16 if self.tokens <= 64 or self.tokens % 32 or self.fine else 32

    def declines(self, problem: Problem, target: Target) -> str | None:
        if target.capability != 90:
            return f"wgmma needs sm_90, not {target.arch}"
        for _, _, k in problem.shapes:
            if k % 32:
                return f"TMA needs K to be a multiple of 32, got {k}"
        if self.split > 1:
            slot_bytes = self.weight_rows * _PANEL_TOKENS * 4
            slots = round_up(self.tokens // _PANEL_TOKENS, self.split)
            if slots * slot_bytes > self._stages(problem, target) * self._stage_bytes(problem):
                return "the partial sums do not fit in shared memory"
        return None

    def estimate(self, problem: Problem, target: Target) -> float:
        tiles = sum(self._tiles(problem, index) for index in range(len(problem.shapes)))
        waves = ceil_div(tiles * self.split, target.sms)
        k = max(k for _, _, k in problem.shapes)
        return waves * (2 + self.weight_rows * max(self.tokens, 48) * k / self.split / 3.3e6) + (
            self.split > 1
        )

    def program(self, problem: Problem, target: Target) -> Program:
        builder = ProgramBuilder(problem)
        order = sorted(range(len(problem.shapes)), key=lambda index: -self._length(problem, index))
        launches = []
        panels = [scratch()] * len(order)
        if not self.expands:
            panels = [
                builder.scratch.reserve(_panels(problem, index) * _PANEL_BYTES) for index in order
            ]
            launches.append(_expand_launch(problem, builder, order, panels))
        records, tiles = [], 0
        for index, address in zip(order, panels, strict=True):
            tiles += self._tiles(problem, index)
            maps = self._tensor_maps(problem, index)
            records.append(Struct((*maps, group_struct(problem, index), address, tiles)))
        resident = target.sms * self.blocks_per_sm
        product = Launch(
            self._source(problem, target),
            blocks=tiles * self.split if self.split > 1 else min(tiles, resident),
            threads=(self.warpgroups + 1) * 128,
            params=builder.table(records),
            shared_bytes=self._shared_bytes(problem, self._stages(problem, target)),
            cluster=self.split,
            starts_early=True,
        )
        return builder.finish(*launches, product)

    def _tiles(self, problem: Problem, index: int) -> int:
        token_tiles = problem.token_tiles(index, self.tokens, 1 if self.expands else _PANEL_TOKENS)
        return token_tiles * ceil_div(problem.shapes[index][1], self.columns(problem))

    def _length(self, problem: Problem, index: int) -> int:
        """In proportion to the time of one of the group's tiles."""
        m, _, k = problem.shapes[index]
        return round_up(ceil_div(m, ceil_div(m, self.tokens)), self.token_step(problem)) * k

    def _tensor_maps(self, problem: Problem, index: int) -> list[TensorMap]:
        m, n, k = problem.shapes[index]
        maps = [
            TensorMap(
                operand(index, field),
                dims=(k // 2, n, problem.count),
                strides=(k // 2, n * k // 2),
                box=(_PACKED_ROW_BYTES, self.columns(problem), 1),
            )
            for field in (Field.B_DATA, Field.B2_DATA)[: 1 + problem.dual]
        ]
        if self.expands:
            row_bytes, width = (k // 2, 64) if problem.a_format == "fp4" else (k * 2, 128)
            maps.append(
                TensorMap(
                    operand(index, Field.A_DATA),
                    dims=(row_bytes, m, problem.batches),
                    strides=(row_bytes, (m + problem.a_row_gap) * row_bytes),
                    box=(width, self.tokens, 1),
                    swizzle=width,
                )
            )
        return maps

    def _source(self, problem: Problem, target: Target) -> Source:
        stages = self._stages(problem, target)
        aligned = all(n % 8 == 0 for _, n, _ in problem.shapes)
        producer_registers = 56 if self.expands or problem.form == "experts" else 40
        defines = problem_defines(problem) | {
            "WIDE_STORES": int(aligned and problem.out_format != "fp32"),
            "TOKENS": self.tokens,
            "TOKEN_STEP": self.token_step(problem),
            "WARPGROUPS": self.warpgroups,
            "SLABS": self.slabs,
            "EXPANDS": int(self.expands),
            "STAGES": stages,
            "WEIGHT_ATOM_ROWS": self._weight_atom_rows(problem),
            "SHARED_BYTES": self._shared_bytes(problem, stages),
            "BLOCKS_PER_SM": self.blocks_per_sm,
            "PRODUCER_REGISTERS": producer_registers,
            "CONSUMER_REGISTERS": self._consumer_registers(producer_registers),
            "BATCH_WORDS": self.batch_words,
            "EXPERIMENT": self.experiment,
        }
        return Source("sm90/wgmma_gemm.cu", tuple(defines.items()))

    def _consumer_registers(self, producer_registers: int) -> int:
        """What consumers grow to with the producers' spare registers; 0 if they have enough."""
        at_launch = 512 // ((self.warpgroups + 1) * self.blocks_per_sm) // 8 * 8
        if self.slabs * (self.tokens // 2 + 10 + 16 * self.batch_words) + 40 <= at_launch:
            return 0
        return (at_launch * (self.warpgroups + 1) - producer_registers) // self.warpgroups // 8 * 8

    def _weight_atom_rows(self, problem: Problem) -> int:
        columns = self.columns(problem)
        return ceil_div(columns + ATOM_ROWS - math.gcd(columns, ATOM_ROWS), ATOM_ROWS)

    def _stage_bytes(self, problem: Problem) -> int:
        panels = self.tokens // _PANEL_TOKENS * _PANEL_BYTES
        scales = (1 + problem.dual) * self._weight_atom_rows(problem) * _STAGE_ATOM_BYTES
        raw = 0
        if self.expands:
            packed = round_up(self.tokens * _PACKED_ROW_BYTES, 1024) + 2 * _STAGE_ATOM_BYTES
            raw = packed if problem.a_format == "fp4" else panels
        return panels + self.weight_rows * _PACKED_ROW_BYTES + scales + raw

    def _shared_bytes(self, problem: Problem, stages: int) -> int:
        staging, barriers_per_stage = self.warpgroups * 4 * 512, 3 * 8
        return staging + stages * (self._stage_bytes(problem) + barriers_per_stage)

    def _stages(self, problem: Problem, target: Target) -> int:
        per_block = (target.shared_bytes + _RESERVED_SHARED_BYTES) // self.blocks_per_sm
        fixed = self._shared_bytes(problem, 0)
        room = per_block - _RESERVED_SHARED_BYTES - fixed
        return min(room // (self._shared_bytes(problem, 1) - fixed), _MOST_STAGES)


def _panels(problem: Problem, index: int) -> int:
    m, _, k = problem.shapes[index]
    return problem.batches * ceil_div(m, _PANEL_TOKENS) * ceil_div(k, _STAGE_DEPTH)


def _expand_launch(
    problem: Problem, builder: ProgramBuilder, order: list[int], panels: list[Word]
) -> Launch:
    records, total = [], 0
    for index, address in zip(order, panels, strict=True):
        m, _, k = problem.shapes[index]
        total += _panels(problem, index)
        sources = operand(index, Field.A_DATA), operand(index, Field.A_SCALES)
        records.append(Struct((*sources, address, m, k, m + problem.a_row_gap, total)))
    defines = (
        ("A_FORMAT", problem.a_format),
        ("TABLE_CAPACITY", table_capacity(problem)),
        ("WARPS", _EXPAND_WARPS),
    )
    return Launch(
        Source("sm90/expand.cu", defines),
        blocks=ceil_div(total, _EXPAND_WARPS),
        threads=_EXPAND_WARPS * 32,
        params=builder.table(records),
        starts_early=True,
    )


_TILES = (
    *((tokens, 2, 1, True, 1) for tokens in (8, 16, 32, 64)),
    *((tokens, 2, 1, False, 1) for tokens in (64, 128)),
    (128, 3, 1, False, 1),
    (128, 2, 2, False, 1),
)

KERNELS = tuple(
    WgmmaKernel(tokens, warpgroups, slabs, split, expands, blocks_per_sm)
    for tokens, warpgroups, slabs, expands, blocks_per_sm in _TILES
    for split in (1, 2, 3, 4)
)
