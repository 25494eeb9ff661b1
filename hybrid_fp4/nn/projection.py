"""`Projection`: an NVFP4 weight and its input scale, held as a module's buffers."""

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
from hybrid_fp4.core.reference.quantizer import largest_of
from hybrid_fp4.core.tensor import (
    GlobalScale,
    NVFP4Tensor,
    as_global_scale,
    broadcast_to_rows,
    has_row_scales,
    own_copy,
    tensors_of,
    unchecked,
)
from hybrid_fp4.core.wrappers import has_values, is_wrapper
from hybrid_fp4.nn.attributes import GuardedModule
from hybrid_fp4.nn.input_scales import as_input_scale, is_calibrated
from hybrid_fp4.nn.state_dict import sync
from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, StoredMatrix
from hybrid_fp4.nn.state_dict.sync import is_captured
from hybrid_fp4.nn.state_dict.views import views_of
from hybrid_fp4.nn.state_dict.write_through import WriteThroughBuffer
from hybrid_fp4.nn.weight import NVFP4LayerWeight

FLOATS = tuple(FLOAT_NAMES)

_WEIGHT_BUFFERS = ("codes", "block_scales", "global_scale")
# These attributes describe one object in one process, so copies and pickles leave them out.
_TRANSIENT = ("_weight", "_pending", "_in_graphs", "_calibrated_for")


class Projection(GuardedModule):
    """Holds a matrix or a stack of them, each with an input scale if it was calibrated.

    `Linear` is a projection with a `forward`, and `Experts` has up to three as its children.
    """

    _assignable: ClassVar[tuple[str, ...]] = ("input_scale", *_WEIGHT_BUFFERS)
    _fixed: ClassVar[tuple[str, ...]] = ("weight", "weight_scale", "weight_scale_2", "calibrated")

    codes: torch.Tensor
    block_scales: torch.Tensor
    global_scale: torch.Tensor
    _buffers: dict[str, Any]
    _calibrated: bool
    _weight: NVFP4Tensor | None
    _pending: sync.PendingLinks
    _in_graphs: set[str]
    """What CUDA graphs have captured: "weight", and "input_scale" once W4A4 has asked for it."""
    _calibrated_for: tuple[torch.Tensor | None, int | None]
    """The input scale for which `_calibrated` was computed, and its version at the time."""
    _dtype: Any = None
    """The type of the float weight that this one replaced, if any."""

    def __init__(self, weight: NVFP4Tensor, input_scale: GlobalScale) -> None:
        super().__init__()
        if input_scale is not None:
            input_scale = as_input_scale(input_scale, weight)
        # A state dict holds these under other names, and in another layout.
        for name in (*_WEIGHT_BUFFERS, "input_scale"):
            self.register_buffer(name, None, persistent=False)
        self.replace_buffers(weight, input_scale)

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        state = super().__getstate__() | {"_calibrated": self.calibrated}
        return {name: value for name, value in state.items() if name not in _TRANSIENT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases stored a `calibrated` that could be out of date."""
        super().__setstate__({name: value for name, value in state.items() if name != "calibrated"})
        scale = self._buffers["input_scale"]
        self._weight, self._pending, self._in_graphs = None, {}, set()
        self._calibrated_for = scale, private.version_of(scale)
        if "_calibrated" not in state:
            self._update_calibrated()

    @property
    def weight(self) -> NVFP4Tensor:
        """A view of the buffers. The same object is returned until a buffer is replaced."""
        return self._view_buffers() if is_compiling() else self.current_weight()

    def current_weight(self) -> NVFP4Tensor:
        """Returns the weight to run with. Unlike `weight`, no subclass overrides it."""
        buffers = self._buffers
        codes = buffers["codes"]
        if is_compiling():
            return NVFP4Tensor(codes, buffers["block_scales"], buffers["global_scale"])
        if self._pending:
            self.flush()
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
        return WriteThroughBuffer.over(
            scale, sync.Link(scale, self._pending, self._input_scale_callback())
        )

    @property
    def calibrated(self) -> bool:
        """Whether the largest input scale can serve for all inputs.

        The answer reads values on the host, so it is computed when the scale is written and then
        cached. The version counter shows a write that bypassed both `input_scale` and the state,
        such as one to an entry of `buffers()`.
        """
        if not is_compiling():
            scale, (seen, version) = self._buffers["input_scale"], self._calibrated_for
            is_new = scale is not seen or private.version_of(scale) != version
            if is_new and sync.runs_eagerly(self.codes):
                self._update_calibrated()
        return self._calibrated

    def scale_in_use(self) -> torch.Tensor | None:
        """Returns the scale to quantize inputs with, or None if each row gets a dynamic scale."""
        scale = self.scales_in_use()
        return None if scale is None else largest_of([scale])

    def scales_in_use(self) -> torch.Tensor | None:
        """As `scale_in_use`, but with that of each matrix, of which kernels take the largest."""
        if not is_compiling() and self._in_graphs:
            self._in_graphs.add("input_scale")
        scale = self._buffers["input_scale"]
        return scale if scale is not None and self.calibrated else None

    # torch's `get_model_state_dict` looks up each key of a state as an attribute, hence these two.

    @property
    def weight_scale(self) -> torch.Tensor:
        if self.codes.ndim != 2:
            raise AttributeError("weight_scale")
        return self.stored_matrices()[0][BLOCK_SCALES]

    @property
    def weight_scale_2(self) -> torch.Tensor:
        return self.global_scale

    def stored_matrices(self, is_repeat: bool = False) -> list[StoredMatrix]:
        """Returns the tensors of the state. `views_of` explains `is_repeat`."""
        scale, weight = self._buffers["input_scale"], self.current_weight()
        return views_of(weight, scale, self._pending, self._input_scale_callback(), is_repeat)

    def record_float_type(self, dtype: torch.dtype) -> None:
        """Records the type of the float weight that this one replaces."""
        self._dtype, self._weight = dtype, None

    def flush(self) -> None:
        """Applies what was written to a state through a raw address."""
        sync.flush_all(self._pending, self.codes)

    def replace_buffers(self, weight: NVFP4Tensor, input_scale: torch.Tensor | None) -> None:
        """Holds copies, since a later load writes in place and must not change the originals."""
        stack, scale = weight.shape[:-2], weight.global_scale
        self._buffers.update(
            codes=own_copy(weight.data),
            block_scales=own_copy(weight.scales),
            global_scale=own_copy(scale if has_row_scales(weight) else scale.expand(stack)),
            input_scale=None if input_scale is None else own_copy(input_scale.expand(stack)),
        )
        self._weight, self._pending, self._in_graphs = None, {}, set()
        self._update_calibrated()

    def overwrite_buffers(self, weight: NVFP4Tensor, input_scale: torch.Tensor | None) -> None:
        """Copies in place, so that a captured graph sees the new values."""
        buffers = self._buffers
        if not has_row_scales(self.current_weight()) and has_row_scales(weight):
            # The scales need a larger buffer. The other buffers are replaced too, so that an
            # old `weight` that someone holds stays consistent.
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
            self._update_calibrated()

    def is_in_a_graph(self) -> bool:
        return bool(self._in_graphs)

    def change_that_graphs_miss(self, by_row: bool, input_scale: torch.Tensor | None) -> str | None:
        """Says why a state would need other launches than a graph has captured, if it would."""
        if by_row and not has_row_scales(self.current_weight()):
            return "brings a global scale per row"
        offers_scale = "input_scale" in self._in_graphs and input_scale is not None
        if offers_scale and is_calibrated(input_scale) != self.calibrated:
            return "changes whether inputs get a dynamic scale"
        return None

    def _is_current(self, name: str, value: Any) -> bool:
        """peft assigns a layer its own weight when it takes an adapter off."""
        if name == "weight" and isinstance(value, NVFP4Tensor):
            pairs = zip(tensors_of(value), _WEIGHT_BUFFERS, strict=True)
            return all(part is self._buffers[buffer] for part, buffer in pairs)
        return super()._is_current(name, value)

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
            self.flush()
            self._buffers[name] = value
            return
        with torch.inference_mode(self.codes.is_inference()):
            self._buffers[name] = None if value is None else own_copy(value)
        self._update_calibrated()

    def _update_calibrated(self) -> None:
        scale = self._buffers["input_scale"]
        calibrated = is_calibrated(scale)
        if "input_scale" in self._in_graphs and calibrated != self._calibrated:
            warnings.warn(
                f"the new input scale of {self._title()} changes whether its inputs get a dynamic "
                "scale, so the CUDA graphs that hold the layer must be captured again",
                stacklevel=2,
            )
        self._calibrated, self._calibrated_for = calibrated, (scale, private.version_of(scale))

    def _input_scale_callback(self) -> Callable[[], None]:
        """Returns a weak `_update_calibrated`, so that a state does not keep the layer alive."""
        reference = weakref.WeakMethod(self._update_calibrated)
        return lambda: (update := reference()) and update()

    def _new_buffer(self, shape: Sequence[int]) -> torch.Tensor:
        # An inference tensor among normal buffers would make a later load fail halfway.
        with torch.inference_mode(self.codes.is_inference()):
            return torch.empty(shape, dtype=torch.float32, device=self.codes.device)

    def _view_buffers(self) -> NVFP4Tensor:
        parts = self.codes, self.block_scales, self.global_scale
        return NVFP4LayerWeight(*parts, self._title(), self._dtype)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Every move and cast of a module comes through here. The buffers move but are not cast."""

        def keeping_bits(tensor: torch.Tensor) -> torch.Tensor:
            if any(tensor is buffer for buffer in self._buffers.values()):
                trial = fn(tensor.new_empty(0))
                if trial.dtype != tensor.dtype:
                    return tensor.to(trial.device)
            return fn(tensor)

        self.flush()
        codes, scale = self.codes, self._buffers["input_scale"]
        super()._apply(keeping_bits, recurse)
        if self._dtype is not None:
            self._dtype = fn(torch.empty(0, dtype=self._dtype)).dtype
        if self.codes is not codes:
            self._in_graphs = set()
        if self._buffers["input_scale"] is not scale:
            self._update_calibrated()
        self._weight = None
        return self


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
