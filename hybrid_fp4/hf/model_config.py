"""Turns a checkpoint's config.json into a transformers config, and picks the model's class."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.activations import ACT2CLS

from hybrid_fp4.checkpoint.files import read_json
from hybrid_fp4.checkpoint.names import OTHER_MODALITY
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.formats import FLOAT_DTYPES

# The last three can name code, which transformers would fetch and run.
_DROPPED = ("quantization_config", "auto_map", "attn_implementation", "experts_implementation")
_BASE = transformers.MODEL_MAPPING
_CAUSAL = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
_IMAGE_TEXT = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def build(settings: Mapping[str, Any]) -> Any:
    """Drops every key that could name code to run."""
    kind: Any = settings.get("model_type")
    known = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING
    config_class: Any = transformers.CONFIG_MAPPING[kind] if known else None
    if not known or not (config_class in _CAUSAL or config_class in _IMAGE_TEXT):
        raise UnsupportedError(
            f"the checkpoint's model_type, {kind!r}, is no causal language or image-text model of "
            f"transformers {transformers.__version__}, and a checkpoint's own code is never run"
        )
    cleaned = _cleaned(settings)
    try:
        return config_class.from_dict(cleaned)
    except Exception as error:  # transformers' validators raise types of their own.
        raise ValueError(f"transformers refuses the checkpoint's config.json: {error}") from error


def generation_config(folder: Path) -> Any:
    path = folder / "generation_config.json"
    return transformers.GenerationConfig.from_dict(read_json(path)) if path.exists() else None


def model_class(config: Any, keys: Iterable[str]) -> tuple[Any, Any]:
    """Returns the class and its config. An image-text model with no tower opens as a text model."""
    kind = type(config)
    if kind in _BASE and not getattr(config.get_text_config(), "tie_word_embeddings", False):
        # A model that was saved without its head opens as the base class, unless the head is tied.
        base: Any = _BASE[kind]
        is_named = config.architectures == [getattr(base, "__name__", None)]
        if is_named and not any("head." in key for key in keys if key.count(".") < 3):
            return base, config
    if kind in _IMAGE_TEXT and (kind not in _CAUSAL or any(map(OTHER_MODALITY.search, keys))):
        return _IMAGE_TEXT[kind], config
    causal: Any = _CAUSAL[kind]
    is_text_only = causal.config_class is config.sub_configs.get("text_config")
    return causal, config.get_text_config() if is_text_only else config


def keys_that_hold(settings: Mapping[str, Any], values: tuple[object, ...]) -> Iterator[str]:
    """Yields the dotted path of each setting that has one of these values."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in keys_that_hold(value, values))
        elif isinstance(value, str) and value in values:
            yield key


def _cleaned(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _cleaned_value(key, value)
        for key, value in settings.items()
        # The settings for transformers.js have a dtype of their own kind, such as "q4".
        if not key.startswith("_") and key not in (*_DROPPED, "transformers.js_config")
    }


def _cleaned_value(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return _cleaned(value)
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if key in ("dtype", "torch_dtype"):
        names = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES.values()}
        choices = {**names, **FLOAT_DTYPES, "auto": None}
        if word.removeprefix("torch.") not in choices:
            raise ValueError(
                f"the checkpoint's {key} must be {', '.join(names)} or auto, got {value!r}"
            )
        return choices[word.removeprefix("torch.")]
    return word if "act" in key and word in ACT2CLS else value
