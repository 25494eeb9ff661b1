"""The pair of GEMV launches as the dispatcher sees it, and the layers that it suits."""

from dataclasses import dataclass
from typing import NamedTuple

from hybrid_fp4.core.formats import NVFP4_BYTES
from hybrid_fp4.core.problem import MoeProblem
from hybrid_fp4.core.rates import rates_of
from hybrid_fp4.core.target import ARCHITECTURES, H200_DRAM_SPEEDUP, Target
from hybrid_fp4.ptx_kernels.base import unaligned_rows
from hybrid_fp4.ptx_kernels.moe_gemv import launches, tile
from hybrid_fp4.ptx_kernels.moe_gemv.operands import Routing
from hybrid_fp4.ptx_kernels.runtime.launch import Program

MOST_TOKENS = 16

_CAPABILITIES = frozenset(target.capability for target in ARCHITECTURES.values())
_MOST_TOKEN_BYTES = 64 << 10


class _Costs(NamedTuple):
    """In microseconds, from timings of four models' layers on an H100."""

    weight: float
    """An SM's time for each weight of each pick."""
    saved: float
    """The launches that the GEMMs need besides. In W4A4 the quantizer's are among them."""


_IN_W4A16, _IN_W4A4 = _Costs(2.0e-5, 7), _Costs(2.3e-5, 12)
_GEMMS_OVER_FLOOR = 1.1
# Even where DRAM is the limit, large experts take the GEMVs longer than the GEMMs.
_UNHIDDEN_SHARE = 0.12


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
        """It saves launches, but dequantizes an expert again for each token that picks it."""
        picks, experts = problem.gate_up.shapes[0][0], problem.gate_up.count
        if self.declines(problem, target) or (tokens := picks // problem.top_k) > MOST_TOKENS:
            return False
        distinct = experts * (1 - max(1 - problem.top_k / experts, 0) ** tokens)
        weights = sum(
            (1 + gemm.dual) * gemm.shapes[0][1] * gemm.shapes[0][2] for gemm in problem[:2]
        )
        costs = _IN_W4A4 if problem.gate_up.a_format == "fp4" else _IN_W4A16
        rates = rates_of(target)
        reading = weights * NVFP4_BYTES * rates.dram_byte
        if rates.is_fitted:
            reading *= H200_DRAM_SPEEDUP / target.dram_speedup  # The published rate is the H200's.
        elif (picks - distinct) * reading > costs.saved:
            return False  # Only on Hopper is it known that L2 serves an expert's further picks.
        issuing = picks * weights * costs.weight * rates.clock_period / target.sms
        gemms = distinct * reading * _GEMMS_OVER_FLOOR
        return tokens == 1 or max(_UNHIDDEN_SHARE * issuing, issuing - gemms) < costs.saved

    def program(self, problem: MoeProblem, routing: Routing, target: Target) -> Program:
        return launches.describe(problem, routing, tile.choose(problem, target), target)


KERNEL = MoeGemv()
