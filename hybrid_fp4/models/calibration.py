"""How much each column of a weight matters: the mean square of the input that meets it."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.errors import describe
from hybrid_fp4.models import experts, padding
from hybrid_fp4.models.experts import DOWN, GATE, UP, Form

# An expert that few tokens reach leans on the layer's mean, which counts as this many tokens.
_PRIOR_TOKENS = 16

MaskOfLayer = Callable[[], torch.Tensor | None]


class _Squares:
    """Sums of squared inputs, for each matrix of a stack."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._shape = *weight.shape[:-2], weight.shape[-1]
        self._sums = torch.atleast_2d(weight.new_zeros(self._shape, dtype=torch.float32))
        self._tokens = self._sums.new_zeros(len(self._sums), 1)

    def add(self, matrix: int, rows: torch.Tensor) -> None:
        self._sums[matrix] += rows.float().square().sum(0).to(self._sums.device)
        self._tokens[matrix] += len(rows)

    def mean(self) -> torch.Tensor:
        """All zeros if no token came, which `quantize` takes as equal importance."""
        prior = self._sums.sum(0) / self._tokens.sum().clamp(min=1)
        mean = (self._sums + _PRIOR_TOKENS * prior) / (self._tokens + _PRIOR_TOKENS)
        return mean.view(self._shape)


def measure_importance(
    model: torch.nn.Module, layers: Iterable[str], calibration: Iterable[Any]
) -> dict[str, torch.Tensor]:
    """Runs the model on each input. The result is [K] or [E, K], by the name of a weight.

    Only those sums are kept, so memory does not grow with the inputs.
    """
    squares: dict[str, _Squares] = {}
    masks: padding.Masks = {}  # Those of the call that is running.
    with contextlib.ExitStack() as stack:
        for name in layers:
            module = model.get_submodule(name)
            own = {key: _Squares(weight) for key, weight in experts.weights_of(module).items()}
            squares |= {f"{name}.{key}": sums for key, sums in own.items()}
            form = experts.form_of(module)
            see = partial(_see_experts, form) if form else _see_linear
            hook = partial(see, own, partial(padding.mask_for_layer, model, name, masks))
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
    """A wrapper that takes `*args`, as those of peft and `torch.compile` do, has its child's."""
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


def _see_linear(
    squares: dict[str, _Squares], mask: MaskOfLayer, module: Any, args: Any, kwargs: Any
) -> None:
    x = args[0] if args else kwargs["input"]
    squares["weight"].add(0, x.reshape(-1, x.shape[-1])[padding.real_rows(x, mask())])


def _see_experts(
    form: Form, squares: dict[str, _Squares], mask: MaskOfLayer, module: Any, args: Any, kwargs: Any
) -> None:
    """The module keeps the input of `down_proj` to itself, so that is computed again here."""
    x, *routing = list(args) + list(kwargs.values())
    weights, biases = form.stacks_of(module), form.biases_of(module)
    x, count = x.reshape(-1, x.shape[-1]).to(weights[UP]), len(weights[UP])
    is_real = padding.real_rows(x if routing else x.chunk(count)[0], mask())
    epilogue = Epilogue.of(form.gated, form.activation)
    for expert in range(count):
        if routing:
            index = next(tensor for tensor in routing if not tensor.is_floating_point())
            rows = x[(index.reshape(len(x), -1) == expert).any(1).to(x.device) & is_real]
        else:  # Llama 4 gives each expert every token, with zeros for those that did not pick it.
            rows = x.chunk(count)[expert]
            rows = rows[rows.any(1) & is_real]
        products = {}
        for name in weights.keys() - {DOWN}:
            squares[name].add(expert, rows)
            bias = biases[name][expert] if biases else None
            products[name] = torch.nn.functional.linear(rows, weights[name][expert], bias).float()
        if form.gated:
            hidden = epilogue.activate(products[GATE]) * epilogue.up_factor(products[UP])
        else:
            hidden = epilogue.activate(products[UP])
        squares[DOWN].add(expert, hidden)
