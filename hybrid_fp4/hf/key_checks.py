"""Checks that a checkpoint has every tensor of a model, and none that would wrongly go unused."""

import re
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from hybrid_fp4.checkpoint.names import DECODER_LAYERS, OTHER_MODALITY
from hybrid_fp4.core.errors import UnsupportedError, first_few
from hybrid_fp4.hf import private, tied_weights

CARRIED_OVER = "nvfp4_unused_tensors"
"""Our key in config.json, for tensors that the unquantized model did not use either."""

_DRAFT = r"(^|\.)mtp[._]"
# Tensors that the model can do without.
# The cache, attention and the inputs of unquantized layers stay in 16 bits, and need no scales.
# Rotary frequencies are computed, and draft layers serve only speculative decoding.
_NEEDLESS = (
    r"\.([qkv]_(scale|zero_point)|[kv]_bias|prob_scale)$",
    r"\.(in|out)put_(global_)?scale$",
    r"\.(rotary_emb\.inv_freq|position_ids)$",
    _DRAFT,
)
_DRAFT_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")
_DRAFT_INPUTS = re.compile(r"\.layers\.\d+\.(eh_proj|enorm|hnorm)\.")


def refuse_missing(model: Any, present: Collection[str], quantized: Collection[str]) -> None:
    """transformers would fill a missing tensor with random numbers."""
    ties = tied_weights.remaining(model, quantized)
    sources = {ties.get(name, name) for name in present}
    optional = private.optional_key_patterns(model)
    for name in model.state_dict():
        is_optional = any(re.search(pattern, name) for pattern in optional)
        if ties.get(name, name) not in sources and not is_optional:
            raise ValueError(f"the checkpoint lacks {name}")


def unexplained(model: Any, keys: Sequence[str]) -> list[str]:
    """Of keys that the model does not use, returns those that it may need after all."""
    config = model.config.get_text_config()
    patterns = [*_NEEDLESS, *private.ignored_key_patterns(model)]
    if layers := getattr(config, "num_hidden_layers", None):
        drafts = max(getattr(config, name, None) or 0 for name in _DRAFT_LAYER_COUNTS)
        # An extra layer is a draft only if the config or a draft's own tensors say so.
        drafts = drafts or int(any(map(_DRAFT_INPUTS.search, keys)))
        patterns += [rf"{DECODER_LAYERS}{layers + index}\." for index in range(drafts)]
    needless = re.compile("|".join(patterns))
    carried_over = set(getattr(model.config, CARRIED_OVER, None) or ())
    return [key for key in keys if not needless.search(key) and key not in carried_over]


def refuse_unused(model: Any, keys: Sequence[str], user_chose_class: bool) -> list[str]:
    """Raises unless the model can do without these keys.

    A class that the user chose may lack the checkpoint's tower or head. Their keys are returned.
    """
    left = unexplained(model, keys)
    left_out = [key for key in keys if user_chose_class and _is_left_out(model, key)]
    if noted := sorted(set(left) & set(left_out)):
        message = f"{type(model).__name__} leaves out the checkpoint's {first_few(noted, 3)}"
        warnings.warn(message, stacklevel=2)
    if left := sorted(set(left) - set(left_out)):
        raise UnsupportedError(
            f"hybrid_fp4 cannot apply the checkpoint's {first_few(left, 3)}, "
            "and leaving that out would make the model wrong"
        )
    return left_out


def _is_left_out(model: Any, key: str) -> bool:
    if "lm_head." in key and not re.search(_DRAFT, key):
        return model.get_output_embeddings() is None
    return not model.config.sub_configs and bool(OTHER_MODALITY.search(key))
