"""Gives one global scale to weights that serving engines join, such as q, k and v.

An engine keeps only one global scale for the joined matrix.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch

from hybrid_fp4.api.quantize import quantize
from hybrid_fp4.convert import adapters
from hybrid_fp4.core.formats import E4M3_MAX
from hybrid_fp4.core.reference.mse_quantizer import LARGEST_USUAL_SCALE
from hybrid_fp4.core.reference.quantizer import global_scale_for
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.nn import Linear

# Each row names sibling layers that some engine joins.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("q_lin", "k_lin", "v_lin"),
    ("query_proj", "key_proj", "value_proj"),
    ("linear_q", "linear_k", "linear_v"),
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj", "g_proj"),
    ("wq_a", "wkv", "wkv_a_with_mqa", "wgate"),
    ("wk", "weights_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("c_fc_0", "c_fc_1"),
)
# This row applies only beside an f_a_proj. In other models, engines do not join these names.
_KIMI_DELTA_ATTENTION = ("f_a_proj", "q_proj", "k_proj", "v_proj", "b_proj", "g_proj")


def groups_of(layers: Iterable[str]) -> list[list[str]]:
    """Groups the names of layers by the global scale that they must share."""
    places = {name: _parent_and_own_name(name) for name in layers}
    children: dict[str, set[str]] = {}
    for parent, own in places.values():
        children.setdefault(parent, set()).add(own)
    groups: dict[tuple[str, str], list[str]] = {}
    for name, (parent, own) in places.items():
        rows = [_KIMI_DELTA_ATTENTION] if "f_a_proj" in children[parent] else []
        row = next((row for row in (*rows, *_JOINED) if own in row), (own,))
        groups.setdefault((parent, row[0]), []).append(name)
    return list(groups.values())


def _parent_and_own_name(name: str) -> tuple[str, str]:
    """Names the layer as an engine does: with no adapter, and Kimi's f_a_proj beside q_proj."""
    name = adapters.plain_name(name).replace("forget_gate.f_a_proj", "f_a_proj")
    parent, _, own = name.rpartition(".")
    return parent, own


def unshared(layers: Mapping[str, torch.nn.Module]) -> list[list[str]]:
    """Returns the groups of linear layers that should share a global scale, and do not."""
    scales = {
        name: layer.global_scale for name, layer in layers.items() if isinstance(layer, Linear)
    }
    return [
        [first, *others]
        for first, *others in groups_of(scales)
        if not all(scales[first].cpu().equal(scales[name].cpu()) for name in others)
    ]


def quantize_together(
    weights: Sequence[tuple[torch.Tensor, torch.Tensor | None]],
    method: str,
    one_for_all_experts: bool = False,
) -> list[NVFP4Tensor]:
    """Quantizes pairs of a finite weight and its importance, with a global scale that fits all.

    Stacks get a global scale for each expert, unless `one_for_all_experts`.
    """
    device = weights[0][0].device
    amax = torch.stack([_amax(weight).to(device) for weight, _ in weights]).amax(0)
    largest = LARGEST_USUAL_SCALE if method == "mse" else E4M3_MAX
    scale = global_scale_for(amax.amax() if one_for_all_experts else amax, largest)
    return [quantize(weight, scale, method=method, importance=own) for weight, own in weights]


def _amax(weight: torch.Tensor) -> torch.Tensor:
    """Returns the largest magnitude in each matrix, without the copy that `abs` would make."""
    if not weight.numel():
        return weight.new_zeros(weight.shape[:-2], dtype=torch.float32)
    return torch.maximum(weight.amax((-2, -1)), -weight.amin((-2, -1))).float()
