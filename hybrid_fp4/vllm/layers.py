"""One rank's part of a layer, as vLLM calls it."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

from hybrid_fp4.api.gemm import dual_gemm
from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.epilogue import Activation
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.core.tensor import NVFP4Tensor, has_row_scales, rowmajor_scales
from hybrid_fp4.nn import Experts, Linear
from hybrid_fp4.nn.inputs import like_input, operand
from hybrid_fp4.nn.projection import Projection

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
        """`bias` is the gate's, followed by the up projection's."""
        a, width = operand(x, self.activations, self), self.out_features
        y = dual_gemm(
            a,
            self.current_weight(),
            self.up.current_weight(),
            bias=None if bias is None else (bias[:width], bias[width:]),
            activation=self.activation,
            out_dtype=out_dtype or x.dtype,
            allow_fp8=self.allow_fp8,
        )
        return like_input(y, x) if isinstance(a, NVFP4Tensor) else y


class RankLinear(torch.nn.Module):
    """Pads its input with zeros, so that the loaded columns outside the window add nothing."""

    def __init__(self, linear: Linear, window: Window) -> None:
        super().__init__()
        self.linear = linear
        before = window.start % window.block
        self.padding = before, linear.in_features - before - (window.stop - window.start)

    def forward(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.padding != (0, 0):
            x = functional.pad(x, self.padding)
        return self.linear.multiply(x, bias)


class RankExperts(torch.nn.Module):
    """`expert_map` gives each expert's index on this rank, or -1. With None, all are here."""

    local_index: torch.Tensor | None

    def __init__(self, experts: Experts, expert_map: torch.Tensor | None) -> None:
        super().__init__()
        self.experts = experts
        if expert_map is not None:
            # vLLM routes a padding token to expert -1, or one past the last. Both read this entry.
            expert_map = functional.pad(expert_map, (0, 1), value=-1)
            expert_map = expert_map.to(experts.up_proj.codes.device, torch.int32)
        self.register_buffer("local_index", expert_map, persistent=False)

    def local(self, index: torch.Tensor) -> torch.Tensor:
        return index if self.local_index is None else self.local_index[index]

    def forward(self, x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return self.experts(x, self.local(index), weights)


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
