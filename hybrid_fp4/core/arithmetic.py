"""Integer arithmetic for tiles."""


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple
