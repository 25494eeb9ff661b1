"""Runs a model on sample inputs, to measure which columns matter and how large inputs get."""

import contextlib
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from hybrid_fp4.convert import input_scales, padding, recording
from hybrid_fp4.convert.recording import InputRecord
from hybrid_fp4.core.errors import describe


class Measured(NamedTuple):
    """Weights are named as in "mlp.up_proj.weight", or "mlp.experts.up_proj" for a stack."""

    importance: dict[str, torch.Tensor]
    """The mean square of each input feature: [K], or [E, K] for a stack."""
    input_scales: dict[str, torch.Tensor]
    """The global scale of each weight's inputs, for W4A4."""
    unreached: list[str]
    """The layers that have no input scale, since no input came to them."""


NOTHING_MEASURED = Measured({}, {}, [])


def measure(model: torch.nn.Module, layers: Iterable[str], calibration: Iterable[Any]) -> Measured:
    """Runs the model on each input. Memory does not grow with their number."""
    masks: padding.Masks = {}  # `_run` fills this for each call.
    with recorded(model, layers, masks) as records, contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        _run(model.eval(), calibration, masks)
    return summarize(records)


@contextlib.contextmanager
def recorded(
    model: torch.nn.Module, layers: Iterable[str], masks: padding.Masks
) -> Iterator[dict[str, InputRecord]]:
    """Yields a record for each weight of `layers`, which the model's calls then fill."""
    records: dict[str, InputRecord] = {}
    with contextlib.ExitStack() as stack:
        for name in layers:
            module = model.get_submodule(name)
            own = recording.records_for(module)
            records |= {f"{name}.{key}": record for key, record in own.items()}
            mask = partial(padding.mask_for_layer, model, name, masks)
            hook = partial(recording.record, own, mask)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield records


def summarize(records: Mapping[str, InputRecord]) -> Measured:
    """Raises if an input was not finite."""
    means = {name: record.mean_square() for name, record in records.items()}
    for name, mean in means.items():
        if not mean.isfinite().all():
            raise ValueError(f"calibration must stay finite, got a NaN or an infinity at {name}")
    maxima = {name: record.amax() for name, record in records.items()}
    scales = input_scales.from_maxima(maxima)
    return Measured(means, scales, input_scales.unscaled(maxima, scales))


@torch.no_grad()
def _run(model: torch.nn.Module, calibration: Iterable[Any], masks: padding.Masks) -> None:
    device = next(itertools.chain(model.parameters(), model.buffers())).device

    def placed(value: Any) -> Any:
        return value.to(device) if isinstance(value, torch.Tensor) else value

    is_empty = True
    for item in tqdm(calibration, "Calibrating", unit=" inputs"):
        is_empty = False
        args, kwargs = _as_call(model, item)
        args, kwargs = list(map(placed, args)), {key: placed(kwargs[key]) for key in kwargs}
        names = _positional_names(model)[: len(args)]
        inputs = dict(zip(names, args, strict=False)) | kwargs
        found = padding.masks_in(model, inputs)
        masks.clear()
        if found and len(names) == len(args) and padding.can_split(model, inputs, found):
            for sample in padding.split(model, inputs, found):
                model(**sample)
        else:
            masks.update(found)
            model(*args, **kwargs)
    if is_empty:
        raise ValueError("calibration must yield an input, got none")


def _positional_names(model: torch.nn.Module) -> list[str]:
    """Returns the names of `forward`'s arguments. A wrapper that takes `*args` has its child's."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [value.name for value in parameters if value.kind is value.POSITIONAL_OR_KEYWORD]
    children = list(model.children())
    return _positional_names(children[0]) if not names and len(children) == 1 else names


def _as_call(model: torch.nn.Module, item: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    if isinstance(item, Mapping):
        kwargs = item
    elif isinstance(item, (tuple, list)):
        args = item
    elif isinstance(item, torch.Tensor):
        args = [item]
    else:
        raise TypeError(
            "calibration must yield the model's inputs, as tensors, tuples of arguments or "
            f"mappings of keywords, got {describe(item)}"
        )
    if getattr(model, "main_input_name", None) == "input_ids":
        tokens = args[0] if args else kwargs.get("input_ids")
        if tokens is not None and not (isinstance(tokens, torch.Tensor) and tokens.ndim > 1):
            raise TypeError(
                "calibration must give input_ids as a tensor [batch, tokens], as a tokenizer does "
                f"with return_tensors='pt', got {describe(tokens)}"
            )
    return args, kwargs
