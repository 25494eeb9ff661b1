"""Random operands for a problem, for the benchmark, the self-check and the tests."""

import math
from collections.abc import Sequence

import torch

from hybrid_fp4.core.formats import BLOCK, E4M3_NAN_BYTE, FLOAT_DTYPES
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import to_blocked
from hybrid_fp4.core.tensor import NVFP4Tensor

_SCALE_BYTES = (0x28, 0x40)  # 0.25 up to 1.875.
_TYPICAL_VALUE = 2.5


def random_groups(
    problem: Problem,
    device: torch.device,
    *,
    seed: int = 0,
    ends: Sequence[int] | None = None,
    with_bias: bool = False,
    b_row_scales: bool = False,
) -> list[Operands]:
    """Operands that give results of about 1 in size. Outputs and the padding of scales are NaN.

    `ends` are the experts' offsets; by default each row goes to a random expert. The global scales
    of rows that belong to no expert are NaN. `with_bias` gives each weight matrix a bias.
    """
    generator = torch.Generator(device).manual_seed(seed)
    stack = (problem.count,) if problem.count > 1 or problem.form == "experts" else ()
    batch = stack if problem.form == "dense" else ()
    groups = []
    for m, n, k in problem.shapes:
        a: NVFP4Tensor | torch.Tensor
        if problem.a_format == "fp4":
            a = random_nvfp4((*batch, m, k), generator, problem.a_row_gap, 1, problem.a_row_scales)
            if ends is not None and problem.a_row_scales:
                a.global_scale[max(0, *ends) :] = math.nan
        else:
            a = torch.randn(*batch, m, k, generator=generator, device=device)
            a = a.to(FLOAT_DTYPES[problem.a_format])
        b, *b2 = (
            random_nvfp4((*stack, n, k), generator, 0, 1 / math.sqrt(k or 1), b_row_scales)
            for _ in range(1 + problem.dual)
        )
        dtype = FLOAT_DTYPES[problem.epilogue.out_format]
        out = torch.full((*batch, m, n), math.nan, dtype=dtype, device=device)
        bias = bias2 = offsets = None
        if with_bias:
            bias = torch.randn(*stack, n, generator=generator, device=device).to(dtype)
            if problem.dual:
                # In fp32, so that the two types mostly differ.
                bias2 = torch.randn(*stack, n, generator=generator, device=device)
        if ends is not None:
            offsets = torch.tensor(ends, dtype=torch.int32, device=device)
        elif problem.form == "experts":
            experts = torch.randint(problem.count, (m,), generator=generator, device=device)
            offsets = experts.bincount(minlength=problem.count).cumsum(0).int()
        groups.append(Operands(a, b, out, b2[0] if b2 else None, bias, offsets, bias2))
    return groups


def random_nvfp4(
    shape: tuple[int, ...],
    generator: torch.Generator,
    row_gap: int = 0,
    typical: float = 1.0,
    row_scales: bool = False,
) -> NVFP4Tensor:
    """Uniform codes, scales over three octaves, and a global scale for each matrix or row."""
    *stack, rows, k = shape
    device = generator.device

    def random_bytes(low: int, high: int, *size: int) -> torch.Tensor:
        return torch.randint(low, high, size, generator=generator, device=device, dtype=torch.uint8)

    data = random_bytes(0, 256, *stack, rows + row_gap, k // 2)[..., :rows, :]
    scales = to_blocked(random_bytes(*_SCALE_BYTES, *stack, rows, k // BLOCK))
    scales.masked_fill_(scales == 0, E4M3_NAN_BYTE)
    size = (*stack, rows, 1) if row_scales else stack
    spread = torch.rand(size, generator=generator, device=device) + 0.5
    return NVFP4Tensor(data, scales.view(torch.float8_e4m3fn), spread * (typical / _TYPICAL_VALUE))
