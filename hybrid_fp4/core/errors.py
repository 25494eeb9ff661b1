"""The library's exceptions, and the wording of its argument errors."""

from collections.abc import Sequence

import torch


class UnsupportedError(RuntimeError):
    """The arguments are well formed, but the chosen back end cannot run them here."""


class ClusterTooLargeError(UnsupportedError):
    """The current stream's SMs cannot hold one of a kernel's clusters. Nothing was launched."""


def describe(value: object) -> str:
    """Describes a bad argument, for the words after "got" in an error message."""
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return type(value).__name__


def require_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(value, torch.Tensor) or value.dtype not in dtypes:
        expected = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must be a tensor of {expected}, got {describe(value)}")


def require_bool(name: str, value: object) -> None:
    if value is not True and value is not False:
        raise TypeError(f"{name} must be True or False, got {describe(value)}")


def require_device(name: str, actual: torch.device, other: str, expected: torch.device) -> None:
    if actual != expected:
        raise ValueError(f"{name} must be on {expected}, like {other}, got {actual}")


def first_few(names: Sequence[str], count: int = 1) -> str:
    """Shortens a list for a message, as in "a, b and 3 more"."""
    return ", ".join(names[:count]) + f" and {len(names) - count} more" * (len(names) > count)
