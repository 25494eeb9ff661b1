"""Small values and functions that tests in any folder use."""

import os
import subprocess
import sys
from pathlib import Path

import torch

import hybrid_fp4 as fp4
from hybrid_fp4.core.epilogue import ACTIVATIONS
from hybrid_fp4.core.tensor import rowmajor_scales

ROOT = Path(__file__).resolve().parents[2]
CODE_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
CLAMPED = fp4.ClampedSwiGLU(limit=1.25, alpha=1.702, beta=1.0)
GATES = (*ACTIVATIONS, CLAMPED)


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


def assert_same_values(left, right):
    """As `assert_same_bits`, but for the padding of the scales."""
    for part in (lambda own: own.data, rowmajor_scales, lambda own: own.global_scale):
        assert torch.equal(bits(part(left)).cpu(), bits(part(right)).cpu())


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


def poison_new_tensors(monkeypatch, note=lambda tensor: None):
    """Fills the tensors in which the kernels' entry points return their results."""

    def poisoning(allocate):
        def allocate_poisoned(*like, **named):
            tensor = allocate(*like, **named).fill_(-7)
            note(tensor)
            return tensor

        return allocate_poisoned

    for owner, name in ((torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))
