"""GEMMs that gather their tokens, as the first of an MoE layer does."""

import torch

import hybrid_fp4 as fp4
from hybrid_fp4.core.checking.cases import experts

# A ring that wraps, an expert with several tiles, empty ones, and rows that belong to none.
_CASES = (
    experts(700, 200, 1824, (0, 1, 1, 130, 90, 670), gate="silu", bias=True, a_format="bf16"),
    experts(90, 264, 256, (35, 35, 400), activation="gelu", a_row_scales=True, out_format="fp16"),
)


def gathering(case, kernel):
    return case._replace(problem=case.problem._replace(allow_fp8=kernel.rounds_to_fp8, a_picks=3))


def gathering_cases(kernel, target):
    cases = (gathering(case, kernel) for case in _CASES if target.capability == 90)
    return [case for case in cases if kernel.declines(case.problem, target) is None]


def gathered_and_copied(case, device="cpu"):
    """Two forms of the case's operands, with one output. In FP8, the tokens' scales differ."""
    problem, generator = case.problem, torch.Generator().manual_seed(0)
    (group,), ((rows, _, k),) = case.operands(device), problem.shapes
    tokens = torch.arange(-(-rows // problem.a_picks))
    x = torch.randn(len(tokens), k, generator=generator) * 2.0 ** -(tokens % 3).unsqueeze(1)
    sources = torch.randint(len(x), (rows,), generator=generator)

    def operand(values):
        if problem.a_format != "fp4":
            return values.to(device, group.a.dtype)
        scale = None if problem.a_row_scales else 0.01
        return fp4.quantize(values, scale, per_row=problem.a_row_scales).to(device)

    offsets = torch.cat([group.offsets, sources.to(group.offsets)])
    return group._replace(a=operand(x), offsets=offsets), group._replace(a=operand(x[sources]))
