"""`save_pretrained` for a transformers model that has NVFP4 layers.

transformers offers no hook that runs before it writes the config, and a converted part of a model
cannot reach the whole. So the method is wrapped for all models, and passes on those with no NVFP4
layer. The config is computed at each save, from the very tensors that are saved.
"""

import copy
import functools
import inspect
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from hybrid_fp4.models import claims, experts, files, foreign, labels, naming, passed_over
from hybrid_fp4.models.labels import W4A16, Algorithms, layers_of
from hybrid_fp4.models.methods import wrap_methods
from hybrid_fp4.models.passed_over import PassedOver
from hybrid_fp4.models.recognition import is_layer
from hybrid_fp4.models.scheme import MODELOPT, SIDE_FILE, holds_nvfp4
from hybrid_fp4.nn.projection import FLOATS
from hybrid_fp4.nn.stored import INPUT_SCALE

State = dict[str, torch.Tensor]


@functools.cache
def wrap_save_pretrained() -> None:
    wrap_methods()
    original = PreTrainedModel.save_pretrained
    signature = inspect.signature(original)

    @functools.wraps(original)
    def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(model, *args, **kwargs)
        call.apply_defaults()
        folder = Path(call.arguments["save_directory"])
        # With an adapter loaded, transformers saves that alone, and no config.
        if getattr(model, "_hf_peft_config_loaded", False):
            return original(model, *args, **kwargs)
        if layers_of(model) or _has_a_false_label(model):
            return _save(original, call, folder)
        result = original(model, *args, **kwargs)
        if model.should_save_on_this_rank(call.arguments["is_main_process"]):
            _remove_our_side_file(folder)
        return result

    PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[assignment]


class WrapsOnUnpickling:
    """A module that holds one saves rightly in another process too."""

    def __init__(self) -> None:
        wrap_save_pretrained()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def prepare(root: torch.nn.Module) -> None:
    """For a module that has just gained NVFP4 layers. It may be a model, hold one, or be a part."""
    wrap_save_pretrained()
    is_theirs = any(type(part).__module__.startswith("transformers.") for part in root.modules())
    for module in root.modules():
        if isinstance(module, PreTrainedModel) or (module is root and is_theirs):
            vars(module)["_nvfp4_saving"] = WrapsOnUnpickling()


def relabel(model: Any, root: torch.nn.Module) -> None:
    """Brings the config in memory up to date, for those who read it there.

    Other models may have been built from the same config, so the modules of `root` get a copy.
    """
    _own_config(model, root.modules())
    vars(model).pop("hf_quantizer", None)
    algorithms = labels.algorithms_in(labels.scale_keys(model), _layer_names(model))
    _write_label(model, algorithms, renames=True)


def _save(original: Callable[..., Any], call: inspect.BoundArguments, folder: Path) -> Any:
    arguments = call.arguments
    model, renames = arguments["self"], arguments["save_original_format"]
    kept: PassedOver | None = getattr(model, passed_over.ATTRIBUTE, None)
    if kept and kept.left_out and folder.resolve() == kept.folder:
        raise ValueError(
            f"{type(model).__name__} left out {kept.left_out[0]} and more of {folder}, which "
            "saving over it would destroy. Save to another folder."
        )
    state = _state_to_save(model, arguments["state_dict"])
    algorithms = labels.algorithms_in(state, _layer_names(model))
    for name, module in model.named_modules(remove_duplicate=False):
        experts.fuse_state(state, name, module)

    # What follows changes a shallow copy, so a save leaves the model as it was.
    saved = copy.copy(model)
    _own_config(saved, [saved])
    vars(saved).pop("hf_quantizer", None)
    quantized = [name for name, algorithm in algorithms.items() if algorithm]
    naming.keep_numbered_projections(saved)
    naming.keep_scales_with_codes(saved, quantized)
    dynamic = _write_label(saved, algorithms, renames)
    if kept and kept.tensors:
        state = _kept_tensors(saved, kept, dynamic) | _as_stored(saved, state, renames)
        arguments["save_original_format"] = False
    if kept and kept.use_mtp:
        saved.generation_config = copy.deepcopy(model.generation_config)
        saved.generation_config.use_mtp = True
    arguments |= {"self": saved, "state_dict": state}

    if not model.should_save_on_this_rank(arguments["is_main_process"]):
        return original(*call.args, **call.kwargs)
    _write_side_file(saved, folder)
    with files.replacing_weights(folder, arguments["variant"]):
        return original(*call.args, **call.kwargs)


def _state_to_save(model: Any, given: State | None) -> State:
    for name, module in model.named_modules():
        foreign.refuse_unsavable(name, module, "Dequantize it before saving.")
    state = dict(model.state_dict() if given is None else given)
    dtype = model.dtype if model.dtype in FLOATS else torch.bfloat16
    for name, module in model.named_modules(remove_duplicate=False):
        foreign.dequantize_in_state(state, name, module, dtype)
    # The loader needs a layer under each of its names, and safetensors refuses shared memory.
    first_names = {name for name, _ in model.named_modules()}
    repeats = tuple(f"{name}." for name in layers_of(model) if name not in first_names)
    return {
        key: value.clone() if key.startswith(repeats) else value for key, value in state.items()
    }


def _layer_names(model: Any) -> dict[str, None]:
    """Those of NVFP4 layers and of all others, in the model's order."""
    ours, modules = layers_of(model), model.named_modules(remove_duplicate=False)
    return {name: None for name, module in modules if name in ours or (name and is_layer(module))}


def _write_label(model: Any, algorithms: Algorithms, renames: bool) -> list[str]:
    """Sets the config's `quantization_config`, and returns the layers with dynamic input scales."""
    for config in _configs_in(model.config):
        vars(config).pop("quantization_config", None)
    if not (quantized := {name for name, algorithm in algorithms.items() if algorithm}):
        return []
    claims.untie(model, quantized)
    names = naming.stored_names(model, algorithms) if renames else list(algorithms)
    stored = dict(zip(algorithms, names, strict=True))
    dynamic = [
        stored[name]
        for name, layer in layers_of(model).items()
        if algorithms[name] == W4A16 and labels.may_run_w4a4(layer)
    ]
    listed = {stored[name]: algorithm for name, algorithm in algorithms.items()}
    more_settings = {}
    if kept := getattr(model, passed_over.ATTRIBUTE, None):
        drafts = kept.renumbered(model, kept.algorithms)
        listed |= {name: algorithm for name, algorithm in drafts.items() if name not in listed}
        listed |= dict.fromkeys(kept.ignore_patterns(drafts, listed))
        more_settings = copy.deepcopy(kept.settings)
    model.config.quantization_config = labels.modelopt_settings(listed, dynamic) | more_settings
    return dynamic


def _kept_tensors(model: Any, kept: PassedOver, dynamic: list[str]) -> State:
    """A layer that now runs W4A4 would take up an old input scale, which it has not been using."""
    layers, tensors, seen = set(dynamic), {}, set()
    for key, tensor in kept.renumbered(model, kept.tensors).items():
        if key.endswith(INPUT_SCALE):
            matrix = key.removesuffix(INPUT_SCALE)[:-1]
            if labels.layer_of(matrix, layers) in layers:
                continue
        tensors[key] = tensor.clone() if id(tensor) in seen else tensor
        seen.add(id(tensor))
    return tensors


def _as_stored(model: Any, state: State, renames: bool) -> State:
    """Does transformers' renaming ahead of it, since that would mangle the kept tensors' names."""
    unwanted = model._keys_to_ignore_on_save or ()
    state = {key: tensor for key, tensor in state.items() if key not in unwanted}
    state = remove_tied_weights_from_state_dict(state, model)
    state = revert_weight_conversion(model, state) if renames else state
    return {key: tensor.contiguous() for key, tensor in state.items()}


def _has_a_false_label(model: Any) -> bool:
    """As has a model of floats that was built from the config of an NVFP4 model."""
    settings = getattr(model.config, "quantization_config", None)
    if not isinstance(settings, dict) or settings.get("quant_method") != MODELOPT:
        return False
    if getattr(model, "hf_quantizer", None) is not None or not holds_nvfp4(settings):
        return False
    return not any("weight_scale" in key or "quantizer" in key for key in model.state_dict())


def _own_config(model: Any, holders: Iterable[torch.nn.Module]) -> None:
    """Each of `holders` that refers to the model's config, or to a part of it, gets a copy."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in holders:
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig) and id(value) in copies:
                vars(module)[name] = copies[id(value)]


def _configs_in(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for value in list(vars(config).values()):
        if isinstance(value, PreTrainedConfig):
            yield from _configs_in(value)


def _write_side_file(model: Any, folder: Path) -> None:
    """It is always written, so that it also replaces an older one in a repository on the hub."""
    settings = getattr(model.config, "quantization_config", None)
    if settings is None:
        (folder / SIDE_FILE).unlink(missing_ok=True)
        return
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SIDE_FILE).write_text(json.dumps(labels.side_file_content(settings), indent=2) + "\n")
    # `push_to_hub=True` uploads only the files that are missing from this list, or newer.
    timestamps = model._get_files_timestamps(folder)
    del timestamps[SIDE_FILE]
    model._get_files_timestamps = lambda _: timestamps


def _remove_our_side_file(folder: Path) -> None:
    """Another model has been saved over ours, and engines would still take it for NVFP4."""
    path = folder / SIDE_FILE
    if path.is_file() and json.dumps(labels.PRODUCER["name"]).encode() in path.read_bytes():
        path.unlink()
