"""The pair of GEMV launches as the dispatcher sees it, and the layers that it suits."""

from dataclasses import dataclass

from hybrid_fp4.core.formats import NVFP4_BYTES
from hybrid_fp4.core.problem import MoeProblem
from hybrid_fp4.core.rates import rates_of
from hybrid_fp4.core.target import ARCHITECTURES, Target
from hybrid_fp4.ptx_kernels.base import unaligned_rows
from hybrid_fp4.ptx_kernels.moe_gemv import launches, tile
from hybrid_fp4.ptx_kernels.moe_gemv.operands import Routing
from hybrid_fp4.ptx_kernels.runtime.launch import Program

MOST_TOKENS = 16

_CAPABILITIES = frozenset(target.capability for target in ARCHITECTURES.values())
_MOST_TOKEN_BYTES = 64 << 10
# About what it saves over the GEMMs on an H200. W4A4 also has the quantizer's.
_SAVED_MICROSECONDS, _SAVED_IN_W4A4 = 4, 12


@dataclass(frozen=True)
class MoeGemv:
    name = "moe_gemv"
    backend = "ptx"
    run_on = frozenset({90})

    def declines(self, problem: MoeProblem, target: Target) -> str | None:
        if target.capability not in _CAPABILITIES:
            return f"it is not built for {target.arch}"
        if not all((*problem.gate_up.shapes[0], *problem.down.shapes[0])):
            return "the layer or its input is empty"
        if problem.top_k > tile.MOST_WARPS:
            return f"a token may pick at most {tile.MOST_WARPS} experts"
        for gemm, picks in ((problem.gate_up, 1), (problem.down, problem.top_k)):
            if reason := unaligned_rows(gemm):
                return reason
            if tile.token_bytes(picks, gemm.shapes[0][2]) > _MOST_TOKEN_BYTES:
                return "the tokens do not fit in smem"
        return None

    def suits(self, problem: MoeProblem, target: Target) -> bool:
        """It saves launches, but reads an expert again for each token that picks it."""
        picks, experts = problem.gate_up.shapes[0][0], problem.gate_up.count
        if self.declines(problem, target) or (tokens := picks // problem.top_k) > MOST_TOKENS:
            return False
        distinct = experts * (1 - max(1 - problem.top_k / experts, 0) ** tokens)
        weights = sum(
            (1 + gemm.dual) * gemm.shapes[0][1] * gemm.shapes[0][2] for gemm in problem[:2]
        )
        rereading = (picks - distinct) * weights * NVFP4_BYTES * rates_of(target).dram_byte
        is_w4a4 = problem.gate_up.a_format == "fp4"
        return rereading < (_SAVED_IN_W4A4 if is_w4a4 else _SAVED_MICROSECONDS)

    def program(self, problem: MoeProblem, routing: Routing, target: Target) -> Program:
        return launches.describe(problem, routing, tile.choose(problem, target), target)


KERNEL = MoeGemv()
