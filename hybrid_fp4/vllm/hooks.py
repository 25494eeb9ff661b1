"""Tests whether the installed vLLM has the hooks that we use, whatever its version."""

import importlib
import inspect
import re
from collections.abc import Iterator

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.vllm.options import NAME

NEWEST_TESTED = "0.36.0"

_LAYERS = "vllm.model_executor.layers"
_LOADER = "vllm.model_executor.model_loader"

# What we import fails loudly if it is gone. These are names that vLLM looks up on our objects, or
# that we look up on its own. If it stopped using one, our code could be skipped without an error.
NAMES_IN_USE = {
    "vllm.config.vllm": ("maybe_update_config", "additional_config", "weight_transfer_config"),
    "vllm.config.kernel": ("linear_backend", "linear_backend_per_quant", "monokernel"),
    "vllm.compilation.backends": ("inductor_compile_config",),
    "vllm.ir.ops.layernorm": ("rms_norm", "fused_add_rms_norm"),
    "vllm.envs": ("VLLM_BATCH_INVARIANT", "VLLM_RELOAD_MODE"),
    f"{_LAYERS}.linear": ("shard_ids", "total_num_kv_heads", "v_head_size"),
    f"{_LAYERS}.fused_moe.config": (
        "is_lora_enabled",
        "moe_backend",
        "qat_activation_key",
        "swiglu_limit",
        "use_all2all_kernels",
    ),
    f"{_LAYERS}.fused_moe.routed_experts": (
        "apply_router_weight_on_input",
        "maybe_roundup_sizes",
        "tp_shard_with_padding",
        "uses_weight_scale_2_pattern",
    ),
    f"{_LAYERS}.fused_moe.modular_kernel": ("expects_unquantized_inputs", "workspace_shapes"),
    f"{_LAYERS}.fused_moe.runner.moe_runner": ("moe_kernel",),
    f"{_LAYERS}.fused_moe.router.fused_topk_router": ("_compute_routing", "get_moe_padding_mask"),
    f"{_LAYERS}.fused_moe.experts.lora_experts_mixin": (
        "_lora_context",
        "apply_w13_lora",
        "apply_w2_lora",
    ),
    f"{_LOADER}.base_loader": ("create_model",),
    f"{_LOADER}.reload.layerwise": (
        "_layerwise_process",
        "_place_kernel_tensors",
        "_skip_layerwise_reload",
        "finalize_model_weights",
        "load_numel",
        "loaded_weights",
    ),
    f"{_LOADER}.reload.lifecycle": ("initialize_layerwise_reload",),
    "vllm.model_executor.models.utils": ("get_checkpoint_weight_mapper",),
    f"{_LOADER}.utils": ("apply_vllm_mapper", "process_weights_after_loading"),
}


def require_hooks() -> None:
    """Raises an error that names what is missing, if anything is."""
    if missing := list(_missing()):
        import vllm

        raise UnsupportedError(
            f"--quantization {NAME} cannot run in vLLM {vllm.__version__}: {'; '.join(missing)}. "
            f"Install vllm=={NEWEST_TESTED}, or leave the flag out"
        )


def _missing() -> Iterator[str]:
    try:
        # This imports all our modules, and with them all that they take from vLLM.
        importlib.import_module("hybrid_fp4.vllm.configs")
        for module, names in NAMES_IN_USE.items():
            words = set(re.findall(r"\w+", inspect.getsource(importlib.import_module(module))))
            yield from (f"{module} does not use {name}" for name in names if name not in words)
    except (ImportError, AttributeError) as error:
        yield str(error)
