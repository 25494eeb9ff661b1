"""What each command prints and writes, and how it fails."""

import json
from unittest.mock import Mock

import pytest
import torch

from hybrid_fp4 import cli
from hybrid_fp4.bench import measure
from hybrid_fp4.bench.measure import Row
from hybrid_fp4.bench.report import Report
from hybrid_fp4.bench.suites import SUITES, parse_shape
from hybrid_fp4.bench.workload import Workload
from hybrid_fp4.cli import machine
from hybrid_fp4.core.checking.cases import all_cases
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import compile, registry, tuning


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(machine, "default_device", lambda: torch.device("cpu"))


def test_bench_without_a_gpu_says_so(no_gpu, capsys, tmp_path):
    files = tmp_path / "new/bench.json", tmp_path / "bench.md"
    assert cli.main(["bench", "--json", str(files[0]), "--markdown", str(files[1])]) == 0
    for text in (capsys.readouterr().out, files[1].read_text()):
        assert "no GPU time was measured" in text
        assert "tcgen05" in text
    report = json.loads(files[0].read_text())
    assert report["gpu"] is None
    assert [list(row["microseconds"]) for row in report["rows"]] == [["cpu"]] * 5


def test_bench_takes_custom_shapes(no_gpu, capsys):
    assert (
        cli.main(["bench", "--shape", "3x8x32", "dual_gemm:2x8x48", "--activations", "bf16"]) == 0
    )
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in lines[-2:]] == [
        ["gemm", "3x8x32"],
        ["dual_gemm", "2x8x48"],
    ]


def test_shapes_need_no_quotes(no_gpu, tmp_path):
    words = "dual_gemm 8x16x16 2x8x32 L=2 [1, 2]x8x16 grouped_dual_gemm 4x8x16 e=2"
    path = tmp_path / "bench.json"
    assert cli.main(["bench", "--json", str(path), "--shape", *words.split(), "gemm 1x8x16"]) == 0
    assert [row["shape"] for row in json.loads(path.read_text())["rows"]] == [
        "dual_gemm 8x16x16",
        "gemm 2x8x32 L=2",
        "grouped_gemm [1,2]x8x16",
        "grouped_dual_gemm 4x8x16 E=2",
        "gemm 1x8x16",
    ]


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [(KeyboardInterrupt, 130, "interrupted"), (torch.OutOfMemoryError("no room"), 1, "no room")],
)
def test_a_run_that_is_cut_short_ends_in_one_line(
    monkeypatch, capsys, tmp_path, error, status, line
):
    monkeypatch.setattr(compile, "build_all", Mock(side_effect=error))
    assert cli.main(["compile", "--arch", "sm_90", "--out", str(tmp_path)]) == status
    assert capsys.readouterr().err == f"hybrid-fp4: {line}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compile --arch sm_90 --out file/x", "cannot write under file/x"),
        ("compile --arch sm_90 --out file", "cannot write under file"),
        ("tune --out file/x.json", "cannot write under file"),
        ("tune --out folder", "folder"),
        ("bench --json file/x.json", "cannot write under file"),
        ("bench --markdown folder", "cannot write folder"),
        ("bench --plot chart.pgn", "must end in one of"),
    ],
)
def test_output_paths_are_checked_first(monkeypatch, capsys, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("kept")
    (tmp_path / "folder").mkdir()
    monkeypatch.setattr(
        machine, "target_of", lambda _: ARCHITECTURES["sm_90"]._replace(name="Card")
    )
    monkeypatch.setattr(compile, "ThreadPoolExecutor", lambda _: pytest.fail("it compiled first"))
    assert cli.main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (tmp_path / "file").read_text() == "kept"


def test_explain_names_a_card_with_no_table(capsys):
    assert cli.main(["explain", "1x8x32", "--arch", "sm_90", "--gpu", "H200"]) == 0
    assert "no tuning table for 'H200'" in capsys.readouterr().err


def test_a_bench_that_fails_keeps_its_finished_suites(monkeypatch, capsys, tmp_path):
    def measure_on_gpu(job, *_):
        if job.problem == parse_shape(SUITES["dual"][1]):
            raise measure.WrongResultError("a wrong number")
        return Row(job.suite, str(job.problem), 0, {"auto": 1, "cuBLAS": 2})

    built, path = [], tmp_path / "bench.json"
    monkeypatch.setattr(
        machine, "target_of", lambda _: ARCHITECTURES["sm_90"]._replace(name="Card")
    )
    monkeypatch.setattr(measure, "measure_on_gpu", measure_on_gpu)
    monkeypatch.setattr(measure, "build_all", lambda work, _: built.extend(work))
    assert cli.main(["bench", "--suite", "gemm", "dual", "--json", str(path)]) == 1
    assert json.loads(path.read_text())["speedups"] == {"gemm": pytest.approx(2)}
    printed = capsys.readouterr()
    assert "geometric mean" in printed.out
    assert "a wrong number" in printed.err
    assert {(kernel.backend, problem) for kernel, problem in built} == {
        (backend, parse_shape(shape))
        for backend in registry.GPU_BACKENDS
        for shape in SUITES["gemm"] + SUITES["dual"]
    }


def test_a_bench_that_fails_keeps_its_finished_models(monkeypatch, tmp_path):
    def two_models(device):
        yield Row("generate", "first", None, {"auto": 1, "torch": 2})
        raise measure.WrongResultError("a wrong number")

    path = tmp_path / "bench.json"
    monkeypatch.setattr(
        machine, "target_of", lambda _: ARCHITECTURES["sm_90"]._replace(name="Card")
    )
    monkeypatch.setitem(cli.bench._NAMED_SUITES, "generate", two_models)
    assert cli.main(["bench", "--suite", "generate", "--json", str(path)]) == 1
    assert [row["shape"] for row in json.loads(path.read_text())["rows"]] == ["first"]


@pytest.mark.parametrize(
    "shape", [*(s for shapes in SUITES.values() for s in shapes), "4x8x32 G=3"]
)
def test_a_shape_reads_back_as_printed(shape):
    assert parse_shape(str(parse_shape(shape))) == parse_shape(shape)


@pytest.mark.parametrize("experts", [2, 4, 8, 16, 128])
def test_experts_are_timed_with_uneven_rows_however_few_they_are(experts):
    rows = Workload(parse_shape(f"grouped_gemm 2048x16x64 E={experts}"), torch.device("cpu")).rows
    assert (len(rows), sum(rows)) == (experts, 2048)
    assert min(rows) < max(rows)


def test_the_report_takes_geometric_means_against_the_fastest_peer(tmp_path):
    rows = [
        Row("s", "one", 1e-4, {"auto": 1, "cuBLAS": 2, "humming": 9}, {"auto": "k1"}, 0.5),
        Row("s", "two", 1e-4, {"auto": 4, "cuBLAS": 50, "humming": 32}, {"auto": "k2"}, 2),
    ]
    report = Report("Test Card", "fp4", {}, rows)
    assert json.loads(report.json())["speedups"] == {"s": pytest.approx(4)}
    last_line = report.text("simple").splitlines()[-1]
    assert " ".join(last_line.split()) == "s geometric mean (worst) 2.0 10.0 17.0 1.0 4.00 (2.00)"
    report.plot(tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_explain_without_a_gpu_covers_every_architecture(no_gpu, capsys):
    assert cli.main(["explain", "dual_gemm", "512x4096x7168"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[4:]] == [
        *ARCHITECTURES
    ]


@pytest.mark.parametrize("cases", [1, pytest.param(None, id="all", marks=pytest.mark.full_only)])
def test_compile_writes_ptx_for_both_back_ends(monkeypatch, tmp_path, cases):
    monkeypatch.setattr(compile, "all_cases", lambda *job: all_cases(*job)[:cases])
    large, hopper = parse_shape("4096x4096x4096"), ARCHITECTURES["sm_90"]
    kernels = [registry.candidates(name, large, hopper)[0] for name in registry.GPU_BACKENDS]
    monkeypatch.setattr(registry, "gpu_kernels", lambda _: kernels)
    assert cli.main(["compile", "--arch", "sm_90", "--out", str(tmp_path)]) == 0
    for name in registry.GPU_BACKENDS:
        texts = [path.read_text() for path in (tmp_path / name).glob("*.ptx")]
        assert all(".target sm_90a" in text for text in texts)
        assert any("wgmma.mma_async" in text for text in texts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench --shape 128x4096", "a shape is"),
        ("bench --shape 1x8x24", "multiple of 16"),
        ("bench --shape 0x8x32", "above zero"),
        ("bench --plot chart.png", "needs a GPU"),
        ("explain 1x8x32 --arch sm_75", "arch must be one of"),
        ("bench --shape dual_gemm", "a shape is"),
        ("bench --shape 1x8x32 Q=2", "got '1x8x32 Q=2'"),
        ("explain 1x16x16 G=9999999999", "at most 4096 groups"),
        ("check --timeout 0", "--timeout must be"),
        ("tune", "tune needs an NVIDIA GPU"),
        ("check", "check needs an NVIDIA GPU"),
    ],
)
def test_errors_are_one_line(no_gpu, capsys, arguments, message):
    assert cli.main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.gpu
def test_bench_on_the_gpu(tmp_path):
    path = tmp_path / "bench.json"
    assert cli.main(["bench", "--shape", "dual_gemm 64x4096x2048", "--json", str(path)]) == 0
    report = json.loads(path.read_text())
    assert report["gpu"] == torch.cuda.get_device_name()
    assert {"triton", "auto", "cuBLAS"} <= set(report["rows"][0]["microseconds"])


@pytest.mark.gpu
def test_the_dispatcher_uses_what_tune_saved(monkeypatch, tmp_path, capsys, fresh_caches):
    monkeypatch.setattr(tuning, "cache_directory", lambda: tmp_path)
    assert cli.main(["tune", "--shape", "24x4096x2048", "--candidates", "2"]) == 0
    assert cli.main(["explain", "24x4096x2048"]) == 0
    assert "measured fastest on" in capsys.readouterr().out
