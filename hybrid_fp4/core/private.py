"""The private members of torch and Python that the library uses, so that a new release that moves
one breaks a single file. Each has no public equivalent, or one too slow for every call.
"""

import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses import fake_tensor

_modes = torch._C._len_torch_dispatch_stack
_includes = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_jit_is_tracing = torch._C._is_tracing
_has_transforms = torch._C._are_functorch_transforms_active

increment_version = torch._C._increment_version
"""Tells autograd that tensors were written in place."""
any_autocast_is_enabled = torch._C._is_any_autocast_enabled
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it leaves the results of ops plain."""
without_dispatch: Any = torch._C._DisableTorchDispatch
"""A context in which ops pass over every `__torch_dispatch__`."""
as_subclass: Any = torch.Tensor._make_subclass
"""Takes a class and a tensor. Unlike `Tensor.as_subclass`, its result is no view for autograd."""


def ops_are_intercepted() -> bool:
    """Whether this thread is under a dispatch mode, `torch.jit.trace` or a `torch.func` transform.

    Modes that run before autograd have a stack of their own, which shows as a dispatch key.
    """
    return _modes() > 0 or _includes(_PRE_DISPATCH) or _jit_is_tracing() or _has_transforms()


def is_builtin_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is one of the wrappers in torch's C++, whose Python type is `torch.Tensor`."""
    return (
        torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._is_functional_tensor(tensor)
        or tensor._is_zerotensor()
    )


def is_fake(tensor: torch.Tensor) -> bool:
    """Also of a wrapper around a fake tensor."""
    return fake_tensor.is_fake(tensor)


def version_of(tensor: torch.Tensor | None) -> int | None:
    """A count of the writes to it. torch keeps none for a tensor made in inference mode."""
    return None if tensor is None or tensor.is_inference() else tensor._version


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    """The arguments of a call that the op writes to."""
    if op.namespace == "c10d":
        # Its schemas do not say so, but its ops that write are named so, and take outputs first.
        yield from args[: op.name().endswith("_")]
        return
    for index, formal in enumerate(op._schema.arguments):
        if formal.alias_info is not None and formal.alias_info.is_write:
            yield args[index] if index < len(args) else kwargs.get(formal.name)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of this module runs more than its class's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def variable_is_set(name: str) -> Callable[[], bool]:
    """A test for the variable. `os.environ` raises and catches a `KeyError` for an unset one."""
    variables = os.environ._data  # type: ignore[attr-defined]
    return functools.partial(variables.__contains__, os.environ.encodekey(name))


# A CPU build of torch lacks the members below, so they are looked up when they are called.


def current_device() -> int:
    """`torch.cuda.current_device` first sees to it that CUDA is initialized."""
    return torch._C._cuda_getDevice()


def current_stream(device_index: int) -> int:
    """The driver's handle. `torch.cuda.current_stream` builds an object around it."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def allocate(size: int, stream: int) -> int:
    """On the current device. `torch.cuda.caching_allocator_alloc` enters a device context."""
    return torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)


def tensor_allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """`torch.empty` with these arguments. Inductor's form of it takes less than half as long."""
    usual = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type not in ("cpu", "cuda") or 0 in shape:
        return usual
    empty_strided = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    strides = list(itertools.accumulate(reversed(shape[1:]), operator.mul, initial=1))
    quick = functools.partial(empty_strided, shape, tuple(reversed(strides)), dtype)
    if (index := device.index) is None:
        return quick
    return lambda: quick() if current_device() == index else usual()
