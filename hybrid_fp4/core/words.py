"""Names for the 64-bit values of a call, so that a launch can be described before it is made.

A call's words are the scratch buffer's address, then each group's `Operands.words()`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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


class Template:
    """Constants and `Word`s in a row. Runs of adjacent words are filled in at one stroke."""

    def __init__(self, items: Sequence[int | Word]) -> None:
        self._constants = [item.offset if isinstance(item, Word) else item for item in items]
        self._shifted: list[tuple[int, int]] = []
        self._runs: list[tuple[slice, slice]] = []
        for place, item in enumerate(items):
            if isinstance(item, Word) and item.offset:
                self._shifted.append((place, item.index))
            elif isinstance(item, Word):
                length = 0
                if self._runs and [one.stop for one in self._runs[-1]] == [place, item.index]:
                    length = place - self._runs.pop()[0].start
                self._runs.append(
                    (slice(place - length, place + 1), slice(item.index - length, item.index + 1))
                )

    def fill(self, words: Sequence[int]) -> list[Any]:
        values = self._constants.copy()
        for places, indices in self._runs:
            values[places] = words[indices]
        for place, index in self._shifted:
            values[place] += words[index]
        return values


class ScratchLayout:
    """Shares out a call's one uninitialized buffer."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, size: int) -> Word:
        start = round_up(self.size, _SCRATCH_ALIGNMENT)
        self.size = start + size
        return scratch(start)
