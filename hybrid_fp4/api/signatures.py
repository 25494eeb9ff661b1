"""Checks a call once for each signature: its options, and its tensors' shapes, types and devices.

Strides and addresses are no part of a signature, so whatever depends on them is done on every call.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from hybrid_fp4.api.call import Call, ListCall, MoeCall
from hybrid_fp4.core.memo import Memo
from hybrid_fp4.core.tensor import NVFP4Tensor

Result = TypeVar("Result")

_checked: Memo[tuple[Any, ...], Any] = Memo(capacity=1 << 16)


def once_per_signature(
    check: Callable[[Any], Result],
    call: Call | ListCall | MoeCall,
    tensors: Iterable[Any],
    groups: int = 0,
) -> Result:
    """`check(call)`, which may read nothing but the signature. `tensors` are all of the call's,
    and `groups` is the length of a list call."""
    options = call[0]
    # 1 and True are equal as keys, but only one of them is a valid `allow_fp8`.
    parts: list[Any] = [groups, options, type(options.allow_fp8)]
    for value in tensors:
        # An `isinstance` that fails is slow, so the usual kinds are told by identity first.
        if value is None:
            parts.append(None)
        elif type(value) is Tensor:
            parts += value.shape, value.device, value.dtype
        elif isinstance(value, NVFP4Tensor):
            data = value.data
            parts += data.shape, data.device, value.global_scale.ndim
        elif isinstance(value, Tensor):
            parts += value.shape, value.device, value.dtype
        else:
            return check(call)
    key = tuple(parts)
    try:
        known = _checked.get(key)
    except TypeError:  # An option cannot be hashed. The check says which one is wrong.
        return check(call)
    return known or _checked.store(key, check(call), len(key))
