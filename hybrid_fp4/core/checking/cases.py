"""Small, awkward problems that together reach every path of a kernel."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.checking import accuracy
from hybrid_fp4.core.checking.samples import random_groups
from hybrid_fp4.core.epilogue import Activation, ClampedSwiGLU, Epilogue
from hybrid_fp4.core.formats import E4M3_NAN_BYTE, FLOAT_DTYPES
from hybrid_fp4.core.kernel import Kernel
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import Problem, Shape
from hybrid_fp4.core.reference import quantizer
from hybrid_fp4.core.target import Target
from hybrid_fp4.core.tensor import NVFP4Tensor


class Case(NamedTuple):
    """A problem, plus the inputs that its kernel learns of only at run time."""

    problem: Problem
    bias: bool = False
    """Whether each weight matrix has a bias. A dual GEMM then has two."""
    ends: tuple[int, ...] | None = None
    b_row_scales: bool = False

    def operands(self, device: torch.device | str = "cpu") -> list[Operands]:
        """Random operands, equal on every call. Outputs and the padding of scales hold NaN."""
        groups = random_groups(
            self.problem,
            torch.device(device),
            ends=self.ends,
            with_bias=self.bias,
            b_row_scales=self.b_row_scales,
        )
        for group in groups:
            # The weights' padding gets the other NaN, whose sign bit is set.
            padding = group.b.scales.view(torch.uint8)
            padding.masked_fill_(padding == E4M3_NAN_BYTE, 0xFF)
        return groups

    def __str__(self) -> str:
        return str(self.problem).replace(" ", "_")


def dense(m: int, n: int, k: int, count: int = 1, **options: Any) -> Case:
    return _case("dense", ((m, n, k),), count, **options)


def listed(*shapes: Shape, **options: Any) -> Case:
    return _case("list", shapes, 1, **options)


def experts(m: int, n: int, k: int, ends: Sequence[int], **options: Any) -> Case:
    return _case("experts", ((m, n, k),), len(ends), **options)._replace(ends=tuple(ends))


def _case(
    form: str,
    shapes: tuple[Shape, ...],
    count: int,
    *,
    gate: Activation | None = None,
    activation: str | None = None,
    out_format: str = "bf16",
    bias: bool = False,
    b_row_scales: bool = False,
    **fields: Any,
) -> Case:
    """Give `gate` for a dual GEMM, or `activation` for a plain one. `fields` go to `Problem`."""
    epilogue = Epilogue.of(gate is not None, gate or activation, out_format)
    return Case(Problem(form, shapes, count, epilogue, **fields), bias, None, b_row_scales)


_EVERY_INPUT = {"bias": True, "a_row_scales": True, "b_row_scales": True}
_CLAMPED = ClampedSwiGLU(limit=1.5, alpha=1.702, beta=1.0)

# Every kernel compiles each of these, so a case combines as many features as it can.
_CASES = (
    # A ring that wraps, a K tail with half an atom, and ragged rows and columns.
    dense(301, 392, 4128, 2, bias=True, b_row_scales=True, out_format="fp16"),
    # K shorter than the ring, and rows that allow no wide stores.
    dense(130, 203, 352, gate="silu", bias=True, b_row_scales=True, a_format="bf16"),
    dense(130, 200, 352, 2, gate="gelu", a_row_scales=True),
    listed(
        (1, 80, 64),
        (129, 353, 480),
        (77, 1, 1056),
        activation="relu2",
        out_format="fp32",
        **_EVERY_INPUT,
    ),
    # Empty experts, an end that decreases, and rows that belong to no expert.
    experts(
        330, 136, 608, (0, 1, 1, 130, 90, 301), gate=_CLAMPED, out_format="fp16", **_EVERY_INPUT
    ),
    experts(90, 264, 256, (35, 35, 400), bias=True, a_format="fp16", out_format="fp16"),
)

# Where K is whole atoms, as in real models, Triton's `scaled` family has a main loop of its own.
_WHOLE_ATOM_CASES = (
    dense(301, 200, 1344, 2, **_EVERY_INPUT),
    dense(130, 200, 1280, gate="silu"),
    experts(330, 136, 1280, (0, 1, 1, 130, 90, 301), gate="silu", bias=True),
)

# The ring has such a loop too. With so few tiles and so long a K, stream-K shares out every tile.
# A kernel that takes only 16-bit tokens has no other dense case with wide stores or a long K.
_MODEL_LIKE_CASES = (dense(45, 200, 1344, a_format="bf16"),)

# A ring that wraps, an expert with several tiles, empty ones, and rows that belong to none.
_GATHERED_CASES = (
    experts(700, 200, 1824, (0, 1, 1, 130, 90, 670), gate="silu", bias=True, a_format="bf16"),
    experts(90, 264, 256, (35, 35, 400), activation="gelu", a_row_scales=True, out_format="fp16"),
)


def cases_for(kernel: Kernel, target: Target) -> Iterator[Case]:
    def taken(cases: tuple[Case, ...]) -> list[Case]:
        in_fp8 = kernel.rounds_to_fp8
        own = (c._replace(problem=c.problem._replace(allow_fp8=in_fp8)) for c in cases)
        return [case for case in own if kernel.declines(case.problem, target) is None]

    yield from (common := taken(_CASES))
    if kernel.backend == "triton" and target.has_fp4_cores:
        yield from taken(_WHOLE_ATOM_CASES)
    takes_nvfp4 = any(case.problem.a_format == "fp4" for case in common)
    if kernel.backend == "ptx" and (target.capability != 90 or not takes_nvfp4):
        yield from taken(_MODEL_LIKE_CASES)


def gathering(case: Case, kernel: Kernel) -> Case:
    """The case as the first GEMM of an MoE layer, which reads each pick's token itself."""
    return case._replace(problem=case.problem._replace(allow_fp8=kernel.rounds_to_fp8, a_picks=3))


def gathering_cases(kernel: Kernel, target: Target) -> list[Case]:
    cases = (gathering(case, kernel) for case in _GATHERED_CASES)
    return [case for case in cases if kernel.declines(case.problem, target) is None]


def all_cases(kernel: Kernel, target: Target) -> list[Case]:
    """What the self-check runs."""
    return [*cases_for(kernel, target), *gathering_cases(kernel, target)]


def gathered_and_copied(
    case: Case, device: torch.device | str = "cpu"
) -> tuple[Operands, Operands]:
    """A gathering case's operands, and the same with the tokens copied out. They share `out`."""
    problem, generator = case.problem, torch.Generator().manual_seed(0)
    (group,), ((rows, _, k),) = case.operands(device), problem.shapes
    assert group.offsets is not None
    tokens = torch.arange(ceil_div(rows, problem.a_picks), device="cpu")
    # Tokens of several sizes, so that their scales differ.
    x = torch.randn(len(tokens), k, generator=generator, dtype=torch.float32, device="cpu")
    x *= 2.0 ** -(tokens % 3).unsqueeze(1)
    sources = torch.randint(len(x), (rows,), generator=generator, device="cpu")

    def operand(values: torch.Tensor) -> NVFP4Tensor | torch.Tensor:
        if problem.a_format != "fp4":
            return values.to(device, FLOAT_DTYPES[problem.a_format])
        scale = None if problem.a_row_scales else x.new_tensor(0.01)
        return quantizer.quantize(values, scale, problem.a_row_scales).to(device)

    offsets = torch.cat([group.offsets, sources.to(group.offsets)])
    return group._replace(a=operand(x), offsets=offsets), group._replace(a=operand(x[sources]))


def operands_and_reference(
    case: Case, device: torch.device | str = "cpu"
) -> tuple[list[Operands], list[Operands]]:
    """What the kernel gets, and what the reference gets."""
    if case.problem.a_gathered:
        gathered, copied = gathered_and_copied(case, device)
        return [gathered], [copied]
    groups = case.operands(device)
    return groups, groups


def find_fault(kernel: Kernel, target: Target, device: torch.device) -> str | None:
    """Runs every case twice: the second time with few SMs, so persistent blocks get many tiles."""
    for sized in (target, target._replace(sms=4)):
        for case in all_cases(kernel, sized):
            if mismatch := run_case(kernel, case, sized, device):
                return f"{case.problem}: {mismatch}"
    return None


def run_case(kernel: Kernel, case: Case, target: Target, device: torch.device) -> str | None:
    """What is wrong with the kernel's result, or None."""
    groups, for_reference = operands_and_reference(case, device)
    expected = [
        accuracy.expect(case.problem.epilogue, group, kernel.rounds_to_fp8)
        for group in for_reference
    ]
    kernel.load(case.problem, target, device)(groups)
    return accuracy.first_mismatch([group.out for group in groups], expected)
