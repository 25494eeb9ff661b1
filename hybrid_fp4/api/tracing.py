"""Decides whether a call must be a custom op, since torch cannot see a direct launch."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hybrid_fp4.api.derivatives import refuse_tangent
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.private import ops_are_intercepted
from hybrid_fp4.core.tensor import NVFP4Tensor, holds_wrapper
from hybrid_fp4.core.wrappers import SURELY_REAL, is_wrapper


def is_traced(*arguments: Any) -> bool:
    """Whether anything records ops, or redefines those on one of a call's unchecked arguments.

    A wrapper has no address to launch on. Given to an op, it hands over the tensor that it wraps.
    """
    if is_dynamo_compiling():
        return True
    if ops_are_intercepted():
        if torch.jit.is_tracing():
            # It cannot record the views between e4m3 and bytes that surround our ops.
            raise UnsupportedError("torch.jit.trace cannot record hybrid_fp4: use torch.export")
        for value in arguments:
            for tensor in value if isinstance(value, (list, tuple)) else (value,):
                if isinstance(tensor, Tensor):
                    refuse_tangent(tensor)
        return True
    # The loop goes on past the first wrapper, since a later tensor may have to be refused.
    found = False
    for value in arguments:
        # An `isinstance` that fails is slow, so the usual kinds are told by identity first.
        if value is None:
            continue
        if type(value) is Tensor:
            try:
                if value.data_ptr() >= SURELY_REAL and not value.is_neg():
                    continue
            except RuntimeError:  # It has no storage.
                pass
            found |= is_wrapper(value)
        elif isinstance(value, NVFP4Tensor):
            if not getattr(value, "_is_plain", False):
                found |= holds_wrapper(value)
        elif isinstance(value, Tensor):
            found |= is_wrapper(value)
        elif isinstance(value, (list, tuple)):
            found |= is_traced(*value)
    return found
