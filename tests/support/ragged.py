"""Cases for the wgmma tiles that adapt to a group's rows at run time."""

import itertools

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.checking.cases import experts, listed
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.ptx_kernels.wgmma.kernel import WgmmaKernel

_ANY_EXPERTS = experts(1, 8, 32, [1]).problem
# These options are those of cases that are compiled anyway.
PLAIN = {"k": 256, "bias": True, "a_format": "fp16", "out_format": "fp16"}
GATHERED_DUAL = {"k": 288, "gate": "silu", "bias": True, "a_format": "bf16", "a_picks": 3}
_LISTED = {"activation": "relu2", "out_format": "fp32", "bias": True}
_LISTED |= {"a_row_scales": True, "b_row_scales": True}


def narrows(kernel):
    if not isinstance(kernel, WgmmaKernel) or kernel.split > 2 or not kernel.takes_groups:
        return False
    return len(kernel.tile.widths(_ANY_EXPERTS)) > 1


def every_width_and_height(kernel, m=1000, n=264, forms=(PLAIN, GATHERED_DUAL)):
    """Each case that the kernel takes, with its number of SMs."""
    tile = kernel.tile
    rows = [width - less for width in tile.widths(_ANY_EXPERTS) for less in (0, 15)]
    cases = []
    for options in forms:
        # With one SM, lower tiles would always need a further wave.
        cases += [(experts(sum(rows), n, ends=list(itertools.accumulate(rows)), **options), 1)]
        # One wave just holds the tiles of each height, with those for the rows of no expert.
        one_expert = experts(m + 3, n, ends=[m], **options)
        columns = ceil_div(n, tile.block_n(one_expert.problem))
        token_tiles = {ceil_div(m, height) + 1 for height in tile.heights(_ANY_EXPERTS)}
        cases += [(one_expert, down * columns) for down in token_tiles]
    # In a list the host sizes the boxes, so it must cut several tiles as the kernel does.
    rows += [tile.block_m + 1, 2 * tile.block_m + 17]
    for first in range(4):
        cases += [(listed(*[(m, 9, 96) for m in rows[first::4]], **_LISTED), 3)]

    taken = []
    for case, sms in cases:
        problem = case.problem._replace(allow_fp8=kernel.rounds_to_fp8)
        if kernel.declines(problem, ARCHITECTURES["sm_90"]) is None:
            taken.append((case._replace(problem=problem), sms))
    assert taken
    return taken
