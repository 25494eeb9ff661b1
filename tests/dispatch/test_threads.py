"""Threads that make their first calls together do each piece of slow work once."""

import ast
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.locks import cache_once
from hybrid_fp4.core.reference.gemm import ReferenceKernel
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import runners, verdicts
from hybrid_fp4.dispatch.self_check import Verdict
from hybrid_fp4.ptx_kernels.runtime import compiler
from hybrid_fp4.ptx_kernels.runtime.launch import Source
from hybrid_fp4.ptx_kernels.tcgen05.kernel import Tcgen05Kernel
from hybrid_fp4.triton_kernels import arguments
from hybrid_fp4.triton_kernels.constexprs import Spec
from hybrid_fp4.triton_kernels.runtime import Launch
from tests.support.helpers import run_python

THREADS = 6


def together(work):
    barrier = threading.Barrier(THREADS)

    def run(index):
        barrier.wait()
        return work(index)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


@pytest.fixture
def count_calls(monkeypatch, tmp_path):
    monkeypatch.setenv("HYBRID_FP4_CACHE", str(tmp_path))

    def watch(owner, name, function=None):
        calls, function = [], function or getattr(owner, name)

        def slowly(*arguments, **options):
            calls.append(arguments)
            time.sleep(0.05)  # Lets the other threads arrive.
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, slowly)
        return calls

    return watch


def test_nvrtc_compiles_each_source_once(count_calls):
    calls = count_calls(compiler, "_run_nvrtc")
    sources = [Source("common/upload.cu", (("PAYLOAD_BYTES", size),)) for size in (72, 80)]
    results = together(lambda index: compiler.compile_source(sources[index % 2], 90))
    assert len(calls) == len(set(results)) == 2


def test_triton_compiles_each_launch_once(count_calls):
    calls = count_calls(triton, "compile")
    launch = Launch(arguments.upload, 1, (0,) * 5, Spec(), warps=1)
    results = together(lambda _: launch.compile(90))
    assert len(calls) == len(set(map(id, results))) == 1


def test_no_two_threads_parse_triton_sources_at_once(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    parse, inside, crowds = ast.parse, set(), []

    def watched(*arguments, **options):
        inside.add(threading.get_ident())
        time.sleep(0.02)
        crowds.append(len(inside))
        inside.remove(threading.get_ident())
        return parse(*arguments, **options)

    monkeypatch.setattr(ast, "parse", watched)
    together(lambda index: Launch(arguments.upload, 1, (0,) * (6 + index), Spec(), 1).compile(90))
    assert set(crowds) == {1}


def test_a_problem_is_loaded_once(count_calls, fresh_caches):
    calls, problem = count_calls(ReferenceKernel, "load"), parse_shape("3x8x32")
    results = together(lambda _: runners.runner_for(problem, torch.device("cpu"), "auto"))
    assert len(calls) == len(set(results)) == 1


def test_a_kernel_is_checked_once_for_all_its_problems(count_calls, monkeypatch, fresh_caches):
    def check_kernels(names, device, timeout):
        return [Verdict(name, None) for name in names]

    monkeypatch.setattr(runners, "target_of", lambda _: ARCHITECTURES["sm_100"])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(Tcgen05Kernel, "load", lambda kernel, *_: kernel.name)
    calls = count_calls(verdicts.self_check, "check_kernels", check_kernels)
    problems = [parse_shape(f"{100 + index}x512x512") for index in range(THREADS)]
    names = together(lambda index: runners.runner_for(problems[index], torch.device("cpu"), "auto"))
    assert len(calls) == len(set(names)) < THREADS


def test_different_work_overlaps():
    """Each call returns only once all are running."""
    barrier = threading.Barrier(THREADS, timeout=60)
    assert sorted(together(cache_once()(lambda _: barrier.wait()))) == list(range(THREADS))


def test_a_failure_is_not_kept():
    tries = Counter()

    @cache_once()
    def work(key):
        tries[key] += 1
        return 1 / (tries[key] - 1)

    with pytest.raises(ZeroDivisionError):
        work("key")
    assert together(lambda _: work("key")) == [1] * THREADS


@pytest.mark.gpu
def test_first_calls_on_the_gpu(gpu_backend, tmp_path):
    script = f"""
import torch, triton, hybrid_fp4 as fp4
from hybrid_fp4.ptx_kernels.runtime import compiler
from tests.dispatch.test_threads import together

compiles, run_nvrtc, run_triton = [], compiler._run_nvrtc, triton.compile
def nvrtc(name, text, options):
    compiles.append((name, *options))
    return run_nvrtc(name, text, options)
def triton_compile(source, **options):
    compiles.append(source.hash())
    return run_triton(source, **options)
compiler._run_nvrtc, triton.compile = nvrtc, triton_compile

x, w = torch.randn(40, 256).half().cuda(), fp4.quantize(torch.randn(128, 256)).to("cuda")
results = together(lambda _: fp4.gemm(fp4.quantize(x), w, backend={gpu_backend.name!r}))
assert all(torch.equal(result, results[0]) for result in results)
assert 3 <= len(compiles) == len(set(compiles)), compiles
print("once each")
"""
    assert run_python("-c", script, HYBRID_FP4_CACHE=tmp_path) == "once each\n"
