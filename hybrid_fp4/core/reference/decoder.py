"""The reference for the small steps that a decoder layer has between its GEMMs."""

import torch


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The RMS norm of `x + residual`, and that sum. Both are formed in fp32 and rounded once."""
    total = x.float() + residual
    normed = torch.rms_norm(total, weight.shape, weight.float(), epsilon)
    return normed.to(x.dtype).contiguous(), total.to(x.dtype).contiguous()


def softmax_top_k(
    logits: torch.Tensor, top_k: int, renormalizes: bool, is_padding: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's weights and experts. Of equal logits the lowest expert comes first, and a token
    that is padding picks expert -1."""
    index = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    if renormalizes:
        weights = logits.float().gather(1, index).softmax(1)
    else:
        weights = logits.float().softmax(1).gather(1, index)
    if is_padding is not None:
        weights = weights.masked_fill(is_padding[:, None], 0)
        index = index.masked_fill(is_padding[:, None], -1)
    return weights, index.int().contiguous()
