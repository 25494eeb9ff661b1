"""`load_model`."""

import contextlib
import importlib.util
import os
from typing import Any

import torch
from tqdm import tqdm

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.target import default_device, target_of
from hybrid_fp4.models import files, recognition
from hybrid_fp4.models.checkpoint import Checkpoint
from hybrid_fp4.models.filling import Filler
from hybrid_fp4.models.labels import label
from hybrid_fp4.models.scheme import read_scheme
from hybrid_fp4.nn.projection import MODES, check_mode

_CONFIG_FILES = ["config.json", "hf_quant_config.json", "generation_config.json"]
_TENSOR_FILES = ["*.safetensors", "*.safetensors.index.json"]


def load_model(
    path_or_hub_name: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    activations: str = "auto",
    revision: str | None = None,
) -> Any:
    """A ModelOpt or compressed-tensors NVFP4 checkpoint, as a transformers causal language model.

    `device` defaults to the current GPU, if there is one. `activations="auto"` takes "fp4" where
    the checkpoint has input scales and the GPU has FP4 cores, and "16bit" otherwise.
    `model.nvfp4_activations` says which. `revision` is a branch or commit of a hub model.
    """
    check_mode(activations, ("auto", *MODES))
    device = default_device() if device is None else torch.empty(0, device=device).device
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("load_model needs transformers: pip install 'transformers>=5.17,<6'")
    from hybrid_fp4.models import naming, skeleton

    # The configs come first, so that what they rule out is not downloaded.
    folder = files.locate(path_or_hub_name, _CONFIG_FILES, revision)
    settings = files.read_json(folder / "config.json")
    scheme = read_scheme(folder, settings)
    model = skeleton.build(folder, settings, device)
    folder = files.locate(path_or_hub_name, _CONFIG_FILES + _TENSOR_FILES, revision)

    with contextlib.ExitStack() as stack:
        shards = files.Shards(folder, stack)
        checkpoint = Checkpoint(shards, scheme, naming.keys_by_model_name(shards, model))
        if activations == "fp4" and not checkpoint.has_input_scales:
            raise UnsupportedError(
                f"activations='fp4' needs input scales, and {path_or_hub_name} is weight-only; "
                "use 'auto' or '16bit'"
            )
        if activations == "auto":
            activations = "fp4" if target_of(device).has_fp4_cores else "16bit"
        filler = Filler(model, checkpoint, device, activations)
        checkpoint.refuse_unclaimed(sorted(model._keys_to_ignore_on_load_unexpected or ()))
        for step in tqdm(filler.steps, "Loading", unit=" layers"):
            step()
    recognition.fuse_mlps(model)
    label(model, dict.fromkeys(filler.plain_layers, "the checkpoint holds it unquantized"))
    model.name_or_path = model.config.name_or_path = os.fspath(path_or_hub_name)
    return model.eval()
