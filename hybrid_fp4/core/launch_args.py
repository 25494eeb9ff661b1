"""Placeholders for kernel arguments, so that a launch can be described before its tensors exist.

A word is one 64-bit value of a call, such as an address or a stride. A call's words are the scratch
buffer's address, then each group's `Operands.words()`.
"""

import functools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple, cast

from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.operands import Field, Operands

_SCRATCH_ALIGNMENT = 256


class Word(NamedTuple):
    """Stands for `words[position] + offset`, where `words` are those of a later call."""

    position: int
    offset: int = 0


@functools.cache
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
    """A list of constants and `Word`s. `fill` replaces the `Word`s with the values of a call."""

    def __init__(self, items: Sequence[float | Word]) -> None:
        constants: list[float] = []
        sources: list[int] = []
        self._shifted: list[tuple[int, int]] = []
        for item in items:
            if type(item) is Word:
                if item.offset:
                    self._shifted.append((len(sources), item.offset))
                sources.append(item.position)
            else:
                # `fill` puts the constants after the words. The number of words is not known here,
                # so a constant gets a negative index.
                constants.append(cast(float, item))
                sources.append(-len(constants))
        self._constants = constants[::-1]
        # Given one index, `itemgetter` would return the item and no tuple.
        self._gather = (
            itemgetter(*sources) if len(sources) > 1 else lambda pool: [pool[i] for i in sources]
        )

    def fill(self, words: Sequence[int]) -> list[Any]:
        values = list(self._gather([*words, *self._constants]))
        for place, offset in self._shifted:
            values[place] += offset
        return values


class ScratchLayout:
    """Divides a call's one scratch buffer into aligned parts. The buffer is uninitialized."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, size: int) -> Word:
        start = round_up(self.size, _SCRATCH_ALIGNMENT)
        self.size = start + size
        return scratch(start)
