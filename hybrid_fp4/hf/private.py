"""The private members of transformers that the library uses.

A release of transformers that moves one of them then breaks only this file. Its internal modules
are imported on demand, since `quantize_model` also runs without transformers.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

RESIZE_HEAD_METHOD = "_get_resized_lm_head"
LOAD_STATE_FUNCTION = "convert_and_load_state_dict_in_model"


def optional_key_patterns(model: Any) -> Collection[str]:
    """Regular expressions for the model's tensors that a checkpoint may lack."""
    return model._keys_to_ignore_on_load_missing or ()


def ignored_key_patterns(model: Any) -> Collection[str]:
    """Regular expressions for a checkpoint's tensors that the model may leave unused."""
    return model._keys_to_ignore_on_load_unexpected or ()


def swap_ignored_key_patterns(model: Any, patterns: Any) -> Any:
    old = model._keys_to_ignore_on_load_unexpected
    model._keys_to_ignore_on_load_unexpected = patterns
    return old


def set_ties(model: Any, ties: Mapping[str, str]) -> None:
    """Overrides the ties that the model's class declares, which `tie_weights` starts from."""
    model._tied_weights_keys = dict(ties)


def empty_model(model_class: Any, config: Any, dtype: torch.dtype, **options: Any) -> Any:
    """Builds a model on the meta device, as `from_pretrained` does before it loads."""
    from transformers.initialization import meta_device_safe_creation_ops

    with torch.device("meta"), meta_device_safe_creation_ops():
        return model_class._from_config(config, dtype=dtype, **options)


def initialize_again(model: Any) -> None:
    """Runs the model's initializers, which also compute the buffers that no file holds."""
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()


def fp32_globs(model: Any, dtype: torch.dtype) -> Collection[str]:
    """Patterns for the tensors that stay in fp32 when the model is loaded in `dtype`."""
    return model._get_dtype_plan(dtype)


def fp32_module_names(module: torch.nn.Module) -> list[str]:
    """The submodules that this module asks to keep in fp32. diffusers has the same lists."""
    names: list[str] = []
    for key in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
        # Plain `getattr` would also answer for a peft wrapper, with its inner model's list.
        listed = vars(module).get(key) or getattr(type(module), key, None) or ()
        names += [listed] if isinstance(listed, str) else listed
    return names


def apply_gate(experts: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
    return experts._apply_gate(gate_and_up)


def mark_unquantized(config: Any) -> None:
    vars(config).pop("_is_quantized", None)


def has_adapter(model: Any) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def forget_adapter(model: Any) -> None:
    """`add_adapter` marks the model before it tries, and leaves the mark if it fails."""
    vars(model).pop("_hf_peft_config_loaded", None)


def include_in_push(model: Any, path: Path) -> None:
    """`push_to_hub=True` uploads only what the save wrote, so `path` is made to seem new."""
    timestamps = model._get_files_timestamps(path.parent)
    del timestamps[path.name]
    model._get_files_timestamps = lambda _: timestamps


# A rule maps a checkpoint's keys to the model's. A renaming changes only the key, and a converter
# also splits, joins or permutes tensors.


def renaming_rule(source: str, target: str) -> Any:
    from transformers.core_model_loading import WeightRenaming

    return WeightRenaming(source, target)


def loading_rules(model: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model)


def renamings_of(load_config: Any) -> list[Any]:
    """Copies of the renamings of a load, since a rule remembers that it has matched."""
    from transformers.core_model_loading import WeightRenaming

    rules = load_config.weight_mapping or ()
    return [copy.deepcopy(rule) for rule in rules if isinstance(rule, WeightRenaming)]


def load_converted(
    model: Any, state: dict[str, torch.Tensor], more_rules: list[Any], device: torch.device
) -> None:
    """Loads some of a checkpoint's tensors into a model, each in the type that it has there."""
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig
    from transformers.utils import logging

    rules = [*loading_rules(model), *more_rules]
    options = LoadStateDictConfig(device_map={"": device}, weight_mapping=rules)
    # transformers would draw a progress bar for each call.
    old_hook = logging.set_tqdm_hook(lambda _, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
    try:
        outcome, _ = convert_and_load_state_dict_in_model(model, state, options)
    finally:
        logging.set_tqdm_hook(old_hook)
    for name in (*outcome.conversion_errors, *(name for name, *_ in outcome.mismatched_keys)):
        raise ValueError(f"the checkpoint's tensors for {name} do not fit its config")


def saving_rules(model: Any) -> list[Any]:
    """The rules that `save_pretrained` undoes: those that loading used, or else the usual ones."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return list(used)
    usual = get_model_conversion_mapping(model, add_legacy=False)
    return [rule for rule in usual if not isinstance(rule, PrefixChange)]


def set_saving_rules(model: Any, rules: list[Any]) -> None:
    model._weight_conversions = rules


def forget_loading_rules(model: Any) -> None:
    """A save then undoes the usual rules, and not only those that the quantized load used."""
    vars(model).pop("_weight_conversions", None)


def renamed(key: str, renamings: Sequence[Any], prefix: str | None = None, keys: Any = None) -> str:
    """Applies the renamings. Then it adds or removes `prefix`, if that gives a key of `keys`."""
    from transformers.core_model_loading import rename_source_key

    return rename_source_key(key, list(renamings), [], prefix, keys)[0]


def as_saved(model: Any, state: dict[str, Any], renames: bool) -> dict[str, torch.Tensor]:
    """Does to a state what `save_pretrained` does before it writes the files."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    unwanted = model._keys_to_ignore_on_save or ()
    state = {key: tensor for key, tensor in state.items() if key not in unwanted}
    state = remove_tied_weights_from_state_dict(state, model)
    state = revert_weight_conversion(model, state) if renames else state
    return {key: tensor.contiguous() for key, tensor in state.items()}
