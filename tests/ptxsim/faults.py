"""The rules that a kernel can break, and how a breach is reported."""

from enum import Enum


class Rule(Enum):
    UNKNOWN = "unknown instruction"
    ILLEGAL = "illegal operand"
    TRAP = "trap"
    DEADLOCK = "deadlock"
    BOUNDS = "out of bounds"
    UNINITIALIZED = "uninitialized read"
    ALIGNMENT = "misaligned"
    TENSOR_MAP = "illegal tensor map"
    MISSING_WAIT = "read with no wait for the write"
    IN_USE = "overwritten while in use"
    EARLY_TRIGGER = "the next launch may start before the one before has ended"
    EXITED = "block exits while others still reach it"
    PROXY_FENCE = "missing proxy fence"
    UNFENCED_REFILL = "TMA overwrites what a warp has used, with no proxy fence between"
    THREAD_FENCE = "missing tcgen05.fence"
    TMEM_COLUMNS = "tensor-memory columns not allocated"
    TMEM_LANES = "tensor-memory lanes of another warp"
    TMEM_ALLOCATION = "bad tensor-memory allocation"
    TMEM_FREED_IN_USE = "tensor memory freed while in use"
    SCALE_COPIES = "scales differ between tensor-memory quarters"


class Fault(Exception):
    def __init__(self, rule, detail):
        super().__init__(f"{rule.value}: {detail}")
        self.rule = rule


def require(condition, rule, detail):
    """Raises even if the rule is tolerated. Use it where the run could not go on."""
    if not condition:
        raise Fault(rule, detail)


class Reporter:
    """Raises on a breach, or for a tolerated rule keeps the first breach in `findings`."""

    def __init__(self, tolerated):
        self.tolerated = frozenset(tolerated)
        self.findings = {}

    def __call__(self, rule, detail):
        if rule not in self.tolerated:
            raise Fault(rule, detail)
        self.findings.setdefault(rule, detail)
