"""Checks of the products' arguments. Each error names the argument, the rule and what came."""

import torch

from hybrid_fp4.core.errors import describe, require_device, require_tensor
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.problem import ACTIVATIONS, MAX_DIMENSION, MAX_GROUPS
from hybrid_fp4.core.tensor import NVFP4Tensor

Activations = NVFP4Tensor | torch.Tensor

_FLOATS = tuple(FLOAT_NAMES)
_HALVES = (torch.float16, torch.bfloat16)


def check_pair(a: Activations, b: NVFP4Tensor, a_name: str = "a", b_name: str = "b") -> str:
    """Returns the format of `a`."""
    _require_nvfp4(b_name, b)
    if isinstance(a, NVFP4Tensor):
        a_format = "fp4"
    elif isinstance(a, torch.Tensor) and a.dtype in _HALVES and a.ndim:
        a_format = FLOAT_NAMES[a.dtype]
    else:
        raise TypeError(
            f"{a_name} must be an NVFP4Tensor, or an fp16 or bf16 tensor [..., K], "
            f"got {describe(a)}"
        )
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(
            f"{a_name} and {b_name} must have the same K, their last dimension, "
            f"got {list(a.shape)} and {list(b.shape)}"
        )
    require_device(a_name, a.device, b_name, b.device)
    return a_format


def check_gate(b1: NVFP4Tensor, b2: NVFP4Tensor, activation: str) -> None:
    _require_nvfp4("b1", b1)
    _require_nvfp4("b2", b2)
    if b2.shape != b1.shape:
        raise ValueError(f"b2 must be {list(b1.shape)}, like b1, got {list(b2.shape)}")
    require_device("b2", b2.device, "b1", b1.device)
    check_activation(activation)


def check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {activation!r}")


def check_rank(name: str, value: Activations, layout: tuple[str, ...]) -> None:
    if len(value.shape) != len(layout):
        raise ValueError(f"{name} must be [{', '.join(layout)}], got {list(value.shape)}")


def check_bias(bias: torch.Tensor, b: NVFP4Tensor) -> None:
    require_tensor("bias", bias, _FLOATS)
    if bias.shape != b.shape[-2:-1] and bias.shape != b.shape[:-1]:
        per_matrix = f" or {list(b.shape[:-1])}" if len(b.shape) == 3 else ""
        raise ValueError(f"bias must be [{b.shape[-2]}]{per_matrix}, got {list(bias.shape)}")
    require_device("bias", bias.device, "b", b.device)


def check_offsets(offsets: torch.Tensor, b: NVFP4Tensor) -> None:
    require_tensor("offsets", offsets, (torch.int32,))
    if offsets.shape != b.shape[:1]:
        raise ValueError(
            f"offsets must be [{b.shape[0]}], one end per expert, got {list(offsets.shape)}"
        )
    require_device("offsets", offsets.device, "b", b.device)
    check_group_count(b.shape[0])


def check_group_count(count: int) -> None:
    if count > MAX_GROUPS:
        raise ValueError(f"a grouped product takes at most {MAX_GROUPS} groups, got {count}")


def check_sizes(rows: int, n: int, k: int) -> None:
    if max(rows, n, k) > MAX_DIMENSION:
        raise ValueError(
            f"N, K and the rows of a must each be at most {MAX_DIMENSION}, got {n}, {k} and {rows}"
        )


def output_dtype(
    a: Activations, out: torch.Tensor | None, out_dtype: torch.dtype | None, name: str = "out"
) -> torch.dtype:
    if out_dtype is not None and out_dtype not in _FLOATS:
        raise TypeError(f"out_dtype must be {' or '.join(map(str, _FLOATS))}, got {out_dtype!r}")
    if out is not None:
        require_tensor(name, out, (out_dtype,) if out_dtype else _FLOATS)
        return out.dtype
    return out_dtype or (torch.bfloat16 if isinstance(a, NVFP4Tensor) else a.dtype)


def check_out(
    out: torch.Tensor, shape: tuple[int, ...], device: torch.device, name: str = "out"
) -> None:
    if out.shape != shape:
        raise ValueError(f"{name} must be {list(shape)}, got {list(out.shape)}")
    require_device(name, out.device, "b", device)
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} must not require grad: the products have no backward")


def _require_nvfp4(name: str, value: object) -> None:
    if not isinstance(value, NVFP4Tensor):
        raise TypeError(f"{name} must be an NVFP4Tensor (see quantize), got {describe(value)}")
