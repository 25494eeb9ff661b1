"""After `warmup`, no number of tokens needs a kernel that has not been compiled."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4 import warming
from hybrid_fp4.api import moe as moe_api
from hybrid_fp4.bench import tuner
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import (
    helper_kernels,
    heuristic,
    moe,
    plan,
    precompile,
    registry,
    runners,
    tuning,
    verdicts,
)
from hybrid_fp4.dispatch.self_check import Verdict
from tests.support.helpers import run_python

CPU = torch.device("cpu")


def weight(*shape):
    return fp4.quantize(torch.randn(shape))


def some_layers(width=256):
    linears = [fp4.nn.Linear(weight(width, width), activations="fp4") for _ in range(3)]
    return torch.nn.ModuleList(
        [
            fp4.nn.Linear(weight(2 * width, width), torch.zeros(2 * width), allow_fp8=True),
            fp4.nn.GatedMLP(*linears, activation="gelu"),
            fp4.nn.Experts(*(weight(4, width, width) for _ in range(3))),
        ]
    )


def call_all(layers, tokens, device=CPU, dtype=torch.bfloat16):
    x = torch.randn(tokens, layers[0].in_features, device=device).to(dtype)
    picks = torch.randint(4, (tokens, 2), device=device)
    return layers[0](x), layers[1](x), layers[2](x, picks, torch.ones(tokens, 2, device=device))


@pytest.fixture
def pretend(monkeypatch, tmp_path, fresh_caches):
    """Takes the CPU for a card of some architecture. Gives the set of what is then compiled."""
    monkeypatch.setenv("HYBRID_FP4_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(runners, "moe_gemv_for", lambda *_: None)
    monkeypatch.setattr(runners, "_load", lambda *_: (print, True))
    monkeypatch.setattr(precompile, "build_cases", lambda *_: None)

    def on(arch):
        built, target = set(), ARCHITECTURES[arch]._replace(name="Test Card")
        for module in (warming, precompile, moe_api):
            monkeypatch.setattr(module, "target_of", lambda _: target)
        monkeypatch.setattr(
            precompile,
            "build_all",
            lambda work, _: built.update((k, p.with_m(1)) for k, p in work),
        )
        return target, built

    return on


def chosen_by_calls(layers, max_tokens, target):
    with runners.noting_problems() as problems:
        for tokens in range(1, max_tokens + 1):
            call_all(layers, tokens)
    return {
        (plan.choose(problem, target, "auto").kernel, problem.with_m(1)) for problem, _ in problems
    }


def test_every_call_finds_its_kernel_compiled_and_no_other_is(pretend, monkeypatch):
    def sort_picks(index, offsets, places):
        offsets.zero_()
        places.fill_(-1)
        return True

    layers, (target, built) = some_layers(), pretend("sm_90")
    monkeypatch.setattr(helper_kernels, "sort_picks", sort_picks)
    # By the estimates, layers this small would never gather.
    monkeypatch.setattr(moe, "is_estimated_faster", lambda problem, *_: problem.shapes[0][0] > 64)
    fp4.warmup(layers, 70, top_k=2, dtype=torch.bfloat16)
    assert built == chosen_by_calls(layers, 70, target)
    gates = {problem for _, problem in built if problem.form == "experts" and problem.dual}
    assert {problem.a_gathered for problem in gates} == {False, True}


def test_a_calibrated_mlp_is_also_ready_for_compiled_and_training_calls(pretend, monkeypatch):
    parts = (fp4.nn.Linear(weight(256, 256), input_scale=0.01, activations="fp4") for _ in range(3))
    mlp, (target, built) = fp4.nn.GatedMLP(*parts), pretend("sm_100")
    monkeypatch.setattr(precompile, "_check", lambda *_: set())
    scales, quantize = [], helper_kernels.quantize
    monkeypatch.setattr(helper_kernels, "quantize", lambda *a: scales.append(a[1]) or quantize(*a))
    fp4.warmup(mlp, 4, dtype=torch.bfloat16)
    assert [scale.shape for scale in scales] == [()]
    with runners.noting_problems() as problems:
        for needs_gradient in (False, True):
            mlp(torch.randn(4, 256).bfloat16().requires_grad_(needs_gradient))
    assert {problem.quantizes_out for problem, _ in problems if problem.dual} == {False, True}
    for problem, _ in problems:
        kernel = plan.choose(problem.unquantized(), target, "auto").kernel
        assert (kernel, problem.with_m(1)) in built


def test_the_gemvs_are_loaded_for_each_number_of_tokens_that_takes_them(pretend, monkeypatch):
    layers, loaded = some_layers(), []
    pretend("sm_90")
    monkeypatch.setattr(runners, "moe_gemv_for", lambda problem, *_: loaded.append(problem))
    fp4.warmup(layers, 3, top_k=2, dtype=torch.bfloat16)
    sizes = {(problem.top_k, problem.down.shapes[0][0]) for problem in loaded}
    assert sizes == {(1, 1), (1, 2), (1, 3), (2, 2), (2, 4), (2, 6)}


def gate_and_up(shape, a_format="bf16", allow_fp8=False):
    problem = parse_shape(f"grouped_dual_gemm 1x{shape}", a_format)
    return problem._replace(a_picks=2, allow_fp8=allow_fp8)


@pytest.mark.parametrize("winner", ["wgmma_64x128", "direct_8x64_w2", "decode_64x128_k8"])
def test_a_table_does_not_hide_which_product_the_experts_get(pretend, winner):
    problem, (target, _) = gate_and_up("768x2048 E=8"), pretend("sm_90")
    table = {tuning.key_of(problem.with_m(m)): {winner: 1.0} for m in (40, 300, 700)}
    tuning.update_table(tuning.user_table_path(target.name), target.name, table)
    work = precompile.needed({problem: 1500}, target, "auto", set())
    chosen = set()
    for m in range(1, 1501):
        gathers = moe.should_gather(problem.with_m(m), target, "auto")
        posed = problem.with_m(m)._replace(a_picks=2 * gathers)
        chosen.add((plan.choose(posed, target, "auto").kernel, gathers))
    assert chosen <= {(kernel, posed.a_gathered) for kernel, posed in work}
    assert winner in {kernel.name for kernel, _ in chosen}
    assert {gathers for _, gathers in chosen} == {False, True}


def test_the_usual_product_stands_behind_a_gathering_kernel_that_failed():
    problem, target = gate_and_up("768x2048 E=8"), ARCHITECTURES["sm_90"]
    work = precompile.needed({problem: 4096}, target, "auto", set())
    failed = {kernel for kernel, posed in work if posed.a_gathered}
    work = precompile.needed({problem: 4096}, target, "auto", failed)
    assert failed
    assert not failed & {kernel for kernel, _ in work}
    assert problem.with_m(4096).ungathered() in {posed for _, posed in work}


@pytest.mark.parametrize(
    ("problem", "picks"),
    [
        (gate_and_up("768x2048 E=128"), 8),
        (gate_and_up("768x2048 E=128", allow_fp8=True), 8),
        (gate_and_up("14336x4096 E=8", "fp4"), 2),
    ],
)
def test_the_experts_gate_and_up_need_few_binaries(problem, picks):
    target = ARCHITECTURES["sm_90"]
    work = precompile.needed({problem: 8192 * picks}, target, "auto", set())
    programs = (kernel.program(problem, target) for kernel, problem in work)
    assert len({launch.source for program in programs for launch in program.launches}) <= 20


@pytest.mark.parametrize(
    ("arch", "allow_fp8"), [("sm_80", False), ("sm_90", False), ("sm_90", True), ("sm_100", False)]
)
def test_the_sampled_rows_miss_no_kernel(pretend, arch, allow_fp8):
    problem, (target, _) = parse_shape("1x4096x4096", "fp4"), pretend(arch)
    table = {tuning.key_of(problem.with_m(m)): {"decode_64x128_k8": 1.0} for m in (10, 100, 1250)}
    tuning.update_table(tuning.user_table_path(target.name), target.name, table)
    problem = problem._replace(allow_fp8=allow_fp8)
    needed = {kernel for kernel, _ in precompile.needed({problem: 1240}, target, "auto", set())}
    assert needed >= {plan.choose(problem.with_m(m), target, "auto").kernel for m in range(1, 1241)}


def test_the_type_comes_from_the_other_parameters(pretend):
    _, built = pretend("sm_90")
    linear = fp4.nn.Linear(weight(64, 64), torch.zeros(64))
    fp4.warmup(torch.nn.Sequential(linear, torch.nn.RMSNorm(8, dtype=torch.float16)), 2)
    assert {problem.a_format for _, problem in built} == {"fp16"}
    fp4.warmup(linear, 2)
    assert {problem.a_format for _, problem in built} == {"fp16", "bf16"}


def test_the_kernels_behind_a_failed_one_are_compiled_too(pretend, monkeypatch):
    def check_kernels(names, device, timeout):
        return [
            Verdict(name, "wrong" if name.startswith(("direct", "ring")) else None)
            for name in names
        ]

    monkeypatch.setattr(verdicts.self_check, "check_kernels", check_kernels)
    target, built = pretend("sm_80")
    fp4.warmup(fp4.nn.Linear(weight(512, 512)), 4)
    assert {registry.family_of(k).name for k, _ in built} == {"direct", "ring", "dequantize"}
    faults = {(k.backend, verdicts.look_up(k, target).fault) for k, _ in built}
    assert faults == {("ptx", "wrong"), ("triton", None)}


def test_triton_is_compiled_where_nvrtc_is_missing(pretend, monkeypatch):
    def build_all(work, _):
        if work[0][0].backend == "ptx":
            raise UnsupportedError("no NVRTC")
        built.update(work)

    _, built = pretend("sm_90")
    monkeypatch.setattr(precompile, "build_all", build_all)
    fp4.warmup(fp4.nn.Linear(weight(512, 512)), 4)
    assert {kernel.backend for kernel, _ in built} == {"triton"}


def test_tuning_stores_the_winners_once(pretend, monkeypatch):
    timed = []

    def time_kernels(job, kernels, target, device):
        timed.append(job.problem.shapes[0][0])
        return {kernel: 1.0 + place for place, kernel in enumerate(reversed(kernels))}

    monkeypatch.setattr(tuner, "time_kernels", time_kernels)
    pretend("sm_90")
    for _ in range(2):
        fp4.warmup(fp4.nn.Linear(weight(512, 512)), 40, tune=True, dtype=torch.bfloat16)
    assert timed == [1, 2, 4, 8, 16, 24, 32, 40]
    options = {"arch": "sm_90", "gpu": "Test Card", "a_dtype": torch.bfloat16}
    for backend in ("auto", "ptx", "triton"):
        assert "measured" in fp4.explain("gemm", 24, 512, 512, backend=backend, **options).reason
    assert fp4.explain("gemm", 24, 512, 512, **options).backend == "triton"


@pytest.mark.parametrize("trouble", ["no compiler", "a wrong result"])
def test_tuning_goes_on_past_trouble_with_ptx(pretend, monkeypatch, trouble):
    def needs_no_nvrtc(kernels):
        if any(kernel.backend == "ptx" for kernel in kernels):
            raise UnsupportedError("NVRTC is too old")

    def check_kernels(names, device, timeout):
        return [
            Verdict(name, "wrong" if name.startswith(("direct", "ring")) else None)
            for name in names
        ]

    def time_kernels(job, kernels, target, device):
        timed.update(kernel.backend for kernel in kernels)
        return dict.fromkeys(kernels, 1.0)

    timed, _ = set(), pretend("sm_103")
    monkeypatch.setattr(tuner, "time_kernels", time_kernels)
    monkeypatch.setattr(verdicts.self_check, "check_kernels", check_kernels)
    if trouble == "no compiler":
        monkeypatch.setattr(precompile, "build_all", lambda work, _: needs_no_nvrtc(dict(work)))
    with pytest.warns(UserWarning, match="tunes without"):
        fp4.warmup(fp4.nn.Linear(weight(512, 512)), 2, tune=True, dtype=torch.bfloat16)
    assert timed == {"triton"}


def test_a_check_that_does_not_compile_is_left_to_loading(pretend, monkeypatch):
    def build_cases(kernels, target):
        raise UnsupportedError("NVRTC is too old")

    loaded, (_, built) = [], pretend("sm_80")
    monkeypatch.setattr(precompile, "build_cases", build_cases)
    monkeypatch.setattr(runners, "_load", lambda *key: (loaded.append(key) or print, True))
    fp4.warmup(fp4.nn.Linear(weight(512, 512)), 2, dtype=torch.bfloat16)
    assert {problem.with_m(1) for problem, _, _ in loaded} == {problem for _, problem in built}


@pytest.mark.parametrize(
    ("config", "picks"),
    [
        (None, 16),
        (SimpleNamespace(num_experts_per_tok=[2, 6]), 6),
        (SimpleNamespace(text_config=SimpleNamespace(num_experts_per_tok=22)), 22),
    ],
)
def test_a_models_config_gives_the_picks(pretend, monkeypatch, config, picks):
    limits, model = set(), some_layers(32)[2:]
    pretend("sm_90")
    monkeypatch.setattr(precompile, "prepare", lambda rows, _: limits.update(rows.values()))
    model.config = config
    fp4.warmup(model, 10)
    assert limits == {10 * picks}


def test_on_the_cpu_it_changes_nothing():
    layers = some_layers(32)
    torch.manual_seed(0)
    before = call_all(layers, 3)
    fp4.warmup(layers, 100, tune=True)
    torch.manual_seed(0)
    assert all(map(torch.equal, before, call_all(layers, 3)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"module": "model"}, TypeError, "module must be a torch.nn.Module"),
        ({"module": torch.nn.Linear(2, 2)}, ValueError, "must hold a layer"),
        ({"max_tokens": 0}, ValueError, "max_tokens must be from 1"),
        ({"max_tokens": 8.0}, TypeError, "max_tokens must be an int"),
        ({"top_k": -1}, ValueError, "top_k must be from 1"),
        ({"tune": "no"}, TypeError, "tune must be"),
        ({"dtype": torch.int8}, TypeError, "dtype must be"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        fp4.warmup(**{"module": fp4.nn.Linear(weight(8, 16)), "max_tokens": 8} | changes)


@pytest.mark.gpu
@pytest.mark.parametrize(("max_tokens", "tune"), [(300, False), (2, True)])
def test_nothing_compiles_afterwards(max_tokens, tune, tmp_path):
    script = f"""
import torch, triton, hybrid_fp4 as fp4
from hybrid_fp4.ptx_kernels.runtime import compiler
from tests.dispatch.test_warmup import call_all, some_layers

layers = some_layers().cuda()
fp4.warmup(layers, {max_tokens}, tune={tune}, top_k=2, dtype=torch.bfloat16)
compiler._run_nvrtc = triton.compile = None
for tokens in range(1, {max_tokens} + 1):
    assert all(y.isfinite().all() for y in call_all(layers, tokens, "cuda"))
"""
    run_python("-c", script, HYBRID_FP4_CACHE=tmp_path)
    assert len(list(tmp_path.glob("tables/*.json"))) == tune


def test_no_number_of_tokens_needs_a_new_ranking(monkeypatch):
    problem, card = parse_shape("1x640x384", "bf16"), ARCHITECTURES["sm_90"].with_card("a card")
    precompile.needed({problem: 64}, card, "auto", set())
    monkeypatch.delattr(heuristic, "rank")
    chosen = {plan.choose(problem.with_m(m), card, "auto").kernel.backend for m in range(1, 65)}
    assert chosen == {"ptx"}
