"""A bounded cache whose look-up costs no more than a dict's, for code that every call runs."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Memo(dict[Key, Value]):
    """A dict that starts afresh when full. Values never change, so threads may share it.

    Unlike `functools.lru_cache`, it bounds the entries' total size rather than their number. The
    entry for a list of thousands of groups is thousands of times as large as that for one GEMM.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0

    def store(self, key: Key, value: Value, size: int) -> Value:
        if self.used + size > self.capacity:
            self.clear()
        self.used += size
        self[key] = value
        return value

    def clear(self) -> None:
        super().clear()
        self.used = 0
