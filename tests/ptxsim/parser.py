"""PTX text to statements, with registers and labels resolved through their scopes."""

import re
from typing import NamedTuple

from tests.ptxsim.faults import Fault, Rule, require

_IGNORED = re.compile(r"//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:loc|file)\s[^\n]*", re.S | re.M)
_ENTRY = re.compile(r"\.entry\s+[\w$]+\s*\((.*?)\)(.*?)\{", re.S)
_VARIABLE = re.compile(r"\.[bsuf](\d+)\b.*?([\w$]+)\s*(?:\[(\d*)\])?\s*$", re.S)
_TOKEN = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]*);)")
_STATEMENT = re.compile(r"(?:@(!?[%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND_TOKEN = re.compile(r"[\[\]{}]|[^\[\]{},]+")


class Variable(NamedTuple):
    name: str
    alignment: int
    size: int
    """In bytes. It is zero for dynamic shared memory."""


class Register(NamedTuple):
    slot: int
    bits: int
    """The width, which is 1 for a predicate."""


class Address(NamedTuple):
    base: str
    offset: int
    coordinates: list | None


class Statement(NamedTuple):
    text: str
    guard: str | None
    opcode: str
    operands: list
    """Each is a string, an `Address`, or a list of strings for `{...}`."""
    scope: "Scope"


class Scope:
    """The names declared between one pair of braces."""

    def __init__(self, parent, register_widths):
        self.parent = parent
        self.names = {}
        self._families = {}
        self._register_widths = register_widths

    def declare(self, text):
        _, kind, names = re.match(r"(\.reg)\s*\.(\w+)\s+(.*)", text, re.S).groups()
        bits = 1 if kind == "pred" else int(re.search(r"\d+", kind)[0]) * (1 + kind.endswith("x2"))
        for name in names.replace(",", " ").split():
            if "<" in name:
                self._families[name.partition("<")[0]] = bits
            else:
                self._add_register(name, bits)

    def find(self, name):
        """A `Register`, a label's position, or None."""
        if name not in self.names:
            bits = self._families.get(name.rstrip("0123456789"))
            if bits is None:
                return self.parent and self.parent.find(name)
            self._add_register(name, bits)
        return self.names[name]

    def _add_register(self, name, bits):
        self.names[name] = Register(len(self._register_widths), bits)
        self._register_widths.append(bits)


class Entry:
    """The one kernel of a PTX module."""

    def __init__(self, ptx):
        ptx = _IGNORED.sub("", ptx)
        headers = list(_ENTRY.finditer(ptx))
        require(len(headers) == 1, Rule.UNKNOWN, f"a module with {len(headers)} kernels")
        (header,) = headers
        self.parameters = [_variable(text) for text in header[1].split(",") if text.strip()]
        self.directives = {
            name: [int(number) for number in re.findall(r"\d+", numbers)]
            for name, numbers in re.findall(r"\.(\w+)([\d\s,]*)", header[2])
        }
        self.shared = [_variable(v) for v in re.findall(r"\.shared\s[^;]*", ptx[: header.start()])]
        self.register_widths = []
        self.statements = []
        self._read_body(ptx, header.end())

    def _read_body(self, ptx, position):
        scope = Scope(None, self.register_widths)
        while scope:
            token = _TOKEN.match(ptx, position)
            position = token.end()
            brace, label, text = token.groups()
            if brace:
                scope = Scope(scope, self.register_widths) if brace == "{" else scope.parent
            elif label:
                scope.names[label] = len(self.statements)
            elif text.startswith(".reg"):
                scope.declare(text)
            elif text.startswith(".shared"):
                self.shared.append(_variable(text))
            elif text and not text.startswith(".pragma"):
                guard, opcode, operands = _STATEMENT.match(text).groups()
                text = " ".join(text.split())
                self.statements.append(Statement(text, guard, opcode, _operands(operands), scope))


def _variable(text):
    match = _VARIABLE.search(text)
    if not match:
        raise Fault(Rule.UNKNOWN, text)
    bits, name, count = match.groups()
    width = int(bits) // 8
    # On a pointer, `.align` describes what it points to.
    alignment = None if ".ptr" in text else re.search(r"\.align\s+(\d+)", text)
    size = width if count is None else width * int(count or 0)
    return Variable(name, int(alignment[1]) if alignment else width, size)


def _operands(text):
    stack = [[]]
    for token in _OPERAND_TOKEN.findall("".join(text.split())):
        if token in "[{":
            stack.append([])
        elif token == "}":
            vector = stack.pop()
            stack[-1].append(vector)
        elif token == "]":
            location, *rest = stack.pop()
            base, _, offset = location.partition("+")
            stack[-1].append(Address(base, int(offset or "0", 0), rest[0] if rest else None))
        else:
            stack[-1].append(token)
    return stack[0]
