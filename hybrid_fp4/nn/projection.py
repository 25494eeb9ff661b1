"""An NVFP4 weight as a module's buffers, and the operand that a layer's input becomes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.nn import Parameter

from hybrid_fp4.api.arguments import check_rows
from hybrid_fp4.api.autograd import refuse_backward
from hybrid_fp4.api.quantization import quantize
from hybrid_fp4.core.errors import describe, require_device, require_tensor
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.private import is_fake
from hybrid_fp4.core.tensor import (
    GlobalScale,
    NVFP4Tensor,
    as_global_scale,
    broadcast_to_rows,
    has_row_scales,
    own_copy,
)
from hybrid_fp4.core.wrappers import has_values

MODES = ("16bit", "fp4")
FLOATS = tuple(FLOAT_NAMES)

# Exporters write zero, or next to it, for a layer that calibration never reached. Such a scale
# would clip every input to nothing.
_LEAST_CALIBRATED = 2.0**-60
# Block scales keep their precision over a range of 2^15. An expert whose inputs are far smaller
# than another's would lose most of that to a shared scale. compressed-tensors causes this by
# writing 1 for an expert that calibration never reached.
_WIDEST_SHARED_RANGE = 64


class Projection(torch.nn.Module):
    """A matrix or a stack of them, with the input scale of each if it has been calibrated."""

    codes: torch.Tensor
    block_scales: torch.Tensor
    global_scale: torch.Tensor
    input_scale: torch.Tensor | None
    calibrated: bool

    def __init__(self, weight: NVFP4Tensor, input_scale: GlobalScale) -> None:
        super().__init__()
        if input_scale is not None:
            input_scale = _as_input_scale(input_scale, weight)
        # A state dict holds these under other names, and in another layout.
        for name in ("codes", "block_scales", "global_scale", "input_scale"):
            self.register_buffer(name, None, persistent=False)
        self.hold(weight, input_scale)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release also took input scales that lie too far apart to be shared."""
        super().__setstate__(state)
        if self.calibrated and self.input_scale is not None and self.input_scale.ndim:
            self.calibrated = _is_calibrated(self.input_scale)

    @property
    def weight(self) -> NVFP4Tensor:
        """A view of the buffers, which is kept for as long as they are."""
        if torch.compiler.is_compiling():
            return NVFP4Tensor(self.codes, self.block_scales, self.global_scale)
        weight, buffers = self._weight, self._buffers
        if (
            weight.data is not buffers["codes"]
            or weight.scales is not buffers["block_scales"]
            or weight.global_scale is not buffers["global_scale"]
        ):
            weight = self._view_buffers()
        return weight

    def hold(self, weight: NVFP4Tensor, input_scale: torch.Tensor | None) -> None:
        """Takes a copy, since a later load writes in place, and must reach no other holder."""
        stack = weight.shape[:-2]
        self.codes, self.block_scales = own_copy(weight.data), own_copy(weight.scales)
        scale = weight.global_scale
        self.global_scale = own_copy(scale if has_row_scales(weight) else scale.expand(stack))
        self.input_scale = None if input_scale is None else own_copy(input_scale.expand(stack))
        self.calibrated = _is_calibrated(input_scale)
        self._view_buffers()

    def overwrite(self, weight: NVFP4Tensor, input_scale: torch.Tensor | None) -> None:
        """Copies in place, so that a captured graph follows."""
        if has_row_scales(weight) and not has_row_scales(self.weight):
            # The scales need a larger buffer. Whoever holds the old ones keeps their codes too.
            with torch.inference_mode(self.codes.is_inference()):
                self.codes, self.block_scales = self.codes.clone(), self.block_scales.clone()
            self.global_scale = self._new_buffer(weight.global_scale.shape)
        self.codes.copy_(weight.data)
        self.block_scales.copy_(weight.scales)
        scale = weight.global_scale
        if has_row_scales(self.weight):
            scale = broadcast_to_rows(scale, weight.shape)
        self.global_scale.copy_(scale)
        if input_scale is not None:
            if self.input_scale is None:
                self.input_scale = self._new_buffer(weight.shape[:-2])
            self.input_scale.copy_(input_scale)
            self.calibrated = _is_calibrated(input_scale)

    def _new_buffer(self, shape: Sequence[int]) -> torch.Tensor:
        # Made in inference mode, it would stop a later load after the weight had changed.
        with torch.inference_mode(self.codes.is_inference()):
            return torch.empty(shape, dtype=torch.float32, device=self.codes.device)

    def _view_buffers(self) -> NVFP4Tensor:
        self._weight = NVFP4Tensor(self.codes, self.block_scales, self.global_scale)
        return self._weight

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Every move and cast of a module comes through here. The buffers only move."""

        def keeping_bits(tensor: torch.Tensor) -> torch.Tensor:
            if any(tensor is buffer for buffer in self._buffers.values()):
                trial = fn(tensor.new_empty(0))
                if trial.dtype != tensor.dtype:
                    return tensor.to(trial.device)
            return fn(tensor)

        super()._apply(keeping_bits, recurse)
        self._view_buffers()
        return self


def operand(x: torch.Tensor, mode: str, *readers: Projection) -> NVFP4Tensor | torch.Tensor:
    """The `a` of a product, for `x` [..., K]. If it is quantized, its rows are joined.

    With no input scale, each row gets its own, so no row affects another.
    """
    if mode == "16bit":
        return x.bfloat16() if x.dtype is torch.float32 else x
    scale = shared_input_scale(*readers)
    return quantize(as_rows(x), scale, per_row=scale is None)


def shared_input_scale(*readers: Projection) -> torch.Tensor | None:
    """The largest, which clips nothing that any of their matrices was calibrated for."""
    largest = None
    for reader in readers:
        if reader.calibrated and (scale := reader.input_scale) is not None:
            scale = scale.amax() if scale.ndim else scale
            largest = scale if largest is None else torch.maximum(largest, scale)
    return largest


def as_rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.ndim == 2 else x.unsqueeze(0).flatten(0, -2)


def like_input(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Gives a result the leading dimensions of `x`, and its place in autograd's graph."""
    y = refuse_backward(y, x)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[-1])


def check_input(name: str, x: torch.Tensor, weight: NVFP4Tensor) -> int:
    """Returns the rows of `x`."""
    require_tensor(name, x, FLOATS)
    # `weight.shape` would take longer than all of these checks.
    shape, packed = list(x.shape), weight.data.shape
    n, k = packed[-2], packed[-1] * 2
    if not shape or shape[-1] != k:
        raise ValueError(f"{name} must be [..., {k}], got {shape}")
    require_device(name, x.device, "the weights", weight.device)
    rows = math.prod(shape[:-1])
    check_rows(rows, n, k)
    return rows


def check_mode(activations: str, allowed: Sequence[str] = MODES) -> None:
    if activations not in allowed:
        raise ValueError(f"activations must be one of {', '.join(allowed)}, got {activations!r}")


def check_mlp(gate: NVFP4Tensor | None, up: NVFP4Tensor, down: NVFP4Tensor) -> None:
    if gate is not None:
        if up.shape != gate.shape:
            raise ValueError(
                f"up_proj must be {list(gate.shape)}, like gate_proj, got {list(up.shape)}"
            )
        require_device("up_proj", up.device, "gate_proj", gate.device)
    wanted = [*up.shape[:-2], down.shape[-2], up.shape[-2]]
    if list(down.shape) != wanted:
        raise ValueError(f"down_proj must be {wanted} to follow up_proj, got {list(down.shape)}")
    require_device("down_proj", down.device, "up_proj", up.device)


def as_parameter(bias: torch.Tensor | None) -> Parameter | None:
    return None if bias is None else Parameter(own_copy(bias), requires_grad=False)


def _as_input_scale(value: GlobalScale, weight: NVFP4Tensor) -> torch.Tensor:
    stack = weight.shape[:-2]
    if isinstance(value, torch.Tensor) and value.numel() not in (1, math.prod(stack)):
        per_expert = f" or {list(stack)}" if stack else ""
        raise ValueError(f"input_scale must be one number{per_expert}, got {describe(value)}")
    try:
        scale = as_global_scale(value, weight.shape, weight.device)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("global_scale", "input_scale")) from None
    if has_values(scale) and not (is_sound := scale.isfinite() & (scale >= 0)).all():
        raise ValueError(f"input_scale must be finite and not negative, got {scale[~is_sound][0]}")
    return scale


def _is_calibrated(input_scale: torch.Tensor | None) -> bool:
    """Whether the largest of these scales can serve for all."""
    if input_scale is None or input_scale.is_meta or is_fake(input_scale):
        return False
    scales = input_scale.double()
    least = scales.where(scales >= _LEAST_CALIBRATED, math.inf).amin()
    largest = scales.amax()
    return bool((largest >= _LEAST_CALIBRATED) & (largest <= _WIDEST_SHARED_RANGE * least))
