"""Handles layers that another library has quantized, in a model that also has NVFP4 layers.

A saved model has one `quantization_config`, and ours replaces the one that described those layers.
So FP8 layers are saved as floats, and other formats cannot be saved at all.
"""

import math
import re
from collections.abc import Iterator, Sequence

import torch

from hybrid_fp4.checkpoint import fp8
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.nn import Experts
from hybrid_fp4.nn.projection import Projection

_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
_WEIGHT = re.compile(r"weight|_proj|^W_q$")
_WEIGHT_SCALE = re.compile(r"^weight_.*(scale|zero_point)")
_INPUT_SCALE = re.compile(r"(activation|input)_scale")


def refuse_unsavable(name: str, module: torch.nn.Module, advice: str) -> None:
    """Raises if the module's tensors would be misread once they are saved under our config."""
    if not _is_savable(module):
        raise UnsupportedError(
            f"{name} ({type(module).__name__}) is quantized in a format that an NVFP4 checkpoint "
            f"cannot hold. {advice}"
        )


def dequantize_in_state(
    state: dict[str, torch.Tensor], name: str, module: torch.nn.Module, dtype: torch.dtype
) -> None:
    """Replaces the module's FP8 weights in `state` with floats, and drops their scales."""
    for weight, scale in _fp8_weights(module).items():
        key = f"{name}.{weight}"
        if key not in state or state[key].dtype not in _FP8_DTYPES:
            continue
        values, scales = state[key], state.pop(f"{name}.{scale}")
        block = _block_of(module)
        if not block and scales.numel() > 1:
            scales = scales.reshape(*values.shape[:-2], -1, 1)
        state[key] = torch.empty(values.shape, dtype=dtype, device="cpu")
        fp8.dequantize(values, scales, f"{name}.{scale}", block, state[key])
        for other, _ in _own_tensors(module):
            if _INPUT_SCALE.search(other):
                state.pop(f"{name}.{other}", None)


def _is_savable(module: torch.nn.Module) -> bool:
    if isinstance(module, (Projection, Experts)):
        return True
    scale_of = _fp8_weights(module)
    for name, tensor in _own_tensors(module):
        if name in scale_of or name in scale_of.values():
            continue
        is_weight = tensor.ndim > 1 and _WEIGHT.search(name)
        if _WEIGHT_SCALE.search(name) or (is_weight and not _holds_plain_floats(tensor)):
            return False
        # Some of transformers' quantized layers hold floats, and round them in each call.
        if is_weight and type(module).__module__.startswith("transformers.integrations."):
            return False
    return True


def _holds_plain_floats(tensor: torch.Tensor) -> bool:
    """torchao and quanto hide their codes in a tensor subclass that reports a float type."""
    if tensor.element_size() == 1 or not tensor.is_floating_point():
        return False
    is_wrapper = hasattr(tensor, "__tensor_flatten__")
    return not is_wrapper or type(tensor).__module__.startswith("torch.")


def _fp8_weights(module: torch.nn.Module) -> dict[str, str]:
    """Maps the name of each FP8 weight whose scales we understand to the name of those scales."""
    tensors, found = dict(_own_tensors(module)), {}
    for name, weight in tensors.items():
        if weight.dtype not in _FP8_DTYPES or weight.ndim not in (2, 3):
            continue
        for scale in tensors.keys() & {f"{name}_scale_inv", f"{name}_scale"}:
            if _block_of(module) or _needs_no_block(module, weight, tensors[scale]):
                found[name] = scale
    return found


def _needs_no_block(module: torch.nn.Module, weight: torch.Tensor, scale: torch.Tensor) -> bool:
    """Whether there is one scale for each matrix, or one for each row."""
    *stack, rows, _ = weight.shape
    by_row = [[*stack, rows, 1]] + [[rows]] * (not stack)
    if type(module).__name__ == "CompressedTensorsFP8Linear":
        by_row.append([1, rows])
    by_matrix = list(scale.shape[: len(stack)]) == stack and scale.numel() == math.prod(stack)
    return scale.numel() == 1 or by_matrix or list(scale.shape) in by_row


def _block_of(module: torch.nn.Module) -> Sequence[int]:
    block = getattr(module, "block_size", None)
    return tuple(block) if isinstance(block, (tuple, list)) else ()


def _own_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(recurse=False)
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            yield name, buffer
