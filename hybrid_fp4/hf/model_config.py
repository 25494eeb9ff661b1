"""Turns a checkpoint's config.json into a transformers config, and picks the model's class."""

import importlib.util
import inspect
from collections.abc import Collection, Iterator, Mapping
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
_OPTIONAL_PARTS = {"add_pooling_layer": "pooler.", "use_mask_token": "mask_token"}
_BASE = transformers.MODEL_MAPPING
_CAUSAL = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
_IMAGE_TEXT = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def build(settings: Mapping[str, Any]) -> Any:
    """Drops every key that could name code to run."""
    kind: Any = settings.get("model_type")
    known = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING
    config_class: Any = transformers.CONFIG_MAPPING[kind] if known else None
    names = settings.get("architectures")
    if named := _named_class(names, config_class):
        # A part of a model, such as a vision tower, may have a config that no table lists.
        if not known and getattr(named.config_class, "model_type", None) == kind:
            config_class = named.config_class
    elif known and not (config_class in _CAUSAL or config_class in _IMAGE_TEXT):
        raise _unknown(f"architectures, {names!r}, names no {kind} model")
    if config_class is None:
        raise _unknown(f"model_type, {kind!r}, is no model")
    cleaned = _cleaned(settings)
    try:
        return config_class.from_dict(cleaned)
    except Exception as error:  # transformers' validators raise types of their own.
        raise ValueError(f"transformers refuses the checkpoint's config.json: {error}") from error


def generation_config(folder: Path) -> Any:
    path = folder / "generation_config.json"
    return transformers.GenerationConfig.from_dict(read_json(path)) if path.exists() else None


def model_class(config: Any, keys: Collection[str]) -> tuple[Any, Any]:
    """Returns the class that the config names, and the config for it.

    The tensors decide among a family's language models, since exporters often keep the name after
    they have dropped a tower. They also decide if the name is that of the checkpoint's own code.
    """
    kind = type(config)
    named = _named_class(config.architectures, kind)
    generative = [table[kind] for table in (_CAUSAL, _IMAGE_TEXT) if kind in table]
    if named and named not in generative:
        has_head = any("lm_head." in key for key in keys if key.count(".") < 3)
        if not (generative and has_head and kind in _BASE and named is _BASE[kind]):
            return named, config
    if kind in _IMAGE_TEXT and (kind not in _CAUSAL or any(map(OTHER_MODALITY.search, keys))):
        return _IMAGE_TEXT[kind], config
    causal: Any = _CAUSAL[kind]
    is_text_only = causal.config_class is config.sub_configs.get("text_config")
    return causal, config.get_text_config() if is_text_only else config


def constructor_options(model_class: Any, keys: Collection[str]) -> dict[str, bool]:
    """BERT and ViT have optional parts that no config records, so the tensors must show them."""
    parameters = inspect.signature(model_class.__init__).parameters
    return {
        option: any(part in key for key in keys)
        for option, part in _OPTIONAL_PARTS.items()
        if option in parameters
    }


def _named_class(names: Any, config_class: Any) -> Any:
    """Looks only in transformers. A part such as WhisperEncoder is found in its family's module."""
    if not isinstance(names, list) or not names or not isinstance(names[0], str):
        return None
    found = getattr(transformers, names[0], None)
    if found is None and config_class is not None:
        module = config_class.__module__.replace(".configuration_", ".modeling_")
        if importlib.util.find_spec(module):
            found = getattr(importlib.import_module(module), names[0], None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        return None
    # Some exporters leave the name of another family, from which theirs was derived.
    family = getattr(config_class, "__module__", "").rpartition(".")[0]
    takes = found.config_class
    is_kin = found.__module__.startswith(family) or (takes and issubclass(config_class, takes))
    return found if is_kin else None


def _unknown(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"the checkpoint's {what} of transformers {transformers.__version__}, and a checkpoint's "
        "own code is never run"
    )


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
    # A classifier's labels are data, and may begin with an underscore.
    if isinstance(value, dict) and key != "label2id":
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
