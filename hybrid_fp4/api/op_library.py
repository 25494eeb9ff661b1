"""Defines custom ops, and packs a call's values into the arguments that an op can take.

An operand travels as a list of tensors: one for 16-bit values, and three for NVFP4. Scales travel
as bytes, since much of torch has no arithmetic for e4m3.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hybrid_fp4.api import vmap
from hybrid_fp4.api.call import Activations, Options
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.core.wrappers import gathered

Parts = Sequence[torch.Tensor]

# `torch.library.custom_op` would cost each call several times as much host time.
LIBRARY = torch.library.Library("hybrid_fp4", "DEF")
OPTIONS = "ScalarType dtype, str activation, float[] parameters, bool allow_fp8, str backend"


def define(schema: str, run: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hybrid_fp4::{name}", allocate, lib=LIBRARY)
    op = getattr(torch.ops.hybrid_fp4, name).default
    torch.library.register_vmap(op, functools.partial(vmap.in_turn, op), lib=LIBRARY)
    return op


def pack_options(options: Options, dtype: torch.dtype | None) -> tuple[Any, ...]:
    _, activation, parameters, _ = Epilogue.of(False, options.activation)
    return dtype, activation, list(parameters), options.allow_fp8, options.backend


def unpack_options(
    dtype: torch.dtype, activation: str, parameters: Sequence[float], allow_fp8: bool, backend: str
) -> Options:
    return Options(
        Epilogue(False, activation, tuple(parameters)).argument, dtype, allow_fp8, backend
    )


def pack(value: Activations | None) -> list[torch.Tensor]:
    """An op takes no tensor that requires grad, and no `DTensor`."""
    if isinstance(value, NVFP4Tensor):
        return [value.data, value.scales.view(torch.uint8), value.global_scale.detach()]
    return [] if value is None else [gathered(value.detach())]


def unpack(parts: Parts) -> Any:
    if len(parts) == 3:
        return NVFP4Tensor(parts[0], parts[1].view(torch.float8_e4m3fn), parts[2])
    return parts[0] if parts else None
