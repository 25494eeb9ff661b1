"""Measures how much each column of a weight matters: the mean square of its input feature."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from hybrid_fp4.convert import padding
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.errors import describe
from hybrid_fp4.hf import experts
from hybrid_fp4.hf.experts import DOWN, GATE, UP, Layout

# The mean over all experts is mixed into each expert's with the weight of this many tokens. That
# steadies the estimate for an expert that few tokens reach.
_PRIOR_TOKENS = 16

MaskOfLayer = Callable[[], torch.Tensor | None]


class _SquareSums:
    """Adds up the squared inputs of a matrix, or of each matrix of a stack."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._shape = *weight.shape[:-2], weight.shape[-1]
        self._sums = torch.atleast_2d(weight.new_zeros(self._shape, dtype=torch.float32))
        self._tokens = self._sums.new_zeros(len(self._sums), 1)

    def add(self, matrix: int, rows: torch.Tensor) -> None:
        self._sums[matrix] += rows.float().square().sum(0).to(self._sums.device)
        self._tokens[matrix] += len(rows)

    def mean(self) -> torch.Tensor:
        """Returns zeros if no token came, which `quantize` takes as equal importance."""
        prior = self._sums.sum(0) / self._tokens.sum().clamp(min=1)
        mean = (self._sums + _PRIOR_TOKENS * prior) / (self._tokens + _PRIOR_TOKENS)
        return mean.view(self._shape)


def measure_importance(
    model: torch.nn.Module, layers: Iterable[str], calibration: Iterable[Any]
) -> dict[str, torch.Tensor]:
    """Runs the model on each input, and returns [K] or [E, K] for each weight of `layers`.

    Only running sums are kept, so memory does not grow with the number of inputs.
    """
    squares: dict[str, _SquareSums] = {}
    masks: padding.Masks = {}  # `_run` fills this for each call.
    with contextlib.ExitStack() as stack:
        for name in layers:
            module = model.get_submodule(name)
            own = {key: _SquareSums(weight) for key, weight in experts.weights_of(module).items()}
            squares |= {f"{name}.{key}": sums for key, sums in own.items()}
            layout = experts.layout_of(module)
            record = partial(_record_experts, layout) if layout else _record_linear
            hook = partial(record, own, partial(padding.mask_for_layer, model, name, masks))
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        _run(model.eval(), calibration, masks)
    means = {name: sums.mean() for name, sums in squares.items()}
    for name, mean in means.items():
        if not mean.isfinite().all():
            raise ValueError(f"calibration must stay finite, got a NaN or an infinity at {name}")
    return means


@torch.no_grad()
def _run(model: torch.nn.Module, calibration: Iterable[Any], masks: padding.Masks) -> None:
    device = next(model.parameters()).device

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


def _record_linear(
    squares: dict[str, _SquareSums], mask: MaskOfLayer, module: Any, args: Any, kwargs: Any
) -> None:
    x = args[0] if args else kwargs["input"]
    squares["weight"].add(0, x.reshape(-1, x.shape[-1])[padding.real_rows(x, mask())])


def _record_experts(
    layout: Layout,
    squares: dict[str, _SquareSums],
    mask: MaskOfLayer,
    module: Any,
    args: Any,
    kwargs: Any,
) -> None:
    """No hook can see the input of `down_proj`, so it is computed again here."""
    x, *routing = list(args) + list(kwargs.values())
    weights, biases = layout.stacks_of(module), layout.biases_of(module)
    x, count = x.reshape(-1, x.shape[-1]).to(weights[UP]), len(weights[UP])
    is_real = padding.real_rows(x if routing else x.chunk(count)[0], mask())
    epilogue = Epilogue.of(layout.gated, layout.activation)
    for expert in range(count):
        if routing:
            index = next(tensor for tensor in routing if not tensor.is_floating_point())
            rows = x[(index.reshape(len(x), -1) == expert).any(1).to(x.device) & is_real]
        else:  # Llama 4 gives each expert every token, with zeros for those that did not pick it.
            rows = x.chunk(count)[expert]
            rows = rows[rows.any(1) & is_real]
        outputs = {}
        for name in weights.keys() - {DOWN}:
            squares[name].add(expert, rows)
            bias = biases[name][expert] if biases else None
            outputs[name] = torch.nn.functional.linear(rows, weights[name][expert], bias).float()
        if layout.gated:
            hidden = epilogue.activate(outputs[GATE]) * epilogue.up_factor(outputs[UP])
        else:
            hidden = epilogue.activate(outputs[UP])
        squares[DOWN].add(expert, hidden)
