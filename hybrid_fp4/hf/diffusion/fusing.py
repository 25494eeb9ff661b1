"""`fuse_qkv_projections` for attention whose projections are NVFP4.

diffusers joins the weights as floats, and each class in its own way. So it is given float copies,
and each layer that it makes is then replaced by the joined NVFP4 parts, which keep their bits.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hybrid_fp4.api.quantize import concat
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.nn import Linear
from hybrid_fp4.replace import install, originals, readable
from hybrid_fp4.replace.layers import nvfp4_layers

METHOD = "fuse_projections"
PARTS_OF = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
"""The layers that diffusers joins, by the name that it gives the result."""


def fuse_projections(
    original: Callable[..., Any], attention: Any, *args: Any, **kwargs: Any
) -> Any:
    children = dict(attention.named_children())
    ours = {}
    for name in children.keys() & {part for parts in PARTS_OF.values() for part in parts}:
        if isinstance(children[name], Linear):
            ours[name] = children[name]
        elif nvfp4_layers(children[name]):
            raise UnsupportedError(
                f"{name} is an NVFP4 layer under an adapter, which a fused projection would leave "
                "out. Unload the adapter, or do not fuse."
            )
    try:
        for name, layer in ours.items():
            dtype = layer.float_type or torch.get_default_dtype()
            setattr(attention, name, originals.float_linear(layer, dtype))
        result = original(attention, *args, **kwargs)
    finally:
        for name, layer in ours.items():
            setattr(attention, name, layer)
    for name, fused in list(attention.named_children()):
        parts = [ours.get(part) for part in PARTS_OF.get(name, ())]
        if fused is not children.get(name) and parts and all(parts):
            install.replace(attention, name, _joined(fused, parts))
    return result


def _joined(fused: torch.nn.Module, parts: Sequence[Any]) -> Linear:
    weights = [part.current_weight() for part in parts]
    weight, scale = concat(weights), weights[0].global_scale
    # A checkpoint for other engines holds one global scale for a matrix.
    if not scale.ndim and all(part.global_scale.equal(scale) for part in weights):
        weight = NVFP4Tensor(weight.data, weight.scales, scale)
    input_scales = [part.scale_in_use() for part in parts]
    is_calibrated = all(input_scale is not None for input_scale in input_scales)
    layer: Any = readable.linear_for(
        fused,
        weight,
        is_read=False,
        # The parts read one quantized input, and the largest scale clips it for none of them.
        input_scale=max(input_scales) if is_calibrated else None,
        activations="fp4" if all(part.activations == "fp4" for part in parts) else "16bit",
        allow_fp8=all(part.allow_fp8 for part in parts),
    )
    layer.may_run_w4a4 = all(getattr(part, "may_run_w4a4", False) for part in parts)
    return layer
