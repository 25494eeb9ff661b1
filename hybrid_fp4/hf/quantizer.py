"""The `HfQuantizer` that `from_pretrained` calls before and after it loads the weights."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from hybrid_fp4.checkpoint import files
from hybrid_fp4.checkpoint.quant_config import MODELOPT, Settings, read_scheme
from hybrid_fp4.checkpoint.reader import FP8, Checkpoint
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.hf import experts, extra_tensors, load_plan, private, renaming, save, tied_weights
from hybrid_fp4.hf.load_weights import WeightLoader
from hybrid_fp4.nn import Linear
from hybrid_fp4.nn.projection import FLOATS
from hybrid_fp4.replace import gated_mlp
from hybrid_fp4.replace.layers import is_conv1d, record_outcome

# transformers uses the name "nvfp4" for a format of its own.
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
        """Only `load_model` gives `folder` and `device`. It finds the files itself, and places the
        model without accelerate, which transformers needs even for one device."""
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
        # transformers loads only the unquantized tensors, and must cast them as it usually does.
        super().__init__(quantization_config, pre_quantized=False)
        self._scheme = read_scheme(quantization_config.settings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Lets the GPT-OSS and Llama 4 models that release fab7b93 pickled be saved again."""
        vars(self).update(state)
        save.wrap_save_pretrained()

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = device_map if isinstance(device_map, dict) else {}
        # accelerate runs layers on the CPU only if all are there. Otherwise it offloads them.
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
        """Replaces the base class's method, which would forbid `model.half()`."""
        if getattr(model.config, "distributed_config", None) is not None:
            raise UnsupportedError(
                "hybrid_fp4 cannot load under a distributed_config; use device_map, or nn.shard"
            )
        options = self.quantization_config
        shards = (
            files.Shards(options.folder) if options.folder else _shards(kwargs["checkpoint_files"])
        )
        checkpoint = Checkpoint(shards, self._scheme)
        layers, unused, left_out = load_plan.plan(model, checkpoint, options.folder is None)
        tied_weights.untie(model, layers)
        self._loader = WeightLoader(
            model, checkpoint, layers, options.activations, options.allow_fp8, dtype
        )
        self._extras = extra_tensors.read(checkpoint, unused, left_out, options.settings)
        self._dequantized = {name for name, layer in layers.items() if layer.kind == FP8}
        self._extra_rules = renaming.extra_rules(model)
        # The plan has accounted for every tensor, and transformers would report ours as unexpected.
        self._ignored_keys = private.swap_ignored_key_patterns(model, {"."})

    def update_weight_conversions(self, weight_conversions: Any, *args: Any, **kwargs: Any) -> Any:
        return [*weight_conversions, *self._extra_rules]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        private.swap_ignored_key_patterns(model, self._ignored_keys)
        device = self.quantization_config.device
        if device is None or device.type == "cpu":
            _detach_from_files(model)
        # The loader holds open files, which cannot be copied or pickled, so it is dropped.
        vars(self).pop("_loader").load(device)
        if device is not None:
            model.to(device)
        gated_mlp.fuse_mlps(model)
        skipped = {
            name: "the checkpoint holds it "
            + ("in FP8, and it was dequantized" if name in self._dequantized else "unquantized")
            for name, module in model.named_modules()
            if (isinstance(module, torch.nn.Linear) and not isinstance(module, Linear))
            or is_conv1d(module)
            or experts.holds_experts(module)
            or name in self._dequantized
        }
        record_outcome(model, skipped)
        vars(self).pop("_extras").attach_to(model)
        save.prepare(model)
        save.update_config(model, model)
        return model.requires_grad_(False).eval()

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _shards(paths: list[str] | None) -> files.Shards:
    if not paths or not all(path.endswith(".safetensors") for path in paths):
        raise UnsupportedError(f"hybrid_fp4 reads only safetensors files, got {paths}")
    folder, names = Path(paths[0]).parent, [Path(path).name for path in paths]
    # transformers prefers a single file even to newer shards, so `Shards` chooses again.
    shards = files.Shards(folder, () if names == [files.SINGLE_FILE] else names)
    shards.refuse_conflicts()
    # transformers goes on to read this same list.
    paths[:] = map(str, shards.paths)
    return shards


def _detach_from_files(model: torch.nn.Module) -> None:
    """On the CPU, transformers leaves views of the files, which would change along with them."""
    for tensor in model.state_dict(keep_vars=True).values():
        if tensor.is_cpu:
            tensor.data = tensor.data.clone()


@functools.cache
def register_quantizer() -> None:
    """Registers only names that transformers does not use, so other checkpoints load as before."""
    auto.register_quantizer(_METHOD)(NVFP4Quantizer)
    if MODELOPT not in auto.AUTO_QUANTIZATION_CONFIG_MAPPING:
        auto.register_quantization_config(MODELOPT)(NVFP4Config)
