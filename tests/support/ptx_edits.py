"""Edits that plant a fault in PTX. Each function returns an edit: a function from text to text."""

import re


def substitute(pattern, replacement, entry=r"\w+_gem[mv]"):
    def edit(ptx):
        if not re.search(rf"\.entry {entry}\(", ptx):
            return ptx
        mutant, count = re.subn(pattern, replacement, ptx)
        if not count:
            raise LookupError(f"nothing matches {pattern}")
        return mutant

    return edit


def drop(opcode):
    return substitute(rf"{re.escape(opcode)}[^;]*;", "")


def alter(opcode, position, operation, amount):
    """Passes one register operand of every such instruction through `operation` first."""

    def rewrite(match):
        register = list(re.finditer(r"%\w+", match[0]))[position]
        before, after = match[0][: register.start()], match[0][register.end() :]
        kind = operation.split(".")[1]
        change = f".reg .{kind} %mutant; {operation} %mutant, {register[0]}, {amount};"
        return f"{{ {change} {before}%mutant{after} }}"

    return substitute(rf"{re.escape(opcode)}[^;]*;", rewrite)
