"""Which kernel a problem gets: forced back ends, tuning tables and the heuristic."""

import dataclasses
import importlib.metadata
import json
import random
import re
from types import SimpleNamespace

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.bench import choices
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import plan, registry, runners, tuning
from tests.support.helpers import ROOT

HOPPER = ARCHITECTURES["sm_90"]
SHAPE = ("gemm", 128, 4096, 7168)
KEY = "gemm 128x4096x7168 fp4"


@pytest.fixture
def table_path(monkeypatch, tmp_path, fresh_caches):
    monkeypatch.setenv("HYBRID_FP4_CACHE", str(tmp_path))
    return tuning.user_table_path("Test Card")


@pytest.fixture
def triton_installed(monkeypatch, fresh_caches):
    def pretend(version):
        found = [SimpleNamespace(version=version)]
        monkeypatch.setattr(importlib.metadata, "distributions", lambda name: found)
        fresh_caches()

    return pretend


@pytest.mark.parametrize(
    ("arch", "a_dtype", "family"),
    [
        ("cpu", None, "reference"),
        ("sm_80", None, "ring"),
        ("sm_89", torch.bfloat16, "ring"),
        ("sm_90", None, "wgmma"),
        ("sm_90a", torch.float16, "wgmma"),
        ("sm_100", torch.float16, "ring"),
        ("sm_120", None, "ring"),
    ],
)
def test_each_architecture_gets_its_kernel(arch, a_dtype, family):
    assert fp4.explain(*SHAPE, arch=arch, a_dtype=a_dtype).kernel.startswith(family)


def test_auto_says_why_it_passed_over_a_back_end():
    chosen = fp4.explain("gemm", 8, 8, 48, arch="sm_90")
    assert chosen.backend == "triton"
    assert "not ptx: K must be a multiple of 32, got 48" in chosen.reason


@pytest.mark.parametrize(
    ("arch", "k", "reason"),
    [("sm_90", 48, "multiple of 32"), ("sm_80", 48, "cannot run gemm 8x8x48")],
)
def test_a_forced_back_end_never_falls_back(arch, k, reason):
    with pytest.raises(fp4.UnsupportedError, match=reason):
        fp4.explain("gemm", 8, 8, k, arch=arch, backend="ptx")


@pytest.mark.parametrize("name", registry.GPU_BACKENDS)
def test_a_forced_gpu_back_end_refuses_cpu_tensors(name, monkeypatch):
    x = fp4.quantize(torch.ones(1, 32))
    with pytest.raises(fp4.UnsupportedError, match="NVIDIA GPU"):
        fp4.gemm(x, x, backend=name)
    monkeypatch.setenv("HYBRID_FP4_BACKEND", name)
    with pytest.raises(fp4.UnsupportedError, match="NVIDIA GPU"):
        fp4.gemm(x, x)


def test_the_variable_replaces_only_auto(monkeypatch):
    monkeypatch.setenv("HYBRID_FP4_BACKEND", "triton")
    assert fp4.explain(*SHAPE, arch="sm_90").backend == "triton"
    assert fp4.explain(*SHAPE, arch="sm_90", backend="ptx").backend == "ptx"
    monkeypatch.setenv("HYBRID_FP4_BACKEND", "tritn")
    with pytest.raises(ValueError, match=r"HYBRID_FP4_BACKEND must be one of .* got 'tritn'"):
        fp4.explain(*SHAPE, arch="sm_90")


def test_forced_comes_before_the_table_and_the_table_before_the_heuristic(table_path):
    problem = parse_shape("128x4096x7168")
    ptx, triton = (registry.candidates(b, problem, HOPPER)[-1].name for b in registry.GPU_BACKENDS)
    times = {ptx: 2.0, triton: 1.0, "a kernel that no longer exists": 0.5}
    tuning.update_table(table_path, "Test Card", {KEY: times})
    tuning.update_table(table_path, "Test Card", {"gemm 1x8x32 fp4": {}})

    def explain(*shape, **options):
        return fp4.explain(*shape, arch="sm_90", gpu="Test Card", **options)

    chosen = explain(*SHAPE)
    assert (chosen.backend, chosen.kernel) == ("triton", triton)
    assert chosen.reason == "measured fastest on Test Card"
    assert explain(*SHAPE, backend="ptx").kernel == ptx
    assert "heuristic" in explain("gemm", 128, 4096, 4096).reason


@pytest.fixture
def change_families(monkeypatch, fresh_caches):
    """Replaces fields of a back end's families."""

    def change(backend, **fields):
        families = [
            dataclasses.replace(family, **fields) if family.backend == backend else family
            for family in registry.FAMILIES
        ]
        monkeypatch.setattr(registry, "FAMILIES", families)
        fresh_caches()

    return change


def test_a_family_takes_over_only_where_it_suits(change_families, table_path):
    def explain(m, **options):
        return fp4.explain("gemm", m, 4096, 7168, arch="sm_90", **options)

    forced = explain(128, backend="ptx")
    change_families(
        "ptx", unsuited=lambda problem, _: "too tall" if problem.shapes[0][0] > 64 else None
    )
    assert explain(64).backend == "ptx"
    assert explain(64).reason.startswith("not triton: a PTX family suits this shape")
    assert explain(128).backend == "triton"
    assert explain(128).reason.startswith("not ptx: too tall (wgmma)")
    assert explain(128, backend="ptx") == forced
    tuning.update_table(table_path, "Test Card", {KEY: {forced.kernel: 1.0}})
    assert explain(128, gpu="Test Card").kernel == forced.kernel


@pytest.mark.parametrize(
    ("stored", "meant"),
    [("mma_16x128_fused_k4", "wgmma_32x128_fused_k4"), ("wgmma_96x256", "wgmma_96x256_permuted")],
)
def test_a_table_may_hold_an_old_name(table_path, stored, meant):
    tuning.update_table(table_path, "Test Card", {KEY: {stored: 1.0}})
    assert fp4.explain(*SHAPE, arch="sm_90", gpu="Test Card").kernel == meant


def test_a_loser_does_not_inherit_the_entry_of_a_kernel_that_declines(table_path):
    tuning.update_table(table_path, "Test Card", {KEY: {"scaled_128x128": 1, "decode_64x64": 2}})
    assert fp4.explain(*SHAPE, arch="sm_90", gpu="Test Card") == fp4.explain(*SHAPE, arch="sm_90")


def test_no_table_makes_a_kernel_round_without_permission(table_path):
    rounding = {k.name: 1.0 for k in registry.gpu_kernels(HOPPER) if k.rounds_to_fp8}
    tuning.update_table(table_path, "Test Card", {KEY: rounding, f"{KEY} allow_fp8": rounding})
    card = HOPPER._replace(name="Test Card")
    for shape in ("128x4096x7168", "127x4096x7168"):
        for backend in ("auto", *registry.GPU_BACKENDS):
            kernels = [choice.kernel for choice in plan.choices(parse_shape(shape), card, backend)]
            assert not any(kernel.rounds_to_fp8 for kernel in kernels)
    allowed = plan.choose(parse_shape("128x4096x7168")._replace(allow_fp8=True), card, "auto")
    assert allowed.kernel.rounds_to_fp8
    assert "measured" in allowed.reason


def test_an_exact_entry_does_not_keep_fp8_from_a_problem_that_allows_it(table_path):
    problem, card = parse_shape("4096x4096x7168", "bf16"), HOPPER._replace(name="Test Card")
    tuning.update_table(table_path, "Test Card", {tuning.key_of(problem): {"decode_64x64": 1.0}})
    assert plan.choose(problem._replace(allow_fp8=True), card, "auto").kernel.rounds_to_fp8


def test_an_exact_entry_serves_a_problem_that_would_not_round_anyway(table_path):
    problem, card = parse_shape("4x4096x7168", "bf16"), HOPPER._replace(name="Test Card")
    tuning.update_table(table_path, "Test Card", {tuning.key_of(problem): {"decode_64x64": 1.0}})
    assert plan.choose(problem._replace(allow_fp8=True), card, "auto").kernel.name == "decode_64x64"


@pytest.mark.parametrize(
    ("m", "is_served"), [(128, True), (127, True), (124, True), (129, False), (40, False)]
)
def test_a_measured_choice_serves_the_neighbours_that_its_tile_fits(table_path, m, is_served):
    tuning.update_table(table_path, "Test Card", {KEY: {"decode_128x128_k4": 1.0}})
    chosen = fp4.explain("gemm", m, 4096, 7168, arch="sm_90", gpu="Test Card")
    assert (chosen.kernel == "decode_128x128_k4") == is_served == ("measured" in chosen.reason)


def test_no_neighbour_is_estimated_to_lose_to_the_heuristic(table_path):
    """The table holds the heuristic's own choices, so that a neighbour has nothing to gain."""

    def choice(m, name=""):
        problem = parse_shape(f"{m}x4096x7168", "bf16")
        chosen = plan.choose(problem, HOPPER._replace(name=name), "auto")
        return problem, chosen, chosen.kernel.estimate(problem, HOPPER)

    timed = map(choice, (16, 64, 128, 256, 512, 1024))
    entries = {tuning.key_of(problem): {best.kernel.name: time} for problem, best, time in timed}
    tuning.update_table(table_path, "Test Card", entries)
    served = 0
    for m in range(9, 1100, 7):
        _, chosen, time = choice(m, "Test Card")
        served += "measured" in chosen.reason
        assert time <= 1.05 * choice(m)[2], m
    assert served > 10


def test_a_long_list_gets_a_kernel_near_the_best_of_a_full_ranking():
    generator = random.Random(0)
    for most in (4, 30, 200, 900):
        rows = [generator.randint(1, most) for _ in range(64)]
        problem = parse_shape(f"{rows}x2048x1024")
        chosen = plan.choose(problem, HOPPER, "auto").kernel
        best = registry.candidates("ptx", problem, HOPPER)[0]
        assert chosen.estimate(problem, HOPPER) <= 1.05 * best.estimate(problem, HOPPER)


@pytest.mark.parametrize(
    "content",
    [
        '{"version": 1, "entr',
        "[]",
        '{"version": 2, "entries": {}}',
        '{"version": 1, "entries": {"x": 3}}',
        '{"version": 1, "entries": {"x": {"y": NaN}}}',
        '{"version": 1, "entries": {"x": {"y": -1}}}',
    ],
)
def test_a_damaged_table_is_ignored_with_one_warning(table_path, content):
    table_path.parent.mkdir()
    table_path.write_text(content)
    with pytest.warns(UserWarning, match="ignores the tuning table") as caught:
        plans = [fp4.explain(*SHAPE, arch="sm_90", gpu="Test Card") for _ in range(2)]
    assert len(caught) == 1
    assert plans == [fp4.explain(*SHAPE, arch="sm_90")] * 2


def test_a_table_saved_on_windows_is_read(table_path):
    table_path.parent.mkdir()
    text = json.dumps({"version": 1, "entries": {KEY: {"x": 1}}}, indent=2).replace("\n", "\r\n")
    table_path.write_bytes(text.encode("utf-8-sig"))
    assert tuning.entries_for("Test Card") == {KEY: {"x": 1}}


def test_shipped_tables_name_kernels_that_can_run():
    paths = list((ROOT / "dispatch/tables").glob("*.json"))
    assert paths
    for path in paths:
        gpu = json.loads(path.read_text())["gpu"]
        assert path.name == tuning.user_table_path(gpu).name
        for key, times in tuning.read_table(path).items():
            problem = parse_shape(*key.removesuffix(" allow_fp8").rsplit(" ", 1))
            problem = problem._replace(allow_fp8=key.endswith("allow_fp8"))
            assert tuning.key_of(problem) == key
            for name in times:
                assert registry.kernels_by_name(HOPPER)[name].declines(problem, HOPPER) is None


def test_plans_are_memoized():
    problem, cpu = parse_shape("3x8x32"), torch.device("cpu")
    assert runners.runner_for(problem, cpu, "auto") is runners.runner_for(problem, cpu, "auto")


@pytest.mark.parametrize("target", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_kernel_names_are_unique(target):
    names = [kernel.name for kernel in registry.gpu_kernels(target)]
    assert len(set(names)) == len(names)


def test_a_new_m_compiles_nothing_unless_the_tile_changes():
    for kernel in registry.gpu_kernels(HOPPER):
        problems = [parse_shape(f"{m}x512x4096") for m in (1, 16, 37, 1000)]
        if not any(kernel.declines(problem, HOPPER) for problem in problems):
            code = {
                tuple(
                    getattr(launch, "source", None) or launch.spec
                    for launch in kernel.program(p, HOPPER).launches
                )
                for p in problems
            }
            assert len(code) == 1, kernel.name


def test_one_row_may_go_to_any_number_of_experts():
    for experts in range(1, 130):
        assert fp4.explain("grouped_gemm", 1, 8, 32, experts=experts, arch="sm_90").backend == "ptx"


@pytest.mark.filterwarnings("error")
def test_a_card_with_no_table_is_named():
    assert fp4.explain("gemm", 128, 4096, 7168, arch="sm_90", gpu="nvidia h200").backend == "ptx"
    with pytest.raises(UserWarning, match=r"no tuning table for 'H200', only for .*nvidia_h200"):
        fp4.explain("gemm", 128, 4096, 7168, arch="sm_90", gpu="H200")


@pytest.mark.parametrize(("version", "family"), [("3.7.1", "sliced"), ("3.8.0", "scaled")])
def test_dot_scaled_on_sm_121_needs_a_triton_that_knows_it(triton_installed, version, family):
    triton_installed(version)
    chosen = fp4.explain("gemm", 4096, 4096, 4096, arch="sm_121", backend="triton")
    assert chosen.kernel.startswith(family)


@pytest.mark.parametrize(
    ("version", "rounds"), [("3.6.0", False), ("3.7.1", False), ("3.8.0", True)]
)
def test_fp8_on_sm_121_needs_a_triton_that_knows_it(triton_installed, version, rounds):
    triton_installed(version)
    options = {"arch": "sm_121", "a_dtype": torch.bfloat16, "allow_fp8": True, "backend": "triton"}
    assert fp4.explain("gemm", 4096, 4096, 4096, **options).kernel.endswith("_fp8") == rounds


def test_the_map_of_choices_is_current(triton_installed):
    triton_installed("3.8.0")
    assert (ROOT / "docs/choices.md").read_text() == choices.page(), "run scripts/map"


@pytest.mark.parametrize("mode", choices.MODES)
@pytest.mark.parametrize("layer", choices.LAYERS)
@pytest.mark.parametrize("target", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_tiles_grow_with_the_tokens(target, layer, mode):
    def chosen(tokens):
        kernel = plan.choose(choices.problem_for(layer, mode, tokens), target, "auto").kernel
        return kernel, int(re.search(r"_(\d+)x", kernel.name)[1])

    (few, low), (many, high) = chosen(1), chosen(8192)
    assert few.backend == "ptx"
    assert low <= 16
    # The tensor cores of a GeForce card are so slow that smaller tiles keep them busy.
    assert high >= (48 if target.capability in (86, 89, 120, 121) else 128)
    assert not few.rounds_to_fp8
    if layer == "Dense":
        assert many.rounds_to_fp8 == ("fp8" in mode and target.has_fp8_cores)
