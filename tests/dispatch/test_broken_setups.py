"""Each broken set-up gets one message that says what to do, and `auto` goes on."""

import sys
import warnings

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4 import cli
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.checking.samples import random_groups
from hybrid_fp4.core.cost_model import CONSTANTS
from hybrid_fp4.core.target import ARCHITECTURES, Target
from hybrid_fp4.dispatch import helper_kernels, moe, plan, runners
from hybrid_fp4.ptx_kernels.base import PtxKernel
from hybrid_fp4.ptx_kernels.runtime import compiler, driver
from hybrid_fp4.ptx_kernels.runtime.launch import Program, Source
from tests.support.gemm_checks import assert_right
from tests.support.helpers import run_python
from tests.support.layers import HIDDEN, random_experts, random_routing


@pytest.fixture
def advice(monkeypatch, fresh_caches):
    """Runs two GEMMs with `auto` as if on a target, and returns the warnings."""

    def run(target):
        monkeypatch.setattr(runners, "target_of", lambda device: target)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for problem in map(parse_shape, ("3x8x32", "5x8x64")):
                groups = random_groups(problem, torch.device("cpu"))
                runners.runner_for(problem, torch.device("cuda", 0), "auto")(groups)
                assert_right(problem, groups)
        return [str(warning.message) for warning in caught]

    return run


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)


def test_an_unsupported_gpu(advice):
    (message,) = advice(Target(75, 40, 65536, "Tesla T4"))
    assert "Tesla T4 is sm_75: use a GPU of sm_80 or later" in message


def test_no_nvrtc_and_no_triton(advice, no_triton, monkeypatch):
    def absent():
        raise RuntimeError("no such library")

    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", absent)
    first, second = advice(ARCHITECTURES["sm_90"])
    assert "needs NVRTC: pip install" in first
    assert "needs Triton: pip install" in second


@pytest.mark.parametrize(
    ("nvrtc", "has", "words"),
    [((13, 0), 12080, "has 12: install driver 580"), ((12, 9), 11080, "install driver 530")],
)
def test_an_old_driver(advice, no_triton, monkeypatch, nvrtc, has, words):
    monkeypatch.setattr(driver, "nvrtc_version", lambda: nvrtc)
    monkeypatch.setattr(driver.cuda, "cuDriverGetVersion", lambda: (0, has))
    assert words in advice(ARCHITECTURES["sm_90"])[0]


@pytest.mark.parametrize(("tokens", "family"), [(24, "skinny"), (256, "decode"), (4096, "sliced")])
def test_what_stands_in_for_wgmma(tokens, family):
    problem = parse_shape(f"{tokens}x4096x14336", "bf16")
    names = [choice.kernel.name for choice in plan.choices(problem, ARCHITECTURES["sm_90"], "auto")]
    families = [name.partition("_")[0] for name in names]
    assert families[:2] == ["wgmma", family]
    assert families.count("direct") == 1


def test_the_lowest_estimate_wins_even_below_zero(monkeypatch, fresh_caches):
    """examples/perplexity.py makes every layer round in this way."""
    monkeypatch.setattr(CONSTANTS["sm_90"]["wgmma"], "fp8_prepass", -1e6)
    chosen = fp4.explain("gemm", 1024, 576, 576, arch="sm_90", a_dtype=torch.half, allow_fp8=True)
    assert chosen.backend == "ptx"
    assert "fp8" in chosen.kernel


def test_a_source_that_nvrtc_is_too_old_for_is_tried_once(monkeypatch, fresh_caches):
    attempts, run_nvrtc = [], compiler._run_nvrtc
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (12, 6))
    monkeypatch.setattr(
        compiler, "_run_nvrtc", lambda *job: attempts.append(job) or run_nvrtc(*job)
    )
    for _ in range(2):
        with pytest.raises(fp4.UnsupportedError, match=r"NVRTC 12\.6 is too old"):
            compiler.compile_source(Source("common/upload.cu", (("PAYLOAD_BYTES", "?"),)), 90)
    assert len(attempts) == 1


def test_experts_go_on_where_no_kernel_that_gathers_compiles(advice, no_triton, monkeypatch):
    def too_old(*_):
        raise fp4.UnsupportedError("NVRTC is too old")

    layer = random_experts("16bit", "cpu")
    inputs = torch.randn(7, HIDDEN).bfloat16(), *random_routing(7, "cpu")
    wanted = layer(*inputs)
    runners.forget()
    monkeypatch.setattr(runners, "target_of", lambda device: ARCHITECTURES["sm_90"])
    monkeypatch.setattr(moe, "should_gather", lambda *_: True)
    monkeypatch.setattr(helper_kernels, "sort_picks", lambda *_: True)
    monkeypatch.setattr(PtxKernel, "load", too_old)
    with pytest.warns(UserWarning, match="goes on with a slower kernel"):
        assert torch.equal(layer(*inputs), wanted)
    monkeypatch.setenv("HYBRID_FP4_BACKEND", "ptx")
    with pytest.raises(fp4.UnsupportedError, match="too old"):
        layer(*inputs)


def test_a_cuda_12_driver_serves_a_later_nvrtc_12(monkeypatch):
    monkeypatch.setattr(driver, "nvrtc_version", lambda: (12, 9))
    monkeypatch.setattr(driver.cuda, "cuDriverGetVersion", lambda: (0, 12040))
    monkeypatch.setattr(driver, "_bind_context", lambda _: None)
    loaded = driver.LoadedProgram(Program(()), 90, torch.device("cuda", 0))
    assert loaded._launches == []


def test_a_gpu_that_is_newer_than_nvrtc():
    with pytest.raises(fp4.UnsupportedError, match=r"NVRTC 1\d\.\d+ cannot compile for sm_990"):
        compiler.compile_source(Source("common/upload.cu"), 990)


@pytest.mark.parametrize(
    ("version", "pitch", "is_cleared"),
    [(13010, 64, True), (13010, (128 << 10) - 64, False), (13030, 64, True), (14000, 64, False)],
)
def test_a_small_tensors_map_is_mended_for_old_drivers(monkeypatch, version, pitch, is_cleared):
    monkeypatch.setattr(driver.cuda, "cuDriverGetVersion", lambda: (0, version))
    *_, span = driver._map_arguments((64, 2), (pitch,), (64, 2), 0)
    mended = driver._mended(b"\xff" * 128, span)
    assert int.from_bytes(mended, "little") == 2**1024 - 1 - is_cleared * 2**85


@pytest.mark.parametrize(("cuda", "words"), [(None, "CUDA build of torch"), ("13.0", "nvidia-smi")])
def test_no_driver(cuda, words, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["check"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_the_variable_as_people_type_it(monkeypatch):
    monkeypatch.setenv("HYBRID_FP4_BACKEND", " Triton\r")
    assert fp4.explain("gemm", 1, 8, 32, arch="sm_90").backend == "triton"


@pytest.mark.gpu
@pytest.mark.parametrize("compiler_path", [None, "/bin/false"])
def test_no_c_compiler(compiler_path, tmp_path):
    script = f"""
import os, shutil, torch, warnings, hybrid_fp4 as fp4
os.environ.pop("CC", None)
os.environ.update({{"CC": {compiler_path!r}}} if {compiler_path!r} else {{}})
shutil.which = lambda *arguments: None
x = torch.ones(2, 48, device="cuda").half()
w = fp4.quantize(x)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert fp4.gemm(x, w).tolist() == [[48, 48]] * 2 and fp4.gemm(x[0], w).tolist() == [48, 48]
print(*(warning.message for warning in caught if "hybrid_fp4" in str(warning.message)), sep="\\n")
"""
    (line,) = run_python("-c", script, TRITON_CACHE_DIR=tmp_path).splitlines()
    assert "install gcc and python3-dev" in line
