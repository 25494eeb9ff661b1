"""An NVFP4 weight as a module's buffers."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch.compiler import is_compiling
from torch.nn import Parameter

from hybrid_fp4.core import private
from hybrid_fp4.core.errors import describe, require_device, require_tensor
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.tensor import (
    GlobalScale,
    NVFP4Tensor,
    as_global_scale,
    broadcast_to_rows,
    has_row_scales,
    own_copy,
    unchecked,
)
from hybrid_fp4.core.wrappers import has_values, is_wrapper
from hybrid_fp4.nn import links
from hybrid_fp4.nn.attributes import GuardedModule
from hybrid_fp4.nn.input_scales import as_input_scale, is_calibrated
from hybrid_fp4.nn.links import is_captured
from hybrid_fp4.nn.stored import BLOCK_SCALES, StoredMatrix
from hybrid_fp4.nn.views import views_of
from hybrid_fp4.nn.watched import WatchedBuffer
from hybrid_fp4.nn.weight import NVFP4LayerWeight

MODES = ("16bit", "fp4")
FLOATS = tuple(FLOAT_NAMES)

_WEIGHT_BUFFERS = ("codes", "block_scales", "global_scale")
# These are about one object in one process, so no copy or pickle of the layer takes them along.
_TRANSIENT = ("_weight", "_unsettled", "_in_graphs", "_judged")


class Projection(GuardedModule):
    """A matrix or a stack of them, with the input scale of each if it has been calibrated."""

    _assignable: ClassVar[tuple[str, ...]] = ("input_scale", *_WEIGHT_BUFFERS)
    _fixed: ClassVar[tuple[str, ...]] = ("weight", "weight_scale", "weight_scale_2", "calibrated")

    codes: torch.Tensor
    block_scales: torch.Tensor
    global_scale: torch.Tensor
    _buffers: dict[str, Any]
    _calibrated: bool
    _weight: NVFP4Tensor | None
    _unsettled: links.Unsettled
    _in_graphs: set[str]
    """Whether a CUDA graph has captured the "weight", and the choice of an "input_scale"."""
    _judged: tuple[torch.Tensor | None, int | None]
    """The input scale that `_calibrated` is about, and its version at the time."""
    _dtype: Any = None
    """Of the float weight that this one has replaced, if any."""

    def __init__(self, weight: NVFP4Tensor, input_scale: GlobalScale) -> None:
        super().__init__()
        if input_scale is not None:
            input_scale = as_input_scale(input_scale, weight)
        # A state dict holds these under other names, and in another layout.
        for name in (*_WEIGHT_BUFFERS, "input_scale"):
            self.register_buffer(name, None, persistent=False)
        self.hold(weight, input_scale)

    def __getstate__(self) -> dict[str, Any]:
        self.settle()
        state = super().__getstate__() | {"_calibrated": self.calibrated}
        return {name: value for name, value in state.items() if name not in _TRANSIENT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases stored a `calibrated` that could be out of date."""
        super().__setstate__({name: value for name, value in state.items() if name != "calibrated"})
        scale = self._buffers["input_scale"]
        self._weight, self._unsettled, self._in_graphs = None, {}, set()
        self._judged = scale, private.version_of(scale)
        if "_calibrated" not in state:
            self._judge_input_scale()

    @property
    def weight(self) -> NVFP4Tensor:
        """A view of the buffers, which is kept for as long as they are."""
        return self._view_buffers() if is_compiling() else self.current_weight()

    def current_weight(self) -> NVFP4Tensor:
        """The weight for a call of the layer. A subclass may have dressed `weight` up."""
        buffers = self._buffers
        codes = buffers["codes"]
        if is_compiling():
            return NVFP4Tensor(codes, buffers["block_scales"], buffers["global_scale"])
        if self._unsettled:
            self.settle()
        if not self._in_graphs and is_captured(codes):
            self._in_graphs.add("weight")
        weight = self._weight
        if (
            weight is None
            or weight.data is not codes
            or weight.scales is not buffers["block_scales"]
            or weight.global_scale is not buffers["global_scale"]
        ):
            weight = self._weight = self._view_buffers()
        return weight

    @property
    def input_scale(self) -> torch.Tensor | None:
        if "input_scale" not in self._buffers:
            raise AttributeError("input_scale")
        scale = self._buffers["input_scale"]
        if scale is None or not has_values(scale) or is_wrapper(scale):
            return scale
        return WatchedBuffer.over(scale, links.Link(scale, self._unsettled, self._judge_later()))

    @property
    def calibrated(self) -> bool:
        """Whether the largest input scale serves for all inputs.

        The host decides that when the scale is written. A write that goes past both `input_scale`
        and the state, such as one to an entry of `buffers()`, is noticed here.
        """
        if not is_compiling():
            scale, (judged, version) = self._buffers["input_scale"], self._judged
            is_new = scale is not judged or private.version_of(scale) != version
            if is_new and links.is_quiet(self.codes):
                self._judge_input_scale()
        return self._calibrated

    def scale_in_use(self) -> torch.Tensor | None:
        """The one scale to quantize inputs with, or None if each row is to get its own."""
        if not is_compiling() and self._in_graphs:
            self._in_graphs.add("input_scale")
        scale = self._buffers["input_scale"]
        if scale is None or not self.calibrated:
            return None
        return scale.amax() if scale.ndim else scale

    # torch's `get_model_state_dict` looks up each key of a state as an attribute.

    @property
    def weight_scale(self) -> torch.Tensor:
        if self.codes.ndim != 2:
            raise AttributeError("weight_scale")
        return self.stored_matrices()[0][BLOCK_SCALES]

    @property
    def weight_scale_2(self) -> torch.Tensor:
        return self.global_scale

    def stored_matrices(self, is_repeat: bool = False) -> list[StoredMatrix]:
        """See `views_of`."""
        scale, weight = self._buffers["input_scale"], self.current_weight()
        return views_of(weight, scale, self._unsettled, self._judge_later(), is_repeat)

    def settle(self) -> None:
        """Takes in what was written to a state through a raw address."""
        links.settle_all(self._unsettled, self.codes)

    def hold(self, weight: NVFP4Tensor, input_scale: torch.Tensor | None) -> None:
        """Takes a copy, since a later load writes in place, and must reach no other holder."""
        stack, scale = weight.shape[:-2], weight.global_scale
        self._buffers.update(
            codes=own_copy(weight.data),
            block_scales=own_copy(weight.scales),
            global_scale=own_copy(scale if has_row_scales(weight) else scale.expand(stack)),
            input_scale=None if input_scale is None else own_copy(input_scale.expand(stack)),
        )
        self._weight, self._unsettled, self._in_graphs = None, {}, set()
        self._judge_input_scale()

    def overwrite(self, weight: NVFP4Tensor, input_scale: torch.Tensor | None) -> None:
        """Copies in place, so that a captured graph follows."""
        buffers = self._buffers
        if not has_row_scales(self.current_weight()) and has_row_scales(weight):
            # The scales need a larger buffer. Whoever holds the old ones keeps their codes too.
            with torch.inference_mode(self.codes.is_inference()):
                buffers.update(codes=self.codes.clone(), block_scales=self.block_scales.clone())
            buffers["global_scale"] = self._new_buffer(weight.global_scale.shape)
        self.codes.copy_(weight.data)
        self.block_scales.copy_(weight.scales)
        scale = weight.global_scale
        if has_row_scales(self.current_weight()):
            scale = broadcast_to_rows(scale, weight.shape)
        self.global_scale.copy_(scale)
        if input_scale is not None:
            if buffers["input_scale"] is None:
                buffers["input_scale"] = self._new_buffer(weight.shape[:-2])
            buffers["input_scale"].copy_(input_scale)
            self._judge_input_scale()

    def is_in_a_graph(self) -> bool:
        return bool(self._in_graphs)

    def lost_on_graphs(self, by_row: bool, input_scale: torch.Tensor | None) -> str | None:
        """What about a state a captured graph could not follow, since it needs other launches."""
        if by_row and not has_row_scales(self.current_weight()):
            return "brings a global scale per row"
        offers_scale = "input_scale" in self._in_graphs and input_scale is not None
        if offers_scale and is_calibrated(input_scale) != self.calibrated:
            return "changes whether inputs get a dynamic scale"
        return None

    def _assign(self, name: str, value: Any) -> None:
        if name not in Projection._assignable:
            return super()._assign(name, value)
        # Buffers may be moved one by one, and so lie on several devices for a moment.
        weight = unchecked(self.codes, self.block_scales, self.global_scale)
        stack = weight.shape[:-2]
        if name == "input_scale":
            value = None if value is None else as_input_scale(value, weight).expand(stack)
        elif name == "global_scale":
            value = as_global_scale(value, weight.shape, weight.device)
            value = value if value.ndim else value.expand(stack)
        else:
            old = self._buffers[name]
            require_tensor(name, value, (old.dtype,))
            if value.shape != old.shape:
                raise ValueError(f"{name} must be {list(old.shape)}, got {describe(value)}")
            self.settle()
            self._buffers[name] = value
            return
        with torch.inference_mode(self.codes.is_inference()):
            self._buffers[name] = None if value is None else own_copy(value)
        self._judge_input_scale()

    def _judge_input_scale(self) -> None:
        scale = self._buffers["input_scale"]
        calibrated = is_calibrated(scale)
        if "input_scale" in self._in_graphs and calibrated != self._calibrated:
            warnings.warn(
                f"the new input scale of {self._title()} changes whether its inputs get a dynamic "
                "scale, so the CUDA graphs that hold the layer must be captured again",
                stacklevel=2,
            )
        self._calibrated, self._judged = calibrated, (scale, private.version_of(scale))

    def _judge_later(self) -> Callable[[], None]:
        """A state must not keep the layer alive."""
        reference = weakref.WeakMethod(self._judge_input_scale)
        return lambda: (judge := reference()) and judge()

    def _new_buffer(self, shape: Sequence[int]) -> torch.Tensor:
        # Made in inference mode, it would stop a later load after the weight had changed.
        with torch.inference_mode(self.codes.is_inference()):
            return torch.empty(shape, dtype=torch.float32, device=self.codes.device)

    def _view_buffers(self) -> NVFP4Tensor:
        parts = self.codes, self.block_scales, self.global_scale
        return NVFP4LayerWeight(*parts, self._title(), self._dtype)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Every move and cast of a module comes through here. The buffers only move."""

        def keeping_bits(tensor: torch.Tensor) -> torch.Tensor:
            if any(tensor is buffer for buffer in self._buffers.values()):
                trial = fn(tensor.new_empty(0))
                if trial.dtype != tensor.dtype:
                    return tensor.to(trial.device)
            return fn(tensor)

        self.settle()
        codes, scale = self.codes, self._buffers["input_scale"]
        super()._apply(keeping_bits, recurse)
        if self._dtype is not None:
            self._dtype = fn(torch.empty(0, dtype=self._dtype)).dtype
        if self.codes is not codes:
            self._in_graphs = set()
        if self._buffers["input_scale"] is not scale:
            self._judge_input_scale()
        self._weight = None
        return self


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
