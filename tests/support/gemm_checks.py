"""Runs GEMMs, and compares their results with float64 or with each other."""

from typing import NamedTuple

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.bench.workload import call_api
from hybrid_fp4.core.checking import accuracy
from hybrid_fp4.core.checking.cases import dense
from hybrid_fp4.core.checking.samples import random_groups
from hybrid_fp4.core.operands import Operands
from tests.support.helpers import CODE_VALUES, from_codes


class Backend(NamedTuple):
    name: str
    device: torch.device

    def run(self, problem, groups):
        """A K that the ptx back end must refuse goes through `auto` instead."""
        name = self.name
        if name == "ptx" and any(k % 32 and m and n for m, n, k in problem.shapes):
            with pytest.raises(fp4.UnsupportedError, match="multiple of 32"):
                call_api(problem, groups, name)
            name = "auto"
        call_api(problem, groups, name)

    def check(self, problem, **sample_options):
        groups = random_groups(problem, self.device, **sample_options)
        bands = [guarded(group.out) for group in groups]
        groups = [group._replace(out=out) for group, (out, _) in zip(groups, bands, strict=True)]
        self.run(problem, groups)
        assert_right(problem, groups)
        assert all(band.isnan().all() for _, pair in bands for band in pair)
        return groups


def assert_right(problem, groups, in_fp8=False):
    expected = [accuracy.expect(problem.epilogue, group, in_fp8) for group in groups]
    mismatch = accuracy.first_mismatch([group.out for group in groups], expected)
    assert mismatch is None, mismatch


def assert_rows_may_move(case, run, device="cpu"):
    """Rotating the tokens rotates the result, bit for bit. All rows must meet the same weights."""
    (group,) = case.operands(device)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(group.a.shape, generator=generator).unflatten(-1, (-1, 16))
    # Blocks of like size would give exact sums, in any order.
    x *= 2.0 ** torch.randint(-14, 1, (*x.shape[:-1], 1), generator=generator)
    x = x.flatten(-2).to(device)
    results = []
    for shift in (0, 19):
        a = x.roll(shift, 0)
        if case.problem.a_format == "fp4":
            a = fp4.quantize(a, per_row=case.problem.a_row_scales)
        else:
            a = a.to(group.a.dtype)
        out = torch.full_like(group.out, torch.nan)
        run([group._replace(a=a, out=out)])
        results.append(out.roll(-shift, 0))
    assert torch.equal(*results)


def guarded(like, margin=4096):
    """A NaN tensor, and the NaN bands before and after it."""
    buffer = like.new_full((like.numel() + 2 * margin,), torch.nan)
    return buffer[margin:-margin].view(like.shape), (buffer[:margin], buffer[-margin:])


def assert_every_weight_is_exact(multiply, a_format, device="cpu"):
    """Each code under each scale byte, since older GPUs convert and multiply in other ways."""
    scale_bytes = torch.arange(256, dtype=torch.uint8)
    b = from_codes(torch.arange(16).repeat(256, 2), scale_bytes[:, None], device=device)
    problem = dense(16, 256, 32, a_format=a_format, out_format="fp32").problem
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}[a_format]
    out = torch.full((16, 256), 7777.0, device=device)
    multiply(problem, [Operands(torch.eye(16, 32, dtype=dtype, device=device), b, out)])
    wanted = torch.tensor(CODE_VALUES)[:, None] * scale_bytes.view(torch.float8_e4m3fn).float()
    torch.testing.assert_close(out.cpu(), wanted, rtol=0, atol=0, equal_nan=True)
