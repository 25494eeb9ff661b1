"""Generates the operand lists that instructions with many registers need in inline assembly."""

_COUNTS = (1, 2, *range(4, 129, 4))
_OPERANDS_AFTER = 6


def header() -> str:
    """The text of `register_lists.h`. For each count N it defines:

    - `REGISTER_NAMES_N`: the string "%0, %1, ...";
    - `REGISTER_OPERANDS_N(constraint, array)`: the matching operands;
    - `OPERAND_AFTER_N_I`: the name of the I-th operand after them.
    """
    lines = ["#pragma once"]
    for count in _COUNTS:
        names = ", ".join(f"%{index}" for index in range(count))
        operands = ", ".join(f"constraint(array[{index}])" for index in range(count))
        lines.append(f'#define REGISTER_NAMES_{count} "{names}"')
        lines.append(f"#define REGISTER_OPERANDS_{count}(constraint, array) {operands}")
        lines += [
            f'#define OPERAND_AFTER_{count}_{index} "%{count + index}"'
            for index in range(_OPERANDS_AFTER)
        ]
    return "\n".join(lines) + "\n"
