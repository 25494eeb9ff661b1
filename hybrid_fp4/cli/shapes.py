"""The arguments by which commands are given shapes."""

import argparse
from collections.abc import Sequence

from hybrid_fp4.bench import suites
from hybrid_fp4.core.problem import A_FORMATS

SUITES = suites.SUITES | {
    "held-out": suites.HELD_OUT,
    "fit": suites.FIT,
    "fit-decode": suites.FIT_DECODE,
}
HELP = "'[OP] MxNxK [L=BATCH | E=EXPERTS]', such as 'grouped_gemm [8,24]x512x256'"


def add_arguments(parser: argparse.ArgumentParser, suite_names: Sequence[str]) -> None:
    parser.add_argument(
        "--suite",
        nargs="+",
        action="extend",
        choices=suite_names,
        metavar="SUITE",
        help="`bench --help` lists them",
    )
    parser.add_argument("--shape", nargs="+", action="extend", help=HELP)
    parser.add_argument(
        "--with-elementwise",
        action="store_true",
        help="time each GEMM with a plain elementwise kernel after it, as in an engine",
    )
    add_operand_arguments(parser)


def add_operand_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--activations", choices=A_FORMATS, default="fp4")
    parser.add_argument(
        "--allow-fp8", action="store_true", help="let kernels round both operands to e4m3"
    )


def jobs(options: argparse.Namespace, has_gpu: bool) -> dict[str, list[suites.Job]]:
    """By suite."""
    chosen = {"custom": suites.split_shapes(options.shape)} if options.shape else {}
    if options.suite or not options.shape:
        names = [name for name in options.suite or suites.SUITES if name in SUITES]
        chosen |= {name: SUITES[name] for name in names} if has_gpu else suites.CPU_SUITES
    return {
        suite: [
            suites.job_for(suite, shape, options.activations, options.allow_fp8)._replace(
                with_elementwise=options.with_elementwise
            )
            for shape in shapes
        ]
        for suite, shapes in chosen.items()
    }
