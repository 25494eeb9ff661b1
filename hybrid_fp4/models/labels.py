"""What a converted or loaded model says about itself."""

from typing import Any

from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.nn import Experts, Linear
from hybrid_fp4.nn.projection import Projection


def label(model: Any, skipped: dict[str, str]) -> None:
    """A transformers model also gets ModelOpt's config, so that what it saves can be loaded."""
    modes = {layer.activations for layer in model.modules() if isinstance(layer, (Linear, Experts))}
    model.nvfp4_activations = "mixed" if len(modes) > 1 else next(iter(modes), None)
    model.nvfp4_skipped = skipped
    if modes and hasattr(model, "save_pretrained") and hasattr(model, "config"):
        scaled = {p.input_scale is not None for p in model.modules() if isinstance(p, Projection)}
        fp4 = {"num_bits": 4, "type": "float", "group_size": BLOCK, "dynamic": False}
        model.config.quantization_config = {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4" if True in scaled else "W4A16_NVFP4",
            "config_groups": {
                f"group_{index}": {
                    "weights": fp4,
                    "input_activations": fp4 if has_scales else None,
                    "targets": ["Linear"],
                }
                for index, has_scales in enumerate(sorted(scaled))
            },
            "ignore": list(skipped),
        }
