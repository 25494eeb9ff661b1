"""The tensors of one call, and the words in which both launches receive them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.launch_args import call_words, operand
from hybrid_fp4.core.operands import Field, Operands
from hybrid_fp4.ptx_kernels.quantizer import input_scale_words

ROUTER_WEIGHTS = operand(2, Field(0))
"""Its address follows the words of the two halves, and each half's input scales follow it."""


class Routing(NamedTuple):
    """What a launch must know of the router's tensors."""

    has_wide_picks: bool
    weights_format: str
    picks_per_input: int
    """`top_k`, or 1 if each pick has a row of the input to itself."""


class MoeOperands(NamedTuple):
    """In each half, `a` holds floats even in W4A4, and `offsets` is the picks, [tokens, top_k]."""

    gate_up: Operands
    down: Operands
    """Its `a` is the `out` of `gate_up`, which has a row for each pick."""
    router_weights: torch.Tensor
    input_scales: tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]] = (), ()
    """In W4A4, each half quantizes with the largest of its scales, or with dynamic ones."""

    @property
    def routing(self) -> Routing:
        picks, weights = self.gate_up.offsets, self.router_weights
        assert picks is not None
        per_input = weights.numel() // self.gate_up.a.shape[0]
        return Routing(picks.dtype is torch.int64, FLOAT_NAMES[weights.dtype], per_input)

    def words(self) -> list[int]:
        first, second = map(input_scale_words, self.input_scales)
        return [*call_words(0, self[:2]), self.router_weights.data_ptr(), *first, *second]
