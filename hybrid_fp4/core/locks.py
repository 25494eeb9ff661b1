"""Lets one thread do a piece of slow work, while other threads that need its result wait."""

import functools
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

Function = TypeVar("Function", bound=Callable[..., Any])


class KeyedLocks:
    """A lock for each key, kept only while a thread holds it or waits for it."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()
        self._guard = threading.Lock()

    def __getitem__(self, key: Hashable) -> AbstractContextManager[bool]:
        with self._guard:
            return self._locks.setdefault(key, threading.Lock())


def cache_once(maxsize: int | None = None) -> Callable[[Function], Function]:
    """Like `functools.lru_cache`, but threads that miss the same entry do the work only once.

    Calls with different arguments still run in parallel. Arguments must be positional.
    """

    def decorate(function: Function) -> Function:
        cached, locks = functools.lru_cache(maxsize)(function), KeyedLocks()

        @functools.wraps(function)
        def call(*arguments: Hashable) -> Any:
            with locks[arguments]:
                return cached(*arguments)

        return cast(Function, call)

    return decorate
