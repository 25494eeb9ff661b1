"""`hybrid-fp4 check`."""

import argparse
import contextlib
import math
import platform

import torch
from tabulate import tabulate

from hybrid_fp4.cli import machine
from hybrid_fp4.core.checking.cases import cases_for
from hybrid_fp4.core.kernel import Kernel
from hybrid_fp4.core.target import Target
from hybrid_fp4.dispatch import registry, self_check, verdicts
from hybrid_fp4.dispatch.compile import build_cases


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kernel", nargs="+", action="extend", help="names; by default all")
    parser.add_argument(
        "--timeout", type=float, default=self_check.DEFAULT_TIMEOUT, help="seconds for each kernel"
    )


def run(options: argparse.Namespace) -> int:
    """Compare every kernel that this GPU supports with the reference."""
    if not 0 < options.timeout < math.inf:
        raise ValueError(f"--timeout must be a number of seconds above 0, got {options.timeout}")
    device, target = machine.require_gpu("check")
    kernels = _named(options.kernel, target)
    facts = {"GPU": f"{target.name}, {target.arch}, {target.sms} SMs", "CUDA": torch.version.cuda}
    facts |= {"Python": platform.python_version(), "system": platform.platform()}
    packages = machine.versions(
        "hybrid-fp4",
        "torch",
        "triton",
        "cuda-bindings",
        "nvidia-cuda-nvrtc",
        "nvidia-cuda-nvrtc-cu12",
    )
    print(tabulate((facts | packages).items(), tablefmt="plain", disable_numparse=True), end="\n\n")

    # A kernel that does not compile is reported below, by name.
    with contextlib.suppress(Exception):
        build_cases(kernels, target)
    failures = 0
    results = verdicts.check_and_store(kernels, target, device, options.timeout)
    for kernel, verdict in zip(kernels, results, strict=True):
        failures += verdict.fault is not None
        outcome = f"FAILED: {verdict.fault}" if verdict.fault else "ok"
        print(f"{kernel.backend:7}{kernel.name:32}{outcome}", flush=True)
    print(f"\n{len(kernels) - failures} of {len(kernels)} kernels are right.")
    return 1 if failures else 0


def _named(names: list[str] | None, target: Target) -> list[Kernel]:
    usable = [kernel for kernel in registry.gpu_kernels(target) if any(cases_for(kernel, target))]
    known = registry.kernels_by_name(target)
    if unknown := [name for name in names or () if known.get(name) not in usable]:
        among = ", ".join(kernel.name for kernel in usable)
        raise ValueError(f"--kernel must be among {among}, got {', '.join(unknown)}")
    return list(dict.fromkeys(known[name] for name in names)) if names else usable
