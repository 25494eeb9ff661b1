"""Removes the ties of quantized layers, such as that of `lm_head` to the embedding."""

from collections.abc import Collection
from typing import Any

from hybrid_fp4.hf import private


def remaining(model: Any, quantized: Collection[str]) -> dict[str, str]:
    """Returns the model's ties, from target to source, that involve none of these modules."""
    return {
        target: source
        for target, source in model.all_tied_weights_keys.items()
        if not any(name.rpartition(".")[0] in quantized for name in (target, source))
    }


def untie(model: Any, quantized: Collection[str]) -> None:
    """Without this, `tie_weights` here or in another engine would overwrite a quantized head."""
    ties = remaining(model, quantized)
    if model.all_tied_weights_keys and not ties:
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
    if ties != model.all_tied_weights_keys:
        private.set_ties(model, ties)
    model.all_tied_weights_keys = ties
