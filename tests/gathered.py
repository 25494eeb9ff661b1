"""Products that gather their tokens, as the first of an MoE layer does."""

import torch

from hybrid_fp4.core.checking.cases import experts

# A ring that wraps, an expert with several tiles, empty ones, and rows that belong to none.
_CASES = (
    experts(700, 200, 1824, (0, 1, 1, 130, 90, 670), gate="silu", bias=True, a_format="bf16"),
    experts(90, 264, 256, (35, 35, 400), activation="gelu", a_format="fp16", out_format="fp16"),
)


def gathering(case, kernel):
    return case._replace(problem=case.problem._replace(allow_fp8=kernel.rounds_to_fp8, a_picks=3))


def gathering_cases(kernel, target):
    cases = (gathering(case, kernel) for case in _CASES if target.capability == 90)
    return [case for case in cases if kernel.declines(case.problem, target) is None]


def gathered_and_copied(case, device="cpu"):
    """Two forms of the case's operands, with one output. In FP8, the tokens' scales differ."""
    (group,) = case.operands(device)
    rows = len(group.a)
    tokens = torch.arange(-(-rows // case.problem.a_picks), device=device)
    a = group.a[tokens] * (2.0 ** -(tokens % 3)).to(group.a.dtype).unsqueeze(1)
    sources = torch.randint(len(a), (rows,), generator=torch.Generator().manual_seed(0)).to(device)
    gathered = group._replace(a=a, offsets=torch.cat([group.offsets, sources.int()]))
    return gathered, group._replace(a=a[sources])
