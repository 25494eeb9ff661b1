"""What a converted or loaded model says about itself."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.models.scheme import DYNAMIC_INPUTS, MODELOPT
from hybrid_fp4.nn import Experts, Linear
from hybrid_fp4.nn.stored import GLOBAL_SCALE, INPUT_SCALE

W4A4, W4A16 = "NVFP4", "W4A16_NVFP4"
PRODUCER = {"name": "hybrid_fp4"}

Algorithms = dict[str, str | None]
"""ModelOpt's `quant_algo` by the name of a layer, and None for an unquantized layer."""

_EXPERT_SUFFIX = re.compile(r"\.(\d+\.\w+|(gate_up|up|down)_proj)$")


def layers_of(model: torch.nn.Module) -> dict[str, Linear | Experts]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in modules if isinstance(layer, (Linear, Experts))}


def label(model: Any, skipped: dict[str, str]) -> None:
    modes = {layer.activations for layer in layers_of(model).values()}
    model.nvfp4_activations = "mixed" if len(modes) > 1 else next(iter(modes), None)
    model.nvfp4_skipped = skipped


def scale_keys(model: torch.nn.Module) -> list[str]:
    """The keys of the global and input scales in the model's state, without making that state."""
    return [
        start + part
        for name, layer in layers_of(model).items()
        for projection, starts in layer.matrix_prefixes(f"{name}.").items()
        for start in starts
        for part in (GLOBAL_SCALE, INPUT_SCALE)
        if part == GLOBAL_SCALE or projection.input_scale is not None
    ]


def layer_of(matrix: str, known_layers: Collection[str] = ()) -> str:
    """The matrix's own name, or that of the experts among which it is."""
    experts = _EXPERT_SUFFIX.sub("", matrix)
    is_expert = experts in known_layers or experts.endswith(".experts")
    return experts if is_expert and matrix not in known_layers else matrix


def algorithms_in(keys: Iterable[str], layers: Collection[str]) -> Algorithms:
    """How a state with these keys holds each of `layers`, and any other NVFP4 layer."""
    present = dict.fromkeys(keys)
    algorithms: Algorithms = dict.fromkeys(layers)
    for key in present:
        if key.endswith(GLOBAL_SCALE):
            start = key.removesuffix(GLOBAL_SCALE)
            name = layer_of(start[:-1], layers)
            is_scaled = start + INPUT_SCALE in present and algorithms.get(name) != W4A16
            algorithms[name] = W4A4 if is_scaled else W4A16
    return algorithms


def may_run_w4a4(layer: torch.nn.Module) -> bool:
    return getattr(layer, "activations", None) == "fp4" or getattr(layer, "may_run_w4a4", False)


def modelopt_settings(algorithms: Algorithms, dynamic: list[str]) -> dict[str, Any]:
    """A `quantization_config`. `dynamic` names the layers that run W4A4 without input scales."""
    quantized = {name: algorithm for name, algorithm in algorithms.items() if algorithm}
    used = sorted(set(quantized.values()))
    is_mixed = len(used) > 1
    fp4 = {"num_bits": 4, "type": "float", "group_size": BLOCK, "dynamic": False}
    settings: dict[str, Any] = {
        "quant_method": MODELOPT,
        "quant_algo": "MIXED_PRECISION" if is_mixed else used[0],
        "config_groups": {
            f"group_{index}": {
                "weights": fp4,
                "input_activations": fp4 if algorithm == W4A4 else None,
                "targets": [name for name in quantized if quantized[name] == algorithm]
                if is_mixed
                else ["Linear"],
            }
            for index, algorithm in enumerate(name for name in used if name in (W4A4, W4A16))
        },
        "ignore": [name for name in algorithms if name not in quantized],
    }
    if is_mixed:
        settings["quantized_layers"] = {
            name: {"quant_algo": algorithm}
            | ({"group_size": BLOCK} if algorithm in (W4A4, W4A16) else {})
            for name, algorithm in quantized.items()
        }
    if dynamic:
        unscaled = {name for name, algorithm in quantized.items() if algorithm == W4A16}
        settings[DYNAMIC_INPUTS] = True if set(dynamic) == unscaled else dynamic
    return settings


def side_file_content(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings, as hf_quant_config.json spells them."""
    quantization = {
        "quant_algo": settings["quant_algo"],
        "kv_cache_quant_algo": settings.get("kv_cache_quant_algo"),
        "group_size": BLOCK,
        "exclude_modules": settings["ignore"],
    }
    optional = ("quantized_layers", "weight_block_size", DYNAMIC_INPUTS)
    quantization |= {key: settings[key] for key in optional if key in settings}
    return {"producer": PRODUCER, "quantization": quantization}
