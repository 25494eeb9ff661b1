"""How a checkpoint was quantized, from its config files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.models.files import read_json
from hybrid_fp4.nn import stored

_MODELOPT_NAMES = {part: part for part in stored.PARTS}
_COMPRESSED_NAMES = _MODELOPT_NAMES | {
    stored.CODES: "weight_packed",
    stored.GLOBAL_SCALE: "weight_global_scale",
    stored.INPUT_SCALE: "input_global_scale",
}
_PACKED = "nvfp4-pack-quantized"


class Scheme(NamedTuple):
    names: Mapping[str, str]
    """What the checkpoint calls each of `stored.PARTS`."""
    divides: bool
    """Whether the stored global scales are divisors."""
    quantizes_inputs: frozenset[bool]
    """Holds True if some layers were calibrated for W4A4, and False if some were not."""


def read_scheme(folder: Path, config: Mapping[str, Any]) -> Scheme:
    """Ignore lists are not read: a layer's own tensors show whether it is quantized."""
    settings, side_file = config.get("quantization_config"), folder / "hf_quant_config.json"
    if not settings and side_file.exists():
        settings = read_json(side_file)
    if not settings:
        raise UnsupportedError(
            f"{folder} is no NVFP4 checkpoint: config.json has no quantization_config, and there "
            "is no hf_quant_config.json. Load it with transformers, and call quantize_model."
        )
    try:
        settings = {**settings, **(settings.get("quantization") or {})}
        method = _lower(settings.get("quant_method") or "modelopt").replace("_", "-")
        if method.startswith("modelopt"):
            return _modelopt(settings)
        if method == "compressed-tensors":
            return _compressed_tensors(settings)
    except (AttributeError, TypeError) as error:
        raise ValueError(f"the quantization_config of {folder} is malformed: {error}") from None
    raise _refusal("quant_method", method, "modelopt or compressed-tensors")


def _modelopt(settings: Mapping[str, Any]) -> Scheme:
    algorithm = settings.get("quant_algo")
    if _lower(algorithm) not in ("nvfp4", "w4a16_nvfp4"):
        raise _refusal("quant_algo", algorithm, "NVFP4 or W4A16_NVFP4")
    if settings.get("group_size") not in (None, BLOCK):
        raise _refusal("group_size", settings["group_size"], str(BLOCK))
    inputs = _check_groups(settings) or frozenset({True})
    weight_only = _lower(algorithm) != "nvfp4"
    return Scheme(_MODELOPT_NAMES, False, frozenset({False}) if weight_only else inputs)


def _compressed_tensors(settings: Mapping[str, Any]) -> Scheme:
    if settings.get("transform_config"):
        raise _refusal("transform_config", list(settings["transform_config"]), "an empty one")
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    if _lower(sparsity) != "dense":
        raise _refusal("sparsity_config.format", sparsity, "dense")
    inputs = _check_groups(settings) or frozenset({True})
    if _lower(settings.get("format")) not in (_PACKED, "mixed-precision"):
        raise _refusal("format", settings.get("format"), _PACKED)
    return Scheme(_COMPRESSED_NAMES, True, inputs)


def _check_groups(settings: Mapping[str, Any]) -> frozenset[bool]:
    groups = settings.get("config_groups") or {}
    for name, group in groups.items():
        for side in ("weights", "input_activations"):
            if not (given := group.get(side)):
                continue
            bits, kind, size = given.get("num_bits"), given.get("type"), given.get("group_size")
            if (bits, _lower(kind), size or BLOCK) != (4, "float", BLOCK):
                found = f"{'FP' if _lower(kind) == 'float' else kind}{bits} in groups of {size}"
                where = f"config_groups.{name}.{side} (for {group.get('targets')})"
                raise _refusal(where, found, f"FP4 in groups of {BLOCK}")
    return frozenset(bool(group.get("input_activations")) for group in groups.values())


def _lower(value: object) -> str:
    return str(value).strip().lower()


def _refusal(key: str, found: object, wanted: str) -> UnsupportedError:
    return UnsupportedError(f"the checkpoint's {key} is {found!r}; hybrid_fp4 runs {wanted}")
