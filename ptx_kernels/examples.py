"""Examples of the launches outside the families of GEMMs, for `compile` and the compile tests."""

from hybrid_fp4.core.formats import FLOAT_DTYPES
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels import norm, quantizer, router, routing
from hybrid_fp4.ptx_kernels.moe_gemv import checking
from hybrid_fp4.ptx_kernels.moe_gemv.kernel import KERNEL
from hybrid_fp4.ptx_kernels.moe_gemv.operands import Routing
from hybrid_fp4.ptx_kernels.runtime.launch import Program


def example_programs(target: Target) -> list[Program]:
    programs = [routing.describe_spread(wide, 1, 1, 32, 1, target) for wide in (False, True)]
    for name in FLOAT_DTYPES:
        for describe in (quantizer.describe, quantizer.describe_rows):
            programs += [describe(name, (1, 16), scale, target) for scale in ("given", "dynamic")]
        programs.append(quantizer.describe(name, (1, 16), "shared", target))
        programs += [routing.describe_combine(name, name, 1, 1, width, target) for width in (16, 1)]
        programs += [router.describe_top_k(name, 1, n, 1, True, target) for n in (128, 512)]
    for name in ("fp16", "bf16"):
        programs += [norm.describe(name, 1, width, 0, target) for width in (4096, 20480)]
        programs.append(router.describe_gemm(name, 1, 8, 32, target))
    for case in checking.CASES:
        routing_types = Routing(True, "fp32", case.top_k)
        for sized in checking.in_several_sizes(target):
            programs.append(KERNEL.program(case.problem, routing_types, sized))
    return programs
