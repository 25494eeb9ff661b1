"""One rank's part of a layer, as vLLM calls it."""

from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

import torch
from torch.nn import functional

from hybrid_fp4.api import eager, moe
from hybrid_fp4.api.bound_gemm import BoundGemm
from hybrid_fp4.api.call import Call, MoeCall, Options
from hybrid_fp4.api.op_library import define
from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.epilogue import Activation
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.core.tensor import NVFP4Tensor, has_row_scales, rowmajor_scales
from hybrid_fp4.nn import Experts, Linear
from hybrid_fp4.nn.inputs import like_input, operand
from hybrid_fp4.nn.projection import FLOATS, Projection

K_MULTIPLE = 32
"""The PTX kernels decline any other K."""


class Window(NamedTuple):
    """The columns of a weight that a rank multiplies, and the whole blocks that it must load.

    With K = 48 over two ranks, the second multiplies columns 24 to 48 and loads 16 to 48.
    """

    start: int
    stop: int
    block: int = BLOCK

    @property
    def blocks(self) -> range:
        return range(self.start // self.block, ceil_div(self.stop, self.block))


class DualLinear(Linear):
    """The gate of an MLP, which holds the up projection and runs both in one `dual_gemm`."""

    _assignable = (*Linear._assignable, "activation")

    def __init__(
        self, gate: NVFP4Tensor, up: NVFP4Tensor, activation: Activation, **settings: Any
    ) -> None:
        super().__init__(gate, **settings)
        self.up, self.activation = Projection(up, None), activation

    def multiply(
        self, x: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        return _LayerCall.of(self).multiply(x, bias, out_dtype)


class _LayerCall(NamedTuple):
    """What all calls of a linear layer share."""

    options: dict[torch.dtype, Options]
    weight: NVFP4Tensor
    up: NVFP4Tensor | None
    mode: str
    linear: Linear

    @classmethod
    def of(cls, linear: Linear) -> Self:
        activation, up = None, None
        if isinstance(linear, DualLinear):
            activation, up = linear.activation, linear.up.current_weight()
        options = {dtype: Options(activation, dtype, linear.allow_fp8) for dtype in FLOATS}
        return cls(options, linear.current_weight(), up, linear.activations, linear)

    def multiply(
        self, x: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """`x` is real. With an up projection, `bias` is the gate's, followed by that one's."""
        options, weight, up, mode, linear = self
        a, up_bias = operand(x, mode, linear), None
        if bias is not None and up is not None:
            bias, up_bias = bias[: linear.out_features], bias[linear.out_features :]
        call = Call(options[out_dtype or x.dtype], a, weight, None, bias, None, up, up_bias)
        y = eager.gemm(call)
        return y if a is x else like_input(y, x)


class RankLinear(torch.nn.Module):
    """Pads its input with zeros, so that the loaded columns outside the window add nothing.

    Outside CUDA graphs the host bounds a step. A served layer keeps its settings and its buffers,
    so its call is put together once, and a compiled graph holds only an op that finds the layer.
    """

    def __init__(self, linear: Linear, window: Window) -> None:
        super().__init__()
        self.linear, self.width = linear, linear.out_features
        before = window.start % window.block
        self.padding = before, linear.in_features - before - (window.stop - window.start)
        self._bind()

    def _bind(self) -> None:
        self._call = call = _LayerCall.of(self.linear)
        self._bound = {
            dtype: BoundGemm(call.options[dtype], call.weight, call.up)
            for dtype in (torch.float16, torch.bfloat16)
            if call.mode == "16bit"
        }
        _by_address[self.linear.codes.data_ptr()] = self

    def _apply(self, *arguments: Any, **named: Any) -> Self:
        super()._apply(*arguments, **named)
        self._bind()
        return self

    def forward(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.padding != (0, 0):
            x = functional.pad(x, self.padding)
        if is_traced(x):
            return _rank_linear(x, self.linear.codes, bias, self.width)
        return self.multiply(x, bias)

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """`x` is real and padded."""
        if bias is None and (bound := self._bound.get(x.dtype)):
            return bound(x)
        return self._call.multiply(x, bias)


# The op takes the codes and not a name, so that all decoder layers compile to the same graph.
_by_address: WeakValueDictionary[int, RankLinear] = WeakValueDictionary()
_rank_linear = define(
    "rank_linear(Tensor x, Tensor codes, Tensor? bias, int width) -> Tensor",
    lambda x, codes, bias, width: _by_address[codes.data_ptr()].multiply(x, bias),
    lambda x, codes, bias, width: x.new_empty((*x.shape[:-1], width)),
)


class RankExperts(torch.nn.Module):
    """`expert_map` gives each expert's index on this rank, or -1. With None, all are here.

    As in `RankLinear`, the call is put together once.
    """

    local_index: torch.Tensor | None

    def __init__(self, experts: Experts, expert_map: torch.Tensor | None) -> None:
        super().__init__()
        self.experts, self.first = experts, 0
        if expert_map is not None and (first := _start_of_run(expert_map)) is not None:
            self.first, expert_map = first, None
        if expert_map is not None:
            # vLLM routes a padding token to expert -1, or one past the last. Both read this entry.
            expert_map = functional.pad(expert_map, (0, 1), value=-1)
            expert_map = expert_map.to(experts.up_proj.codes.device, torch.int32)
        self.register_buffer("local_index", expert_map, persistent=False)
        self._bind()

    def _bind(self) -> None:
        experts, nothing = self.experts, torch.empty(0)
        call = experts.as_call(nothing, nothing, nothing)
        options = {dtype: call.options._replace(out_dtype=dtype) for dtype in FLOATS}
        held: tuple[Any, ...] = call[MoeCall._fields.index("b") :]
        self._bound = options, 2 * call.b.data.shape[-1], held

    def _apply(self, *arguments: Any, **named: Any) -> Self:
        super()._apply(*arguments, **named)
        self._bind()
        return self

    def local(self, index: torch.Tensor) -> torch.Tensor:
        """A pick of another rank's expert gets an index outside this rank's, and adds nothing."""
        if (local_index := self._buffers["local_index"]) is not None:
            return local_index[index]
        # A look-up would take two kernels, since torch first widens an index of 32 bits.
        return index - self.first if self.first else index

    def forward(self, x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        options, hidden, held = self._bound
        index = self.local(index)
        # The layer's own forward records an op for a tracer, and explains an input that is wrong.
        if is_traced(x) or not _are_rows(x, index, weights, hidden):
            return self.experts(x, index, weights)
        return moe.experts(MoeCall(options[x.dtype], x, index, weights, *held))


def _start_of_run(expert_map: torch.Tensor) -> int | None:
    """Returns the first of a rank's experts, if the others follow it in order."""
    held = [(expert, local) for expert, local in enumerate(expert_map.tolist()) if local >= 0]
    shifts = {expert - local for expert, local in held}
    return shifts.pop() if len(shifts) == 1 else None


def _are_rows(x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor, hidden: int) -> bool:
    picks = index.shape
    fits = len(picks) == 2 and picks == weights.shape and x.shape == (picks[0], hidden)
    return fits and index.dtype in (torch.int32, torch.int64)


def padded(weight: NVFP4Tensor, rows: int, k: int) -> NVFP4Tensor:
    """Returns the weight with each matrix padded with zeros to [rows, k]."""
    more_rows, more_k = rows - weight.shape[-2], k - weight.shape[-1]
    if not more_rows and not more_k:
        return weight
    scales, global_scale = rowmajor_scales(weight).view(torch.uint8), weight.global_scale
    if has_row_scales(weight):
        global_scale = functional.pad(global_scale, (0, 0, 0, more_rows))
    return NVFP4Tensor.from_rowmajor(
        functional.pad(weight.data, (0, more_k // 2, 0, more_rows)),
        functional.pad(scales, (0, more_k // BLOCK, 0, more_rows)),
        global_scale,
    )
