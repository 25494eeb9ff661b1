"""For few tokens, an MoE layer runs each pick as a GEMV."""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.api import moe as moe_api
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.problem import MoeProblem
from hybrid_fp4.core.target import ARCHITECTURES, default_device, target_of
from hybrid_fp4.dispatch import moe, registry, runners, self_check, verdicts
from hybrid_fp4.dispatch.self_check import Verdict
from hybrid_fp4.ptx_kernels.base import load_program
from hybrid_fp4.ptx_kernels.moe_gemv import checking
from hybrid_fp4.ptx_kernels.moe_gemv.operands import Routing
from tests.support.busy import changed_results
from tests.support.helpers import CLAMPED, captured
from tests.support.layer_problems import LayerProblem, check_layer
from tests.support.layers import random_weight


def layer(tokens, experts=128, hidden=2048, inner=768, top_k=8, a_format="bf16"):
    picks = tokens * top_k
    return MoeProblem(
        parse_shape(f"grouped_dual_gemm {picks}x{inner}x{hidden} E={experts}", a_format),
        parse_shape(f"grouped_gemm {picks}x{hidden}x{inner} E={experts}", a_format),
        top_k,
    )


@pytest.mark.parametrize("target", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_it_serves_while_few_tokens_share_an_expert(target):
    mixtral = {"experts": 8, "hidden": 4096, "inner": 14336, "top_k": 2}
    for problem, wanted in (
        (layer(1), True),
        (layer(1, a_format="fp4"), True),
        (layer(1, **mixtral), True),
        (layer(4, **mixtral), False),
        (layer(16), False),
        (layer(1, top_k=17), False),
        (layer(1, inner=784), False),
        (layer(1, inner=8192), False),
    ):
        assert moe.should_run_gemvs(problem, target, "auto") == wanted, problem
    assert not moe.should_run_gemvs(layer(1), target, "triton")


@pytest.mark.parametrize(("card", "most_tokens"), [("H100", 10), ("H200", 6)])
def test_slower_dram_hides_more_of_the_repeated_work(card, most_tokens):
    target = ARCHITECTURES["sm_90"].with_card(card)
    served = [tokens for tokens in range(1, 17) if registry.MOE_GEMV.suits(layer(tokens), target)]
    assert served == list(range(1, most_tokens + 1))


@pytest.mark.parametrize(("fault", "runs"), [(None, True), ("wrong", False)])
def test_it_gets_a_self_check_where_it_has_never_run(
    monkeypatch, tmp_path, fresh_caches, recwarn, fault, runs
):
    monkeypatch.setenv("HYBRID_FP4_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(runners, "target_of", lambda _: ARCHITECTURES["sm_120"])
    monkeypatch.setattr(runners, "load_described", lambda *_: print)
    monkeypatch.setattr(self_check, "check_kernels", lambda names, *_: [Verdict(*names, fault)])
    start = runners.moe_gemv_for(layer(1), Routing(True, "fp32", 8), torch.device("cpu"), "auto")
    assert (start is not None) == runs
    assert any("moe_gemv failed its self-check" in str(w.message) for w in recwarn) != runs
    assert not verdicts.is_required(registry.MOE_GEMV, ARCHITECTURES["sm_90"])


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [None, "sm_80"])
def test_it_matches_float64(arch):
    target = target_of(default_device())
    if arch:
        target = ARCHITECTURES[arch]._replace(stand_in=target)
    assert checking.find_fault(target, default_device()) is None


@pytest.mark.gpu
def test_the_self_checks_child_runs_it():
    (verdict,) = self_check.check_kernels(["moe_gemv"], default_device(), timeout=180)
    assert verdict == Verdict("moe_gemv", None)


@pytest.mark.gpu
@pytest.mark.parametrize("case", checking.CASES, ids=str)
def test_the_same_bits_beside_busy_streams(case):
    device = default_device()
    hidden, inner, width = case.widths
    case = case._replace(widths=(hidden + 2048, inner + 1024, width + 2048))
    operands, target = case.operands(device), target_of(device)
    program = registry.MOE_GEMV.program(case.problem, operands.routing, target)
    start = load_program(program, target, device).start
    outs = [operands.gate_up.out, operands.down.out]
    assert changed_results(lambda: start(operands.words()), outs, calls=200) == 0
    assert checking.first_mismatch(case.problem, operands) is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "activations", "scale", "options"),
    [
        (torch.bfloat16, "16bit", None, {"weights_on_input": True}),
        (torch.float32, "16bit", None, {"gated": False}),
        (torch.float16, "fp4", None, {"row_scales": True}),
        (torch.bfloat16, "fp4", 0.002, {}),
    ],
)
def test_a_layer_takes_it(monkeypatch, dtype, activations, scale, options):
    monkeypatch.setattr(moe_api.helper_kernels, "spread", None)
    sizes = (3,), 1056, 224, 203
    routing = 40, 6, torch.int32, torch.float32
    problem = LayerProblem(
        "experts", *sizes, dtype, activations, scale, CLAMPED, True, *routing, **options
    )
    check_layer(problem, default_device(), 0, lambda t: t.repeat_interleave(2, -1)[..., ::2])


@pytest.mark.gpu
def test_a_graph_follows_the_router_in_a_chain_of_layers():
    """The second half reads the picks early, so they must be those of its own call."""
    device = default_device()
    experts = fp4.nn.Experts(*(random_weight(64, 512, 512, device=device) for _ in range(3)))
    router, x = (
        torch.randn(512, 64, device=device).half(),
        torch.empty(2, 512, device=device).half(),
    )

    def chain(after_each=lambda: None):
        y = x
        for _ in range(6):
            scores, index = (y @ router).topk(4)
            after_each()
            y = torch.nn.functional.rms_norm(experts(y, index, scores.softmax(-1)), [512])
        return y

    chain()
    graph, replayed = captured(chain)
    for _ in range(10):
        x.normal_()
        graph.replay()
        assert torch.equal(replayed, chain(torch.cuda.synchronize))


@pytest.mark.parametrize("inner", [128, 768, 1024])
def test_an_sm_holds_one_cta_of_down_beside_those_of_gate_and_up(inner):
    hopper, reserved = ARCHITECTURES["sm_90"], 1024
    program = registry.MOE_GEMV.program(layer(1, inner=inner), Routing(False, "fp32", 8), hopper)
    gate_up, down = program.launches
    assert gate_up.smem_carveout == down.smem_carveout
    asked = down.smem_carveout * (hopper.smem_bytes + reserved) / 100
    given = next(size << 10 for size in (32, 64, 100) if size << 10 >= asked)
    assert given // (down.smem_bytes + reserved) == 1
    assert down.smem_bytes + 4 * (gate_up.smem_bytes + 2 * reserved) <= given
