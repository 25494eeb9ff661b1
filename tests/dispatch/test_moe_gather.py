"""An MoE layer's first GEMM may gather its own tokens, and must give the same rows."""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.api import eager
from hybrid_fp4.api import moe as moe_api
from hybrid_fp4.api.call import MoeCall, Options
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.checking.cases import (
    gathered_and_copied,
    gathering_cases,
)
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.target import ARCHITECTURES, default_device, target_of
from hybrid_fp4.dispatch import moe, plan, tuning
from hybrid_fp4.ptx_kernels.wgmma.kernel import TILES, WgmmaKernel
from tests.support.gemm_checks import assert_right
from tests.support.helpers import assert_same_bits, captured
from tests.support.layers import random_experts, random_routing, random_weight

HOPPER = ARCHITECTURES["sm_90"]
GATHERING_TILES = [tile for tile in TILES if gathering_cases(WgmmaKernel(tile), HOPPER)]


def qwen(tokens):
    problem = parse_shape(f"grouped_dual_gemm {8 * tokens}x768x2048 E=128", "bf16")
    return problem._replace(a_picks=8)


def test_a_table_of_exact_kernels_leaves_the_gather_its_fp8(fresh_caches, monkeypatch, tmp_path):
    """With the copy, the heuristic would not round here, but with the gather it does."""
    h200 = HOPPER._replace(name="Card", dram_speedup=1.4)
    monkeypatch.setenv("HYBRID_FP4_CACHE", str(tmp_path))
    entry = {tuning.key_of(qwen(352).ungathered()): {"wgmma_64x192": 80.0}}
    tuning.update_table(tuning.user_table_path("Card"), "Card", entry)
    allowed = qwen(352)._replace(allow_fp8=True)
    assert "measured" in plan.choose(allowed.ungathered(), h200, "auto").reason
    assert plan.choose(allowed, h200, "auto").kernel.rounds_to_fp8


def test_it_pays_only_for_many_rows_on_hopper():
    many = qwen(4096)._replace(allow_fp8=True)
    assert moe.should_gather(many, HOPPER, "auto")
    assert plan.choose(many, HOPPER, "auto").kernel.rounds_to_fp8
    assert not plan.choose(qwen(4096), HOPPER, "auto").kernel.rounds_to_fp8
    assert not moe.should_gather(qwen(1), HOPPER, "auto")
    assert not moe.should_gather(many, HOPPER, "triton")
    assert not moe.should_gather(many, HOPPER, "reference")
    assert not moe.should_gather(many, ARCHITECTURES["sm_100"], "auto")


def test_scratch_holds_each_token_once():
    program = plan.choose(qwen(4096), HOPPER, "auto").kernel.program(qwen(4096), HOPPER)
    assert program.scratch_bytes == 4096 * 2048 * 2


def test_tokens_beyond_a_32_bit_offset_are_copied():
    assert moe.should_gather(qwen(1 << 20), HOPPER, "auto")
    assert not moe.should_gather(qwen((1 << 20) + 1), HOPPER, "auto")


@pytest.mark.gpu
@pytest.mark.parametrize("tile", GATHERING_TILES, ids=str)
def test_every_tile_gathers(tile):
    device = default_device()
    if (target := target_of(device)).capability != 90:
        pytest.skip("these tests are of the wgmma kernels' gather")
    for split, sms in ((1, target.sms), (1, 3), (2, target.sms), (3, target.sms)):
        kernel = WgmmaKernel(tile, split)
        for case in gathering_cases(kernel, target):
            gathered, copied = gathered_and_copied(case, device)
            kernel.load(case.problem, target._replace(sms=sms), device)([gathered])
            assert_right(case.problem, [copied], kernel.rounds_to_fp8)


def gate_and_up(x, index, b, b2, options, **fields):
    """The first half of a layer, which reads neither the router's weights nor `down`."""
    return moe_api.gate_and_up(MoeCall(options, x, index, None, b, b2, b, **fields))


@pytest.fixture
def problems(monkeypatch):
    """Those that have run, with gathering forced."""
    if target_of(default_device()).capability != 90:
        pytest.skip("these tests are of the wgmma kernels' gather")
    seen, runner_for = [], eager.runner_for
    monkeypatch.setattr(moe, "should_gather", lambda *_: True)
    monkeypatch.setattr(eager, "runner_for", lambda *key: seen.append(key[0]) or runner_for(*key))
    return seen


@pytest.mark.gpu
@pytest.mark.parametrize("allow_fp8", [False, True])
@pytest.mark.parametrize(
    ("tokens", "k", "dtype", "gated"),
    [
        (1, 32, torch.float16, False),
        (77, 1056, torch.float16, True),
        (4099, 2048, torch.bfloat16, True),
    ],
)
def test_every_pick_gets_its_row(problems, tokens, k, dtype, gated, allow_fp8):
    device = default_device()
    b, b2 = (random_weight(5, 1032, k, device=device) for _ in range(2))
    b2, bias = b2 if gated else None, torch.randn(5, 1032, device=device)
    x = torch.randn(tokens, k + 8, device=device).to(dtype)[:, 8:]
    index = torch.randint(-1, 6, (tokens, 3), device=device)
    rows, ends, places = gate_and_up(x, index, b, b2, Options("silu", None, allow_fp8), bias=bias)
    (problem,) = problems
    assert problem.a_gathered
    assert problem.epilogue == Epilogue.of(gated, "silu", problem.a_format)
    is_placed = (index >= 0) & (index < 5)
    assert torch.equal(places >= 0, is_placed)
    assert torch.equal(torch.searchsorted(ends, places[is_placed], right=True), index[is_placed])
    copied = x.new_zeros(3 * tokens, k)
    copied[places[is_placed]] = x[is_placed.nonzero()[:, 0]]
    in_fp8 = plan.choose(problem, target_of(device), "auto").kernel.rounds_to_fp8
    assert_right(problem, [Operands(copied, b, rows, b2, bias, ends)], in_fp8)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("quantizes", "scale"), [(False, None), (True, None), (True, 0.02)])
def test_tokens_may_be_rounded_before_they_are_gathered(
    problems, monkeypatch, quantizes, scale, dtype
):
    device, outs, launch = default_device(), [], eager.launch
    monkeypatch.setattr(eager, "launch", lambda *call: outs.append(call[1][0].out) or launch(*call))
    b, x = random_weight(5, 144, 1056, device=device), torch.randn(300, 1056, device=device)
    x, index = x.to(dtype), random_routing(300, device)[0]
    scale = scale and torch.tensor(scale, device=device)
    rows, ends, places = gate_and_up(
        x, index, b, None, Options(), quantizes=quantizes, input_scale=scale
    )
    (problem,) = problems
    assert problem.a_gathered
    copied = x.new_empty(index.numel(), 1056)
    copied[places] = x.unsqueeze(1)
    a = fp4.quantize(copied, scale, per_row=scale is None) if quantizes else copied.bfloat16()
    (written,) = outs
    assert written.dtype is dtype
    assert_right(problem, [Operands(a, b, written, offsets=ends)])
    if quantizes:
        assert_same_bits(rows, fp4.quantize(written, per_row=True))
    else:
        assert torch.equal(rows, written.bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("activations", ["16bit", "fp4"])
def test_a_gathering_layer_compiles_and_replays(problems, activations):
    device = default_device()
    layer = random_experts(activations, device)
    inputs = torch.randn(50, 64, device=device).half(), *random_routing(50, device)
    graph, replayed = captured(lambda: layer(*inputs))
    inputs[1].copy_(random_routing(50, device)[0])
    graph.replay()
    assert torch.equal(replayed, layer(*inputs))
    assert torch.equal(replayed, torch.compile(layer, fullgraph=True)(*inputs))
    assert [problem.a_gathered for problem in problems[-2:]] == [True, False]
