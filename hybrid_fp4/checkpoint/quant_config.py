"""Reads a checkpoint's quantization config, and refuses what this library cannot run."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from hybrid_fp4.checkpoint.mxfp4 import MX_BLOCK
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.nn.state_dict import modelopt

Settings = Mapping[str, Any]
"""A quantization config, as parsed from JSON."""

SIDE_FILE = "hf_quant_config.json"
"""ModelOpt's own config file, beside config.json. An export may have its settings in either."""
MODELOPT, COMPRESSED_TENSORS = "modelopt", "compressed-tensors"
DYNAMIC_INPUTS = "dynamic_input_scales"
"""Our own key, for a model that ran W4A4 with dynamic scales. Its value is true, or a list of
layers if other layers without an input scale ran W4A16."""

CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")

_MODELOPT_NAMES = {part: part for part in modelopt.PARTS}
_COMPRESSED_NAMES = _MODELOPT_NAMES | {
    modelopt.CODES: "weight_packed",
    modelopt.GLOBAL_SCALE: "weight_global_scale",
    modelopt.INPUT_SCALE: "input_global_scale",
}
_FOLDED_INTO_WEIGHTS = ("weight_input", "weight_output")
_PACKED = ("nvfp4-pack-quantized", "mxfp4-pack-quantized")
_EXPERT_TYPE = "expert_dtype"
_W4A4, _W4A16 = "nvfp4", "w4a16_nvfp4"
_FP8_ALGORITHM = re.compile(r"(mx)?fp8(_pb_wo|_per_channel_per_token|_block_scales)?")
# If such a key is set, tensors look as usual but stand for other numbers, so it is refused.
_CHANGES_THE_MEANING = re.compile("swap|swizzl|interleav|permut|transpos|rotat|hadamard|zero_point")


class Scheme(NamedTuple):
    """What a loader needs from a quantization config. Old pickles fix the order of the fields."""

    names: Mapping[str, str]
    """What the checkpoint calls each of `modelopt.PARTS`."""
    divides: bool
    """Whether the stored global and input scales are divisors, as in compressed-tensors."""
    quantizes_inputs: frozenset[bool]
    """Holds True if some NVFP4 layers were calibrated for W4A4, and False if some were not."""
    weight_only: frozenset[str] = frozenset()
    """The layers, or parents of layers, that the config lists as W4A16."""
    has_dynamic_inputs: bool = False
    """Whether every layer may run W4A4 with dynamic scales."""
    fp8_block: tuple[int, ...] = ()
    """The rows and columns that share a scale in block-scaled FP8 layers, if the config says."""
    dynamic_layers: frozenset[str] = frozenset()
    """The layers that may run W4A4 with dynamic scales, if not all may."""
    has_mxfp4: bool = False
    """Whether some layers are MXFP4."""

    def has_dynamic_scale(self, name: str) -> bool:
        """Whether the layer may run W4A4 with no stored scale. `name` is its own or a tensor's."""
        return self.has_dynamic_inputs or _is_within(name, self.dynamic_layers)

    def reads_input_scale(self, name: str) -> bool:
        """Whether a stored input scale of the layer is to be used."""
        is_calibrated = True in self.quantizes_inputs and not _is_within(name, self.weight_only)
        return is_calibrated or self.has_dynamic_scale(name)

    def for_layer(self, parts: Iterable[str], is_weight_only: bool) -> Self:
        """Returns the scheme of one layer that an engine has merged from the layers `parts`."""
        return self._replace(
            quantizes_inputs=frozenset({not is_weight_only}),
            weight_only=frozenset(),
            has_dynamic_inputs=all(map(self.has_dynamic_scale, parts)),
            dynamic_layers=frozenset(),
        )


def _is_within(name: str, modules: frozenset[str]) -> bool:
    parts = name.split(".")
    return any(".".join(parts[: last + 1]) in modules for last in range(len(parts)))


def find_settings(config: Settings, side_file: Settings) -> dict[str, Any]:
    """Picks the quantization config from the contents of config.json and the side file.

    The result is empty if they have none. An export may still carry the config of the FP8 model
    that it was made from, so an NVFP4 config wins.
    """
    parts = config, config.get("text_config")
    places = [part.get("quantization_config") for part in parts if isinstance(part, Mapping)]
    found = [_flattened(settings) for settings in (*places, side_file) if settings]
    chosen = next(filter(holds_nvfp4, found), found[0] if found else {})
    # DeepSeek V4 declares FP8, and says outside these settings that its experts are MXFP4.
    if _exporter(chosen) == "fp8" and _EXPERT_TYPE in config:
        chosen[_EXPERT_TYPE] = config[_EXPERT_TYPE]
    for other in found:
        chosen |= dict(_changes_of_meaning(other))
        chosen |= {key: other[key] for key in CACHE_KEYS if other.get(key) and not chosen.get(key)}
    return chosen


def holds_nvfp4(settings: Settings) -> bool:
    """Whether the config mentions NVFP4, so that we handle it. A malformed one does not raise."""

    def mentions(value: object) -> bool:
        if not isinstance(value, Mapping):
            return False
        names = (_lower(value.get(key)) for key in ("quant_algo", "format"))
        is_named = any(_W4A4 in name for name in names)
        return is_named or _is_nvfp4(value) or any(map(mentions, value.values()))

    return _exporter(settings) in (MODELOPT, COMPRESSED_TENSORS) and mentions(settings)


def read_scheme(settings: Settings) -> Scheme:
    """Checks a config. Its ignore list is not read: a layer's tensors show how it is stored."""
    try:
        settings = _flattened(settings)
        _refuse_changes_of_meaning(settings)
        _check_transforms(settings.get("transform_config") or {})
        if _exporter(settings) == MODELOPT:
            return _modelopt(settings)
        if _exporter(settings) == COMPRESSED_TENSORS:
            return _compressed_tensors(settings)
        has_fp4_experts = _exporter(settings) == "fp8" and settings.get(_EXPERT_TYPE) == "fp4"
        if has_fp4_experts or is_gpt_oss(settings):
            block = tuple(settings.get("weight_block_size") or ())
            weight_only = frozenset({False})
            return Scheme(_MODELOPT_NAMES, False, weight_only, fp8_block=block, has_mxfp4=True)
    except (AttributeError, TypeError) as error:
        raise ValueError(f"the checkpoint's quantization_config is malformed: {error}") from None
    methods = f"{MODELOPT}, {COMPRESSED_TENSORS} or mxfp4"
    raise _refusal("quant_method", settings["quant_method"], methods)


def is_gpt_oss(settings: Settings) -> bool:
    """Whether the config is that of MXFP4 experts as GPT-OSS has them, or vLLM's name for it."""
    return _exporter(settings) in ("mxfp4", "gpt-oss-mxfp4")


def _flattened(settings: Any) -> dict[str, Any]:
    """Gives the side file's settings, which are nested and name no method, config.json's form."""
    if not isinstance(settings, Mapping):
        raise ValueError(f"the checkpoint's quantization_config is malformed: {settings!r}")
    flat = dict(settings)
    if isinstance(flat.get("quantization"), Mapping):
        flat |= flat.pop("quantization")
    return flat | {"quant_method": _exporter(flat)} if holds_nvfp4(flat) else flat


def _exporter(settings: Settings) -> str:
    method = _lower(settings.get("quant_method") or MODELOPT).replace("_", "-")
    # ModelOpt leaves the method of an FP8 model as it was, and adds its own keys.
    is_reexport = method == "fp8" and "quant_algo" in settings
    return MODELOPT if is_reexport or method.startswith(MODELOPT) else method


def _changes_of_meaning(settings: Settings) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if _CHANGES_THE_MEANING.search(key) and value and _lower(value) != "false":
            yield key, value


def _refuse_changes_of_meaning(settings: Settings, prefix: str = "", suffix: str = "") -> None:
    for key, value in _changes_of_meaning(settings):
        raise _refusal(prefix + key + suffix, value, "checkpoints without it")


def _check_transforms(config: Settings) -> None:
    """Accepts rotations that the exporter has folded into the weights. Others run in each call."""
    if unknown := [key for key, value in config.items() if value and key != "config_groups"]:
        raise _refusal("transform_config", unknown, "only those with config_groups")
    for name, group in (config.get("config_groups") or {}).items():
        for step in group.get("apply") or ():
            if _lower(step.get("location")) not in _FOLDED_INTO_WEIGHTS:
                raise _refusal(
                    f"transform_config.config_groups.{name}.location",
                    step.get("location"),
                    f"only rotations that are folded into the weights, at "
                    f"{' or '.join(_FOLDED_INTO_WEIGHTS)}",
                )


def _modelopt(settings: Settings) -> Scheme:
    given = settings.get("quant_algo")
    layers = {
        name: _check_layer(name, layer)
        for name, layer in (settings.get("quantized_layers") or {}).items()
    }
    is_mixed = _lower(given) == "mixed_precision"
    if not is_mixed and _lower(given) not in (_W4A4, _W4A16):
        raise _refusal("quant_algo", given, "NVFP4, W4A16_NVFP4 or MIXED_PRECISION")
    _check_group_size("group_size", settings.get("group_size"))
    inputs = _check_groups(settings) or frozenset({True})
    if is_mixed and not holds_nvfp4(settings):
        raise _refusal("quantized_layers", sorted(set(layers.values())), "some NVFP4 layers")
    if is_mixed or _lower(given) == _W4A16:
        inputs = frozenset({False, is_mixed})
    dynamic = settings.get(DYNAMIC_INPUTS)
    return Scheme(
        _MODELOPT_NAMES,
        divides=False,
        quantizes_inputs=inputs,
        weight_only=frozenset(name for name, kind in layers.items() if kind == _W4A16),
        has_dynamic_inputs=dynamic is True,
        dynamic_layers=frozenset(dynamic if isinstance(dynamic, list) else ()),
        fp8_block=tuple(settings.get("weight_block_size") or ()),
    )


def _check_layer(name: str, layer: Settings) -> str:
    algorithm = _lower(layer.get("quant_algo"))
    _refuse_changes_of_meaning(layer, suffix=f" for {name}")
    if algorithm in (_W4A4, _W4A16):
        _check_group_size(f"group_size for {name}", layer.get("group_size"))
    elif not _FP8_ALGORITHM.fullmatch(algorithm):
        raise _refusal(f"quant_algo for {name}", layer.get("quant_algo"), "NVFP4, FP8 or MXFP8")
    return algorithm


def _check_group_size(where: str, size: object) -> None:
    if _lower(size or BLOCK) != str(BLOCK):
        raise _refusal(where, size, str(BLOCK))


def _compressed_tensors(settings: Settings) -> Scheme:
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    if _lower(sparsity) != "dense":
        raise _refusal("sparsity_config.format", sparsity, "dense")
    weights = [group["weights"] for group in _groups(settings).values()]
    has_mxfp4 = any(map(_is_mxfp4, weights))
    inputs = _check_groups(settings, has_mxfp4) or frozenset({True})
    if _lower(settings.get("format")) not in (*_PACKED, "mixed-precision"):
        raise _refusal("format", settings.get("format"), " or ".join(_PACKED))
    if _lower(settings.get("format")) == _PACKED[1] and not has_mxfp4:
        raise _refusal("format", _PACKED[1], f"that only for FP4 in groups of {MX_BLOCK}")
    block = tuple(next(filter(None, (numbers.get("block_structure") for numbers in weights)), ()))
    return Scheme(_COMPRESSED_NAMES, True, inputs, fp8_block=block, has_mxfp4=has_mxfp4)


def _groups(settings: Settings) -> dict[str, Settings]:
    """Leaves out groups with no weights. They quantize attention or the cache, which we do not."""
    groups = settings.get("config_groups") or {}
    return {name: group for name, group in groups.items() if group.get("weights")}


def _check_groups(settings: Settings, has_mxfp4: bool = False) -> frozenset[bool]:
    """Checks `config_groups`, and returns `Scheme.quantizes_inputs` for the FP4 groups."""
    groups = _groups(settings)
    is_only_fp8 = not has_mxfp4 and not any(
        _is_nvfp4(group["weights"]) for group in groups.values()
    )
    inputs = set()
    for name, group in groups.items():
        where = f"config_groups.{name}"
        _refuse_changes_of_meaning({**group, **group["weights"]}, prefix=f"{where}.")
        if _is_float(group["weights"], 8) and not is_only_fp8:
            continue
        if has_mxfp4 and _is_mxfp4(group["weights"]):
            # These layers run W4A16, however their exporter would round the inputs.
            inputs.add(False)
            continue
        for side in ("weights", "input_activations"):
            if (given := group.get(side)) and not _is_nvfp4(given):
                kind, size = given.get("type"), given.get("group_size")
                kind = "FP" if _lower(kind) == "float" else kind
                raise _refusal(
                    f"{where}.{side} (for {str(group.get('targets'))[:200]})",
                    f"{kind}{given.get('num_bits')} in groups of {size}",
                    f"FP4 in groups of {BLOCK}, and FP8 only beside that",
                )
        inputs.add(bool(group.get("input_activations")))
    return frozenset(inputs)


def _is_float(numbers: Settings, bits: int) -> bool:
    return (_lower(numbers.get("num_bits")), _lower(numbers.get("type"))) == (str(bits), "float")


def _is_nvfp4(numbers: Settings) -> bool:
    return _is_float(numbers, 4) and _lower(numbers.get("group_size") or BLOCK) == str(BLOCK)


def _is_mxfp4(numbers: Settings) -> bool:
    return _is_float(numbers, 4) and _lower(numbers.get("group_size")) == str(MX_BLOCK)


def _lower(value: object) -> str:
    return str(value).strip().lower()


def _refusal(key: str, found: object, wanted: str) -> UnsupportedError:
    return UnsupportedError(f"the checkpoint's {key} is {found!r}; hybrid_fp4 runs {wanted}")
