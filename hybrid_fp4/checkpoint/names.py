"""What the name of a tensor or a module says about it."""

import re
from collections.abc import Collection

DECODER_LAYERS = r"(^|(^|\.)(model|backbone|language_model)\.)layers\."
"""A pattern for what comes before the number of a decoder layer."""
OTHER_MODALITY = re.compile(r"vision|visual|audio|projector|patch_merge")
"""Found in the names of a vision or audio tower."""

_EXPERT_SUFFIX = re.compile(r"\.(\d+\.\w+|(gate_up|up|down)_proj)$")


def layer_of(matrix: str, known_layers: Collection[str] = ()) -> str:
    """Returns "mlp.experts" for a matrix such as "mlp.experts.3.up_proj", or else its own name."""
    experts = _EXPERT_SUFFIX.sub("", matrix)
    is_expert = experts in known_layers or experts.endswith(".experts")
    return experts if is_expert and matrix not in known_layers else matrix
