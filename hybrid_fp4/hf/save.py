"""`save_pretrained` for a transformers model that has NVFP4 layers.

transformers has no hook that runs before it writes the config, and `quantize_model` may be given a
part of a model and cannot reach the whole. So the method is wrapped on the base class. The
quantization config is computed at each save, from the tensors that are saved.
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

from hybrid_fp4.checkpoint import files, write_config
from hybrid_fp4.checkpoint.names import layer_of
from hybrid_fp4.checkpoint.quant_config import MODELOPT, SIDE_FILE, holds_nvfp4
from hybrid_fp4.checkpoint.write_config import W4A16, Algorithms
from hybrid_fp4.hf import experts, extra_tensors, other_formats, private, renaming, tied_weights
from hybrid_fp4.hf.extra_tensors import ExtraTensors
from hybrid_fp4.hf.model_methods import wrap, wrap_methods
from hybrid_fp4.nn.projection import FLOATS
from hybrid_fp4.nn.state_dict.modelopt import GLOBAL_SCALE, INPUT_SCALE
from hybrid_fp4.replace.layers import is_float_layer, nvfp4_layers

State = dict[str, torch.Tensor]


@functools.cache
def wrap_save_pretrained() -> None:
    wrap_methods()
    wrap(PreTrainedModel, "save_pretrained", _save_pretrained)


def _save_pretrained(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    # With an adapter loaded, transformers saves only the adapter, and no config.
    if private.has_adapter(model):
        return original(model, *args, **kwargs)
    call = inspect.signature(original).bind(model, *args, **kwargs)
    call.apply_defaults()
    folder = Path(call.arguments["save_directory"])
    if nvfp4_layers(model) or _has_a_stale_config(model):
        return _save(original, call, folder)
    result = original(model, *args, **kwargs)
    if model.should_save_on_this_rank(call.arguments["is_main_process"]):
        _remove_our_side_file(folder)
    return result


class WrapsOnUnpickling:
    """An attribute that wraps `save_pretrained` in whichever process unpickles its model."""

    def __init__(self) -> None:
        wrap_save_pretrained()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def prepare(root: torch.nn.Module) -> None:
    """Call this once `root` has NVFP4 layers. It may be a model, hold one, or be a part of one."""
    wrap_save_pretrained()
    is_from_hf = any(type(part).__module__.startswith("transformers.") for part in root.modules())
    for module in root.modules():
        if isinstance(module, PreTrainedModel) or (module is root and is_from_hf):
            vars(module)["_nvfp4_saving"] = WrapsOnUnpickling()


def update_config(model: Any, root: torch.nn.Module) -> None:
    """Updates the `quantization_config` in memory, for code that reads it there.

    Other models may share the config, so the modules of `root` first get a copy.
    """
    _own_config(model, root.modules())
    vars(model).pop("hf_quantizer", None)
    algorithms = write_config.algorithms_in(_scale_keys(model), _layer_names(model))
    _set_quantization_config(model, algorithms, renames=True)


def _scale_keys(model: torch.nn.Module) -> Iterator[str]:
    """Yields the keys of the state's global and input scales, without building the state."""
    for name, layer in nvfp4_layers(model).items():
        for projection, starts in layer.matrix_prefixes(f"{name}.").items():
            parts = [GLOBAL_SCALE] + [INPUT_SCALE] * (projection.input_scale is not None)
            yield from (start + part for start in starts for part in parts)


def _save(original: Callable[..., Any], call: inspect.BoundArguments, folder: Path) -> Any:
    arguments = call.arguments
    model, renames = arguments["self"], arguments["save_original_format"]
    extras: ExtraTensors | None = getattr(model, extra_tensors.ATTRIBUTE, None)
    if extras and extras.left_out and folder.resolve() == extras.folder:
        raise ValueError(
            f"{type(model).__name__} left out {extras.left_out[0]} and more of {folder}, which "
            "saving over it would destroy. Save to another folder."
        )
    state = _state_to_save(model, arguments["state_dict"])
    algorithms = write_config.algorithms_in(state, _layer_names(model))
    for name, module in model.named_modules(remove_duplicate=False):
        experts.fuse_state(state, name, module)

    # What follows changes a shallow copy, so a save leaves the model as it was.
    saved = copy.copy(model)
    _own_config(saved, [saved])
    vars(saved).pop("hf_quantizer", None)
    quantized = [name for name, algorithm in algorithms.items() if algorithm]
    renaming.keep_mixtral_names(saved)
    renaming.keep_scales_with_codes(saved, quantized)
    dynamic = _set_quantization_config(saved, algorithms, renames)
    if extras and extras.tensors:
        # transformers would rename the extra tensors too, so only the model's are renamed, here.
        state = _extra_state(saved, extras, dynamic) | private.as_saved(saved, state, renames)
        arguments["save_original_format"] = False
    if extras and extras.use_mtp:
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
        other_formats.refuse_unsavable(name, module, "Dequantize it before saving.")
    state = dict(model.state_dict() if given is None else given)
    dtype = model.dtype if model.dtype in FLOATS else torch.bfloat16
    for name, module in model.named_modules(remove_duplicate=False):
        other_formats.dequantize_in_state(state, name, module, dtype)
    # A layer with several names must be saved under each, and safetensors refuses shared memory.
    first_names = {name for name, _ in model.named_modules()}
    repeats = tuple(f"{name}." for name in nvfp4_layers(model) if name not in first_names)
    return {
        key: value.clone() if key.startswith(repeats) else value for key, value in state.items()
    }


def _layer_names(model: Any) -> dict[str, None]:
    """Returns the names of all layers, quantized or not, as an ordered set."""
    ours, modules = nvfp4_layers(model), model.named_modules(remove_duplicate=False)
    return {
        name: None for name, module in modules if name in ours or (name and is_float_layer(module))
    }


def _set_quantization_config(model: Any, algorithms: Algorithms, renames: bool) -> list[str]:
    """Sets it on `model.config`, and returns the saved names of the layers with dynamic scales."""
    for config in _configs_in(model.config):
        vars(config).pop("quantization_config", None)
    if not (quantized := {name for name, algorithm in algorithms.items() if algorithm}):
        return []
    tied_weights.untie(model, quantized)
    names = renaming.stored_names(model, algorithms) if renames else list(algorithms)
    stored = dict(zip(algorithms, names, strict=True))
    dynamic = [
        stored[name]
        for name, layer in nvfp4_layers(model).items()
        if algorithms[name] == W4A16
        and (layer.activations == "fp4" or getattr(layer, "may_run_w4a4", False))
    ]
    listed = {stored[name]: algorithm for name, algorithm in algorithms.items()}
    more_settings = {}
    if extras := getattr(model, extra_tensors.ATTRIBUTE, None):
        drafts = extras.renumbered(model, extras.algorithms)
        listed |= {name: algorithm for name, algorithm in drafts.items() if name not in listed}
        listed |= dict.fromkeys(extras.ignore_patterns(drafts, listed))
        more_settings = copy.deepcopy(extras.settings)
    model.config.quantization_config = (
        write_config.modelopt_settings(listed, dynamic) | more_settings
    )
    return dynamic


def _extra_state(model: Any, extras: ExtraTensors, dynamic: list[str]) -> State:
    """Leaves out the unused input scale of a dynamic layer, which a later load would then use."""
    layers, tensors, seen = set(dynamic), {}, set()
    for key, tensor in extras.renumbered(model, extras.tensors).items():
        if key.endswith(INPUT_SCALE):
            matrix = key.removesuffix(INPUT_SCALE)[:-1]
            if layer_of(matrix, layers) in layers:
                continue
        tensors[key] = tensor.clone() if id(tensor) in seen else tensor
        seen.add(id(tensor))
    return tensors


def _has_a_stale_config(model: Any) -> bool:
    """Whether an unquantized model was built from the config of an NVFP4 model."""
    settings = getattr(model.config, "quantization_config", None)
    if not isinstance(settings, dict) or settings.get("quant_method") != MODELOPT:
        return False
    if getattr(model, "hf_quantizer", None) is not None or not holds_nvfp4(settings):
        return False
    return not any("weight_scale" in key or "quantizer" in key for key in model.state_dict())


def _own_config(model: Any, holders: Iterable[torch.nn.Module]) -> None:
    """Gives a copy of the model's config to each of `holders` that refers to it or to a part."""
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
    """Every NVFP4 save has one, so that a push also replaces an older one on the hub."""
    settings = getattr(model.config, "quantization_config", None)
    if settings is None:
        (folder / SIDE_FILE).unlink(missing_ok=True)
        return
    folder.mkdir(parents=True, exist_ok=True)
    content = write_config.side_file_content(settings)
    (folder / SIDE_FILE).write_text(json.dumps(content, indent=2) + "\n")
    private.include_in_push(model, folder / SIDE_FILE)


def _remove_our_side_file(folder: Path) -> None:
    """After another model was saved over ours, engines would still take the folder for NVFP4."""
    path = folder / SIDE_FILE
    if path.is_file() and json.dumps(write_config.PRODUCER["name"]).encode() in path.read_bytes():
        path.unlink()
