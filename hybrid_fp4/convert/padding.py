"""Keeps the padding of a batch out of calibration.

A batch of text is split into its samples, each without its padding. That is exact whatever a model
does with its tokens. A batch that also holds images or sound cannot be split, since its tensors
follow no common rule. For such a batch, each layer is told which of its input rows are padding.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hybrid_fp4.checkpoint.names import OTHER_MODALITY

Inputs = Mapping[str, Any]
"""The arguments of a call, by name."""
Masks = dict[str, torch.Tensor]
"""For each side of the model, a mask [batch, tokens] that is True for a real token."""

# The sides of a model, each named by the prefix of its arguments. The context is what
# cross-attention reads.
_MAIN, _DECODER, _CONTEXT = "", "decoder_", "encoder_"
_MASK_NAMES = {
    "attention_mask": _MAIN,
    "decoder_attention_mask": _DECODER,
    "encoder_attention_mask": _CONTEXT,
    "encoder_hidden_states_mask": _CONTEXT,
}
_NO_LABEL = -100
_CROSS_KEYS_OR_VALUES = re.compile(
    r"(encoder_attn|EncDecAttention|cross_?att\w+|attn2)\.(\w+\.)?(to_)?(k|v|key|value)(_proj)?$"
    r"|\.add_[kv]_proj$"
)


def masks_in(model: torch.nn.Module, inputs: Inputs) -> Masks:
    """Returns the masks of a call, or none if nothing is padded."""
    given = [name for name in _MASK_NAMES if inputs.get(name) is not None]
    found = {_MASK_NAMES[name]: _real_tokens(inputs[name]) for name in given}
    labels = inputs.get("labels")
    if _has_decoder(model) and _DECODER not in found and getattr(labels, "ndim", 0) == 2:
        # Collators for translation mark the decoder's padding only by -100 at the end of a row.
        found[_DECODER] = (inputs["labels"] != _NO_LABEL).flip(1).cumsum(1).flip(1) > 0
    masks = {side: mask for side, mask in found.items() if mask is not None}
    return {} if all(mask.all() for mask in masks.values()) else masks


def _real_tokens(mask: Any) -> torch.Tensor | None:
    if not isinstance(mask, torch.Tensor) or not mask.numel():
        return None
    # A mask that is added to the scores is zero at real tokens. Any other is zero at padding.
    is_added = mask.is_floating_point() and bool(mask.max() <= 0)
    real = mask == 0 if is_added else mask != 0
    if mask.ndim == 4:  # [batch, heads, queries, keys]: no query attends to padding.
        return real.flatten(1, 2).any(1)
    return real if mask.ndim == 2 else None


def can_split(model: torch.nn.Module, inputs: Inputs, masks: Masks) -> bool:
    """Whether `split` can handle every input. Only transformers' models surely take any length."""
    if getattr(model, "main_input_name", None) not in ("input_ids", "input_values"):
        return False
    batch = len(next(iter(masks.values())))
    for name, value in inputs.items():
        if not isinstance(value, torch.Tensor):
            fits = value is None or isinstance(value, (int, float, str))
        elif name == "labels" and value.ndim == 1:
            fits = len(value) == batch
        elif (mask := masks.get(_side_of(model, name))) is not None:
            fits = value.shape[:2] == mask.shape and (name not in _MASK_NAMES or value.ndim == 2)
        else:
            is_per_token = name.endswith(("_ids", "_embeds", "labels", "hidden_states"))
            fits = is_per_token and value.ndim > 1 and len(value) == batch
        if not fits:
            return False
    return True


def split(model: torch.nn.Module, inputs: Inputs, masks: Masks) -> Iterator[dict[str, Any]]:
    """Yields each sample that has real tokens, as a batch of one with no padding."""
    for row in range(len(next(iter(masks.values())))):
        if not all(mask[row].any() for mask in masks.values()):
            continue
        sample = dict(inputs)
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor):
                sample[name] = value[row : row + 1]
                mask = masks.get(_side_of(model, name))
                if mask is not None and value.ndim > 1:
                    sample[name] = sample[name][:, mask[row].to(value.device)]
        yield sample


def mask_for_layer(model: torch.nn.Module, name: str, masks: Masks) -> torch.Tensor | None:
    """Returns the mask of the tokens that the layer `name` reads."""
    if OTHER_MODALITY.search(name):
        return None
    if _CROSS_KEYS_OR_VALUES.search(name):
        return masks.get(_CONTEXT, masks.get(_MAIN))
    if (_has_decoder(model) or _DECODER in masks) and "encoder" not in name.split("."):
        return masks.get(_DECODER)
    # In a diffusion model only the text is padded, and the shape shows which layers read it.
    return masks.get(_MAIN, masks.get(_CONTEXT))


def real_rows(x: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Returns which rows of `x`, flattened to [rows, K], are real. All are if the mask does not
    fit."""
    leading = x.shape[:-1]
    if mask is not None and leading[:2] == mask.shape:
        inner = leading[2:].numel()
        return mask.flatten().repeat_interleave(inner).to(x.device)
    if mask is not None and leading == mask.T.shape:
        return mask.T.flatten().to(x.device)
    if mask is not None and leading == (mask.numel(),):
        return mask.flatten().to(x.device)
    return torch.ones(leading.numel(), dtype=torch.bool, device=x.device)


def _side_of(model: torch.nn.Module, name: str) -> str:
    if name.startswith(_DECODER) or (name == "labels" and _has_decoder(model)):
        return _DECODER
    return _CONTEXT if name.startswith(_CONTEXT) else _MAIN


def _has_decoder(model: torch.nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)
