"""The user's switches, from `--additional-config '{"hybrid_fp4": {...}}'`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hybrid_fp4.checkpoint import w4a4
from hybrid_fp4.checkpoint.quant_config import Scheme

NAME = "hybrid_fp4"
"""The name of the quantization method, and our key in the additional config."""


class Options(NamedTuple):
    """Both mean what they do in `load_model`."""

    activations: str = "auto"
    allow_fp8: bool = False


def read_options(additional_config: Any, scheme: Scheme) -> Options:
    given = additional_config.get(NAME, {}) if isinstance(additional_config, Mapping) else {}
    if not isinstance(given, Mapping) or not set(given) <= set(Options._fields):
        raise ValueError(
            f"{NAME} in --additional-config takes {' and '.join(Options._fields)}, got {given!r}"
        )
    options = Options(**given)
    w4a4.check_options(*options)
    has_dynamic_scales = scheme.has_dynamic_inputs or bool(scheme.dynamic_layers)
    w4a4.refuse_weight_only(
        options.activations, True in scheme.quantizes_inputs or has_dynamic_scales
    )
    return options
