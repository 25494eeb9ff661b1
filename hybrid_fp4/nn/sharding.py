"""Tensor and expert parallelism: each rank keeps a part of a layer, bit for bit."""

from typing import Any

import torch
from torch import distributed

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.core.tensor import NVFP4Tensor, take, tensors_of
from hybrid_fp4.nn.collectives import Ranks
from hybrid_fp4.nn.experts import BIASES, PROJECTIONS, Experts
from hybrid_fp4.nn.inputs import as_autocast_asks
from hybrid_fp4.nn.linear import Linear
from hybrid_fp4.nn.mlp import GatedMLP

_STYLES: dict[type, tuple[str | None, ...]] = {
    Linear: ("column", "row"),
    GatedMLP: (None,),
    Experts: (None, "expert"),
}


def shard(
    layer: Linear | GatedMLP | Experts, style: str | None = None, *, group: Any = None
) -> Any:
    """Copy this rank's part of a layer, for tensor or expert parallelism.

    A `GatedMLP` is split by column and then by row. On every rank, its part takes and returns what
    the whole layer does, and so does a part of `Experts`.

    Args:
        layer: A `Linear`, `GatedMLP` or `Experts`.
        style: For a `Linear`, "column" gives a part that returns this rank's output features.
            "row" gives one that takes this rank's input features, and returns the whole result.
            It is None for a `GatedMLP`, and None or "expert" for `Experts`.
        group: A `torch.distributed` process group, or None for the default one.

    Returns:
        A layer of the same kind, whose weights have the same bits.

    Example:
        >>> layer = fp4.nn.Linear(fp4.quantize(torch.randn(32, 64)))
        >>> fp4.nn.shard(layer, "column").out_features  # on two ranks  # doctest: +SKIP
        16
    """
    # A converted model may hold a subclass of `Linear` that computes the same.
    is_linear = isinstance(layer, Linear) and type(layer).forward is Linear.forward
    if (styles := _STYLES.get(Linear if is_linear else type(layer))) is None:
        raise TypeError(
            f"layer must be a hybrid_fp4.nn.Linear, GatedMLP or Experts, got {type(layer)}"
        )
    if style not in styles:
        raise ValueError(
            f"style must be {' or '.join(map(repr, styles))} for {type(layer).__name__}, "
            f"got {style!r}"
        )
    if isinstance(layer, Experts):
        return ParallelExperts(layer, group)
    if isinstance(layer, GatedMLP):
        return GatedMLP(
            shard(layer.gate_proj, "column", group=group),
            shard(layer.up_proj, "column", group=group),
            shard(layer.down_proj, "row", group=group),
            activation=layer.activation,
        )

    options: dict[str, Any] = {
        "input_scale": layer.input_scale,
        "activations": layer.activations,
        "allow_fp8": layer.allow_fp8,
    }
    if style == "row":
        part = take(layer.weight, columns=_own_features(layer.in_features, group))
        return RowParallelLinear(part, layer.bias, group, **options)
    rows = _own_features(layer.out_features, group)
    bias = None if layer.bias is None else layer.bias[rows]
    return ColumnParallelLinear(take(layer.weight, rows), bias, group, **options)


class ColumnParallelLinear(Linear):
    """Holds some output features, and so finds only a part of the input's gradient."""

    def __init__(
        self, weight: NVFP4Tensor, bias: torch.Tensor | None, group: Any, **options: Any
    ) -> None:
        super().__init__(weight, bias, **options)
        self.sum_gradient = Ranks(group).sum_gradient

    def multiply(
        self, x: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        assert self.sum_gradient is not None
        return super().multiply(self.sum_gradient(x), bias, out_dtype)


class RowParallelLinear(Linear):
    """Holds some input features. The ranks' sums are added in fp32, and rounded once."""

    def __init__(
        self, weight: NVFP4Tensor, bias: torch.Tensor | None, group: Any, **options: Any
    ) -> None:
        super().__init__(weight, bias, **options)
        self._adds_bias = distributed.get_rank(group) == 0
        self._ranks = Ranks(group)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        sums = self.multiply(x, self.bias if self._adds_bias else None, torch.float32)
        self._ranks.add_up(sums)
        return sums.to(as_autocast_asks(x).dtype)


class ParallelExperts(Experts):
    """Holds a range of the experts. Every rank sees all tokens, and results are added in fp32.

    The experts keep their numbers, both in `top_k_index` and in the state dict.
    """

    _mix_dtype = torch.float32

    def __init__(self, whole: Experts, group: Any) -> None:
        own = _own_part(whole.num_experts, 1, "experts", group)
        projections = [getattr(whole, name) for name in PROJECTIONS]
        weights: list[Any] = [
            projection and NVFP4Tensor(*(part[own] for part in tensors_of(projection.weight)))
            for projection in projections
        ]
        biases = [getattr(whole, name) for name in BIASES]
        super().__init__(
            *weights,
            activation=whole.activation,
            biases=[None if bias is None else bias[own] for bias in biases],
            # Each rank takes the scale of the whole stack, to quantize as the whole layer does.
            input_scales=[projection and projection.scale_in_use() for projection in projections],
            activations=whole.activations,
            weights_on_input=whole.weights_on_input,
            allow_fp8=whole.allow_fp8,
        )
        self.first_expert = own.start
        self._ranks = Ranks(group)

    def _mix(self, x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        x, weights = self._ranks.sum_gradient(x), self._ranks.sum_gradient(weights)
        # Another rank's expert falls outside this rank's range, and so adds nothing here.
        sums = super()._mix(x, index - self.first_expert, weights)
        self._ranks.add_up(sums)
        return sums.to(x.dtype)

    def _expert_numbers(self) -> range:
        return range(self.first_expert, self.first_expert + self.num_experts)


def _own_features(size: int, group: Any) -> slice:
    """Splits between blocks of 16 where possible, so that a column split can feed a row split."""
    return _own_part(size, 1 if size % BLOCK else BLOCK, "features", group)


def _own_part(size: int, unit: int, noun: str, group: Any) -> slice:
    rank, ranks = distributed.get_rank(group), distributed.get_world_size(group)
    if rank < 0:
        raise ValueError("group must include this process")
    if size // unit < ranks:
        raise ValueError(f"{size} {noun} are too few for {ranks} ranks, in steps of {unit}")
    begin, end = (ceil_div(size // unit * index, ranks) * unit for index in (rank, rank + 1))
    return slice(begin, end)
