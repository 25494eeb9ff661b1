"""Turns statements into functions of a warp and its active lanes.

A decoder removes the qualifiers that it understands. If any is left, the instruction is unknown.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.ptxsim.faults import Fault, Rule, require
from tests.ptxsim.lanes import ALL, WARP_SIZE
from tests.ptxsim.parser import Entry, Register
from tests.ptxsim.shared_loads import following_loads

RESERVED_SHARED_BYTES = 1024
RANK_SHIFT = 24
"""A shared-memory address holds its block's rank in the cluster from this bit up."""

EXIT = -1

_TYPE = re.compile(r"pred|[bsu](8|16|32|64)|[su]16x2|f32|f64|tf32|(f32|b?f16|e4m3|e5m2|e2m1)(x2)?")
_DECODERS = {}


def instruction(*names, floating=False):
    """Registers a decoder. One marked `floating` is preferred when the last type is a float."""

    def register(decoder):
        _DECODERS.update({(name, floating): decoder for name in names})
        return decoder

    return register


@functools.cache
def dtype_of(kind):
    """How values of a PTX type are held. Floats other than f32 and f64 are held as bits."""
    if kind == "pred":
        return np.dtype(bool)
    if kind in ("f32", "f64"):
        return np.dtype(f"f{int(kind[1:]) // 8}")
    narrow = {"e4m3x2": 16, "e5m2x2": 16, "e2m1x2": 8}
    bits = narrow.get(kind) or int(re.search(r"\d+", kind)[0]) * (1 + kind.endswith("x2"))
    return np.dtype(f"{'i' if kind[0] == 's' else 'u'}{bits // 8}")


def is_float(kind):
    return kind[0] in "fet" or kind.startswith("bf")


class Step(NamedTuple):
    guard: Callable | None
    members: Callable | None
    """Gives the lanes that must reach this instruction together."""
    run: Callable | None
    """Executes the instruction, and returns a `Wait` if it blocks. It is None for a branch."""
    target: int | None
    text: str


class Instruction:
    """A statement, as its decoder sees it."""

    def __init__(self, statement, name, kernel):
        self.name = name
        self.operands = statement.operands
        self.members = None
        self.target = None
        self.source_slots, self.result_slots = set(), set()
        self.scope = statement.scope
        self._kernel = kernel
        words = statement.opcode[len(name) :].split(".")[1:]
        self.types = [word for word in words if _TYPE.fullmatch(word)]
        self.qualifiers = [word for word in words if not _TYPE.fullmatch(word)]

    def take(self, *choices):
        """Removes and returns the first of `choices` that is among the qualifiers, if any."""
        found = [choice for choice in choices if choice in self.qualifiers]
        if found:
            self.qualifiers.remove(found[0])
        return found[0] if found else None

    def need(self, *choices):
        found = self.take(*choices)
        require(found, Rule.UNKNOWN, f"expected one of {choices}")
        return found

    def ignore(self, *choices):
        self.qualifiers = [word for word in self.qualifiers if word not in choices]

    def take_matching(self, pattern):
        for word in self.qualifiers:
            if match := re.fullmatch(pattern, word):
                self.qualifiers.remove(word)
                return match
        return None

    def converge(self, mask="-1"):
        """Makes the lanes named by the operand `mask` meet here first."""
        self.members = self.scalar(mask, "b32")

    def need_whole_warp(self):
        self.need("sync")
        self.need("aligned")
        self.converge()

    def source(self, operand, kind):
        """A function from a warp to the operand's 32 values."""
        dtype = dtype_of(kind)
        if isinstance(operand, list):
            parts = [self.source(p, f"b{dtype.itemsize * 8 // len(operand)}") for p in operand]
            return lambda warp: np.array([part(warp) for part in parts]).T.ravel().view(dtype)
        if operand[0] == "!":
            positive = self.source(operand[1:], kind)
            return lambda warp: ~positive(warp)
        register = self.scope.find(operand)
        if isinstance(register, Register):
            self.source_slots.add(register.slot)
            return _register_reader(register, dtype)
        if operand[0] == "%":
            require(operand in SPECIAL_REGISTERS, Rule.UNKNOWN, operand)
            special = SPECIAL_REGISTERS[operand]
            return lambda warp: np.full(WARP_SIZE, special(warp)).astype(dtype)
        name, _, offset = operand.partition("+")
        if name in self._kernel.shared_offsets:
            local = self._kernel.shared_offsets[name] + int(offset or 0)
            return lambda warp: _constant(warp.block.rank << RANK_SHIFT | local, dtype)
        value = _constant(self._kernel.parameter_offsets.get(name, operand), dtype)
        return lambda warp: value

    def scalar(self, operand, kind):
        """A function from a warp and one lane to a Python number."""
        read = self.source(operand, kind)
        return lambda warp, lane: read(warp).item(lane)

    def address(self, operand):
        """A function from a warp to 32 addresses, as int64."""
        register = self.scope.find(operand.base)
        base = self.source(operand.base, f"u{register.bits}" if register else "u64")
        if register and register.bits == 32:
            offset = np.uint32(operand.offset % 2**32)
            return lambda warp: (base(warp) + offset).astype(np.int64)
        return lambda warp: base(warp).view(np.int64) + operand.offset

    def scalar_address(self, operand):
        read = self.address(operand)
        return lambda warp, lane: read(warp).item(lane)

    def destination(self, operand, kind):
        """A function that writes 32 values to a warp's active lanes, widened to the register."""
        dtype = dtype_of(kind)
        if operand == "_":
            return lambda warp, lanes, values: None
        if isinstance(operand, list):
            return self._unpacker(operand, f"b{dtype.itemsize * 8 // len(operand)}")
        register = self.scope.find(operand)
        require(isinstance(register, Register), Rule.UNKNOWN, f"{operand} is no register")
        slot = register.slot
        self.result_slots.add(slot)

        def write(warp, lanes, values):
            if lanes is not ALL:
                values = np.where(lanes.mask, values, warp.registers[slot].view(values.dtype))
            warp.registers[slot] = values

        if register.bits <= dtype.itemsize * 8:
            return write
        wide = np.dtype(f"{dtype.kind}{register.bits // 8}")
        return lambda warp, lanes, values: write(warp, lanes, values.view(dtype).astype(wide))

    def _unpacker(self, names, kind):
        writers = [self.destination(name, kind) for name in names]
        dtype = dtype_of(kind)

        def unpack(warp, lanes, values):
            parts = np.ascontiguousarray(values).view(dtype).reshape(WARP_SIZE, -1).T.copy()
            for write, part in zip(writers, parts, strict=True):
                write(warp, lanes, part)

        return unpack

    def compute(self, function, result, *kinds):
        """Decodes `operands[0] = function(*operands[1:])`.

        `kinds` has a type for each source, or one for all. By default they have the result's type.
        """
        write = self.destination(self.operands[0], result)
        sources = self.operands[1:]
        kinds = kinds if len(kinds) > 1 else (kinds or (result,)) * len(sources)
        require(len(kinds) == len(sources), Rule.UNKNOWN, "wrong count of operands")
        reads = [self.source(*pair) for pair in zip(sources, kinds, strict=True)]
        if len(reads) == 2:
            a, b = reads
            return lambda warp, lanes: write(warp, lanes, function(a(warp), b(warp)))
        return lambda warp, lanes: write(warp, lanes, function(*[read(warp) for read in reads]))


def _register_reader(register, dtype):
    slot = register.slot
    if register.bits > dtype.itemsize * 8:
        wide, narrow = f"u{register.bits // 8}", f"u{dtype.itemsize}"
        return lambda warp: warp.registers[slot].view(wide).astype(narrow).view(dtype)

    def read(warp):
        values = warp.registers[slot]
        return values if values.dtype is dtype else values.view(dtype)

    return read


@functools.cache
def _constant(literal, dtype):
    if isinstance(literal, str):
        if literal[:2].lower() in ("0f", "0d"):
            literal = int(literal[2:], 16)
        elif re.fullmatch(r"-?\d+(\.\d*)?", literal) and dtype.kind == "f":
            return np.full(WARP_SIZE, float(literal), dtype)
        elif re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", literal):
            literal = int(literal.rstrip("U"), 0)
        else:
            raise Fault(Rule.UNKNOWN, f"the name {literal}")
    if dtype.kind == "b":
        return np.full(WARP_SIZE, bool(literal))
    return np.full(WARP_SIZE, literal % 256**dtype.itemsize, f"u{dtype.itemsize}").view(dtype)


SPECIAL_REGISTERS = {
    "%tid.x": lambda warp: warp.index * WARP_SIZE + np.arange(WARP_SIZE),
    "%ntid.x": lambda warp: len(warp.block.warps) * WARP_SIZE,
    "%laneid": lambda warp: np.arange(WARP_SIZE),
    "%cluster_ctarank": lambda warp: warp.block.rank,
    "%cluster_ctaid.x": lambda warp: warp.block.rank,
    "%cluster_nctarank": lambda warp: len(warp.cluster.blocks),
    "%cluster_nctaid.x": lambda warp: len(warp.cluster.blocks),
    "%clusterid.x": lambda warp: warp.block.position[0] // len(warp.cluster.blocks),
    "%nclusterid.x": lambda warp: warp.cluster.grid.size[0] // len(warp.cluster.blocks),
    **{f"%ctaid.{x}": lambda warp, i=i: warp.block.position[i] for i, x in enumerate("xyz")},
    **{f"%nctaid.{x}": lambda warp, i=i: warp.cluster.grid.size[i] for i, x in enumerate("xyz")},
}


class Kernel:
    """A decoded entry point. Every statement is decoded, reached or not."""

    def __init__(self, ptx):
        entry = Entry(ptx)
        self.directives = entry.directives
        self.parameters = entry.parameters
        self.parameter_offsets, self.parameter_bytes = _lay_out(entry.parameters, 0)
        dynamic_last = sorted(entry.shared, key=lambda variable: not variable.size)
        self.shared_offsets, self.static_shared_end = _lay_out(dynamic_last, RESERVED_SHARED_BYTES)
        self._has_wgmma = "wgmma.mma_async" in ptx
        self.steps = [self._decode(statement) for statement in entry.statements]
        self.steps.append(Step(None, None, None, EXIT, "the end of the kernel"))
        # Compiled code does read registers that it never wrote, so that is not reported. Instead
        # every register starts as a NaN, which shows if it reaches a result.
        self.fresh_registers = [
            _constant(-1, dtype_of(f"b{bits}" if bits > 1 else "pred"))
            for bits in entry.register_widths
        ]

    def _decode(self, statement):
        try:
            words = statement.opcode.split(".")
            floating = bool(_TYPE.fullmatch(words[-1])) and is_float(words[-1])
            for length in range(len(words), 0, -1):
                name = ".".join(words[:length])
                if decoder := _DECODERS.get((name, floating)) or _DECODERS.get((name, False)):
                    break
            require(decoder, Rule.UNKNOWN, statement.opcode)
            op = Instruction(statement, name, self)
            run = decoder(op)
            require(not op.qualifiers, Rule.UNKNOWN, f"the qualifiers {op.qualifiers}")
            if run and self._has_wgmma:
                run = following_loads(run, tuple(op.source_slots), tuple(op.result_slots))
            guard = statement.guard and op.source(statement.guard, "pred")
        except Fault as fault:
            fault.add_note(statement.text)
            raise
        except (IndexError, ValueError) as error:
            raise Fault(Rule.UNKNOWN, f"the types or operands of {statement.text}") from error
        return Step(guard, op.members, run, op.target, statement.text)


def _lay_out(variables, end):
    offsets = {}
    for name, alignment, size in variables:
        offsets[name] = end + -end % alignment
        end = offsets[name] + size
    return offsets, end
