"""Decides whether a checkpoint's layer runs W4A4, for both transformers and vLLM."""

from collections.abc import Mapping

import torch

from hybrid_fp4.checkpoint.quant_config import Scheme
from hybrid_fp4.core.errors import UnsupportedError, require_bool
from hybrid_fp4.core.target import target_of
from hybrid_fp4.nn.attributes import MODES, check_mode


def check_options(activations: str, allow_fp8: bool) -> None:
    check_mode(activations, ("auto", *MODES))
    require_bool("allow_fp8", allow_fp8)


def is_possible(scheme: Scheme, input_scales: Mapping[str, bool], requested: str) -> bool:
    """Whether a layer has what W4A4 needs: dynamic scales, or a stored scale for every matrix.

    `input_scales` has the key of each matrix's input scale, and whether the checkpoint holds it.
    `requested` is the user's `activations`.
    """
    if all(map(scheme.has_dynamic_scale, input_scales)):
        return True
    lacking = [
        key for key, held in input_scales.items() if not held or not scheme.reads_input_scale(key)
    ]
    if len(lacking) == len(input_scales):
        return False
    # "auto" refuses too, so that a checkpoint which loads on one GPU loads on all.
    if lacking and requested != "16bit":
        raise missing_scale_error(lacking[0])
    return True


def choose_activations(requested: str, possible: bool, device: torch.device) -> str:
    """Returns the `activations` of a layer on `device`. `possible` comes from `is_possible`."""
    is_wanted = requested == "fp4" or (requested == "auto" and target_of(device).has_fp4_cores)
    return "fp4" if possible and is_wanted else "16bit"


def refuse_weight_only(requested: str, possible_in_any_layer: bool) -> None:
    if requested == "fp4" and not possible_in_any_layer:
        raise UnsupportedError(
            "activations='fp4' needs input scales, and the checkpoint is weight-only; "
            "use 'auto' or '16bit'"
        )


def missing_scale_error(key: str) -> ValueError:
    return ValueError(f"the checkpoint lacks {key}, which W4A4 needs; use activations='16bit'")
