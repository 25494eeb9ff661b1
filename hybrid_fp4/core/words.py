"""Names for the 64-bit values of a call, so that a launch can be described before it is made.

A call's words are the scratch buffer's address, then each group's `Operands.words()`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.operands import Field, Operands

_SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True)
class Word:
    """A word of the call, plus a constant."""

    index: int
    offset: int = 0


def operand(group: int, field: Field) -> Word:
    return Word(1 + group * len(Field) + field)


def scratch(offset: int = 0) -> Word:
    return Word(0, offset)


def call_words(scratch_address: int, groups: Sequence[Operands]) -> list[int]:
    words = [scratch_address]
    for group in groups:
        words += group.words()
    return words


class ScratchLayout:
    """Shares out a call's one uninitialized buffer."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, size: int) -> Word:
        start = round_up(self.size, _SCRATCH_ALIGNMENT)
        self.size = start + size
        return scratch(start)


def allocate_scratch(size: int, device: torch.device) -> torch.Tensor | None:
    """It may be dropped once the launches are queued: torch reuses it only on the same stream."""
    return torch.empty(size, dtype=torch.uint8, device=device) if size else None
