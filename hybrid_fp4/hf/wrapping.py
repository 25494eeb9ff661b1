"""Wraps a method of another library's class, where that library offers no hook."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Sends the calls of a method or class method to `wrapper`, with the original put first."""
    member = inspect.getattr_static(owner, name)
    original = getattr(member, "__func__", member)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if isinstance(member, classmethod) else wrapped)
