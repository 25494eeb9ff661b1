"""`hybrid-fp4 check`."""

import argparse
import contextlib
import math
from collections.abc import Iterator

import torch
from tabulate import tabulate

from hybrid_fp4.cli import machine
from hybrid_fp4.core.checking.cases import cases_for
from hybrid_fp4.core.kernel import Named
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
    print(tabulate(machine.facts(target).items(), tablefmt="plain", disable_numparse=True), "\n")
    failures = 0
    for kernel, verdict in zip(
        kernels, results(kernels, target, device, options.timeout), strict=True
    ):
        failures += verdict.fault is not None
        outcome = f"FAILED: {verdict.fault}" if verdict.fault else "ok"
        print(f"{kernel.backend:7}{kernel.name:32}{outcome}", flush=True)
    print(f"\n{summary(len(kernels), failures)}")
    return 1 if failures else 0


def usable_kernels(target: Target) -> list[Named]:
    gemms = [kernel for kernel in registry.gpu_kernels(target) if any(cases_for(kernel, target))]
    return [*gemms, *[registry.MOE_GEMV] * bool(registry.families_for("ptx", target))]


def results(
    kernels: list[Named], target: Target, device: torch.device, timeout: float
) -> Iterator[self_check.Verdict]:
    # A kernel that does not compile gets a verdict that says so.
    with contextlib.suppress(Exception):
        build_cases([gemm for gemm in registry.gpu_kernels(target) if gemm in kernels], target)
    return verdicts.check_and_store(kernels, target, device, timeout)


def summary(kernels: int, failures: int) -> str:
    return f"{kernels - failures} of {kernels} kernels are right."


def _named(names: list[str] | None, target: Target) -> list[Named]:
    usable = {kernel.name: kernel for kernel in usable_kernels(target)}
    if unknown := [name for name in names or () if name not in usable]:
        raise ValueError(f"--kernel must be among {', '.join(usable)}, got {', '.join(unknown)}")
    return [usable[name] for name in dict.fromkeys(names or usable)]
