"""What a call of a public GEMM asks for. These records carry it down to the launch, unchecked.

A new option is a field of `Options`. The functions in between pass it on without naming it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hybrid_fp4.core.epilogue import Activation
from hybrid_fp4.core.tensor import NVFP4Tensor

Activations = NVFP4Tensor | torch.Tensor
Biases = Sequence[torch.Tensor | None]


class Options(NamedTuple):
    """The arguments other than tensors."""

    activation: Activation | None = None
    out_dtype: torch.dtype | None = None
    allow_fp8: bool = False
    backend: str = "auto"


class Call(NamedTuple):
    """A GEMM with one output. `b2` makes it a dual GEMM, and `offsets` a grouped one."""

    options: Options
    a: Activations
    b: NVFP4Tensor
    out: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    b2: NVFP4Tensor | None = None
    bias2: torch.Tensor | None = None


class ListCall(NamedTuple):
    """A grouped GEMM that is given as lists, with one item for each group."""

    options: Options
    a: Sequence[Activations]
    b: Sequence[NVFP4Tensor]
    out: Sequence[torch.Tensor] | None = None
    bias: Biases | None = None


class MoeCall(NamedTuple):
    """A whole MoE layer, which `nn.Experts` has checked."""

    options: Options
    """`out_dtype` is the type of the experts' outputs and of their weighted sum."""
    x: torch.Tensor
    """[tokens, hidden]."""
    picks: torch.Tensor
    """The experts that each token picks: [tokens, top_k], like `weights`."""
    weights: torch.Tensor
    b: NVFP4Tensor
    """The gate's weights, or those of the up projection if there is no gate."""
    b2: NVFP4Tensor | None
    down: NVFP4Tensor
    bias: torch.Tensor | None = None
    bias2: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None
    input_scale2: torch.Tensor | None = None
    """With `quantizes`, `x` gets the largest value in these two, or else dynamic scales."""
    down_input_scale: torch.Tensor | None = None
    quantizes: bool = False
    """Whether both GEMMs take NVFP4 activations."""
    weights_on_input: bool = False

    @property
    def input_scales(self) -> list[torch.Tensor]:
        return [scale for scale in (self.input_scale, self.input_scale2) if scale is not None]

    @property
    def down_input_scales(self) -> list[torch.Tensor]:
        return [] if self.down_input_scale is None else [self.down_input_scale]
