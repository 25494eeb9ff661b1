"""`hybrid-fp4 explain`."""

import argparse
import sys

from tabulate import tabulate

from hybrid_fp4.bench import suites
from hybrid_fp4.cli import machine, shapes
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.target import ARCHITECTURES, target_for_arch
from hybrid_fp4.dispatch import plan, registry, tuning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", nargs="+", help=shapes.HELP)
    shapes.add_operand_arguments(parser)
    parser.add_argument("--arch", help="such as sm_90; by default this GPU, or all with none")
    parser.add_argument("--gpu", help="the card whose tuning table and bandwidth apply")
    parser.add_argument("--backend", choices=("auto", *registry.BACKENDS), default="auto")


def run(options: argparse.Namespace) -> None:
    """Show which kernel a shape gets, and why. Needs no GPU."""
    problem = suites.parse_shape(" ".join(options.shape), options.activations)
    problem = problem._replace(allow_fp8=options.allow_fp8)
    here = target_for_arch(options.arch) if options.arch else machine.here()[1]
    if options.gpu and (complaint := tuning.missing_table(options.gpu)):
        print(f"hybrid-fp4: {complaint}", file=sys.stderr)
    rows = []
    for target in [here] if options.arch or here.capability else ARCHITECTURES.values():
        named = target.with_card(options.gpu or target.name)
        try:
            choice = plan.choose(problem, named, plan.resolve_backend(options.backend))
            rows.append((target.arch, *choice.plan))
        except UnsupportedError as error:
            rows.append((target.arch, "-", "-", str(error)))
    print(f"{problem}, {problem.a_format} activations\n")
    print(tabulate(rows, ("arch", *plan.Plan._fields)))
