"""`hybrid-fp4 explain`."""

import argparse
import sys

from tabulate import tabulate

from hybrid_fp4.bench import suites
from hybrid_fp4.cli import machine, shapes
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.target import ARCHITECTURES, target_for_arch
from hybrid_fp4.dispatch import plan, tuning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", nargs="+", help=shapes.HELP)
    shapes.add_operand_arguments(parser)
    parser.add_argument("--arch", help="such as sm_90; by default this GPU, or all with none")
    parser.add_argument("--gpu", help="the card whose tuning table and bandwidth apply")
    parser.add_argument(
        "--backend", default="auto", help="auto, ptx, triton, reference or a kernel's name"
    )


def run(options: argparse.Namespace) -> None:
    """Show which kernel a shape gets, and why. Needs no GPU."""
    problem = suites.parse_shape(" ".join(options.shape), options.activations)
    problem = problem._replace(allow_fp8=options.allow_fp8)
    here = target_for_arch(options.arch) if options.arch else machine.here()[1]
    if options.gpu and (complaint := tuning.missing_table(options.gpu)):
        print(f"hybrid-fp4: {complaint}", file=sys.stderr)
    backend, rows, candidates = plan.resolve_backend(options.backend), [], []
    targets = [here] if options.arch or here.capability else list(ARCHITECTURES.values())
    for target in targets:
        try:
            chosen = plan.explain(problem, target.with_card(options.gpu or target.name), backend)
            rows.append((target.arch, chosen.backend, chosen.kernel, chosen.reason))
            candidates = chosen.candidates
        except UnsupportedError as error:
            rows.append((target.arch, "-", "-", str(error)))
    print(f"{problem}, {problem.a_format} activations\n")
    print(tabulate(rows, ("arch", "backend", "kernel", "reason")))
    if len(targets) == 1 and candidates:
        print(f"\n{tabulate(candidates, ('candidate', 'estimate in us'), floatfmt='.1f')}")
