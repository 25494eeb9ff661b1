"""The arithmetic and the arguments of `scripts/bench-serving.py`. `in_vllm/` runs its engines."""

import runpy
import types

import pytest

from tests.support.helpers import ROOT

bench = types.SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/bench-serving.py")))


def settled(most_samples, **samples):
    rounds = (
        dict(zip(samples, rates, strict=True)) for rates in zip(*samples.values(), strict=True)
    )
    return bench.settle(rounds.__next__, most_samples)


def test_kernels_that_overlap_count_once_and_gaps_not_at_all():
    assert bench.busy_time([(20, 25), (0, 10), (2, 4), (8, 12)]) == 17
    assert bench.busy_time([]) == 0


def test_the_gpus_times_come_with_speed_ups_over_stock():
    def result(microseconds):
        return {"profiles": {"prefill:1x8": bench.Profile(microseconds, [])._asdict()}}

    results = {"ours": result(2000), "stock": result(3000), "fp8": {"profiles": {}}}
    lines = bench.busy_table(results, [bench.parse_work("prefill:1x8")]).splitlines()
    assert lines[2] == "| prefill:1x8 | 2.00 (1.50) | 3.00 |  |"


def test_a_figure_is_repeated_until_three_samples_agree():
    figure = settled(10, ours=[50, 100, 104, 101, 102, 999])["ours"]
    assert figure == (102, True, [50, 100, 104, 101, 102])
    assert settled(5, ours=[100, 110] * 3)["ours"][:2] == (100, False)


def test_all_figures_come_from_the_same_rounds():
    """The host gets faster after three rounds, in which only one contender was stable."""
    figures = settled(9, ours=[120, 120, 120, 180, 180, 180], stock=[90, 100, 100, 150, 150, 150])
    assert [figure[:2] for figure in figures.values()] == [(180, True), (150, True)]


def test_a_contender_that_fails_between_samples_gets_no_figure():
    rounds = iter([{"ours": 100, "stock": 90}, {"ours": 100}, {"ours": 100}])
    assert bench.settle(rounds.__next__, 9) == {"ours": (100, True, [100] * 3)}


@pytest.mark.parametrize(
    ("work", "rate"), [("decode:4x100+10", 400), ("prefill:4x100", 400), ("chat:4x100+101", 202)]
)
def test_what_each_kind_of_work_counts(work, rate):
    def run(_, new):
        """The first token takes a second, and each further one 10 ms."""
        return 1 + (new - 1) / 100

    assert bench.sample_rate(run, bench.parse_work(work), 5) == pytest.approx(rate)


def test_the_table_has_ratios_and_marks_what_did_not_settle():
    def result(*figure):
        return {"figures": {"prefill:1x8": bench.Figure(*figure, [])._asdict()}}

    results = {"ours": result(1500, False), "stock": result(1200, True)}
    table = bench.table(results, [bench.parse_work("prefill:1x8")])
    assert table.splitlines()[-1] == "| prefill:1x8 | 1,500 (1.25) unstable | 1,200 |"
    results["stock"]["figures"].clear()
    table = bench.table(results, [bench.parse_work("prefill:1x8")])
    assert table.splitlines()[-1] == "| prefill:1x8 | 1,500 unstable |  |"


def test_the_users_engine_arguments_do_not_undo_a_contenders():
    own = bench.CONTENDERS["ours-fp8"][1]
    options = bench.merged(own, {"additional_config": {"hybrid_fp4": {"activations": "fp4"}}})
    assert options["additional_config"] == {"hybrid_fp4": {"activations": "fp4", "allow_fp8": True}}
    with pytest.raises(ValueError, match="sets quantization"):
        bench.merged(own, {"quantization": "modelopt_fp4"})


def test_the_contenders_are_those_that_have_weights():
    assert bench.parse_arguments(["llama3-8b"]).contenders == list(bench.CONTENDERS)
    contenders = bench.parse_arguments(["a/model", "--bf16", "a/source"]).contenders
    assert contenders == ["ours", "ours-fp8", "stock", "bf16"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a/model --contenders fp8", "needs --fp8 CHECKPOINT"),
        ("tiny --fp8 a/model", "not with random weights"),
        ("tiny --work decode:1x8", "is not of the form"),
        ("tiny --work prefill:0x8", "is not of the form"),
        ("tiny --together 0", "above 0"),
        ("tiny --profile decode:3x4+5", "only what is in --work"),
        ("tiny --engine []", "a JSON object"),
    ],
)
def test_bad_arguments(capsys, words, message):
    with pytest.raises(SystemExit):
        bench.parse_arguments(words.split())
    assert message in capsys.readouterr().err
