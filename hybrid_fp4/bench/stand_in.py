"""Lets this GPU stand in for an older one: `bench --as` and `tune --as`.

The kernels are the ones that the older architecture would choose, within its shared memory and with
its instructions. The SMs, the clocks and the memory stay this card's. So a time shows how efficient
a kernel is, and is never the older card's time.
"""

import importlib
import importlib.util
import os

from hybrid_fp4.core.target import ARCHITECTURES, Target

ARCHITECTURES_WITH_STAND_IN = ("sm_80", "sm_86", "sm_89")
"""Every later card has their 16-bit instructions."""


def target_for(arch: str, card: Target) -> Target:
    """It has no name, so no tuning table applies to it."""
    wanted = ARCHITECTURES[arch]
    if card.capability < wanted.capability or card.smem_bytes < wanted.smem_bytes:
        raise ValueError(
            f"{card.name} cannot stand in for {arch}: that takes a GPU of {arch} or later, with "
            f"{wanted.smem_bytes // 1024} KiB of shared memory for a block"
        )
    return wanted._replace(sms=card.sms, stand_in=card)


def restrict_process(target: Target) -> None:
    """Keeps Triton and humming to `mma.sync`, for the rest of this process.

    Marlin needs nothing, since it has no other kernels.
    """
    assert target.stand_in is not None
    os.environ["DISABLE_MMA_V3"] = os.environ["DISABLE_MMA_V5"] = "1"
    if importlib.util.find_spec("humming"):
        from humming.config import MmaType

        tune = importlib.import_module("humming.tune")
        tune.heuristics_map[target.stand_in.capability] = tune.heuristics_map[target.capability]
        for module in ("humming.tune", "humming.config.mma"):
            vars(importlib.import_module(module))["get_default_mma_type"] = lambda _: MmaType.MMA
