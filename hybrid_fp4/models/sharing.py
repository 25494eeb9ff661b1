"""Weights that serving engines join into one matrix, for which they keep only one global scale."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from hybrid_fp4.api.quantize import quantize
from hybrid_fp4.core.formats import E4M3_MAX
from hybrid_fp4.core.reference.mse_quantizer import LARGEST_USUAL_SCALE
from hybrid_fp4.core.reference.quantizer import global_scale_for
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.models import adapters
from hybrid_fp4.nn import Linear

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
# Other models have some of these names too, and no engine joins them there.
_KIMI_DELTA_ATTENTION = ("f_a_proj", "q_proj", "k_proj", "v_proj", "b_proj", "g_proj")


def groups_of(layers: Iterable[str]) -> list[list[str]]:
    """The names of layers, grouped by the global scale that they must share."""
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
    """As an engine sees the layer: with no adapter, and with Kimi's f_a_proj beside q_proj."""
    name = adapters.plain_name(name).replace("forget_gate.f_a_proj", "f_a_proj")
    parent, _, own = name.rpartition(".")
    return parent, own


def unshared(layers: Mapping[str, torch.nn.Module]) -> list[list[str]]:
    """The groups whose linear layers differ in their global scales."""
    scales = {name: one.global_scale for name, one in layers.items() if isinstance(one, Linear)}
    return [
        [first, *others]
        for first, *others in groups_of(scales)
        if not all(scales[first].cpu().equal(scales[name].cpu()) for name in others)
    ]


def quantize_together(
    weights: Sequence[tuple[torch.Tensor, torch.Tensor | None]], method: str, as_one: bool = False
) -> list[NVFP4Tensor]:
    """Finite weights, each with its importance, under the global scale that fits them all.

    Stacks get one for each expert, unless `as_one`.
    """
    device = weights[0][0].device
    amax = torch.stack([_amax(weight).to(device) for weight, _ in weights]).amax(0)
    largest = LARGEST_USUAL_SCALE if method == "mse" else E4M3_MAX
    scale = global_scale_for(amax.amax() if as_one else amax, largest)
    return [quantize(weight, scale, method=method, importance=own) for weight, own in weights]


def _amax(weight: torch.Tensor) -> torch.Tensor:
    """Of each matrix, and with no copy of the weight."""
    if not weight.numel():
        return weight.new_zeros(weight.shape[:-2], dtype=torch.float32)
    return torch.maximum(weight.amax((-2, -1)), -weight.amin((-2, -1))).float()
