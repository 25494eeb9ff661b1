"""The `hybrid-fp4` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import signal
import sys
from collections.abc import Sequence

import torch

from hybrid_fp4.bench import measure
from hybrid_fp4.cli import bench, check, compile, explain, quantize, report, tune
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.version import __version__
from hybrid_fp4.dispatch import self_check


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.run(options) or 0
    except KeyboardInterrupt:
        print("hybrid-fp4: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except (
        ValueError,
        OSError,
        torch.OutOfMemoryError,
        UnsupportedError,
        measure.WrongResultError,
        self_check.CannotCheckError,
    ) as error:
        # The messages of transformers and the hub may have several lines.
        print("hybrid-fp4:", *filter(None, str(error).splitlines()), file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("hybrid-fp4", description="NVFP4 matrix products for PyTorch.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (quantize, bench, tune, explain, check, report, compile):
        name, summary = module.__name__.rpartition(".")[2], module.run.__doc__
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser
