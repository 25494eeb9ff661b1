"""What a GEMM asks of L2 for its weights: `csrc/common/weight_caching.cuh`."""

from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.runtime.structs import Struct

# More would still be on its way when the CTAs' own loads start, and would hold them up.
_BYTES_PER_SM = 16 << 10
_MOST_TOKENS = 64  # With more, a GEMM does not wait for DRAM.
_MOST_EVICTING_EXPERT_TOKENS = 4  # With more, experts lose 1 to 8% on an H200.
_FEWEST_BYTES = 8 << 20  # Smaller weights lose up to 4% after an elementwise kernel.
_LINE_BYTES = 128
_LONGEST_STRIDE = 1 << 30


def weight_caching(
    problem: Problem, target: Target, block_m: int, ctas: int, prefetching: int
) -> Struct:
    """Of the launch's `ctas`, only the first `prefetching` may prefetch."""
    prefetching = min(prefetching, ctas) if _pays_to_prefetch(problem, target) else 0
    stride, size = _stretches(problem, target, ctas, prefetching) if prefetching else (0, 0)
    return Struct(
        ctas=prefetching if size else 0,
        stride=stride,
        bytes=size,
        evicts_first=int(_evicts_first(problem, target, block_m)),
    )


def _evicts_first(problem: Problem, target: Target, block_m: int) -> bool:
    """Whether weights should leave L2 first, because only one tile of tokens reads them.

    They would otherwise push out the code and the data of a model's other kernels, which every
    layer would then read from DRAM again.
    """
    most_tokens = _MOST_EVICTING_EXPERT_TOKENS if problem.form == "experts" else _MOST_TOKENS
    is_read_once = problem.form != "list" and problem.tokens_per_matrix <= min(block_m, most_tokens)
    return target.capability == 90 and is_read_once


def _code_bytes(problem: Problem) -> int:
    _, n, k = problem.shapes[0]
    return problem.count * n * k // 2


def _pays_to_prefetch(problem: Problem, target: Target) -> bool:
    if target.capability != 90 or problem.form == "list" or _code_bytes(problem) < _FEWEST_BYTES:
        return False
    # With fewer rows than experts, many of the stretches would have no reader.
    has_readers = problem.form != "experts" or problem.shapes[0][0] >= problem.count
    return has_readers and problem.tokens_per_matrix <= _MOST_TOKENS


def _stretches(problem: Problem, target: Target, ctas: int, prefetching: int) -> tuple[int, int]:
    """Their stride and their size. They spread only over the weights that the first wave reads,
    since those of later waves might not stay in L2 for long enough."""
    stride = min(_code_bytes(problem) // ctas, _LONGEST_STRIDE)
    size = min(stride, _BYTES_PER_SM * target.sms // prefetching // (1 + problem.dual))
    return stride - stride % _LINE_BYTES, size - size % _LINE_BYTES
