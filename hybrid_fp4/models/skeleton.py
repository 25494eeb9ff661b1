"""A transformers model with no weights yet, built from JSON alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.models.files import read_json

# The last three can name code, which transformers would fetch and run.
_DROPPED = ("quantization_config", "auto_map", "attn_implementation", "experts_implementation")


def build(folder: Path, settings: Mapping[str, Any], device: torch.device) -> Any:
    """What a checkpoint stores is on the meta device. Other buffers are computed on `device`."""
    kind: Any = settings.get("model_type")
    known = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING
    config = transformers.CONFIG_MAPPING[kind].from_dict(_harmless(settings)) if known else None
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError(
            f"the checkpoint's model_type, {kind!r}, is no causal language model of transformers "
            f"{transformers.__version__}, and a checkpoint's own code is never run"
        )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(config, "dtype", None) or torch.bfloat16, trust_remote_code=False
        )
    for name, module in model.named_modules():
        _compute_buffers(model, name, module, device)
    if (path := folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(path))
    return model


def _harmless(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _harmless(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not key.startswith("_") and key not in _DROPPED
    }


def _compute_buffers(model: Any, name: str, module: Any, device: torch.device) -> None:
    """Such as rotary frequencies. transformers fills them in the same way."""
    keys = [key for key in module._non_persistent_buffers_set if module._buffers[key] is not None]
    for key in keys:
        fill = torch.nan if module._buffers[key].is_floating_point() else 0
        setattr(module, key, torch.full_like(module._buffers[key], fill, device="cpu"))
    if keys:
        model._init_weights(module)
    for key in keys:
        if module._buffers[key].isnan().any():
            raise UnsupportedError(f"transformers gave the buffer {name}.{key} no value")
        setattr(module, key, module._buffers[key].to(device))
