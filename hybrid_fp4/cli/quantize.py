"""`hybrid-fp4 quantize`."""

import argparse
import contextlib
import importlib.util
import signal
import statistics
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from hybrid_fp4.api.quantize import METHODS
from hybrid_fp4.cli import machine
from hybrid_fp4.core.errors import UnsupportedError, first_few
from hybrid_fp4.nn.attributes import MODES

if TYPE_CHECKING:
    from hybrid_fp4.stream.quantize_checkpoint import Outcome

_CALIBRATION_TOKENS = 16384
_FEW_TOKENS = 500
_WORST_LAYERS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub")
    add("out", metavar="OUT", type=Path, help="a new or empty folder")
    add(
        "--activations",
        choices=sorted(MODES),
        default="16bit",
        help="16bit for W4A16 (the default), or fp4 for W4A4",
    )
    add(
        "--method",
        choices=METHODS,
        default="mse",
        help="mse (the default) is more accurate, and amax is faster and gives ModelOpt's bits",
    )
    add(
        "--calibration",
        type=Path,
        metavar="TEXT_FILE",
        help="plain text like that which the model will see. It improves mse, and gives fp4 the "
        "input scales that other engines need",
    )
    add(
        "--calibration-tokens",
        type=int,
        metavar="COUNT",
        help=f"the most tokens to take from that text (default: {_CALIBRATION_TOKENS})",
    )
    add(
        "--ignore",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="layers to keep in floats, as the head always is: whole parts of a name such as "
        "layers.0 or down_proj, with wildcards, or re: and a regular expression",
    )
    add("--revision", help="a branch, tag or commit of a hub model")


def run(options: argparse.Namespace) -> None:
    """Write an NVFP4 copy of a transformers checkpoint, a layer at a time. Needs no GPU."""
    _check_flags(options)
    for module in ("transformers", "charset_normalizer"):
        if importlib.util.find_spec(module) is None:
            raise UnsupportedError(f"quantize needs {module}: pip install '.[models]' in a clone")
    from hybrid_fp4.stream.calibrate import GPU_ERRORS
    from hybrid_fp4.stream.quantize_checkpoint import Recipe, quantize_checkpoint

    if options.activations == "fp4" and not options.calibration:
        print(
            "Without --calibration there are no input scales, so other engines will run W4A16.",
            file=sys.stderr,
        )
    recipe = Recipe(
        options.activations,
        options.method,
        options.calibration,
        options.calibration_tokens or _CALIBRATION_TOKENS,
        options.ignore,
        options.revision,
    )
    try:
        with _interrupted_by(signal.SIGTERM, signal.SIGHUP):
            device, _ = machine.here()
            outcome = quantize_checkpoint(options.model, options.out.expanduser(), recipe, device)
    except GPU_ERRORS as error:
        # After its first line, torch's message only says how to debug a kernel.
        reason = str(error).partition("\n")[0]
        raise UnsupportedError(
            f"the GPU failed. To use the CPU, run with CUDA_VISIBLE_DEVICES=''. {reason}"
        ) from error
    print(*_summary(outcome, options), sep="\n")


def _check_flags(options: argparse.Namespace) -> None:
    if options.calibration and options.method != "mse" and options.activations != "fp4":
        raise ValueError("--calibration has no effect unless --method is mse or --activations fp4")
    if options.calibration_tokens is not None:
        if not options.calibration:
            raise ValueError("--calibration-tokens needs --calibration")
        if options.calibration_tokens < 1:
            raise ValueError(
                f"--calibration-tokens must be positive, got {options.calibration_tokens}"
            )
    if options.revision and Path(options.model).expanduser().is_dir():
        raise ValueError(f"--revision is for a hub model, and {options.model} is a folder")


@contextlib.contextmanager
def _interrupted_by(*signals: signal.Signals) -> Iterator[None]:
    """Makes these act as Ctrl-C, so that unfinished files are deleted. `nohup` keeps its effect."""
    with contextlib.ExitStack() as stack:
        for number in signals if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _summary(outcome: "Outcome", options: argparse.Namespace) -> Iterator[str]:
    errors, is_w4a4 = outcome.errors, options.activations == "fp4"
    how = f"{'W4A4' if is_w4a4 else 'W4A16'}, {options.method}"
    if outcome.calibration_tokens:
        how += f", calibrated on {outcome.calibration_tokens:,} tokens"
    yield f"Wrote {options.out}: {len(errors)} layers in NVFP4 ({how})"
    before, after = outcome.bytes_before, outcome.bytes_after
    yield f"Size: {_size(before)} before, {_size(after)} after ({after / before:.0%})"

    by_reason: dict[str, list[str]] = {}
    for name, reason in outcome.skipped.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        yield f"Kept in floats: {first_few(names)} ({reason})"
    if outcome.unknown_keys:
        yield f"Carried over, though the model does not use it: {first_few(outcome.unknown_keys)}"
    if is_w4a4 and outcome.calibration_tokens and outcome.unscaled:
        yield f"Never reached, so W4A16 in other engines: {first_few(outcome.unscaled)}"
    if is_w4a4 and 0 < outcome.calibration_tokens < _FEW_TOKENS:
        yield "Calibrate on more text: W4A4 clips any input that is larger than those it has seen."

    kind = "outputs, estimated" if outcome.calibration_tokens else "weights"
    median = statistics.median(errors.values())
    yield f"Largest errors in the {kind} (median {median:.1%}). --ignore takes these names:"
    for name in sorted(errors, key=errors.__getitem__, reverse=True)[:_WORST_LAYERS]:
        yield f"{errors[name]:8.1%}  {name}"
    if not outcome.calibration_tokens:
        yield "With --calibration, errors count by their effect on the outputs, which tells more."


def _size(count: int) -> str:
    number = tqdm.format_sizeof(count)
    return f"{number} B" if number[-1].isdigit() else f"{number[:-1]} {number[-1]}B"
