"""A kernel's parameters, as named fields that are laid out by C's rules.

Each kernel declares the same fields in a C++ struct called `Params`. `members` gives the offsets
that the host will use, and the compiler asserts them, so the two cannot drift apart.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.launch_args import Word

TENSOR_MAP_BYTES = 128
_TENSOR_MAP_ALIGNMENT = 64


class TensorMap(NamedTuple):
    """A tiled TMA descriptor over bytes. Dimension 0 is contiguous, so `strides` omits it."""

    base: Word
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 0
    """The swizzle's width in bytes: 0, 32, 64 or 128."""


class Words(NamedTuple):
    """Consecutive words of the call, which fill one 64-bit member each."""

    first: int
    names: tuple[str, ...]


class Array(NamedTuple):
    """Items of one type, then zeros up to `length` items."""

    items: Sequence[Argument]
    length: int = 0


class Bytes(NamedTuple):
    """Content that the kernel only copies, and whose members it does not know."""

    content: Argument


class Struct:
    """Members in the order given. `words` are the first. They must not change afterwards."""

    __slots__ = ("fields", "layout")

    def __init__(self, words: Words | None = None, /, **fields: Argument) -> None:
        self.fields: dict[str, Argument] = fields if words is None else {"": words, **fields}
        self.layout: Layout | None = None
        """Kept by `layout_of`."""


Leaf = int | float | Word | Words | TensorMap
"""An int is an int32, a float is an fp32, and a `Word` has 64 bits."""
Argument = Leaf | Array | Bytes | Struct


class Member(NamedTuple):
    path: str
    """As C++ spells it, such as `table.records[0].group.m`."""
    offset: int
    size: int


class Layout(NamedTuple):
    format: str
    """For the `struct` module, with all padding spelled out."""
    size: int
    alignment: int
    members: tuple[Member, ...] = ()
    """An array lists only the members of its first item."""


_SCALARS = {
    int: Layout("i", 4, 4),
    float: Layout("f", 4, 4),
    Word: Layout("q", 8, 8),
    TensorMap: Layout(f"{TENSOR_MAP_BYTES}s", TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT),
}
_LEAF_TYPES = {*_SCALARS, Words}


def layout_of(argument: Argument) -> Layout:
    if isinstance(argument, Struct):
        if argument.layout is None:
            fields = argument.fields
            argument.layout = _struct_layout(tuple(fields), tuple(map(layout_of, fields.values())))
        return argument.layout
    if isinstance(argument, Array):
        return _array_layout(layout_of(argument.items[0]), len(argument.items), argument.length)
    if isinstance(argument, Bytes):
        content = layout_of(argument.content)
        return Layout(content.format, content.size, alignment=8)
    if isinstance(argument, Words):
        return _words_layout(argument.names)
    return _SCALARS[type(argument)]


def leaves_of(argument: Argument) -> list[Leaf]:
    """In the order of their offsets."""
    leaves: list[Leaf] = []

    def visit(values: Iterable[Argument]) -> None:
        for value in values:
            # A long list has thousands of leaves, so they are told apart first.
            if type(value) in _LEAF_TYPES:
                leaves.append(value)  # type: ignore[arg-type]
            elif isinstance(value, Struct):
                visit(value.fields.values())
            elif isinstance(value, Array):
                visit(value.items)
            elif isinstance(value, Bytes):
                visit([value.content])

    visit([argument])
    return leaves


@functools.lru_cache(maxsize=256)
def _struct_layout(names: tuple[str, ...], fields: tuple[Layout, ...]) -> Layout:
    formats, end = "", 0
    members: list[Member] = []
    for name, field in zip(names, fields, strict=True):
        offset = round_up(end, field.alignment)
        formats += f"{offset - end}x{field.format}"
        members += _nested(name, offset, field) if name else field.members
        end = offset + field.size
    alignment = max(field.alignment for field in fields)
    size = round_up(end, alignment)
    return Layout(f"{formats}{size - end}x", size, alignment, tuple(members))


@functools.lru_cache(maxsize=256)
def _array_layout(item: Layout, count: int, length: int) -> Layout:
    spare = max(length - count, 0) * item.size
    members = tuple(_nested("[0]", 0, item))
    size = count * item.size + spare
    return Layout(f"{item.format * count}{spare}x", size, item.alignment, members)


@functools.cache
def _words_layout(names: tuple[str, ...]) -> Layout:
    members = tuple(Member(name, 8 * index, 8) for index, name in enumerate(names))
    return Layout("q" * len(names), 8 * len(names), 8, members)


def _nested(name: str, offset: int, field: Layout) -> Iterator[Member]:
    yield Member(name, offset, field.size)
    for path, inner_offset, size in field.members:
        separator = "" if path.startswith("[") else "."
        yield Member(f"{name}{separator}{path}", offset + inner_offset, size)
