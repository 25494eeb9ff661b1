import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.bench.workload import call_api
from hybrid_fp4.core.checking import accuracy
from hybrid_fp4.core.checking.samples import random_groups
from hybrid_fp4.core.epilogue import ACTIVATIONS

ROOT = Path(__file__).resolve().parents[2]
CODE_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
CLAMPED = fp4.ClampedSwiGLU(limit=1.25, alpha=1.702, beta=1.0)
GATES = (*ACTIVATIONS, CLAMPED)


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
    assert accuracy.first_mismatch([group.out for group in groups], expected) is None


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


def from_codes(codes, scale_bytes, global_scale=1.0, device="cpu"):
    """`codes` is [rows, K]; `scale_bytes` broadcasts to [rows, K/16]."""
    codes = torch.as_tensor(codes, dtype=torch.uint8)
    scales = torch.as_tensor(scale_bytes, dtype=torch.uint8).expand(
        len(codes), codes.shape[1] // 16
    )
    data = codes[:, 0::2] | codes[:, 1::2] << 4
    return fp4.NVFP4Tensor.from_rowmajor(data, scales, global_scale).to(device)


def bits(tensor):
    return tensor.contiguous().flatten().view(torch.uint8).cpu()


def run_python(*arguments, cwd=ROOT, python=sys.executable, **environment):
    result = subprocess.run(
        [python, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def assert_same_bits(left, right):
    assert left.shape == right.shape
    for name in ("data", "scales", "global_scale"):
        assert torch.equal(bits(getattr(left, name)), bits(getattr(right, name))), name


def awkward_floats(shape, dtype):
    """Blocks of many sizes, with exact ties, zeros of both signs and non-finite values."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator).view(-1, 16)
    x[1::3] = (x[1::3] * 8).round() / 4
    x *= 2.0 ** torch.randint(-20, 10, (len(x), 1), generator=generator)
    x[2::17] = 0
    x[3::19, 5] = -0.0
    x[4::41, 2], x[5::43, 9] = torch.nan, -torch.inf
    return x.view(shape).to(dtype)


def relative_error(actual, wanted):
    actual, wanted = actual.detach().double(), wanted.detach().double()
    return float((actual - wanted).norm() / wanted.norm())


def captured(call):
    """A CUDA graph of `call`, which need not have run before, and the result that it writes."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result
