"""Makes a transformers model an ordinary one again, once it has no NVFP4 layer."""

from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hybrid_fp4.checkpoint.quant_config import holds_nvfp4
from hybrid_fp4.hf import extra_tensors, private
from hybrid_fp4.nn.state_dict.modelopt import CODES, INPUT_SCALE


def forget_quantization(root: torch.nn.Module) -> None:
    for module in root.modules():
        vars(module).pop("_nvfp4_saving", None)
        if isinstance(module, PreTrainedModel):
            _clear(module.config)
            _keep_only_what_fits_floats(module)


def _clear(config: PreTrainedConfig) -> None:
    settings = getattr(config, "quantization_config", None)
    if isinstance(settings, dict) and holds_nvfp4(settings):
        del config.quantization_config
    private.mark_unquantized(config)


def _keep_only_what_fits_floats(model: Any) -> None:
    """Draft layers and cache scales stay, for a save after the model is quantized again."""
    if (extras := vars(model).get(extra_tensors.ATTRIBUTE)) is None:
        return
    private.forget_loading_rules(model)
    for key in [key for key in extras.tensors if key.endswith(INPUT_SCALE)]:
        start = key.removesuffix(INPUT_SCALE)
        if start + CODES not in extras.tensors and start[:-1] not in extras.tensors:
            del extras.tensors[key]
