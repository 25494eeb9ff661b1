"""Makes `from_pretrained` choose our quantizer for NVFP4 checkpoints.

transformers' registry goes by `quant_method`. That cannot tell an NVFP4 export from others under
"compressed-tensors" or "fp8", and many exports keep their settings in a file that transformers
never opens. So two public class methods are wrapped. For other checkpoints they act as before.
"""

import functools
import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils import cached_file

from hybrid_fp4.checkpoint import files, quant_config
from hybrid_fp4.hf import save
from hybrid_fp4.hf.quantizer import NVFP4Config, register_quantizer
from hybrid_fp4.hf.wrapping import wrap

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
_options: dict[str, Any] = {}


def register(activations: str, allow_fp8: bool) -> None:
    _options.update(activations=activations, allow_fp8=allow_fp8)
    _wrap_once()


@functools.cache
def _wrap_once() -> None:
    register_quantizer()
    save.wrap_save_pretrained()
    wrap(PreTrainedConfig, "get_config_dict", _get_config_dict)
    wrap(AutoQuantizationConfig, "from_dict", _from_dict)


def _get_config_dict(
    original: Any, cls: type, pretrained_model_name_or_path: Any, **kwargs: Any
) -> Any:
    config, unused = original(cls, pretrained_model_name_or_path, **kwargs)
    if config:
        side_file = _side_file(os.fspath(pretrained_model_name_or_path), kwargs)
        if quant_config.holds_nvfp4(settings := quant_config.find_settings(config, side_file)):
            config["quantization_config"] = settings
    return config, unused


def _side_file(source: str, kwargs: dict[str, Any]) -> quant_config.Settings:
    options = {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
    try:
        path = cached_file(source, quant_config.SIDE_FILE, **options)
    except OSError:  # Most models have none.
        return {}
    return files.read_json(Path(path)) if path else {}


def _from_dict(original: Any, cls: type, quantization_config_dict: dict[str, Any]) -> Any:
    if quant_config.holds_nvfp4(quantization_config_dict):
        return NVFP4Config(quantization_config_dict, **_options)
    return original(cls, quantization_config_dict)
