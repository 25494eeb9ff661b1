"""Examples of the launches around a GEMM, for `compile` and the compile tests."""

from hybrid_fp4.core.formats import FLOAT_DTYPES
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels import quantizer, routing
from hybrid_fp4.ptx_kernels.runtime.launch import Program


def example_programs(target: Target) -> list[Program]:
    programs = [routing.describe_spread(wide, 1, 1, 32, 1, target) for wide in (False, True)]
    for name in FLOAT_DTYPES:
        for describe in (quantizer.describe, quantizer.describe_rows):
            programs += [describe(name, (1, 16), fits, target) for fits in (False, True)]
        programs += [routing.describe_combine(name, name, 1, 1, width, target) for width in (16, 1)]
    return programs
