"""The private members of torch and Python that the library uses.

They are all here, so that a release that moves one of them breaks a single file. Each either has no
public equivalent, or has one that is too slow to use in every call.
"""

import contextlib
import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad

_modes = torch._C._len_torch_dispatch_stack
_includes = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_jit_is_tracing = torch._C._is_tracing

has_transforms = torch._C._are_functorch_transforms_active
"""Whether this thread is under a `torch.func` transform."""
increment_version = torch._C._increment_version
"""Tells autograd that tensors were written in place."""
any_autocast_is_enabled = torch._C._is_any_autocast_enabled
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
"""A subclass that has this as its `__torch_function__` gets plain tensors back from ops."""
without_dispatch: Any = torch._C._DisableTorchDispatch
"""A context in which ops skip every `__torch_dispatch__`."""
as_subclass: Any = torch.Tensor._make_subclass
"""Takes a class and a tensor. Unlike `Tensor.as_subclass`, its result is no view for autograd."""


def ops_are_intercepted() -> bool:
    """Whether a dispatch mode, `torch.jit.trace`, a `torch.func` transform or forward mode is on.

    Modes that run before autograd have a stack of their own, which shows as a dispatch key.
    """
    return (
        _modes() > 0
        or _includes(_PRE_DISPATCH)
        or _jit_is_tracing()
        or has_transforms()
        or forward_ad._current_level >= 0
    )


def eager_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only `torch.func` and compilers need."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply


def is_builtin_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is one of the wrappers in torch's C++, whose Python type is `torch.Tensor`."""
    return (
        torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._is_functional_tensor(tensor)
        or tensor._is_zerotensor()
    )


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether it is a fake tensor, or a wrapper around one."""
    return fake_tensor.is_fake(tensor)


def version_of(tensor: torch.Tensor | None) -> int | None:
    """torch's count of writes to the tensor. A tensor made in inference mode has no such count."""
    return None if tensor is None or tensor.is_inference() else tensor._version


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    """The arguments of a call that the op writes to."""
    if op.namespace == "c10d":
        # The schemas of collectives mark no argument as written. But the name of one that writes
        # ends in an underscore, and its outputs come first.
        yield from args[: op.name().endswith("_")]
        return
    for index, formal in enumerate(op._schema.arguments):
        if formal.alias_info is not None and formal.alias_info.is_write:
            yield args[index] if index < len(args) else kwargs.get(formal.name)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of this module runs more than its class's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def has_global_hooks() -> bool:
    """Whether a forward hook is registered for all modules at once."""
    modules = torch.nn.modules.module
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


@contextlib.contextmanager
def ignored_by_ddp(module: torch.nn.Module, names: Iterable[str]) -> Iterator[set[str]]:
    """A DDP that is built within it ignores these tensors. Yields the names ignored before."""
    key, attributes = "_ddp_params_and_buffers_to_ignore", vars(module)
    listed, own = set(getattr(module, key, ())), attributes.get(key)
    attributes[key] = [*listed, *names]
    try:
        yield listed
    finally:
        del attributes[key]
        if own is not None:
            attributes[key] = own


def variable_is_set(name: str) -> Callable[[], bool]:
    """Returns a quick test of whether an environment variable is set.

    Asking `os.environ` is slower, since it raises and catches a `KeyError` for an unset variable.
    """
    variables = os.environ._data  # type: ignore[attr-defined]
    return functools.partial(variables.__contains__, os.environ.encodekey(name))


# A CPU build of torch lacks the members below, so they are looked up when they are called.


def current_device() -> int:
    """Like `torch.cuda.current_device`, without its check that CUDA is initialized."""
    return torch._C._cuda_getDevice()


def current_stream(device_index: int) -> int:
    """The stream's raw handle, without the object that `torch.cuda.current_stream` builds."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def allocate(size: int, stream: int) -> int:
    """Like `torch.cuda.caching_allocator_alloc`, but on the current device, with no switch."""
    return torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)


def tensor_allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """Returns a function that makes such an empty tensor, in under half of `torch.empty`'s time."""
    usual = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type not in ("cpu", "cuda") or 0 in shape:
        return usual
    empty_strided = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    strides = list(itertools.accumulate(reversed(shape[1:]), operator.mul, initial=1))
    quick = functools.partial(empty_strided, shape, tuple(reversed(strides)), dtype)
    if (index := device.index) is None:
        return quick
    return lambda: quick() if current_device() == index else usual()
