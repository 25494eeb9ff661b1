"""Quantizes one group of layers, and measures how far each is from its float weights."""

from collections.abc import Mapping
from typing import Any

import torch

from hybrid_fp4.convert import input_scales
from hybrid_fp4.convert.calibration import Measured
from hybrid_fp4.convert.quantize_model import convert
from hybrid_fp4.core.tensor import NVFP4Tensor, elementwise_slices
from hybrid_fp4.hf import experts
from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, CODES, GLOBAL_SCALE, PARTS
from hybrid_fp4.stream.lazy_model import LazyModel
from hybrid_fp4.stream.plan import Plan

State = dict[str, torch.Tensor]


@torch.no_grad()
def quantize_group(
    lazy: LazyModel, plan: Plan, group: list[str], method: str, measured: Measured
) -> tuple[State, dict[str, float]]:
    """Returns the tensors to store, on the CPU, and the relative error of each layer."""
    tensors: State = {}
    errors = {}
    with lazy.loaded([tensor for name in group for tensor in lazy.names_in(name)]):
        for name in group:
            for key, weight in lazy.model.get_submodule(name).named_parameters(name):
                if weight.numel() and not all(end.isfinite() for end in weight.aminmax()):
                    raise ValueError(f"{key} must be finite, got a NaN or an infinity")
        importance = measured.importance if method == "mse" else {}
        for name, layer in convert(lazy.model, group, method, importance, False, {}):
            input_scales.assign(layer, name, measured.input_scales)
            # Biases are copied from the source, in the type that they have there.
            state = {
                key: tensor
                for key, tensor in layer.state_dict().items()
                if key.rpartition(".")[2] in PARTS
            }
            errors[name] = _error(lazy.model.get_submodule(name), name, state, measured.importance)
            tensors |= _as_stored(lazy, name, plan.stored[name][0], layer, state)
    return tensors, errors


def _as_stored(lazy: LazyModel, name: str, stored: str, layer: Any, state: State) -> State:
    state = {f"{stored}.{key}": tensor.clone().cpu() for key, tensor in state.items()}
    experts.fuse_state(state, stored, layer)
    # Mixtral's files call an expert's projections w1, w2 and w3.
    for (index, projection), key in lazy.expert_keys.get(name, {}).items():
        for part in PARTS:
            if (tensor := state.pop(f"{stored}.{index}.{projection}.{part}", None)) is not None:
                state[key.removesuffix(CODES) + part] = tensor
    return state


def _error(
    module: torch.nn.Module, name: str, state: State, importance: Mapping[str, torch.Tensor]
) -> float:
    """Returns the norm of the weights' error over that of the weights.

    After calibration each column counts by the mean square of its inputs, which makes this an
    estimate of the error in the layer's outputs.
    """
    sums = torch.zeros(2, dtype=torch.float64, device="cpu")
    for key, weight in experts.weights_of(module).items():
        columns = importance.get(f"{name}.{key}")
        if columns is None or not columns.any():
            columns = weight.new_ones(*weight.shape[:-2], weight.shape[-1])
        if weight.ndim == 2:
            sums += _squares(weight, state, "", columns)
        else:
            for index, matrix in enumerate(weight):
                sums += _squares(matrix, state, f"{index}.{key}.", columns[index])
    return float((sums[0] / sums[1]).nan_to_num().sqrt())


def _squares(weight: torch.Tensor, state: State, start: str, columns: torch.Tensor) -> torch.Tensor:
    """Returns the weighted sums of the squared errors, and of the squared weights."""
    codes, scales = state[start + CODES], state[start + BLOCK_SCALES].clone()
    sums = weight.new_zeros(2, weight.shape[1], dtype=torch.float64)
    for rows in elementwise_slices(weight):
        part = NVFP4Tensor.from_rowmajor(codes[rows], scales[rows], state[start + GLOBAL_SCALE])
        exact = weight[rows].float()
        sums[0] += part.dequantize().sub_(exact).square_().sum(0)
        sums[1] += exact.square().sum(0)
    return sums.cpu() @ columns.cpu().double()
