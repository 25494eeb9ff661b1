"""`load_model` and `register_with_transformers`. Only a call of either imports transformers."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import torch

from hybrid_fp4.checkpoint import files, quant_config, w4a4
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.target import default_device
from hybrid_fp4.hf.diffusion import load as diffusion

_CONFIG_FILES = ["config.json", quant_config.SIDE_FILE, "generation_config.json", files.INDEX]
_CONFIG_FILES += [diffusion.INDEX, diffusion.PIPELINE_FILE]
_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def register_with_transformers(*, activations: str = "auto", allow_fp8: bool = False) -> None:
    """Make `from_pretrained` and `pipeline` open NVFP4 checkpoints with our layers.

    Other checkpoints load as before. The arguments apply to all later loads, until the next call.

    Args:
        activations, allow_fp8: As in `load_model`.

    Example:
        >>> from transformers import AutoModelForCausalLM
        >>> fp4.register_with_transformers()
        >>> model = AutoModelForCausalLM.from_pretrained("path/to/export")  # doctest: +SKIP
    """
    w4a4.check_options(activations, allow_fp8)
    _require_transformers("register_with_transformers")
    from hybrid_fp4.hf import registration

    registration.register(activations, allow_fp8)


def load_model(
    path_or_hub_name: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    activations: str = "auto",
    revision: str | None = None,
    allow_fp8: bool = False,
    device_map: Any = None,
    max_memory: dict[Any, Any] | None = None,
    dtype: torch.dtype | str | None = None,
    attn_implementation: Any = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    subfolder: str = "",
) -> Any:
    """Open an NVFP4 or MXFP4 checkpoint as the transformers or diffusers class that it names.

    Args:
        path_or_hub_name: A folder, or the name of a model on the Hugging Face hub.
        device: Where the model goes. By default the current GPU, if there is one.
        activations: "16bit" for W4A16, or "fp4" for W4A4 in each layer that has input scales.
            "auto" is "fp4" on a GPU with FP4 tensor cores, and "16bit" elsewhere.
        revision: A branch, tag or commit of a hub model.
        allow_fp8: As in `gemm`, for every layer.
        device_map, max_memory, dtype, attn_implementation: As in `from_pretrained`.
        token, cache_dir, local_files_only, subfolder: As in `from_pretrained`.

    Returns:
        The model, in eval mode. Its `nvfp4_activations` is "16bit", "fp4" or "mixed", and its
        `nvfp4_skipped` says why each other layer is not NVFP4.

    Raises:
        UnsupportedError: The checkpoint needs something that this library cannot run.
        ValueError, FileNotFoundError: The checkpoint is damaged or incomplete.

    Example:
        >>> model = fp4.load_model("path/to/export")  # doctest: +SKIP
        >>> model.generate(torch.tensor([[1, 2, 3]], device=model.device))  # doctest: +SKIP
    """
    w4a4.check_options(activations, allow_fp8)
    device = _only_device(device, device_map)
    hub = _given(token=token, cache_dir=cache_dir, local_files_only=local_files_only or None)
    hub |= {"revision": revision, "subfolder": subfolder}
    # The configs are fetched and checked first, so a refused model's weights are not downloaded.
    folder = files.locate(path_or_hub_name, _CONFIG_FILES, **hub)
    content = _read_config(folder)
    settings = _quantization_settings(folder, content)
    if diffusion.CLASS_KEY in content and "model_type" not in content:
        if device is None or attn_implementation is not None:
            raise UnsupportedError(
                "a diffusers model loads on one device, and takes no attn_implementation. Use "
                "`device`, and the model's set_attention_backend."
            )
        kind, scheme = diffusion.model_class(content), quant_config.read_scheme(settings)
        folder = files.locate(path_or_hub_name, diffusion.tensor_files(folder), **hub)
        return diffusion.load(kind, content, folder, scheme, device, dtype, activations, allow_fp8)
    _require_transformers("load_model")
    from hybrid_fp4.hf import model_config, quantizer

    config = model_config.build(content)
    folder = files.locate(path_or_hub_name, _CONFIG_FILES + files.tensor_files(folder), **hub)

    shards = files.Shards(folder)
    dtype = (config.dtype or torch.bfloat16) if dtype in (None, "auto") else dtype
    model_class, config = model_config.model_class(config, list(shards))
    quantizer.register_quantizer()
    ours = quantizer.NVFP4Config(settings, activations, allow_fp8, folder, device)
    try:
        # Under another default device, transformers would ask for accelerate.
        with torch.device("cpu"):
            model = model_class.from_pretrained(
                None,
                config=config,
                state_dict={key: shards.read(key) for key in shards},
                quantization_config=ours,
                dtype=dtype,
                device_map=device_map if device is None else None,
                max_memory=max_memory,
                generation_config=model_config.generation_config(folder),
                trust_remote_code=False,
                # Kernels from the hub would replace whole blocks, and look for 16-bit weights.
                use_kernels=False,
                **model_config.constructor_options(model_class, list(shards)),
                **_given(attn_implementation=attn_implementation),
            )
    except KeyError as error:
        if key := next(model_config.keys_that_hold(content, error.args), None):
            raise ValueError(
                f"transformers does not know the checkpoint's {key}, {error}"
            ) from None
        raise
    model.name_or_path = model.config.name_or_path = os.fspath(path_or_hub_name)
    return model


def _require_transformers(caller: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError(f"{caller} needs transformers: pip install 'transformers>=5.17,<6'")


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _only_device(device: Any, device_map: Any) -> torch.device | None:
    """Returns the model's one device, or None if `device_map` may name several."""
    if device_map is not None:
        if device is not None:
            raise ValueError(f"device must be None when device_map is given, got {device!r}")
        is_whole = isinstance(device_map, dict) and list(device_map) == [""]
        device = device_map[""] if is_whole else device_map
        if isinstance(device, dict) or device in (*_AUTOMATIC_MAPS, "disk"):
            return None
    return default_device() if device is None else torch.empty(0, device=device).device


def _read_config(folder: Path) -> dict[str, Any]:
    if (folder / diffusion.PIPELINE_FILE).exists() and not (folder / "config.json").exists():
        raise ValueError(
            f"{folder} holds a diffusers pipeline. Open its quantized model, as with "
            "subfolder='transformer', and pass that to the pipeline's from_pretrained."
        )
    return files.read_json(folder / "config.json")


def _quantization_settings(folder: Path, config: dict[str, Any]) -> quant_config.Settings:
    side_file = folder / quant_config.SIDE_FILE
    settings = quant_config.find_settings(
        config, files.read_json(side_file) if side_file.exists() else {}
    )
    if not settings:
        raise UnsupportedError(
            f"{folder} is no NVFP4 checkpoint: config.json has no quantization_config, and there "
            f"is no {quant_config.SIDE_FILE}. Load it in floats, and call quantize_model."
        )
    quant_config.read_scheme(settings)
    return settings
