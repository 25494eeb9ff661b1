"""Turns the largest inputs that calibration saw into the input scales of W4A4."""

import re
from collections.abc import Mapping

import torch

from hybrid_fp4.convert import shared_scales
from hybrid_fp4.core.reference.quantizer import global_scale_for
from hybrid_fp4.nn import Experts
from hybrid_fp4.nn.experts import PROJECTIONS

_EXPERT_NUMBER = re.compile(r"(?<=experts\.)(expert_)?\d+(?=\.)")


def from_maxima(maxima: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
    """Returns ModelOpt's scale for each weight, such as "mlp.up_proj.weight", that can have one.

    Matrices that an engine joins share the largest, and so do all experts of a layer. An expert's
    own few tokens say little about those that it will get later, which its own scale would clip.
    """
    places = {key: _EXPERT_NUMBER.sub("0", key).removesuffix(".weight") for key in maxima}
    groups = shared_scales.groups_of(dict.fromkeys(places.values()))
    first_of = {place: group[0] for group in groups for place in group}
    largest: dict[str, torch.Tensor] = {}
    for key, amax in maxima.items():
        if amax is not None:
            first = first_of[places[key]]
            largest[first] = amax.maximum(largest.get(first, amax))
    return {
        key: global_scale_for(largest[first_of[place]])
        for key, place in places.items()
        if first_of[place] in largest
    }


def assign(layer: torch.nn.Module, name: str, scales: Mapping[str, torch.Tensor]) -> None:
    """Gives the NVFP4 layer called `name` its scales, if `scales` has them."""
    for part in PROJECTIONS if isinstance(layer, Experts) else ["weight"]:
        if (scale := scales.get(f"{name}.{part}")) is not None:
            (layer if part == "weight" else getattr(layer, part)).input_scale = scale


def unscaled(maxima: Mapping[str, object], scales: Mapping[str, object]) -> list[str]:
    """Returns the layers that got no scale, since calibration never called them."""
    return list(dict.fromkeys(key.rpartition(".")[0] for key in maxima if key not in scales))
