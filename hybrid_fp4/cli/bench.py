"""`hybrid-fp4 bench`."""

import argparse
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from tqdm import tqdm

from hybrid_fp4.bench import generating, host, layers, measure, quantizing, suites
from hybrid_fp4.bench.charts import check_plot_format
from hybrid_fp4.bench.report import Report
from hybrid_fp4.cli import machine, shapes
from hybrid_fp4.core.target import Target, missing_gpu

_OTHER_SUITES = {"layers": layers.measure, "quantize": quantizing.measure, "host": host.measure}
# It needs transformers and most of a large GPU, so it runs only when it is named.
_NAMED_SUITES = _OTHER_SUITES | {"generate": generating.measure}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes.add_arguments(parser, [*shapes.SUITES, *_NAMED_SUITES])
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--markdown", type=Path, metavar="FILE")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="needs matplotlib and a GPU")


def run(options: argparse.Namespace) -> None:
    """Compare the back ends with other libraries."""
    device, target = machine.here()
    gpu = target.name or None
    if options.plot and not (gpu and importlib.util.find_spec("matplotlib")):
        raise ValueError("--plot needs a GPU and matplotlib (pip install matplotlib)")
    if "generate" in (options.suite or ()) and not importlib.util.find_spec("transformers"):
        raise ValueError("--suite generate needs transformers (pip install transformers)")
    if gpu:
        machine.require_gpu("bench")
    if options.plot:
        check_plot_format(options.plot)
    jobs = shapes.jobs(options, has_gpu=bool(gpu))
    for path in filter(None, (options.json, options.markdown, options.plot)):
        machine.require_writable_file(path)
    report = Report(
        gpu, options.activations, machine.versions("torch", "triton", "humming-kernels"), []
    )
    try:
        # A run that fails or is killed keeps the suites that it finished.
        for rows in _measured_suites(options, jobs, device, target):
            report.rows += rows
            if options.json:
                options.json.write_text(report.json())
            if options.markdown:
                options.markdown.write_text(report.text("github"))
    finally:
        if report.rows:
            print(report.text("simple"), end="")
    if not gpu:
        print(f"hybrid-fp4: {missing_gpu(target)}", file=sys.stderr)
    if options.plot:
        report.plot(options.plot)


def _measured_suites(
    options: argparse.Namespace,
    jobs: dict[str, list[suites.Job]],
    device: torch.device,
    target: Target,
) -> Iterator[list[measure.Row]]:
    has_gpu = bool(target.name)
    if has_gpu:
        measure.build_ahead([*itertools.chain(*jobs.values())], target)
    for suite, own in jobs.items():
        yield [
            measure.measure_on_gpu(job, device) if has_gpu else measure.measure_on_cpu(job)
            for job in tqdm(own, suite, leave=False, disable=None)
        ]
    for name in options.suite or (() if options.shape else _OTHER_SUITES):
        if has_gpu and name in _NAMED_SUITES:
            # Row by row, so that a second model which fails does not take the first one's along.
            yield from ([row] for row in _NAMED_SUITES[name](device))
