"""A tcgen05 kernel of each kind, and cases that take every configuration through every form."""

import itertools

from hybrid_fp4.core.checking.cases import dense, experts, listed
from hybrid_fp4.core.epilogue import ACTIVATIONS, ClampedSwiGLU
from hybrid_fp4.core.formats import FLOAT_DTYPES
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.ptx_kernels.tcgen05.kernel import KERNELS, TILES, Tcgen05Kernel
from hybrid_fp4.ptx_kernels.tcgen05.tile import TileConfig

B200 = ARCHITECTURES["sm_100"]
SINGLE, PAIR = Tcgen05Kernel(TileConfig(128, 64)), Tcgen05Kernel(TileConfig(256, 256))
SPLIT = Tcgen05Kernel(TileConfig(128, 64), split=4)
SWAP, SWAP_SPLIT = (
    Tcgen05Kernel(TileConfig(64, 128, True)),
    Tcgen05Kernel(TileConfig(16, 128, True), split=3),
)
CLAMPED = ClampedSwiGLU(0.7, 1.702, 1.0)


def small_target(kernel, clusters=1, arch="sm_100"):
    """So few SMs that each block has several tiles."""
    return ARCHITECTURES[arch]._replace(sms=clusters * kernel.cluster)


def case_for(kernel, form, **options):
    """Ragged edges, an odd count of tiles, and K both short of the ring and past it."""
    block_m, block_n, swap_ab = kernel.tile
    if kernel.split > 1:
        # Each tile has CTAs of its own, and every one of them is interpreted.
        m, n = min(block_m, 100) - 3, block_n - 8
        shapes = (1, 8, 32), (m, n, 1312)
        dense_shape, experts_shape, ends = (m, n, 2336), (m, n, 544), [0, m - 2]
    else:
        m, n = (2 * block_m if swap_ab else 256) + 1, block_n + 24
        shapes = (1, n, 32), (m + 40, 50, 320), (block_m // 2 + 1, 8, 2848)
        dense_shape, experts_shape, ends = (m, n, 1056), (300, n, 288), [0, 1, 1, 130, 140, 140]
        if swap_ab:
            # The expert from row 119 lies across two atoms of scales.
            experts_shape, ends = (170, n, 288), [0, 0, 119, 119, 136, 161]
    if form == "list":
        return listed(*shapes, **options)
    if form == "dense":
        return dense(*dense_shape, **options)
    return experts(*experts_shape, ends, **options)


def every_configuration():
    """Each tile has every form, and epilogues go round. Larger splits reuse the binaries of 2."""
    run_time_inputs = itertools.cycle(itertools.product((True, False), repeat=2))
    for kernel in KERNELS:
        turn = TILES.index(kernel.tile) + (kernel.split > 1)
        forms = ["dense", "experts"] if turn % 2 else ["experts", "dense"]
        for shift, form in enumerate([*forms, "list"]):
            if kernel.split > 2 and shift != kernel.split // 3 % 2:
                continue
            options = {
                "out_format": list(FLOAT_DTYPES)[(turn + shift) % 3],
                "a_row_scales": (turn // 2 + shift) % 2 == 1,
            }
            case = case_for(kernel, form, gate=(*ACTIVATIONS, CLAMPED)[turn % 6], **options)
            if shift != 1 or kernel.declines(case.problem, B200):
                activation = (None, *ACTIVATIONS)[(turn + shift) % 6]
                case = case_for(kernel, form, activation=activation, **options)
            bias, b_row_scales = next(run_time_inputs)
            yield kernel, case._replace(bias=bias, b_row_scales=b_row_scales)
