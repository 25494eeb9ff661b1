"""The kernels' run-time arguments, and the functions with which a kernel reads them by name.

Each group of a call has a record of 64-bit words: those of its operands, then its sizes and scratch
addresses. A kernel's `call` argument is the record itself or, for a list of groups, the address and
length of a table of records. With raw words in place of tensors, one binary serves every size and
every list.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hybrid_fp4.core.launch_args import Word
from hybrid_fp4.core.operands import Field


class Extras(NamedTuple):
    """The words that follow those of `Field`."""

    m: int
    n: int
    k: int
    count: int  # type: ignore[assignment]
    a_matrix_rows: int
    expanded: Word
    """Where the tokens are, once they have been converted to the MMA's type."""
    partials: Word
    tile_end: int
    """The number of output tiles in this group and in all groups before it."""
    expand_end: int
    """The same running count for the programs of `expand`."""


class Slice(NamedTuple):
    """The words that follow `Extras` in the `sliced` family, which takes no lists."""

    slice_start: int
    """The first output column that the slice covers."""
    slice_columns: int
    """The slice's width, rounded up to whole tiles."""
    weights: Word
    weight_scales: Word
    token_scales: Word


# Kernels ask for a word by its name. As a constexpr, the order is part of Triton's cache key.
_NAMES = tl.constexpr(
    " ".join([*(field.name.lower() for field in Field), *Extras._fields, *Slice._fields])
)
WORDS = tl.constexpr(len(Field) + len(Extras._fields))


@triton.constexpr_function
def _position(names: str, name: str) -> int:
    return names.split().index(name)


@triton.jit
def word(group: tl.tensor, name: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    index: tl.constexpr = _position(_NAMES, name)
    value = tl.load(group + index) if spec.form == "list" else group[index]
    return value.to(tl.int64)


@triton.jit
def size(
    group: tl.tensor, name: tl.constexpr, spec: tl.constexpr, multiple: tl.constexpr = 1
) -> tl.tensor:
    """Reads a size. Rounding it to a `multiple` that divides it lets the compiler vectorize."""
    return word(group, name, spec).to(tl.int32) // multiple * multiple


@triton.jit
def pointer(
    group: tl.tensor, name: tl.constexpr, dtype: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    return word(group, name, spec).to(tl.pointer_type(dtype))


@triton.jit
def aligned_pointer(
    group: tl.tensor, name: tl.constexpr, dtype: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    return tl.multiple_of(word(group, name, spec).to(tl.pointer_type(dtype)), 16)


@triton.jit
def find_group(call: tl.tuple, unit: tl.tensor, end: tl.constexpr, spec: tl.constexpr) -> tl.tuple:
    """Finds the group that a tile or a program belongs to: its record, and the index within it."""
    if spec.form == "list":
        table = call[0].to(tl.int64).to(tl.pointer_type(tl.int64))
        groups = call[1].to(tl.int32)
        index = 0
        start = 0
        for first in range(0, groups, 32):
            lanes = first + tl.arange(0, 32)
            ends = tl.load(
                table + lanes * WORDS + _position(_NAMES, end), lanes < groups, other=2**31 - 1
            )
            index += tl.sum((ends <= unit).to(tl.int32))
            start = tl.maximum(start, tl.max(tl.where(ends <= unit, ends, 0).to(tl.int32)))
        group = table + index * WORDS
        unit -= start
    else:
        group = call
    return group, unit


@triton.jit
def upload(call: tl.tuple, spec: tl.constexpr) -> None:
    """Writes `call[2:]` to address `call[0]`, up to `call[1]` words.

    Unlike a copy from the host, this needs no pinned buffer, so a captured graph can replay it.
    """
    table = call[0].to(tl.int64).to(tl.pointer_type(tl.int64))
    for index in tl.static_range(len(call) - 2):
        tl.store(table + index, call[index + 2].to(tl.int64), index < call[1])
