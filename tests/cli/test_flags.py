"""The command's flags, the spelling of shapes, and the keys of its JSON."""

import json
from pathlib import Path

import pytest

import hybrid_fp4 as fp4
from hybrid_fp4 import cli
from tests.support.helpers import run_python

SHAPE_SUITES = ["gemm", "dual", "grouped", "decode", "gemv", "large", "moe", "held-out"]
ALL_SUITES = [*SHAPE_SUITES, "layers", "quantize", "host"]
COMMAND_LINES = {
    "bench": {"activations": "fp4", "suite": None, "shape": None, "json": None, "plot": None},
    f"bench --suite {' '.join(ALL_SUITES)}": {"suite": ALL_SUITES},
    "bench --shape 1x8x32 2x8x32 --shape 3x8x32": {"shape": ["1x8x32", "2x8x32", "3x8x32"]},
    "bench --activations fp16 --json j --markdown m --plot p": {
        "activations": "fp16",
        "json": Path("j"),
        "markdown": Path("m"),
        "plot": Path("p"),
    },
    "tune": {"activations": "fp4", "candidates": 12, "out": None},
    f"tune --suite {' '.join(SHAPE_SUITES)}": {"suite": SHAPE_SUITES},
    "tune --shape 1x8x32 --activations bf16 --candidates 3 --out o": {
        "shape": ["1x8x32"],
        "activations": "bf16",
        "candidates": 3,
        "out": Path("o"),
    },
    "explain 1x8x32": {"activations": "fp4", "arch": None, "gpu": None, "backend": "auto"},
    "explain 1x8x32 --activations bf16 --arch sm_90 --gpu Card --backend ptx": {
        "activations": "bf16",
        "arch": "sm_90",
        "gpu": "Card",
        "backend": "ptx",
    },
    "explain 1x8x32 --backend triton": {"backend": "triton"},
    "explain 1x8x32 --backend reference": {"backend": "reference"},
    "check": {"kernel": None, "timeout": 180},
    "check --kernel a b --kernel c --timeout 1.5": {"kernel": ["a", "b", "c"], "timeout": 1.5},
    "compile --arch sm_100 --out o": {"arch": "sm_100", "out": Path("o")},
}


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_commands_and_flags(line):
    options = vars(cli._parser().parse_args(line.split()))
    assert {name: options[name] for name in COMMAND_LINES[line]} == COMMAND_LINES[line]


@pytest.mark.parametrize(
    ("typed", "meaning"),
    [
        ("8x16x32", "gemm 8x16x32"),
        ("8X16X32 l=2", "gemm 8x16x32 L=2"),
        ("dual_gemm:8x16x32:L=2", "dual_gemm 8x16x32 L=2"),
        ("[8, 24]x16x[32,64]", "grouped_gemm [8,24]x16x[32,64]"),
        ("8x16x32 G=3", "grouped_gemm 8x16x32 G=3"),
        ("grouped_dual_gemm 8x16x32 E=4", "grouped_dual_gemm 8x16x32 E=4"),
    ],
)
def test_spellings_of_a_shape(typed, meaning, capsys):
    assert cli.main(["explain", typed, "--arch", "sm_90"]) == 0
    assert capsys.readouterr().out.startswith(f"{meaning}, fp4 activations")


def test_the_module_runs_and_writes_json(tmp_path):
    path = tmp_path / "bench.json"
    command = "-m", "hybrid_fp4", "bench", "--shape", "1x8x32", "--json", path
    run_python(*command, CUDA_VISIBLE_DEVICES="")
    report = json.loads(path.read_text())
    assert set(report) >= {"gpu", "activations", "versions", "rows", "speedups"}
    keys = "suite", "shape", "error", "microseconds", "kernels", "floor", "notes", "speedup"
    assert set(report["rows"][0]) >= set(keys)


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"hybrid-fp4 {fp4.__version__}\n"


def test_explain_lists_the_candidates(capsys):
    assert cli.main(["explain", "64x4096x4096", "--arch", "sm_90"]) == 0
    printed = capsys.readouterr().out
    for kernel, _ in fp4.explain("gemm", 64, 4096, 4096, arch="sm_90").candidates:
        assert f"\n{kernel} " in printed
