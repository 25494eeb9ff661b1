"""The steps of `hybrid-fp4 quantize`: check, calibrate, quantize, copy the rest, and describe."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from hybrid_fp4.checkpoint import write_config
from hybrid_fp4.checkpoint.quant_config import SIDE_FILE
from hybrid_fp4.convert.calibration import NOTHING_MEASURED, Measured
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.formats import NVFP4_BYTES
from hybrid_fp4.stream import output, text
from hybrid_fp4.stream.calibrate import calibrate
from hybrid_fp4.stream.layers import quantize_group
from hybrid_fp4.stream.lazy_model import LazyModel
from hybrid_fp4.stream.plan import Plan, config_entries, make_plan
from hybrid_fp4.stream.source import CONFIG, Source

_SMALLEST_SHARD, _LARGEST_SHARD = 8 * 10**6, 5 * 10**9


class Recipe(NamedTuple):
    """The command's flags."""

    activations: str
    method: str
    calibration: Path | None
    calibration_tokens: int
    ignore: Sequence[str]
    revision: str | None


class Outcome(NamedTuple):
    bytes_before: int
    bytes_after: int
    errors: dict[str, float]
    """The relative error of each quantized layer."""
    skipped: dict[str, str]
    """Why each other layer was kept as it was."""
    unknown_keys: list[str]
    """The tensors that the model's class does not know, and that were carried over."""
    calibration_tokens: int
    unscaled: list[str]
    """The quantized layers that have no input scale."""


def quantize_checkpoint(name: str, out: Path, recipe: Recipe, device: torch.device) -> Outcome:
    """Write an NVFP4 copy of a checkpoint, in ModelOpt's format.

    Args:
        name: A folder, or the name of a model on the Hugging Face hub.
        out: A folder that is empty or does not exist. After a failure it is as it was.
        recipe: What to quantize, and how.
        device: Where each layer is calibrated and quantized in its turn.

    Returns:
        What was done, for the command's summary.

    Example:
        >>> recipe = Recipe("16bit", "mse", None, 0, [], None)
        >>> quantize_checkpoint("float", Path("nvfp4"), recipe, "cpu")  # doctest: +SKIP
    """
    sample = text.read_text(recipe.calibration) if recipe.calibration else ""
    source = Source(name, recipe.revision)
    output.refuse_inside(out, source.folder)
    with output.staged(out) as folder:
        windows = []
        if sample:
            windows = text.windows_of(
                sample, source.folder, source.config, recipe.calibration_tokens
            )
        del sample
        lazy = LazyModel(source.config, source.open_weights(), device)
        if windows and (takes := lazy.model.main_input_name) != "input_ids":
            raise UnsupportedError(
                f"--calibration gives text, and {type(lazy.model).__name__} takes {takes}. "
                "Leave it out, or calibrate with hybrid_fp4.quantize_model."
            )
        plan = make_plan(lazy, recipe.ignore)
        output.require_space(out, _expected_bytes(lazy, plan))
        for path in source.companions():
            (folder / path).parent.mkdir(exist_ok=True)
            shutil.copyfile(source.folder / path, folder / path)

        measured = calibrate(lazy, plan.replaced, windows) if windows else NOTHING_MEASURED
        if recipe.activations != "fp4":
            measured = measured._replace(input_scales={})
        size, errors = _write_weights(lazy, plan, recipe.method, measured, folder)

        scaled = {key.rpartition(".")[0] for key in measured.input_scales}
        entries = config_entries(lazy, plan, scaled, recipe.activations)
        side_file = write_config.side_file_content(entries["quantization_config"])
        output.write_json(folder / SIDE_FILE, side_file)
        output.write_json(folder / CONFIG, source.config_with(entries))
    return Outcome(
        lazy.weights.file_bytes,
        size,
        errors,
        plan.skipped,
        lazy.unknown_keys,
        sum(map(len, windows)),
        [layer for layer in errors if layer not in scaled],
    )


def _expected_bytes(lazy: LazyModel, plan: Plan) -> int:
    shapes = (lazy.weights.shape(key) for keys in plan.replaced.values() for key in keys)
    values = sum(torch.Size(shape).numel() for shape in shapes)
    return int(values * NVFP4_BYTES) + sum(map(lazy.weights.nbytes, plan.copied))


def _write_weights(
    lazy: LazyModel, plan: Plan, method: str, measured: Measured, folder: Path
) -> tuple[int, dict[str, float]]:
    """Returns the size of the files, and the error of each layer."""
    # A file is held in memory until it is written, so its size follows that of the largest layer.
    shard_bytes = min(max(lazy.largest_bytes // 2, _SMALLEST_SHARD), _LARGEST_SHARD)
    writer, weights = output.ShardWriter(folder, shard_bytes), lazy.weights
    errors: dict[str, float] = {}
    sizes = {name: sum(map(weights.nbytes, keys)) for name, keys in plan.replaced.items()}
    with _progress(f"Quantizing on {lazy.device}", sum(sizes.values())) as progress:
        for group in plan.groups:
            tensors, own_errors = quantize_group(lazy, plan, group, method, measured)
            writer.add(tensors)
            del tensors
            errors |= own_errors
            progress.update(sum(sizes[name] for name in group))
    with _progress("Copying the rest", sum(map(weights.nbytes, plan.copied))) as progress:
        for key in plan.copied:
            writer.add({key: weights.read(key)})
            progress.update(weights.nbytes(key))
    return writer.finish(), errors


def _progress(title: str, total_bytes: int) -> tqdm:
    return tqdm(desc=title, total=total_bytes, unit="B", unit_scale=True)
