"""Leads `from_pretrained` to our quantizer.

transformers' registry goes by `quant_method`. That cannot tell an NVFP4 export from others under
"compressed-tensors" or "fp8", and many exports keep their settings in a file that transformers
never opens. So two of its public class methods are wrapped. Both pass on all that is not NVFP4.
"""

import functools
import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils import cached_file

from hybrid_fp4.models import files, saving, scheme
from hybrid_fp4.models.integration import NVFP4Config, register_quantizer

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
_options: dict[str, Any] = {}


def register(activations: str, allow_fp8: bool) -> None:
    _options.update(activations=activations, allow_fp8=allow_fp8)
    _wrap_once()


@functools.cache
def _wrap_once() -> None:
    register_quantizer()
    saving.wrap_save_pretrained()
    for owner, name, wrapper in (
        (PreTrainedConfig, "get_config_dict", _get_config_dict),
        (AutoQuantizationConfig, "from_dict", _from_dict),
    ):
        setattr(owner, name, classmethod(functools.partial(wrapper, vars(owner)[name].__func__)))


def _get_config_dict(
    original: Any, cls: type, pretrained_model_name_or_path: Any, **kwargs: Any
) -> Any:
    config, unused = original(cls, pretrained_model_name_or_path, **kwargs)
    if config:
        side_file = _side_file(os.fspath(pretrained_model_name_or_path), kwargs)
        if scheme.holds_nvfp4(settings := scheme.find_settings(config, side_file)):
            config["quantization_config"] = settings
    return config, unused


def _side_file(source: str, kwargs: dict[str, Any]) -> scheme.Settings:
    options = {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
    try:
        path = cached_file(source, scheme.SIDE_FILE, **options)
    except OSError:  # Most models have none.
        return {}
    return files.read_json(Path(path)) if path else {}


def _from_dict(original: Any, cls: type, quantization_config_dict: dict[str, Any]) -> Any:
    if scheme.holds_nvfp4(quantization_config_dict):
        return NVFP4Config(quantization_config_dict, **_options)
    return original(cls, quantization_config_dict)
