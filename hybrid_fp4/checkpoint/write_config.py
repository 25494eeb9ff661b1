"""Writes the quantization config of a saved model, in ModelOpt's two forms."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from hybrid_fp4.checkpoint.names import layer_of
from hybrid_fp4.checkpoint.quant_config import DYNAMIC_INPUTS, MODELOPT
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.nn.state_dict.modelopt import GLOBAL_SCALE, INPUT_SCALE

W4A4, W4A16 = "NVFP4", "W4A16_NVFP4"
PRODUCER = {"name": "hybrid_fp4"}

Algorithms = dict[str, str | None]
"""ModelOpt's `quant_algo` for each layer, by name. It is None for an unquantized layer."""


def algorithms_in(keys: Iterable[str], layers: Collection[str]) -> Algorithms:
    """Finds from a state's keys the algorithm of each of `layers`, and of any other NVFP4 layer."""
    present = dict.fromkeys(keys)
    algorithms: Algorithms = dict.fromkeys(layers)
    for key in present:
        if key.endswith(GLOBAL_SCALE):
            start = key.removesuffix(GLOBAL_SCALE)
            name = layer_of(start[:-1], layers)
            is_scaled = start + INPUT_SCALE in present and algorithms.get(name) != W4A16
            algorithms[name] = W4A4 if is_scaled else W4A16
    return algorithms


def modelopt_settings(algorithms: Algorithms, dynamic: list[str]) -> dict[str, Any]:
    """Returns the `quantization_config`. `dynamic` lists the W4A4 layers with no input scale."""
    quantized = {name: algorithm for name, algorithm in algorithms.items() if algorithm}
    used = sorted(set(quantized.values()))
    is_mixed = len(used) > 1
    # Engines apply an entry of `ignore` to all below it, and Mamba's mixer has a matrix of its own.
    parents = {name[: dot.start()] for name in quantized for dot in re.finditer(r"\.", name)}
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
        "ignore": [name for name in algorithms if name not in quantized and name not in parents],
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
    """Returns the same settings in the form of hf_quant_config.json."""
    quantization = {
        "quant_algo": settings["quant_algo"],
        "kv_cache_quant_algo": settings.get("kv_cache_quant_algo"),
        "group_size": BLOCK,
        "exclude_modules": settings["ignore"],
    }
    optional = ("quantized_layers", "weight_block_size", DYNAMIC_INPUTS)
    quantization |= {key: settings[key] for key in optional if key in settings}
    return {"producer": PRODUCER, "quantization": quantization}
