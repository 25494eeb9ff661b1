"""Our quantizer, which transformers calls while it loads a model."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.models import (
    claims,
    experts,
    files,
    naming,
    passed_over,
    planning,
    recognition,
    saving,
)
from hybrid_fp4.models.checkpoint import FP8, Checkpoint
from hybrid_fp4.models.filling import Filler
from hybrid_fp4.models.labels import label
from hybrid_fp4.models.scheme import MODELOPT, Settings, read_scheme
from hybrid_fp4.nn.projection import FLOATS

# transformers has given "nvfp4" to a format of its own.
_METHOD = "hybrid_fp4"


class NVFP4Config(QuantizationConfigMixin):
    """A checkpoint's settings, and how to load it. Only the settings are ever saved."""

    def __init__(
        self,
        settings: Settings,
        activations: str = "auto",
        allow_fp8: bool = False,
        folder: Path | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`load_model` gives the last two, since it finds the files itself, and since transformers
        needs accelerate to load onto even one device."""
        self.quant_method: Any = _METHOD
        self.settings, self.activations, self.allow_fp8 = settings, activations, allow_fp8
        self.folder, self.device = folder, device

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        return (cls(config_dict), kwargs) if return_unused_kwargs else cls(config_dict)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(dict(self.settings))


class NVFP4Quantizer(HfQuantizer):
    quantization_config: NVFP4Config

    def __init__(self, quantization_config: NVFP4Config, **kwargs: Any) -> None:
        # transformers loads only unquantized tensors for us, and is to cast them as it always does.
        super().__init__(quantization_config, pre_quantized=False)
        self._scheme = read_scheme(quantization_config.settings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of GPT-OSS and Llama 4 models from earlier releases hold a quantizer."""
        vars(self).update(state)
        saving.wrap_save_pretrained()

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = device_map if isinstance(device_map, dict) else {}
        # accelerate computes on the CPU only if nothing lies elsewhere.
        off = ("disk",) if set(places.values()) <= {"cpu", "disk"} else ("cpu", "disk")
        if offloaded := [name for name, place in places.items() if place in off]:
            raise UnsupportedError(
                f"hybrid_fp4 cannot offload, and device_map puts {offloaded[0]!r} on the CPU or "
                "the disk. Give the model more GPU memory, or run all of it on the CPU."
            )

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be one of {', '.join(map(str, FLOATS))}, got {dtype}")
        return dtype

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        """The base class would also forbid `model.half()`, which our layers allow."""
        if getattr(model.config, "distributed_config", None) is not None:
            raise UnsupportedError(
                "hybrid_fp4 cannot load under a distributed_config; use device_map, or nn.shard"
            )
        options = self.quantization_config
        shards = (
            files.Shards(options.folder) if options.folder else _shards(kwargs["checkpoint_files"])
        )
        checkpoint = Checkpoint(shards, self._scheme)
        layers, unused, left_out = planning.plan(model, checkpoint, options.folder is None)
        claims.untie(model, layers)
        self._filler = Filler(
            model, checkpoint, layers, options.activations, options.allow_fp8, dtype
        )
        self._passed_over = passed_over.read(checkpoint, unused, left_out, options.settings)
        self._dequantized = {name for name, layer in layers.items() if layer.kind == FP8}
        self._spellings = naming.other_spellings(model)
        # The plan has accounted for every tensor, and transformers would report ours as unexpected.
        self._needless = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = {"."}

    def update_weight_conversions(self, weight_conversions: Any, *args: Any, **kwargs: Any) -> Any:
        return [*weight_conversions, *self._spellings]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        model._keys_to_ignore_on_load_unexpected = self._needless
        device = self.quantization_config.device
        if device is None or device.type == "cpu":
            _detach_from_files(model)
        # The filler holds open files, which a copy or a pickle of the model could not take along.
        vars(self).pop("_filler").fill(device)
        if device is not None:
            model.to(device)
        recognition.fuse_mlps(model)
        skipped = {
            name: "the checkpoint holds it "
            + ("in FP8, and it was dequantized" if name in self._dequantized else "unquantized")
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear)
            or experts.holds_experts(module)
            or name in self._dequantized
        }
        label(model, skipped)
        vars(self).pop("_passed_over").attach_to(model)
        saving.prepare(model)
        saving.relabel(model, model)
        return model.requires_grad_(False).eval()

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def _shards(paths: list[str] | None) -> files.Shards:
    if not paths or not all(path.endswith(".safetensors") for path in paths):
        raise UnsupportedError(f"hybrid_fp4 reads only safetensors files, got {paths}")
    folder, names = Path(paths[0]).parent, [Path(path).name for path in paths]
    # transformers takes a single file even where newer shards were saved over it.
    shards = files.Shards(folder, () if names == [files.SINGLE_FILE] else names)
    shards.refuse_conflicts()
    paths[:] = map(str, shards.paths)
    return shards


def _detach_from_files(model: torch.nn.Module) -> None:
    """transformers leaves views of the files on the CPU, which would change along with them."""
    for tensor in model.state_dict(keep_vars=True).values():
        if tensor.is_cpu:
            tensor.data = tensor.data.clone()


@functools.cache
def register_quantizer() -> None:
    """Takes only names that transformers has no use for, so nothing that worked changes."""
    auto.register_quantizer(_METHOD)(NVFP4Quantizer)
    if MODELOPT not in auto.AUTO_QUANTIZATION_CONFIG_MAPPING:
        auto.register_quantization_config(MODELOPT)(NVFP4Config)
