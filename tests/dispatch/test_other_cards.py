"""What the heuristic promises for the cards whose MMA is `mma.sync`."""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.bench import stand_in
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.rates import rates_of
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import moe, precompile, registry, tuning
from hybrid_fp4.dispatch.plan import choices, choose

MMA_SYNC = ["sm_80", "sm_86", "sm_89", "sm_120", "sm_121"]
TOKENS = (1, 16, 17, 32, 33, 100, 256, 257, 4096)


def family_for(arch, m, a_dtype=torch.bfloat16, **options):
    plan = fp4.explain("gemm", m, 4096, 7168, a_dtype=a_dtype, arch=arch, **options)
    return plan.kernel.split("_")[0]


@pytest.mark.parametrize("arch", MMA_SYNC)
def test_hand_written_kernels_serve_every_m(arch):
    assert family_for(arch, 1) == "direct"
    for m in TOKENS:
        assert family_for(arch, m) in (("ring",) if m > 32 else ("direct", "ring"))


def test_triton_keeps_the_large_shapes_where_it_has_better_instructions():
    assert [family_for("sm_120", m, None) for m in (256, 257)] == ["ring", "scaled"]
    assert [family_for("sm_100", m) for m in (512, 513)] == ["ring", "sliced"]


@pytest.mark.parametrize(
    ("arch", "a_dtype"), [("sm_90", torch.bfloat16), ("sm_90", None), ("sm_100", None)]
)
def test_the_ring_yields_to_newer_instructions(arch, a_dtype):
    assert "ring" not in {family_for(arch, m, a_dtype) for m in TOKENS}


@pytest.mark.parametrize("arch", MMA_SYNC)
def test_only_allow_fp8_rounds(arch):
    def rounds(allow_fp8):
        problem = parse_shape("4096x4096x7168", "bf16")._replace(allow_fp8=allow_fp8)
        return choose(problem, ARCHITECTURES[arch], "auto").kernel.rounds_to_fp8

    assert (rounds(False), rounds(True)) == (False, arch not in ("sm_80", "sm_86"))


@pytest.mark.parametrize("arch", MMA_SYNC)
def test_no_estimate_beats_the_cards_published_rates(arch):
    target = ARCHITECTURES[arch]
    rates = rates_of(target)
    for m in (1, 64, 4096):
        problem = parse_shape(f"{m}x4096x7168", "bf16")
        reading = 4096 * 7168 * 0.5625 * rates.dram_byte
        multiplying = problem.flops / 4096 / (4 * target.sms) * rates.mma["bf16"]
        for kernel in registry.candidates("ptx", problem, target):
            assert kernel.estimate(problem, target) > max(reading, multiplying), kernel.name


@pytest.mark.parametrize("arch", MMA_SYNC)
def test_many_tokens_are_gathered(arch):
    gathered = parse_shape("grouped_dual_gemm 8192x768x2048 E=128", "bf16")._replace(a_picks=8)
    assert moe.should_gather(gathered, ARCHITECTURES[arch], "auto")
    assert choose(gathered, ARCHITECTURES[arch], "auto").kernel.name.startswith("ring")


@pytest.mark.parametrize(
    ("winner", "gathers"), [("ring_64x256_w8", True), ("direct_16x64_w4", False)]
)
def test_a_table_overrules_the_gather(monkeypatch, tmp_path, fresh_caches, winner, gathers):
    monkeypatch.setenv("HYBRID_FP4_CACHE", str(tmp_path))
    target = ARCHITECTURES["sm_89"].with_card("RTX 4090")
    copied = parse_shape("grouped_dual_gemm 2048x768x2048 E=128", "bf16")
    problem = moe.MoeProblem(copied, copied, top_k=8)
    untuned = moe.plan(problem, target, "auto").gate_up
    assert untuned.a_gathered
    assert choose(untuned, target, "auto").kernel.name != winner

    entry = {tuning.key_of(copied): {winner: 1.0}}
    tuning.update_table(tuning.user_table_path(target.name), target.name, entry)
    fresh_caches()
    tuned = moe.plan(problem, target, "auto").gate_up
    kernel = choose(tuned, target, "auto").kernel
    assert (kernel.name, tuned.a_gathered) == (winner, gathers)
    warmed = precompile.needed({untuned: 2048}, target, "auto", set())
    assert (kernel, gathers) in {(kernel, posed.a_gathered) for kernel, posed in warmed}


def test_a_kernel_that_fails_its_check_has_runners_up():
    problem = parse_shape("512x4096x14336", "bf16")
    names = [kernel.name for kernel, _ in choices(problem, ARCHITECTURES["sm_120"], "auto")]
    assert [name.split("_")[0] for name in names[:4]] == ["ring", "ring", "ring", "sliced"]
    assert len(set(names)) == len(names)


def test_a_tile_declines_more_tiles_than_it_can_count():
    target = ARCHITECTURES["sm_89"]
    problem = parse_shape(f"dual_gemm {2**20}x{2**17}x32", "bf16")
    assert "32-bit" in registry.kernels_by_name(target)["ring_8x16_w8"].declines(problem, target)


@pytest.mark.parametrize("arch", stand_in.ARCHITECTURES_WITH_STAND_IN)
def test_a_stand_in_has_the_limits_of_the_older_card(arch):
    card = ARCHITECTURES["sm_90"].with_card("NVIDIA H200")
    target = stand_in.target_for(arch, card)
    assert (target.sms, target.name, rates_of(target)) == (card.sms, "", rates_of(card))
    for m in TOKENS:
        problem = parse_shape(f"{m}x4096x7168", "bf16")
        for launch in choose(problem, target, "auto").kernel.program(problem, target).launches:
            assert launch.smem_bytes <= ARCHITECTURES[arch].smem_bytes
            assert not launch.use_pdl


@pytest.mark.parametrize(("arch", "card"), [("sm_89", "sm_86"), ("sm_80", "sm_89")])
def test_a_card_that_lacks_instructions_or_smem_cannot_stand_in(arch, card):
    with pytest.raises(ValueError, match=f"cannot stand in for {arch}"):
        stand_in.target_for(arch, ARCHITECTURES[card].with_card("RTX"))
