"""The published rates of a typical card of each architecture, for cards that were not measured.

The constants of the time estimates were fitted on Hopper. These rates carry them to another card.
"""

import functools
from typing import NamedTuple

from hybrid_fp4.core.cost_model import soft_max
from hybrid_fp4.core.target import WARP_SCHEDULERS, Target


class _Published(NamedTuple):
    gigahertz: float
    gigabytes_per_second: float
    """For each SM. Within one architecture, bandwidth goes roughly with the number of SMs."""
    flops: tuple[int, int, int]
    """Of `mma.sync` with fp32 accumulators, for each SM and clock: 16-bit, FP8 and FP4."""


_HOPPER = _Published(1.98, 4800 / 132, (4096, 4096, 0))
# NVIDIA gives no rate for mma.sync on the cards with tcgen05, so it is taken to be Hopper's.
_B200 = _HOPPER._replace(gigabytes_per_second=8000 / 148)
_CARDS = {
    80: _Published(1.41, 2039 / 108, (2048, 0, 0)),  # A100
    86: _Published(1.70, 936 / 82, (512, 0, 0)),  # RTX 3090
    89: _Published(2.52, 1008 / 128, (512, 1024, 0)),  # RTX 4090
    90: _HOPPER,
    100: _B200,
    103: _B200,
    110: _HOPPER._replace(gigahertz=1.57, gigabytes_per_second=273 / 20),  # Jetson Thor
    120: _Published(2.41, 1792 / 170, (512, 2048, 4096)),  # RTX 5090
    121: _Published(2.50, 273 / 48, (1024, 2048, 4096)),  # DGX Spark
}
_MMA_FLOPS = 2 * 16 * 8 * 16
_DRAM_EFFICIENCY = 0.9
_UNHIDDEN_SHARE = 0.25


class Rates(NamedTuple):
    clock_period: float
    """Over Hopper's."""
    dram_byte: float
    """In microseconds."""
    mma: dict[str, float]
    """By operand format, the microseconds that one `mma.sync` keeps a tensor core busy."""
    is_fitted: bool
    """Whether the constants already describe this card's memory."""

    def with_mma_floor(self, issuing: float, mmas: float, operand_format: str) -> float:
        """`issuing` is Hopper's time to issue a scheduler's instructions, `mmas` among them.

        Slow tensor cores hide most of the other instructions. The rest is a guess, which keeps
        tiles that dequantize less often ahead.
        """
        issuing *= self.clock_period
        return max(issuing, mmas * self.mma[operand_format] + _UNHIDDEN_SHARE * issuing)

    def with_dram_floor(self, microseconds: float, read_bytes: float) -> float:
        if self.is_fitted:
            return microseconds
        return soft_max(microseconds, self.dram_byte * read_bytes, 4)


@functools.lru_cache(maxsize=64)
def rates_of(target: Target) -> Rates:
    """A stand-in has its own rates. An architecture that is not listed gets Hopper's."""
    card = _CARDS.get(target.real.capability, _HOPPER)
    half, fp8, fp4 = card.flops
    # An FP8 MMA spans twice the K of a 16-bit one, and an FP4 MMA four times.
    speeds = {"fp16": half, "bf16": half, "e4m3": fp8 / 2, "fp4": fp4 / 4}
    return Rates(
        _HOPPER.gigahertz / card.gigahertz,
        1e-3 / (card.gigabytes_per_second * target.sms * _DRAM_EFFICIENCY),
        {
            name: _MMA_FLOPS * WARP_SCHEDULERS / speed / card.gigahertz / 1000
            for name, speed in speeds.items()
            if speed
        },
        is_fitted=card is _HOPPER,
    )
