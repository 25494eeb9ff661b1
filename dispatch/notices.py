"""Warnings that dispatch gives once for each topic."""

import warnings

_warned: set[str] = set()


def warn_of_slower_kernel(topic: str, reason: str) -> None:
    warn_once(topic, f"goes on with a slower kernel, because {reason}")


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"hybrid_fp4 {message}", stacklevel=3)
