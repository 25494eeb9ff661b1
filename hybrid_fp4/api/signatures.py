"""Checks a call once for each signature: its tensors' shapes, types and devices, and its options.

Strides and addresses are no part of a signature, so whatever depends on them is done on every call.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from hybrid_fp4.core.epilogue import ClampedSwiGLU
from hybrid_fp4.core.memo import Memo
from hybrid_fp4.core.tensor import NVFP4Tensor

_OPTIONS = (str, torch.dtype, ClampedSwiGLU)

Result = TypeVar("Result")


def once_per_signature(check: Callable[..., Result]) -> Callable[..., Result]:
    """`check` may read nothing but the signature, and must refuse values of other kinds."""
    results: Memo[tuple[Any, ...], Result] = Memo(capacity=1 << 16)

    @functools.wraps(check)
    def remembered(*arguments: Any) -> Result:
        parts: list[Any] = []
        for value in arguments:
            # An `isinstance` that fails is slow, so the usual kinds are told by identity first.
            if value is None or (kind := type(value)) is str or kind is bool:
                parts.append(value)
            elif kind is Tensor:
                parts += value.shape, value.device, value.dtype
            elif isinstance(value, NVFP4Tensor):
                data = value.data
                parts += data.shape, data.device, value.global_scale.ndim
            elif isinstance(value, Tensor):
                parts += value.shape, value.device, value.dtype
            else:
                parts.append(value if isinstance(value, _OPTIONS) else kind)
        key = tuple(parts)
        return results.get(key) or results.store(key, check(*arguments), len(key))

    return remembered
