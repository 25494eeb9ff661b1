"""Subclasses of vLLM's quantization configs, with our methods in place of their FP4 ones.

vLLM's models test the class and the name of a config, so we keep both. vLLM also goes on handling
ignore lists, FP8 layers and cache scales.
"""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4,
    compressed_tensors_moe_w4a8_mxfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as compressed_moe,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsW4A4Fp4,
    CompressedTensorsW4A4Mxfp4,
)
from vllm.model_executor.layers.quantization.modelopt import (
    ModelOptLinearMethod,
    ModelOptNvFp4FusedMoE,
)
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped, kNvfp4Static
from vllm.models.deepseek_v4.quant_config import DeepseekV4FP8Config
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from hybrid_fp4.checkpoint.quant_config import (
    COMPRESSED_TENSORS,
    MODELOPT,
    SIDE_FILE,
    Scheme,
    find_settings,
    is_gpt_oss,
    read_scheme,
)
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.target import OLDEST_CAPABILITY
from hybrid_fp4.vllm import refusals, whole_model
from hybrid_fp4.vllm.building import Builder
from hybrid_fp4.vllm.gpt_oss import GptOssMxfp4MoE, GptOssNvfp4MoE
from hybrid_fp4.vllm.linear_method import HybridFp4Linear
from hybrid_fp4.vllm.moe_method import HybridFp4ModelOptMoE, HybridFp4MoE
from hybrid_fp4.vllm.options import NAME, read_options

# A worker gets its config by unpickling it, so this import is all that runs there before the model.
whole_model.install()

_LAYERS = "quantized_layers"
_NVFP4_MOE = compressed_moe.CompressedTensorsW4A4Nvfp4MoEMethod
_MXFP4_MOE = (
    compressed_tensors_moe_w4a4_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod,
    compressed_tensors_moe_w4a8_mxfp4.CompressedTensorsW4A8Mxfp4MoEMethod,
)


class _WithOurMethods:
    nvfp4_settings: dict[str, Any]
    nvfp4_scheme: Scheme
    online_quantization_config: Any
    packed_modules_mapping: dict[str, list[str]]
    is_for_gpt_oss = False

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return OLDEST_CAPABILITY

    def maybe_update_config(self, model: str, hf_config: Any = None, revision: Any = None) -> None:
        """The side file may hold a key that changes what the tensors mean."""
        super().maybe_update_config(model, hf_config, revision)  # type: ignore[misc]
        self._read_checkpoint(hf_config, _read_side_file(model, revision))

    def _read_checkpoint(self, hf_config: Any, side_file: dict[str, Any]) -> None:
        self.nvfp4_scheme = _scheme(self.nvfp4_settings, side_file)
        self.is_for_gpt_oss = getattr(hf_config, "model_type", None) == "gpt_oss"

    def apply_vllm_mapper(self, mapper: Any) -> None:
        """vLLM calls this where its model names layers differently from the checkpoint."""
        super().apply_vllm_mapper(mapper)  # type: ignore[misc]
        # A model's rules are written for the keys of tensors, and may need the dot after a layer.
        keys = mapper.apply_list([f"{name}." for name in self.nvfp4_scheme.dynamic_layers])
        names = frozenset(key.removesuffix(".") for key in keys)
        self.nvfp4_scheme = self.nvfp4_scheme._replace(dynamic_layers=names)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        vllms_choice = super().get_quant_method  # type: ignore[misc]
        # vLLM's NVFP4 methods would look for a kernel of their own, and fail where there is none.
        with skip_checkpoint_backend_selection():
            method = vllms_choice(layer, prefix)
        if isinstance(method, ModelOptLinearMethod) and method.spec.weight == kNvfp4Static:
            return HybridFp4Linear(self._builder(prefix, method.spec.activation is None))
        if isinstance(getattr(layer, "scheme", None), CompressedTensorsW4A4Fp4):
            return HybridFp4Linear(self._builder(prefix, vars(layer).pop("scheme").use_a16))
        if isinstance(method, ModelOptNvFp4FusedMoE):
            kind = GptOssNvfp4MoE if self.is_for_gpt_oss else HybridFp4ModelOptMoE
            return kind(self._builder(prefix, method.use_a16), method.moe)
        if isinstance(method, _NVFP4_MOE):
            return HybridFp4MoE(self._builder(prefix, method.use_a16), method.moe)
        if isinstance(getattr(layer, "scheme", None), CompressedTensorsW4A4Mxfp4):
            del layer.scheme
            return HybridFp4Linear(self._builder(prefix, True, is_mxfp4=True))
        if isinstance(method, _MXFP4_MOE):
            return HybridFp4MoE(self._builder(prefix, True, is_mxfp4=True), method.moe)
        # vLLM runs this layer itself, so its method is made again, this time with a kernel.
        return vllms_choice(layer, prefix)

    def _builder(self, prefix: str, is_weight_only: bool, is_mxfp4: bool = False) -> Builder:
        engine = get_current_vllm_config()
        refusals.check_engine(engine)
        if self.online_quantization_config is not None:
            raise UnsupportedError(
                f"--quantization {NAME} takes no --quantization-config; use --additional-config"
            )
        options = read_options(engine.additional_config, self.nvfp4_scheme)
        # Latent attention gets this weight by multiplying the identity, which must be exact.
        if prefix.endswith("kv_b_proj"):
            options = options._replace(activations="16bit", allow_fp8=False)
        own = prefix.rpartition(".")[2]
        merged = self.packed_modules_mapping.get(own, [own])
        parts = [prefix.removesuffix(own) + part for part in merged]
        return Builder(
            prefix, self.nvfp4_scheme.for_layer(parts, is_weight_only), options, is_mxfp4
        )


class _ForModelOpt(_WithOurMethods):
    def get_checkpoint_weight_mapper(self) -> Any:
        mapper = super().get_checkpoint_weight_mapper()  # type: ignore[misc]
        return mapper | GptOssNvfp4MoE.mapper() if self.is_for_gpt_oss else mapper


class ModelOptConfig(_ForModelOpt, modelopt.ModelOptNvFp4Config):
    pass


class ModelOptMixedConfig(_ForModelOpt, modelopt.ModelOptMixedPrecisionConfig):
    pass


class CompressedTensorsConfig(_WithOurMethods, compressed_tensors.CompressedTensorsConfig):
    pass


class GptOssConfig(_WithOurMethods, mxfp4.GptOssMxfp4Config):
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, RoutedExperts):
            return super().get_quant_method(layer, prefix)
        builder = self._builder(prefix, True, is_mxfp4=True)
        return GptOssMxfp4MoE(builder, layer.moe_config)


class DeepseekV4Config(_WithOurMethods, DeepseekV4FP8Config):
    """Its linear layers are FP8. Its experts are MXFP4, or NVFP4 where `moe_quant_algo` says so."""

    def _read_checkpoint(self, hf_config: Any, side_file: dict[str, Any]) -> None:
        experts = getattr(hf_config, "expert_dtype", "fp4")
        if (hf_config.model_type, experts) != ("deepseek_v4", "fp4"):
            raise UnsupportedError(
                f"the checkpoint is {hf_config.model_type} with {experts} experts; of that family "
                f"--quantization {NAME} runs deepseek_v4 with fp4 experts"
            )
        self.nvfp4_scheme = _deepseek_v4_scheme(self.nvfp4_settings, side_file)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts) and self.nvfp4_scheme.has_mxfp4:
            mapping = self.packed_modules_mapping
            if not is_layer_skipped(prefix, self.ignored_layers, mapping):
                return HybridFp4MoE(self._builder(prefix, True, is_mxfp4=True), layer.moe_config)
        return super().get_quant_method(layer, prefix)


class _ListedInSideFile(ModelOptMixedConfig):
    """The config of an older mixed export, which lists its layers only in the side file.

    It is empty until vLLM says where the checkpoint is.
    """

    def __init__(self) -> None:
        pass

    def maybe_update_config(self, model: str, hf_config: Any = None, revision: Any = None) -> None:
        side_file = _read_side_file(model, revision)
        self.nvfp4_settings, stub = side_file, self.nvfp4_settings
        self._read_checkpoint(hf_config, stub)
        self.__dict__ |= vars(ModelOptMixedConfig.from_config(side_file))


def config_for(settings: dict[str, Any]) -> Any:
    config: Any
    if settings.get("quant_method") == DeepseekV4Config.get_name():
        config = DeepseekV4Config.from_config(settings)
        config.nvfp4_scheme = _deepseek_v4_scheme(settings, {})
    elif _is_mixed(settings) and _LAYERS not in settings.get("quantization", settings):
        config = _ListedInSideFile()
    else:
        scheme = _scheme(settings, {})
        config = _kind(settings).from_config(settings)
        config.nvfp4_scheme = scheme
    config.nvfp4_settings = settings
    return config


def _kind(settings: dict[str, Any]) -> Any:
    if settings.get("quant_method") == COMPRESSED_TENSORS:
        return CompressedTensorsConfig
    if is_gpt_oss(settings):
        return GptOssConfig
    if _is_mixed(settings):
        return ModelOptMixedConfig
    if ModelOptConfig.override_quantization_method(settings, None):
        return ModelOptConfig
    raise UnsupportedError(
        f"the checkpoint's quant_method is {settings.get('quant_method')!r}; "
        f"--quantization {NAME} runs modelopt, {COMPRESSED_TENSORS} or mxfp4"
    )


def _is_mixed(settings: dict[str, Any]) -> bool:
    return ModelOptMixedConfig.override_quantization_method(settings, None) is not None


def _read_side_file(model: str, revision: str | None) -> dict[str, Any]:
    return get_hf_file_to_dict(SIDE_FILE, model, revision) or {}


def _scheme(settings: dict[str, Any], others: dict[str, Any]) -> Scheme:
    return read_scheme(find_settings({"quantization_config": settings}, others))


def _deepseek_v4_scheme(settings: dict[str, Any], side_file: dict[str, Any]) -> Scheme:
    """vLLM has renamed the method, and goes by `moe_quant_algo` whatever else the settings list."""
    if str(settings.get("moe_quant_algo")).upper() == "NVFP4":
        return _scheme(settings | {"quant_method": MODELOPT, "quant_algo": "NVFP4"}, side_file)
    return read_scheme(settings | {"quant_method": "fp8", "expert_dtype": "fp4"})
