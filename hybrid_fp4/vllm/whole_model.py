"""What is done to a whole model, after vLLM has built it and before its weights are loaded.

vLLM shows a quantization method only single layers, so we wrap its `create_model` to see the rest.
"""

import functools
import inspect
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.target import default_device, target_of
from hybrid_fp4.vllm import norm_pass, reload_watcher, router, stale_replies
from hybrid_fp4.vllm.fusion import fuse_gated_mlps
from hybrid_fp4.vllm.linear_method import HybridFp4Linear
from hybrid_fp4.vllm.moe_method import HybridFp4ModelOptMoE, HybridFp4MoE
from hybrid_fp4.vllm.options import NAME


@functools.cache
def install() -> None:
    """Models without the flag pass through unchanged."""
    create_model = BaseModelLoader.create_model

    @functools.wraps(create_model)
    def create_and_prepare(
        loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
    ) -> torch.nn.Module:
        if model_config.quantization == NAME and _is_on_hopper():
            norm_pass.install(vllm_config.compilation_config)
        model = create_model(loader, vllm_config, model_config, *args, **kwargs)
        # Some drafts are built with the target's quantization, whatever their own config says.
        if model_config.quantization == NAME or any(map(_is_ours, model.modules())):
            is_draft = model_config is not vllm_config.model_config
            prepare(model, vllm_config, model_config if is_draft else None)
        return model

    BaseModelLoader.create_model = create_and_prepare
    reload_watcher.install()
    stale_replies.install()


def prepare(model: torch.nn.Module, engine: Any, draft: Any = None) -> None:
    """`draft` is the model's `ModelConfig`, if it is a draft."""
    for name, layer in model.named_modules():
        if _bypasses_us(layer):
            raise UnsupportedError(
                f"this model runs the FP4 weights of {name} by its own {type(layer).__name__}, "
                f"which does not use --quantization {NAME}; leave the flag out"
            )
    # An adapter adds to gate and up before the activation.
    if engine.lora_config is None:
        fuse_gated_mlps(model)
    for runner in model.modules():
        if isinstance(runner, MoERunner) and _is_ours(runner.routed_experts) and _is_on_hopper():
            router.take_over(runner)
    _name_loaders(model)
    watcher = reload_watcher.ReloadWatcher(model, _why_no_reloading(model, engine), draft)
    if engine.weight_transfer_config is not None:
        watcher.validate_weight_reload()
    model.add_module(NAME, watcher)


def _is_on_hopper() -> bool:
    """Our kernels for the norm and the router have run and been timed nowhere else."""
    return target_of(default_device()).capability == 90


def _name_loaders(model: torch.nn.Module) -> None:
    """The layerwise reload that we need would fail halfway, on a loader that has no name."""
    for parameter in model.parameters():
        loader = getattr(parameter, "weight_loader", None)
        if isinstance(loader, functools.partial):
            vars(loader).setdefault("__name__", "partial_loader")


def _why_no_reloading(model: torch.nn.Module, engine: Any) -> str | None:
    # Its loader writes the experts' global scales past the hook that a layerwise reload needs.
    if type(model).__name__ == "Llama4ForConditionalGeneration":
        methods = (getattr(layer, "quant_method", None) for layer in model.modules())
        if any(isinstance(method, HybridFp4ModelOptMoE) for method in methods):
            return "the experts of Llama 4 cannot be reloaded or transferred in ModelOpt's format"
    for name, parameter in model.named_parameters():
        loader = getattr(parameter, "weight_loader", None)
        # A layerwise reload hands over the new tensor by this name, or else leaves it at zero.
        if loader is not None and "param" not in inspect.signature(loader).parameters:
            return f"this model's loader of {name} does not work in a layerwise reload"
    if engine.lora_config is None:
        return None
    reason = "cannot be reloaded or transferred with --enable-lora"
    # Its loader does not know the names that LoRA gives to layers, and would fail halfway.
    if type(model).__name__ == "GptOssForCausalLM":
        return f"the weights of GPT-OSS {reason}"
    # Where vLLM has this prefix, it expects it in the experts' names, and skips a checkpoint's.
    if any(hasattr(layer, "lora_base_layer_prefix") for layer in model.modules()):
        return f"before vLLM 0.36, the weights of experts {reason}"
    return None


def _is_ours(layer: torch.nn.Module) -> bool:
    return isinstance(getattr(layer, "quant_method", None), (HybridFp4Linear, HybridFp4MoE))


def _bypasses_us(layer: torch.nn.Module) -> bool:
    """Some models choose their experts' method themselves, without asking the config."""
    if _is_ours(layer):
        return False
    stem = "weight" if isinstance(layer, (LinearBase, ParallelLMHead)) else "w13_weight"
    # The checkpoints that we accept hold bytes only where they hold FP4 codes.
    return any(
        name in (stem, f"{stem}_packed") and parameter.dtype == torch.uint8
        for name, parameter in layer.named_parameters(recurse=False)
    )
