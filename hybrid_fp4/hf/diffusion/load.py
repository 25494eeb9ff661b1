"""Opens a diffusers model: builds it with no weights, and fills it one layer at a time."""

import collections
import importlib.util
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hybrid_fp4.checkpoint import files, nvfp4, w4a4
from hybrid_fp4.checkpoint.quant_config import Scheme
from hybrid_fp4.checkpoint.reader import FP4_KINDS, FP8, NVFP4, PLAIN, Checkpoint
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.hf import private
from hybrid_fp4.hf.diffusion import fusing, methods
from hybrid_fp4.nn.projection import FLOATS
from hybrid_fp4.nn.state_dict.modelopt import CODES, INPUT_SCALE
from hybrid_fp4.replace import gated_mlp, install, readable, weight_reads
from hybrid_fp4.replace.layers import is_linear, record_outcome, weight_matrix

CLASS_KEY = "_class_name"
"""The key of config.json by which diffusers names a model's class."""
PIPELINE_FILE = "model_index.json"
INDEX = "diffusion_pytorch_model.safetensors.index.json"
_SINGLE_FILE = "diffusion_pytorch_model.safetensors"


def model_class(config: Mapping[str, Any]) -> Any:
    for package in ("diffusers", "accelerate"):
        if importlib.util.find_spec(package) is None:
            raise ImportError(f"a diffusers model needs {package}: pip install {package}")
    import diffusers

    found = getattr(diffusers, str(config[CLASS_KEY]), None)
    if not (isinstance(found, type) and issubclass(found, diffusers.ModelMixin)):
        raise UnsupportedError(
            f"the checkpoint's {CLASS_KEY}, {config[CLASS_KEY]!r}, is no model of diffusers "
            f"{diffusers.__version__}, and a checkpoint's own code is never run"
        )
    return found


def tensor_files(folder: Path) -> list[str]:
    """An index wins over a single file, as in diffusers."""
    return files.indexed_files(folder, INDEX) or [_SINGLE_FILE]


def load(
    kind: Any,
    config: Mapping[str, Any],
    folder: Path,
    scheme: Scheme,
    device: torch.device,
    dtype: Any,
    activations: str,
    allow_fp8: bool,
) -> Any:
    """With no `dtype`, each tensor keeps its stored type, since the config records none."""
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) and dtype != "auto" else dtype
    if dtype not in (None, "auto", *FLOATS):
        raise TypeError(f"dtype must be one of {', '.join(map(str, FLOATS))}, got {dtype}")
    checkpoint = Checkpoint(files.Shards(folder, tensor_files(folder)), scheme)
    is_cast = dtype in FLOATS
    model = _empty_model(kind, config, dtype if is_cast else _stored_dtype(checkpoint), checkpoint)
    layers = _check(model, checkpoint)
    possible = {name: _can_run_w4a4(checkpoint, name, activations) for name in layers}
    w4a4.refuse_weight_only(activations, any(possible.values()))
    _load_floats(model, checkpoint, device, is_cast)
    reads = weight_reads.find(model)
    for name in layers:
        module, entry = model.get_submodule(name), checkpoint.entries[f"{name}.{CODES}"]
        matrices = checkpoint.read_nvfp4(entry, weight_matrix(module).shape)
        weight, input_scale = nvfp4.join(matrices, stacked=False)
        layer: Any = readable.linear_for(
            module,
            weight,
            name in reads,
            input_scale=input_scale,
            activations=w4a4.choose_activations(activations, possible[name], device),
            allow_fp8=allow_fp8,
        )
        layer.may_run_w4a4 = possible[name]
        install.replace(model, name, layer.to(device))
    gated_mlp.fuse_mlps(model)
    record_outcome(model, _skipped(model, checkpoint))
    methods.prepare(model)
    return model.to(device).requires_grad_(False).eval()


def _stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """A 16-bit model may keep large parts in fp32, so any 16-bit tensor decides."""
    shards, sizes = checkpoint.shards, collections.Counter[str]()
    for entry in checkpoint.entries.values():
        if entry.kind == PLAIN:
            sizes[shards.type_of(entry.key)] += math.prod(shards.shape_of(entry.key))
    name = max(("BF16", "F16"), key=sizes.__getitem__)
    return files.FLOAT_TYPES[name if sizes[name] else "F32"]


def _empty_model(
    kind: Any, config: Mapping[str, Any], dtype: torch.dtype, checkpoint: Checkpoint
) -> Any:
    from accelerate import init_empty_weights

    settings = {key: config[key] for key in config.keys() - {"quantization_config", "auto_map"}}
    usual = torch.get_default_dtype()
    # Buffers that no checkpoint holds, such as rotary tables, get their type as in diffusers.
    torch.set_default_dtype(dtype)
    try:
        with torch.device("cpu"), init_empty_weights(include_buffers=False):
            model = kind.from_config(settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f"diffusers refuses the checkpoint's config.json: {error}") from error
    finally:
        torch.set_default_dtype(usual)
    # No config records that a model was saved with fused projections.
    added = checkpoint.entries.keys() - model.state_dict().keys()
    is_fused = any(fusing.PARTS_OF.keys() & set(key.split(".")) for key in added)
    if is_fused and hasattr(model, "fuse_qkv_projections"):
        model.fuse_qkv_projections()
    return model


def _check(model: Any, checkpoint: Checkpoint) -> list[str]:
    """Checks that the checkpoint holds exactly the model's tensors, and lists its FP4 layers."""
    state, layers = model.state_dict(), []
    for key, like in state.items():
        if (entry := checkpoint.entries.get(key)) is None:
            raise ValueError(f"the checkpoint lacks {key}")
        checkpoint.require_whole(entry)
        if entry.kind not in FP4_KINDS:
            checkpoint.require_shape(entry, like.shape)
            continue
        layers.append(key.rpartition(".")[0])
        if not is_linear(module := model.get_submodule(layers[-1])):
            raise entry.refusal(f"no NVFP4 layer matches {type(module).__name__}")
    for key in checkpoint.entries:
        # The inputs of unquantized layers stay in 16 bits, and need no scales.
        if key not in state and not key.endswith(f".{INPUT_SCALE}"):
            raise UnsupportedError(
                f"hybrid_fp4 cannot apply the checkpoint's {key}, and leaving that out would make "
                "the model wrong"
            )
    return layers


def _can_run_w4a4(checkpoint: Checkpoint, layer: str, activations: str) -> bool:
    entry = checkpoint.entries[f"{layer}.{CODES}"]
    if entry.kind != NVFP4:
        return False
    key = entry.keys[INPUT_SCALE]
    return w4a4.is_possible(checkpoint.scheme, {key: key in checkpoint.shards}, activations)


def _load_floats(model: Any, checkpoint: Checkpoint, device: torch.device, is_cast: bool) -> None:
    in_fp32, state = set(private.fp32_module_names(model)), {}
    for key, like in model.state_dict().items():
        entry = checkpoint.entries[key]
        if entry.kind in FP4_KINDS:
            continue
        dtype = like.dtype
        if like.is_floating_point() and is_cast:
            dtype = torch.float32 if in_fp32 & set(key.split(".")) else dtype
        elif like.is_floating_point():
            dtype = files.FLOAT_TYPES.get(checkpoint.shards.type_of(entry.key), dtype)
        state[key] = torch.empty(like.shape, dtype=dtype, device=device)
        checkpoint.read_into(state[key], entry)
    model.load_state_dict(state, strict=False, assign=True)


def _skipped(model: Any, checkpoint: Checkpoint) -> dict[str, str]:
    reasons = {PLAIN: "unquantized", FP8: "in FP8, and it was dequantized"}
    return {
        name: f"the checkpoint holds it {reasons[checkpoint.entries[f'{name}.{CODES}'].kind]}"
        for name, module in model.named_modules()
        if is_linear(module)
    }
