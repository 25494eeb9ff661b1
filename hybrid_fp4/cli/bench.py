"""`hybrid-fp4 bench`."""

import argparse
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from tqdm import tqdm

from hybrid_fp4.bench import generating, host, layers, measure, quantizing, suites, training
from hybrid_fp4.bench.charts import check_plot_format
from hybrid_fp4.bench.report import Report
from hybrid_fp4.cli import machine, shapes
from hybrid_fp4.core.target import Target, missing_gpu

_OTHER_SUITES = {"layers": layers.measure, "quantize": quantizing.measure, "host": host.measure}
# These need transformers and most of a large GPU, so they run only when they are named.
_NAMED_SUITES = _OTHER_SUITES | {"generate": generating.measure, "lora": training.measure}
_DESCRIPTIONS = {
    "models": "five layers of real models at 2 to 4096 bf16 tokens",
    "gemm": "the GPU MODE contest's plain GEMMs",
    "dual": "the contest's dual GEMMs",
    "grouped": "the contest's grouped GEMMs, as lists of matrices",
    "offsets": "the same groups as experts, with offsets on the GPU",
    "decode": "1, 16 and 64 tokens on the contest's layers",
    "gemv": "the contest's batched GEMVs",
    "large": "one GEMM that the tensor cores bound",
    "moe": "both GEMMs of 128 experts, at 1, 32 and 1024 tokens",
    "held-out": "layers of real models that no tuning table holds",
    "fit": "what the heuristic is fitted on: many tokens",
    "fit-decode": "what the heuristic is fitted on: few tokens",
    "layers": "whole Linear, GatedMLP and Experts layers",
    "quantize": "the quantizer, against memory bandwidth",
    "host": "the CPU time of one eager call",
    "generate": "tokens per second of whole models; needs transformers",
    "lora": "time and memory of a LoRA training step; needs transformers and peft",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes.add_arguments(parser, [*shapes.SUITES, *_NAMED_SUITES])
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--markdown", type=Path, metavar="FILE")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="needs matplotlib and a GPU")
    machine.add_stand_in_argument(parser)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "suites:\n" + "\n".join(
        f"  {name:12}{_DESCRIPTIONS[name]}" for name in (*shapes.SUITES, *_NAMED_SUITES)
    )


def run(options: argparse.Namespace) -> None:
    """Compare the back ends with other libraries."""
    device, target = machine.here()
    gpu, arch = target.name or None, options.stand_in_for
    if arch and (options.allow_fp8 or _NAMED_SUITES.keys() & set(options.suite or ())):
        others = ", ".join(_NAMED_SUITES)
        raise ValueError(f"--as times only 16-bit GEMMs: leave out --allow-fp8 and {others}")
    if arch:
        device, target = machine.require_stand_in(arch)
    if options.plot and not (gpu and importlib.util.find_spec("matplotlib")):
        raise ValueError("--plot needs a GPU and matplotlib (pip install matplotlib)")
    if "generate" in (options.suite or ()) and not importlib.util.find_spec("transformers"):
        raise ValueError("--suite generate needs transformers (pip install transformers)")
    if "lora" in (options.suite or ()) and not importlib.util.find_spec("peft"):
        raise ValueError("--suite lora needs peft (pip install peft)")
    if gpu:
        machine.require_gpu("bench")
    if options.plot:
        check_plot_format(options.plot)
    jobs = shapes.jobs(options, has_gpu=bool(gpu))
    for path in filter(None, (options.json, options.markdown, options.plot)):
        machine.require_writable_file(path)
    versions = machine.library_versions()
    report = Report(gpu, options.activations, versions, [], arch, options.with_elementwise)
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
    has_gpu = bool(target.capability)
    if has_gpu:
        measure.build_ahead([*itertools.chain(*jobs.values())], target)
    for suite, own in jobs.items():
        yield [
            measure.measure_on_gpu(job, target, device) if has_gpu else measure.measure_on_cpu(job)
            for job in tqdm(own, suite, leave=False, disable=None)
        ]
    for name in options.suite or (() if options.shape or target.stand_in else _OTHER_SUITES):
        if has_gpu and name in _NAMED_SUITES:
            # Row by row, so that a second model which fails does not take the first one's along.
            yield from ([row] for row in _NAMED_SUITES[name](device))
