"""The reference for taking tokens to their experts and back. It needs no host synchronization.

A pick is one token's choice of one expert. Each pick gets a row, and the rows are sorted by expert.
A pick's place is the index of its row. A pick whose index names no expert gets a row past the last
expert's end, and the place -1.
"""

import torch

Spread = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""The rows, each expert's end, and each pick's place among the rows."""


def spread(x: torch.Tensor, index: torch.Tensor, experts: int) -> Spread:
    """Copies each token of `x` [tokens, width] once for each pick in `index` [tokens, picks]."""
    rows, ends, places = empty_spread(x, index, experts)
    keys, order = (index.flatten().clamp(-1, experts) % (experts + 1)).sort(stable=True)
    count = torch.arange(max(len(order), experts), dtype=torch.int32, device=x.device)
    torch.index_select(x, 0, order // max(index.shape[1], 1), out=rows)
    torch.searchsorted(keys, count[:experts].to(keys.dtype), right=True, out_int32=True, out=ends)
    places.view(-1)[order] = torch.where(keys < experts, count[: len(order)], -1)
    return rows, ends, places


def combine(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """For each token, the weighted sum of its picks' rows, formed in fp32."""
    terms = rows[places] * weights.float().unsqueeze(-1)
    total = terms.masked_fill_((places < 0).unsqueeze(-1), 0).sum(1)
    return empty_combination(rows, places, weights).copy_(total)


def empty_spread(x: torch.Tensor, index: torch.Tensor, experts: int) -> Spread:
    return (
        x.new_empty(index.numel(), x.shape[1]),
        x.new_empty(experts, dtype=torch.int32),
        x.new_empty(index.shape, dtype=torch.int32),
    )


def empty_combination(
    rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    return rows.new_empty(places.shape[0], rows.shape[1])
