"""Checks that a checkpoint has every tensor of a model, and none that would go unused."""

import re
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from hybrid_fp4.core.errors import UnsupportedError

_DRAFT = r"(^|\.)mtp[._]"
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
DECODER_LAYERS = r"(^|(^|\.)(model|backbone|language_model)\.)layers\."
OTHER_MODALITY = re.compile(r"vision|visual|audio|projector|patch_merge")


def ties_among_plain_tensors(model: Any, quantized: Collection[str]) -> dict[str, str]:
    """The model's ties, from target to source, but for those that involve these modules."""
    return {
        target: source
        for target, source in model.all_tied_weights_keys.items()
        if not any(name.rpartition(".")[0] in quantized for name in (target, source))
    }


def untie(model: Any, quantized: Collection[str]) -> None:
    """Otherwise `tie_weights`, here or in another engine, would drop a quantized head."""
    ties = ties_among_plain_tensors(model, quantized)
    if model.all_tied_weights_keys and not ties:
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
    if ties != model.all_tied_weights_keys:
        # `tie_weights` finds the ties anew from this, which is otherwise that of the class.
        model._tied_weights_keys = dict(ties)
    model.all_tied_weights_keys = ties


def refuse_missing(model: Any, present: Collection[str], quantized: Collection[str]) -> None:
    """transformers would fill such a tensor with random numbers."""
    ties = ties_among_plain_tensors(model, quantized)
    sources = {ties.get(name, name) for name in present}
    optional = model._keys_to_ignore_on_load_missing or ()
    for name in model.state_dict():
        is_optional = any(re.search(pattern, name) for pattern in optional)
        if ties.get(name, name) not in sources and not is_optional:
            raise ValueError(f"the checkpoint lacks {name}")


def refuse_unused(model: Any, keys: Sequence[str], may_be_a_part: bool) -> list[str]:
    """`may_be_a_part` says that the user chose the class, perhaps one with no tower or no head.
    The result is the keys of that tower or head."""
    config = model.config.get_text_config()
    patterns = [*_NEEDLESS, *(model._keys_to_ignore_on_load_unexpected or ())]
    if layers := getattr(config, "num_hidden_layers", None):
        drafts = max(getattr(config, name, None) or 0 for name in _DRAFT_LAYER_COUNTS)
        # With no sign of a draft layer, it is a real one that the config fails to count.
        drafts = drafts or int(any(map(_DRAFT_INPUTS.search, keys)))
        patterns += [rf"{DECODER_LAYERS}{layers + index}\." for index in range(drafts)]
    needless = re.compile("|".join(patterns))
    left = [key for key in keys if not needless.search(key)]
    if may_be_a_part and (foreign := {key for key in left if _is_foreign(model, key)}):
        message = f"{type(model).__name__} leaves out the checkpoint's {_listed(sorted(foreign))}"
        warnings.warn(message, stacklevel=2)
        left = [key for key in left if key not in foreign]
    if left:
        raise UnsupportedError(
            f"hybrid_fp4 cannot apply the checkpoint's {_listed(left)}, "
            "and leaving that out would make the model wrong"
        )
    return [key for key in keys if may_be_a_part and _is_foreign(model, key)]


def _is_foreign(model: Any, key: str) -> bool:
    if "lm_head." in key and not re.search(_DRAFT, key):
        return model.get_output_embeddings() is None
    return not model.config.sub_configs and bool(OTHER_MODALITY.search(key))


def _listed(keys: Sequence[str]) -> str:
    return ", ".join(keys[:3]) + f" and {len(keys) - 3} more" * (len(keys) > 3)
