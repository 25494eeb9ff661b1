"""`explain`."""

import warnings
from collections.abc import Sequence

import torch

from hybrid_fp4.api import validate
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.errors import require_bool
from hybrid_fp4.core.formats import BLOCK, FLOAT_NAMES
from hybrid_fp4.core.problem import OPS, Problem
from hybrid_fp4.core.target import default_device, target_for_arch, target_of
from hybrid_fp4.dispatch import plan
from hybrid_fp4.dispatch.plan import Plan
from hybrid_fp4.dispatch.tuning import missing_table

Sizes = int | Sequence[int]


def explain(
    op: str,
    m: Sizes,
    n: Sizes,
    k: Sizes,
    *,
    arch: str | None = None,
    gpu: str | None = None,
    batch: int = 1,
    experts: int | None = None,
    a_dtype: torch.dtype | None = None,
    allow_fp8: bool = False,
    backend: str = "auto",
) -> Plan:
    """Say which kernel a call would use, and why. This needs no GPU.

    Args:
        op: "gemm", "dual_gemm", "grouped_gemm" or "grouped_dual_gemm".
        m, n, k: The sizes. For `grouped_gemm` each may be a list, with one size for each group.
        arch: An architecture such as "sm_100". By default this machine's.
        gpu: The card whose tuning table and bandwidth apply, such as "NVIDIA H200".
        batch: The matrices in a stack.
        experts: The number of experts. `m` then counts the rows of all of them.
        a_dtype: torch.float16 or torch.bfloat16. **By default the activations are NVFP4.**
        allow_fp8, backend: As in `gemm`.

    Returns:
        A `Plan`, with the attributes `backend`, `kernel`, `reason`, `activations` and `candidates`.

    Example:
        >>> plan = fp4.explain("gemm", 1, 4096, 4096, arch="sm_90", a_dtype=torch.bfloat16)
        >>> plan.backend, plan.activations, plan.candidates[0].kernel == plan.kernel
        ('ptx', 'bf16', True)
    """
    if a_dtype not in (None, torch.float16, torch.bfloat16):
        raise TypeError(f"a_dtype must be None, torch.float16 or torch.bfloat16, got {a_dtype!r}")
    require_bool("allow_fp8", allow_fp8)
    problem = pose(op, m, n, k, batch, experts, FLOAT_NAMES[a_dtype] if a_dtype else "fp4")
    target = target_of(default_device()) if arch is None else target_for_arch(arch)
    if gpu is not None:
        if complaint := missing_table(gpu):
            warnings.warn(complaint, stacklevel=2)
        target = target.with_card(gpu)
    backend = plan.resolve_backend(backend)
    shapes = tuple(shape for shape in problem.shapes if 0 not in shape)
    if not shapes or not problem.count:
        return Plan("reference", "reference", "the GEMM is empty", problem.a_format)
    return plan.explain(problem._replace(shapes=shapes, allow_fp8=allow_fp8), target, backend)


def pose(
    op: str, m: Sizes, n: Sizes, k: Sizes, batch: int, experts: int | None, a_format: str
) -> Problem:
    """The problem that a user describes by sizes."""
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"op must be one of {', '.join(OPS)}, got {op!r}")
    grouped, dual = OPS[op]
    columns = [_counts(name, sizes) for name, sizes in (("m", m), ("n", n), ("k", k))]
    groups = max(map(len, columns))
    if any(len(column) not in (1, groups) for column in columns):
        raise ValueError(f"m, n and k must be numbers or lists of one length, got {m}, {n}, {k}")
    if any(size_k % BLOCK for size_k in columns[2]):
        raise ValueError(f"k must be a multiple of 16, got {k}")
    _counts("batch and experts", [batch, experts or 0])
    if grouped and batch != 1:
        raise ValueError(f"batch applies to gemm and dual_gemm, got {batch} for {op}")
    if not grouped and experts is not None:
        raise ValueError(f"experts applies to the grouped GEMMs, got {experts} for {op}")

    form, count = ("list", 1) if grouped else ("dense", batch)
    if grouped and (dual or experts is not None):
        form, count = "experts", len(columns[0]) if experts is None else experts
        columns[0] = [sum(columns[0])]
        groups = max(map(len, columns))
    if form != "list" and groups > 1:
        raise ValueError(f"only grouped_gemm takes sizes that differ by group, got {m}, {n}, {k}")
    shapes = tuple(zip(*(column * (groups // len(column)) for column in columns), strict=True))
    validate.check_group_count(max(groups, count if grouped else 0))
    for size_m, size_n, size_k in shapes:
        validate.check_sizes(size_m * batch, size_n, size_k, count)
    return Problem(form, shapes, count, Epilogue.of(dual, "silu" if dual else None), a_format)


def _counts(name: str, sizes: Sizes) -> list[int]:
    values = sizes if isinstance(sizes, Sequence) else [sizes]
    validate.check_group_count(len(values))
    if not values or not all(isinstance(value, int) for value in values):
        raise TypeError(f"{name} must be an int or a list of ints, got {sizes!r}")
    if min(values) < 0:
        raise ValueError(f"{name} must not be negative, got {sizes!r}")
    return list(values)
