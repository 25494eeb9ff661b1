"""What the Hopper heuristic promises for a weight that no table holds, and its fitting."""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.bench import fitting, tuner
from hybrid_fp4.bench.suites import Job, parse_shape
from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.cost_model import CONSTANTS, overflow_chance
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import plan, registry

HOPPER = ARCHITECTURES["sm_90"]
TOKENS = (*range(1, 16), *range(16, 512, 8), *range(512, 8193, 128))


@pytest.mark.parametrize("allow_fp8", [False, True])
@pytest.mark.parametrize("layer", ["{}x6144x4096", "dual_gemm {}x14336x4096", "{}x1024x4128"])
def test_one_weight_needs_few_binaries_and_little_scratch_memory(layer, allow_fp8):
    sources = set()
    for m in TOKENS:
        problem = parse_shape(layer.format(m), "bf16")._replace(allow_fp8=allow_fp8)
        program = plan.choose(problem, HOPPER, "auto").kernel.program(problem, HOPPER)
        sources |= {launch.source for launch in program.launches}
        partial_sums = 2 * HOPPER.sms * 256 * 128 * 4
        assert program.scratch_bytes <= 2 * m * round_up(problem.shapes[0][2], 128) + partial_sums
    assert len(sources) <= 28


@pytest.mark.parametrize("allow_fp8", [False, True])
@pytest.mark.parametrize("tokens", [96, 112, 128])
def test_llamas_gate_and_up_take_one_wave(tokens, allow_fp8):
    problem = parse_shape(f"dual_gemm {tokens}x14336x4096", "bf16")._replace(allow_fp8=allow_fp8)
    tile = plan.choose(problem, HOPPER, "auto").kernel.tile
    assert tile.block_m >= tokens and tile.weight_rows == 256


@pytest.mark.parametrize(
    ("shape", "families"),
    [
        ("grouped_gemm 8x2048x768 E=128", ["direct", "wgmma", "skinny", "ring"]),
        ("grouped_dual_gemm 8x768x2048 E=128", ["skinny", "wgmma", "ring", "direct"]),
        ("1x4096x14336", ["direct", "ring", "wgmma", "skinny"]),
        ("8x4096x14336", ["skinny", "ring", "wgmma", "direct"]),
        ("1x5120x8192", ["skinny", "ring", "wgmma", "direct"]),
    ],
)
def test_few_tokens_get_a_family_built_for_them_and_the_tuner_tries_the_others(shape, families):
    kernels = tuner.shortlist(parse_shape(shape, "bf16"), HOPPER, 1, ["ptx"])
    assert [registry.family_of(kernel).name for kernel in kernels] == families


@pytest.mark.parametrize(
    ("gpu", "shape", "a_format", "family"),
    [
        ("NVIDIA H200", "16x4096x14336", "fp4", "skinny"),
        ("NVIDIA H200", "12x2048x8192", "fp4", "skinny"),
        ("NVIDIA H200", "1x256x4096", "fp4", "skinny"),
        ("NVIDIA H200", "1x12288x4096", "bf16", "skinny"),
        ("NVIDIA H200", "1x7168x16384", "fp4", "skinny"),
        ("NVIDIA H100 80GB HBM3", "1x7168x16384", "fp4", "direct"),
        ("NVIDIA H200", "1x4096x14336", "bf16", "direct"),
    ],
)
def test_few_tokens_get_the_family_that_was_fastest_on_the_card(gpu, shape, a_format, family):
    kernel = plan.untuned_choice(parse_shape(shape, a_format), HOPPER.with_card(gpu))
    assert registry.family_of(kernel).name == family


@pytest.mark.parametrize("shape", ["1x14784x4096", "dual_gemm 1x7392x8192", "8x2112x7168"])
def test_estimates_count_the_tiles_that_pad_n_to_whole_atoms(shape):
    """Without the padding, one tile size seems to fill the 132 SMs exactly, and needs more."""
    target, problem = HOPPER.with_card("NVIDIA H200"), parse_shape(shape, "bf16")
    ((m, n, k),) = problem.shapes
    padded = problem._replace(shapes=((m, round_up(n, 128), k),))
    kernels = [
        kernel
        for kernel in registry.candidates("ptx", problem, target)
        if registry.family_of(kernel).name in ("skinny", "direct")
    ]
    assert len(kernels) > 20
    for kernel in kernels:
        # The padding is not read from DRAM, so it saves at most its share of the time.
        ratio = kernel.estimate(problem, target) / kernel.estimate(padded, target)
        assert n / round_up(n, 128) <= ratio <= 1, kernel.name


def test_few_experts_get_tiles_with_room_for_a_busier_one():
    """With 256 weight rows, one tile for each expert fills a wave, and another starts a second."""
    problem = parse_shape("grouped_gemm 512x4096x3584 E=8", "bf16")
    chances = [overflow_chance(problem, block_m) for block_m in (80, 96, 512)]
    assert chances == pytest.approx([0.47, 0.02, 0], abs=0.01)
    assert overflow_chance(problem._replace(count=1), 80) == 0
    assert plan.choose(problem, HOPPER, "auto").kernel.tile.block_m >= 96


@pytest.mark.parametrize(
    ("gpu", "rounds"), [("NVIDIA H100 80GB HBM3", False), ("nvidia h200", True)]
)
def test_faster_memory_pays_for_the_fp8_prepass_of_a_narrow_layer(gpu, rounds):
    options = {"arch": "sm_90", "gpu": gpu, "a_dtype": torch.bfloat16, "allow_fp8": True}
    assert ("fp8" in fp4.explain("gemm", 4096, 1024, 4096, **options).kernel) == rounds


def test_times_without_a_bandwidth_get_that_of_their_card(tmp_path):
    line = '["gemm 8x64x128", "bf16", [90, 132, 232448, "NVIDIA H200"], "wgmma_32x64", 4.0]'
    (tmp_path / "times").write_text(line)
    (sample,) = fitting.read_samples([tmp_path / "times"])
    assert sample.target == HOPPER._replace(name="NVIDIA H200", dram_speedup=1.4)


def test_times_after_an_elementwise_kernel_compete_only_with_each_other(tmp_path):
    problem, path = parse_shape("8x4096x4096", "bf16"), tmp_path / "times"
    chosen, other = registry.candidates("ptx", problem, HOPPER)[:2]
    for with_elementwise, times in ((False, (4.0, 5.0)), (True, (7.5, 6.0))):
        job = Job("fit", problem, with_elementwise=with_elementwise)
        fitting.append_samples(path, job, HOPPER, {chosen: times[0], other: times[1]})
    samples = fitting.read_samples([path])
    assert fitting.regrets(samples) == [1.0, 1.25]
    assert samples[2].estimate() > samples[0].estimate() == chosen.estimate(problem, HOPPER)


def test_fitting_recovers_a_constant_from_the_times_that_it_gave(tmp_path, monkeypatch):
    table, path = CONSTANTS["sm_90"]["wgmma"], tmp_path / "times"
    for name, value in vars(table).items():
        monkeypatch.setattr(table, name, value)
    true_value = table.mma_token
    for m in (200, 640, 4096):
        problem = parse_shape(f"{m}x4096x4096", "bf16")
        kernels = registry.candidates("ptx", problem, HOPPER)[:12]
        times = {kernel: kernel.estimate(problem, HOPPER) for kernel in kernels}
        fitting.append_samples(path, Job("fit", problem), HOPPER, times)
    samples = fitting.read_samples([path])
    table.mma_token *= 1.5
    assert max(sample.estimate() / sample.microseconds for sample in samples) > 1.2
    fitting.fit(samples, [table])
    assert table.mma_token == pytest.approx(true_value, rel=0.1)
    assert max(fitting.regrets(samples)) < 1.02
