"""Which weights a GEMM's first CTAs ask L2 for: `csrc/common/weight_prefetch.cuh`."""

from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.runtime.structs import Struct

NO_PREFETCH = Struct(ctas=0, stride=0, bytes=0)

# More would still be on its way when the CTAs' own loads start, and would hold them up.
_BYTES_PER_SM = 16 << 10
_MOST_TOKENS = 64  # With more, a GEMM does not wait for DRAM.
_FEWEST_BYTES = 8 << 20  # Smaller weights lose up to 4% after an elementwise kernel.
_LINE_BYTES = 128
_LONGEST_STRIDE = 1 << 30


def weight_prefetch(problem: Problem, target: Target, tiles: int, resident: int) -> Struct:
    """`resident` CTAs run at once. The stretches spread over the weights that they will read,
    since those of later waves might not stay in L2 for long enough."""
    m, n, k = problem.shapes[0]
    code_bytes = problem.count * n * k // 2
    if target.capability != 90 or problem.form == "list" or code_bytes < _FEWEST_BYTES:
        return NO_PREFETCH
    # With fewer rows than experts, many of the stretches would have no reader.
    if problem.tokens_per_matrix > _MOST_TOKENS or (
        problem.form == "experts" and m < problem.count
    ):
        return NO_PREFETCH
    ctas = min(tiles, resident)
    stride = min(code_bytes // tiles, _LONGEST_STRIDE)
    size = min(stride, _BYTES_PER_SM * target.sms // ctas // (1 + problem.dual))
    if size < _LINE_BYTES:
        return NO_PREFETCH
    return Struct(ctas=ctas, stride=stride - stride % _LINE_BYTES, bytes=size - size % _LINE_BYTES)
