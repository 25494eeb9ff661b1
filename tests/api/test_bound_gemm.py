"""The short host path of a served layer gives what `gemm` and `dual_gemm` give."""

import copy
from unittest import mock

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.api import bound_gemm
from hybrid_fp4.api.call import Options
from hybrid_fp4.core.memo import Memo
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.tensor import tensors_of

PLAIN, GATED = Options(None, torch.bfloat16), Options("silu", torch.bfloat16)


def weight(device="cpu", per_row=False):
    return fp4.quantize(torch.randn(40, 64, device=device), per_row=per_row)


@pytest.fixture
def started(monkeypatch):
    """The words of each launch that took the short path."""
    words = []
    monkeypatch.setattr(bound_gemm, "runner_for", lambda *_: mock.Mock(start=words.append))
    return words


@pytest.mark.parametrize("per_row", [False, True])
def test_any_layout_of_the_input(device, per_row):
    b, b2 = weight(device, per_row), weight(device)
    plain, dual = bound_gemm.BoundGemm(PLAIN, b, None), bound_gemm.BoundGemm(GATED, b, b2)
    wide = torch.randn(6, 128, device=device).bfloat16()
    misaligned = wide.flatten()[1:193].view(3, 64)
    for a in (wide.view(12, 64), wide.view(2, 6, 64), wide[:, :64], misaligned, wide[:0, :64]):
        assert torch.equal(plain(a), fp4.gemm(a, b))
        assert torch.equal(dual(a), fp4.dual_gemm(a, b, b2))
    with pytest.raises(ValueError, match="K"):
        plain(wide)


def test_layers_of_one_shape_launch_on_their_own_weights(started):
    a = torch.randn(3, 64).bfloat16()
    for b, b2 in ((weight(), weight(per_row=True)), (weight(), weight(per_row=True))):
        out = bound_gemm.BoundGemm(GATED, b, b2)(a)
        assert started.pop() == [0, *Operands(a, b, out, b2).words()]


def test_a_copy_does_not_launch_on_the_weights_of_the_original(started):
    a, b = torch.randn(3, 64).bfloat16(), weight()
    copied, wanted = copy.deepcopy(bound_gemm.BoundGemm(PLAIN, b, None)), fp4.gemm(a, b)
    b.data.zero_()
    assert torch.equal(copied(a), wanted)
    assert not started


@pytest.mark.parametrize("moved", range(6))
def test_any_part_of_the_weights_may_move_on_its_own(started, moved):
    """After a trip to the host, the allocator may give only some parts their old addresses."""
    a, b, b2 = torch.randn(3, 64).bfloat16(), weight(), weight(per_row=True)
    bound, part = bound_gemm.BoundGemm(GATED, b, b2), (*tensors_of(b), *tensors_of(b2))[moved]
    part.data = part.data.clone()
    result = bound(a)
    assert not started
    assert torch.equal(result, fp4.dual_gemm(a, b, b2))


def test_a_pickle_from_another_process_leaves_other_layers_alone(monkeypatch, tmp_path):
    def start_a_process():
        monkeypatch.setattr(bound_gemm, "_kinds", {})
        monkeypatch.setattr(bound_gemm, "_prepared", Memo(capacity=8))

    a, b, taller = torch.randn(3, 64).bfloat16(), weight(), fp4.quantize(torch.randn(48, 64))
    start_a_process()
    torch.save(bound_gemm.BoundGemm(PLAIN, b, None), tmp_path / "saved")
    start_a_process()
    assert torch.equal(torch.load(tmp_path / "saved", weights_only=False)(a), fp4.gemm(a, b))
    assert torch.equal(bound_gemm.BoundGemm(PLAIN, taller, None)(a), fp4.gemm(a, taller))
