"""What our ops do under `torch.vmap`, whose own fallback takes no lists of tensors."""

from collections.abc import Callable
from typing import Any

import torch


def in_turn(op: Callable[..., Any], info: Any, dimensions: Any, *arguments: Any) -> tuple[Any, Any]:
    """Calls `op` once for each entry of the batch. Returns the results and their batch dimension.

    `dimensions` has the structure of `arguments`, with None for whatever is not batched.
    """
    size = info.batch_size
    # An empty batch still needs one call, for the shapes of its results.
    results = [op(*_entry(arguments, dimensions, index)) for index in range(max(size, 1))]
    if isinstance(results[0], torch.Tensor):
        return torch.stack(results)[:size], 0
    kind = type(results[0])
    stacks = kind(torch.stack(parts)[:size] for parts in zip(*results, strict=True))
    return stacks, kind(0 for _ in stacks)


def _entry(value: Any, dimension: Any, index: int) -> Any:
    if dimension is None:
        return value
    if isinstance(value, (list, tuple)):
        return [_entry(*pair, index) for pair in zip(value, dimension, strict=True)]
    entries = value.movedim(dimension, 0)
    return entries[index] if len(entries) else entries.new_zeros(entries.shape[1:])
