"""The input tuples of the GPU MODE NVFP4 tasks. Operands are used in place, and `c` is returned.

Codes are [rows, K/2, L] views of [L, rows, K/2]. Only the permuted scales are read: they are
[32, 4, rows/128, 4, K/64, L] views of scales in 128x4 order. `generate_input` in the examples is
each task's own function.
"""

from collections.abc import Sequence
from typing import Any

import torch

from hybrid_fp4.api import gemm as api
from hybrid_fp4.api import validate
from hybrid_fp4.api.call import Call, ListCall, Options
from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.core.errors import describe
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.tensor import NVFP4Tensor, matrix_of
from hybrid_fp4.gpumode import fast_path
from hybrid_fp4.gpumode.fast_path import Finished

__all__ = ["dual_gemm", "gemm", "gemv", "grouped_gemm"]

_GROUP_TENSORS = 5

_ones: dict[torch.device, torch.Tensor] = {}


def gemm(data: Sequence[torch.Tensor], *, backend: str = "auto") -> torch.Tensor:
    """The task `nvfp4_gemm`: `c = a @ b.T`.

    Args:
        data: `(a, b, sfa, sfb, sfa_p, sfb_p, c)`.
        backend: As in `hybrid_fp4.gemm`.

    Returns:
        `c`, which is [M, N, L].

    Example:
        >>> c = fp4.gpumode.gemm(generate_input(m=128, n=256, k=256, l=1, seed=0))  # doctest: +SKIP
    """
    a, b, _, _, a_scales, b_scales, c = _unpack("data", data, 7)
    fast_path.run(_gemm, (c, a, a_scales, b, b_scales), (c,), backend)
    return c


def gemv(data: Sequence[torch.Tensor], *, backend: str = "auto") -> torch.Tensor:
    """The task `nvfp4_gemv`, in which only the first row of `b` counts.

    Args:
        data: `(a, b, sfa, sfb, sfa_p, sfb_p, c)`.
        backend: As in `hybrid_fp4.gemm`.

    Returns:
        `c`, which is [M, 1, L].

    Example:
        >>> c = fp4.gpumode.gemv(generate_input(m=128, k=256, l=1, seed=0))  # doctest: +SKIP
    """
    a, b, _, _, a_scales, b_scales, c = _unpack("data", data, 7)
    # The large operand plays the weights, so that the kernels for one token apply.
    fast_path.run(_gemv, (c, b, b_scales, a, a_scales), (c,), backend)
    return c


def dual_gemm(data: Sequence[torch.Tensor], *, backend: str = "auto") -> torch.Tensor:
    """The task `nvfp4_dual_gemm`: `c = silu(a @ b1.T) * (a @ b2.T)`.

    Args:
        data: `(a, b1, b2, sfa, sfb1, sfb2, sfa_p, sfb1_p, sfb2_p, c)`.
        backend: As in `hybrid_fp4.gemm`.

    Returns:
        `c`, which is [M, N, L].

    Example:
        >>> c = fp4.gpumode.dual_gemm(generate_input(128, 256, 256, 1, seed=0))  # doctest: +SKIP
    """
    a, b1, b2, _, _, _, a_scales, b1_scales, b2_scales, c = _unpack("data", data, 10)
    fast_path.run(_dual_gemm, (c, a, a_scales, b1, b1_scales, b2, b2_scales), (c,), backend)
    return c


def grouped_gemm(data: Sequence[Any], *, backend: str = "auto") -> list[torch.Tensor]:
    """The task `nvfp4_group_gemm`: `c = a @ b.T` for each group.

    Args:
        data: `([(a, b, c)], [(sfa, sfb)], [(sfa_p, sfb_p)], [(m, n, k, l)])`.
        backend: As in `hybrid_fp4.gemm`.

    Returns:
        A list of each group's `c`.

    Example:
        >>> c0, c1 = fp4.gpumode.grouped_gemm(data)  # doctest: +SKIP
    """
    groups, _, scales, _ = _unpack("data", data, 4)
    _unpack("data[2]", scales, len(groups))
    tensors: list[torch.Tensor] = []
    for group, group_scales in zip(groups, scales, strict=True):
        a, b, c = _unpack("each group of data[0]", group, 3)
        a_scales, b_scales = _unpack("each group of data[2]", group_scales, 2)
        tensors += c, a, a_scales, b, b_scales
    results = tensors[::_GROUP_TENSORS]
    fast_path.run(_grouped_gemm, tensors, results, backend)
    return results


def _gemm(tensors: Sequence[Any], backend: str) -> Finished | None:
    c, a, a_scales, b, b_scales = tensors
    return _single(
        _stack("a", a, a_scales), _stack("b", b, b_scales), None, _batch_first("c", c), backend
    )


def _gemv(tensors: Sequence[Any], backend: str) -> Finished | None:
    c, b, b_scales, a, a_scales = tensors
    vectors = _stack("b", b, b_scales, first_row_only=True)
    out = _batch_first("c", c).transpose(1, 2)
    return _single(vectors, _stack("a", a, a_scales), None, out, backend)


def _dual_gemm(tensors: Sequence[Any], backend: str) -> Finished | None:
    a, b1, b2 = map(_stack, ("a", "b1", "b2"), tensors[1::2], tensors[2::2])
    return _single(a, b1, b2, _batch_first("c", tensors[0]), backend)


def _single(
    a: NVFP4Tensor, b: NVFP4Tensor, b2: NVFP4Tensor | None, out: torch.Tensor, backend: str
) -> Finished | None:
    if b2 is None:
        api.gemm(a, b, out=out, backend=backend)
    else:
        api.dual_gemm(a, b, b2, out=out, backend=backend)
    if not _one_is_kept(a.data):
        return None
    checked = validate.check_call(Call(Options(None if b2 is None else "silu"), a, b, out, b2=b2))
    return checked.problem and Finished(checked.problem, [Operands(a, b, out, b2)], [0])


def _grouped_gemm(tensors: Sequence[Any], backend: str) -> Finished | None:
    groups: list[Operands] = []
    firsts: list[int] = []
    for first in range(0, len(tensors), _GROUP_TENSORS):
        c, a, a_scales, b, b_scales = tensors[first : first + _GROUP_TENSORS]
        a, b, outs = _stack("a", a, a_scales), _stack("b", b, b_scales), _batch_first("c", c)
        if not a.shape[0] == b.shape[0] == len(outs):
            raise ValueError(
                f"a, b and c of a group must have one L, "
                f"got {a.shape[0]}, {b.shape[0]} and {len(outs)}"
            )
        validate.check_group_count(len(groups) + len(outs))
        groups += [Operands(matrix_of(a, i), matrix_of(b, i), outs[i]) for i in range(len(outs))]
        firsts += [first] * len(outs)
    all_a, all_b, all_out = [g.a for g in groups], [g.b for g in groups], [g.out for g in groups]
    api.grouped_gemm(all_a, all_b, out=all_out, backend=backend)
    if not groups or not _one_is_kept(all_b[0].data):
        return None
    checked = validate.check_list_call(ListCall(Options(), all_a, all_b, all_out))
    return checked.problem and Finished(checked.problem, groups, firsts)


def _unpack(name: str, value: Sequence[Any], length: int) -> Sequence[Any]:
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"{name} must be a tuple of {length} items, got {describe(value)}")
    if len(value) != length:
        raise ValueError(f"{name} must be a tuple of {length} items, got {len(value)}")
    return value


def _batch_first(name: str, tensor: torch.Tensor) -> torch.Tensor:
    _require_rank(name, tensor, 3)
    return tensor.permute(2, 0, 1)


def _require_rank(name: str, tensor: torch.Tensor, rank: int) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.dim() != rank:
        raise ValueError(f"{name} must have {rank} dimensions, L last, got {describe(tensor)}")


def _stack(
    name: str, codes: torch.Tensor, scales: torch.Tensor, first_row_only: bool = False
) -> NVFP4Tensor:
    _require_rank(f"sf{name}_p", scales, 6)
    codes, atoms = _batch_first(name, codes), scales.permute(5, 2, 4, 0, 1, 3)
    if first_row_only:
        codes, atoms = codes[:, :1], atoms[:, :1]
    count, rows, row_bytes = codes.shape
    validate.check_operand(name, (count, rows, row_bytes * 2))
    return NVFP4Tensor.from_blocked(codes, atoms, _one(codes))


def _one(codes: torch.Tensor) -> torch.Tensor:
    """The tasks have no global scale. Keeping one saves a launch for each operand."""
    if is_traced(codes):
        # A tracer's tensor may have no memory, so it must not be kept for later calls.
        return codes.new_ones((), dtype=torch.float32)
    device = codes.device
    if device not in _ones:
        if _is_capturing(device):
            return torch.ones((), dtype=torch.float32, device=device)
        # This copy blocks, so the value is there for every stream.
        _ones.setdefault(device, torch.ones((), dtype=torch.float32, device="cpu").to(device))
    return _ones[device]


def _one_is_kept(codes: torch.Tensor) -> bool:
    return not is_traced(codes) and not _is_capturing(codes.device)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
