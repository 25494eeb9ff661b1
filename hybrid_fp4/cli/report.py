"""`hybrid-fp4 report`."""

import argparse
from pathlib import Path

import torch
from tabulate import tabulate
from tqdm import tqdm

from hybrid_fp4.bench import measure, suites
from hybrid_fp4.bench.report import Report
from hybrid_fp4.cli import check, machine
from hybrid_fp4.core.target import Target
from hybrid_fp4.dispatch import self_check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="FILE", default=Path("hybrid-fp4-report.md"))


def run(options: argparse.Namespace) -> int:
    """Check every kernel on this GPU, time a short suite, and write a report to send us."""
    device, target = machine.require_gpu("report")
    machine.require_writable_file(options.out)
    with options.out.open("w") as file:

        def write(text: str) -> None:
            """At once, so that a crash later on leaves what is known so far."""
            print(text, end="\n\n", file=file, flush=True)

        facts = machine.facts(target).items()
        write(f"# hybrid_fp4 on {target.name}")
        write(tabulate(facts, ["Part", "Version"], "github", disable_numparse=True))

        write("## Checks")
        kernels = check.usable_kernels(target)
        results = check.results(kernels, target, device, self_check.DEFAULT_TIMEOUT)
        failures = 0
        for verdict in tqdm(results, "checking", len(kernels), leave=False, disable=None):
            if verdict.fault:
                failures += 1
                write(f"`{verdict.kernel}` FAILED: {verdict.fault}")
        write(summary := check.summary(len(kernels), failures))

        # The benchmark forces each back end, so it could run a kernel that has just crashed.
        for a_format in () if failures else ("bf16", "fp4"):
            write(f"## Times with {a_format} activations")
            try:
                write(_times(a_format, target, device))
            except RuntimeError as error:
                write(f"The benchmark FAILED: {error}")
                summary += " The benchmark failed."
                failures += 1
                break
    print(f"{summary} Please send us {options.out}")
    return 1 if failures else 0


def _times(a_format: str, target: Target, device: torch.device) -> str:
    jobs = [suites.job_for("short", shape, a_format, False) for shape in suites.SHORT]
    measure.build_ahead(jobs, target)
    rows = [
        measure.measure_on_gpu(job, target, device)
        for job in tqdm(jobs, f"timing {a_format}", leave=False, disable=None)
    ]
    return Report(target.name, a_format, machine.library_versions(), rows).text("github")
