"""`hybrid-fp4 report`, and the commands that let a GPU stand in for an older one."""

import json
import subprocess
import sys

import pytest

from hybrid_fp4 import cli
from hybrid_fp4.bench import measure, suites
from hybrid_fp4.bench.report import Report
from hybrid_fp4.cli import check, machine
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch.self_check import Verdict

RTX = ARCHITECTURES["sm_120"].with_card("RTX 5090")


@pytest.mark.parametrize("fault", [None, "3 of 8 elements are wrong"])
def test_the_report_has_the_faults_or_the_times(monkeypatch, tmp_path, fault):
    def results(kernels, *_):
        return [Verdict(k.name, fault if k.name == "ring_64x256_w8" else None) for k in kernels]

    def measured(job, *_):
        return measure.Row(job.suite, str(job.problem), 0, {"auto": 2, "cuBLAS": 7})

    monkeypatch.setattr(machine, "target_of", lambda _: RTX)
    monkeypatch.setattr(check, "results", results)
    monkeypatch.setattr(measure, "build_all", lambda *_: None)
    monkeypatch.setattr(measure, "measure_on_gpu", measured)
    assert cli.main(["report", "--out", str(tmp_path / "report.md")]) == bool(fault)
    text, kernels = (tmp_path / "report.md").read_text(), len(check.usable_kernels(RTX))
    assert "RTX 5090, sm_120, 170 SMs" in text
    assert f"{kernels - bool(fault)} of {kernels} kernels are right" in text
    assert (f"`ring_64x256_w8` FAILED: {fault}" in text) == bool(fault)
    assert text.count(" 3.50 ") == (0 if fault else 2 * (len(suites.SHORT) + 1))


def test_the_report_has_an_error_of_the_benchmark(monkeypatch, tmp_path):
    def crash(*_):
        raise RuntimeError("an illegal instruction")

    monkeypatch.setattr(machine, "target_of", lambda _: RTX)
    monkeypatch.setattr(check, "results", lambda *_: [])
    monkeypatch.setattr(measure, "build_all", lambda *_: None)
    monkeypatch.setattr(measure, "measure_on_gpu", crash)
    assert cli.main(["report", "--out", str(tmp_path / "report.md")]) == 1
    assert "FAILED: an illegal instruction" in (tmp_path / "report.md").read_text()


def test_a_stand_ins_times_are_labelled():
    report = Report("H200", "bf16", {}, [measure.Row("a", "b", 0, {"auto": 1})], "sm_89")
    assert "H200 standing in for sm_89" in report.text("simple")
    assert "not the times of an sm_89 card" in report.text("github")
    assert json.loads(report.json())["stand_in_for"] == "sm_89"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench --as sm_80", "RTX 5090 cannot stand in for sm_80"),
        ("bench --as sm_89 --allow-fp8", "leave out --allow-fp8"),
        ("bench --as sm_89 --suite layers", "layers"),
        ("tune --as sm_89", "give --times"),
    ],
)
def test_what_a_stand_in_cannot_show_is_refused(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(machine, "target_of", lambda _: RTX)
    assert cli.main(arguments.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_the_report_on_the_gpu(monkeypatch, tmp_path):
    every = check.usable_kernels
    monkeypatch.setattr(check, "usable_kernels", lambda target: every(target)[:1])
    monkeypatch.setattr(suites, "SHORT", ["64x1024x1024"])
    assert cli.main(["report", "--out", str(tmp_path / "report.md")]) == 0
    text = (tmp_path / "report.md").read_text()
    assert "1 of 1 kernels are right" in text
    assert text.count("gemm 64x1024x1024") == 2


@pytest.mark.gpu
def test_bench_as_an_older_card(tmp_path):
    """In a process of its own, since `--as` changes what Triton compiles from then on."""
    path = tmp_path / "bench.json"
    options = ["--as", "sm_86", "--shape", "200x1024x1024", "--activations", "bf16"]
    options.append("--with-elementwise")
    command = [sys.executable, "-m", "hybrid_fp4", "bench", *options, "--json", str(path)]
    subprocess.run(command, check=True)
    report = json.loads(path.read_text())
    (row,) = report["rows"]
    assert report["with_elementwise"]
    assert row["kernels"]["auto"].startswith("ring")
    assert {"triton", "auto"} <= set(row["microseconds"])
    assert "cuBLAS" not in row["microseconds"]
