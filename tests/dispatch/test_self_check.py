"""The child-process check, and `auto`'s caution with kernels that have never run on hardware."""

import re
import sys
import warnings

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4 import cli
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.checking.cases import all_cases
from hybrid_fp4.core.checking.samples import random_groups
from hybrid_fp4.core.target import ARCHITECTURES, default_device, target_of
from hybrid_fp4.dispatch import plan, registry, runners, self_check, verdicts
from hybrid_fp4.dispatch.self_check import CannotCheckError, Verdict
from hybrid_fp4.ptx_kernels.groups import has_wide_stores
from hybrid_fp4.ptx_kernels.wgmma.kernel import FAMILY as WGMMA
from tests.support.gemm_checks import assert_right

# Behaves as each kernel's name says.
FAKE_CHILD = """
import json, os, sys, time
def report(fault):
    print("hybrid_fp4 self-check: " + json.dumps(fault), flush=True)
if "no_gpu" in sys.argv:
    sys.exit("out of memory")
print("chatter from some library")
report(None)
for name in sys.argv[1:]:
    if name == "crashes":
        sys.exit("illegal instruction")
    if name == "no_tool":
        print("needs a C compiler", file=sys.stderr)
        sys.exit(69)
    if name == "hangs":
        time.sleep(600)
    report("3 elements are wrong" if name == "wrong" else None)
"""
PROBLEM = parse_shape("4x256x512")


def fake_child(monkeypatch, behaviour=None):
    def command(names, device):
        return [sys.executable, "-c", FAKE_CHILD, *([behaviour] if behaviour else names)]

    monkeypatch.setattr(self_check, "_child_command", command)


def test_the_check_goes_on_after_each_kind_of_fault(monkeypatch):
    fake_child(monkeypatch)
    names = ["good", "wrong", "crashes", "hangs", "fine"]
    assert list(self_check.check_kernels(names, torch.device("cpu"), timeout=5)) == [
        Verdict("good", None),
        Verdict("wrong", "3 elements are wrong"),
        Verdict("crashes", "the child process ended with status 1: illegal instruction"),
        Verdict("hangs", "no answer in 5 s"),
        Verdict("fine", None),
    ]


def test_a_child_that_cannot_start_blames_no_kernel(monkeypatch):
    fake_child(monkeypatch)
    with pytest.raises(CannotCheckError, match="out of memory"):
        list(self_check.check_kernels(["no_gpu"], torch.device("cpu"), timeout=60))


def test_every_wgmma_kernel_is_checked_with_wide_stores_and_a_long_k():
    for kernel in WGMMA.kernels:
        problems = (case.problem for case in all_cases(kernel, ARCHITECTURES["sm_90"]))
        wide = [p for p in problems if p.form == "dense" and has_wide_stores(p)]
        assert any(problem.shapes[0][2] > 1024 for problem in wide), kernel.name


@pytest.fixture
def load_as_on(monkeypatch, tmp_path, fresh_caches):
    """Returns the back end that `auto` loads on an architecture, and its warnings."""
    monkeypatch.setenv("HYBRID_FP4_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    kernels = [kernel for family in registry.FAMILIES for kernel in family.kernels]
    for kind in set(map(type, [*kernels, registry.REFERENCE])):
        monkeypatch.setattr(kind, "load", lambda kernel, *_: kernel.backend)

    def load(arch, backend="auto"):
        monkeypatch.setattr(runners, "target_of", lambda _: ARCHITECTURES[arch])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loaded = runners.runner_for(parse_shape("4x256x48"), torch.device("cpu"), backend)
        return loaded, " ".join(str(warning.message) for warning in caught)

    return load


@pytest.mark.parametrize(
    ("arch", "backend", "behaviour", "loaded", "said"),
    [
        ("sm_80", "auto", "good", "triton", "^$"),
        ("sm_80", "auto", "wrong", "reference", "failed its self-check.*3 elements are wrong"),
        ("sm_120", "auto", "crashes", "reference", "illegal instruction"),
        ("sm_80", "auto", "no_gpu", "triton", "with no self-check.*out of memory"),
        ("sm_80", "auto", "no_tool", "triton", "with no self-check.*needs a C compiler"),
        ("sm_80", "triton", "wrong", "triton", "^$"),
        ("sm_90", "auto", "wrong", "triton", "^$"),
    ],
)
def test_triton_is_checked_where_it_has_never_run(
    load_as_on, monkeypatch, arch, backend, behaviour, loaded, said
):
    fake_child(monkeypatch, behaviour)
    actual, warned = load_as_on(arch, backend)
    assert actual == loaded
    assert re.search(said, warned)


def test_graph_capture_only_puts_off_the_check(load_as_on, monkeypatch):
    fake_child(monkeypatch, "wrong")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    loaded, warned = load_as_on("sm_80")
    assert loaded == "triton"
    assert "graph capture" in warned
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert load_as_on("sm_80")[0] == "reference"


@pytest.fixture
def new_process(monkeypatch, tmp_path, fresh_caches):
    """Treats this GPU as one that no PTX kernel has run on. Call it to forget all but the disk."""
    monkeypatch.setattr(verdicts, "is_required", lambda kernel, _: kernel.backend == "ptx")
    monkeypatch.setattr(verdicts, "cache_directory", lambda: tmp_path)
    if fp4.explain("gemm", 4, 256, 512).backend != "ptx":
        pytest.skip("this GPU has no PTX kernel")
    return fresh_caches


def run_auto(graph=None):
    """The back end that `auto` ran, and its warnings."""
    (group,) = random_groups(PROBLEM, default_device())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch.cuda.graph(graph) if graph else torch.no_grad():
            for _ in range(2):
                fp4.gemm(group.a, group.b, out=group.out)
            runner = runners.runner_for(PROBLEM, default_device(), "auto")
    if graph:
        graph.replay()
    assert_right(PROBLEM, [group])
    backend = (
        type(getattr(runner, "preferred", runner)).__module__.split(".")[1].removesuffix("_kernels")
    )
    messages = [str(warning.message) for warning in caught]
    return backend, [message for message in messages if "hybrid_fp4" in message]


@pytest.mark.gpu
def test_a_kernel_is_checked_once_per_machine(new_process, monkeypatch):
    backend, (warning,) = run_auto(torch.cuda.CUDAGraph())
    assert backend == "triton"
    assert "graph capture" in warning
    assert run_auto() == ("ptx", [])

    new_process()
    fake_child(monkeypatch, "wrong")
    assert run_auto(torch.cuda.CUDAGraph()) == ("ptx", [])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("behaviour", "said", "later"),
    [("wrong", "3 elements are wrong", "triton"), ("no_gpu", "could not be checked", "ptx")],
)
def test_triton_runs_when_the_check_does_not_pass(new_process, monkeypatch, behaviour, said, later):
    fake_child(monkeypatch, behaviour)
    backend, (warning,) = run_auto()
    assert backend == "triton"
    assert said in warning

    new_process()
    fake_child(monkeypatch, "good")
    assert run_auto()[0] == later


@pytest.mark.gpu
def test_the_check_command(capsys):
    name = plan.choose(PROBLEM, target_of(default_device()), "auto").kernel.name
    assert cli.main(["check", "--kernel", name]) == 0
    printed = capsys.readouterr().out
    assert torch.cuda.get_device_name() in printed
    assert "1 of 1 kernels are right" in printed


@pytest.mark.gpu
def test_triton_passes_the_check_that_other_gpus_give_it(new_process, monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "is_required", lambda kernel, _: kernel.backend == "triton")
    suited = registry.suited_families
    monkeypatch.setattr(
        registry, "suited_families", lambda name, *a: [] if name == "ptx" else suited(name, *a)
    )
    assert run_auto() == ("triton", [])
    assert len(list(tmp_path.glob("checks/*.json"))) == 1
