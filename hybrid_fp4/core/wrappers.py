"""Detects wrappers: tensors whose values are not at `data_ptr()`, so no kernel can read them.

They are subclasses with a dispatch of their own (the result of a collective, a `DTensor`, a fake
tensor), the wrappers of `torch.func`, negated views and torch's tensors of implicit zeros.
"""

from typing import Any, TypeVar

import torch

from hybrid_fp4.core import private
from hybrid_fp4.core.errors import describe

SURELY_REAL = 1 << 40
"""An address from here up is surely real, and needs no further check.

A view of a tensor that has no memory reports its offset as its address. No offset is this large,
whereas most real addresses are.
"""

_NO_DISPATCH = torch.Tensor.__torch_dispatch__

Value = TypeVar("Value")


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether only torch's dispatcher can reach the values. Raises if there are none to reach."""
    kind = type(tensor)
    if kind is torch.Tensor or kind.__torch_dispatch__ is _NO_DISPATCH:
        try:
            address = tensor.data_ptr()
            if address >= SURELY_REAL or address > tensor.storage_offset() * tensor.itemsize:
                return tensor.is_neg()
        except RuntimeError:  # It has no storage at all.
            pass
    if tensor.layout is not torch.strided or tensor.is_nested:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"tensors must be dense, got a {layout} tensor")
    if kind.__torch_dispatch__ is not _NO_DISPATCH or private.is_builtin_wrapper(tensor):
        return True
    require_memory(tensor)
    return tensor.is_neg()


def require_memory(tensor: torch.Tensor) -> None:
    """Raises for a tensor that has a shape but no storage, which is how offloading leaves it."""
    if tensor.numel() and not tensor.is_meta and not tensor.untyped_storage().data_ptr():
        raise ValueError(f"tensors must hold values, got {describe(tensor)} with no memory")


def has_values(tensor: torch.Tensor) -> bool:
    """Whether the host may read the tensor's values, for example to validate them."""
    if torch.compiler.is_compiling() or private.ops_are_intercepted():
        return False
    return not tensor.is_meta and not private.is_fake(tensor)


def is_distributed(value: object) -> bool:
    """Whether it is a `DTensor`. `isinstance` would need an import that takes most of a second."""
    return type(value) is not torch.Tensor and hasattr(value, "device_mesh")


def gathered(value: Value) -> Value:
    """Gathers a `DTensor`, for which all of its ranks must call. Other values pass through."""
    distributed: Any = value
    return distributed.full_tensor() if is_distributed(value) else value


def copy_into(out: Any, values: torch.Tensor) -> torch.Tensor:
    """`out.copy_(values)`, where each rank of a `DTensor` keeps its own part."""
    if is_distributed(out):
        values = type(out).from_local(values, out.device_mesh)
    return out.copy_(values)
