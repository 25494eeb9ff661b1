"""Our method for vLLM's routed experts. As with linear layers, ours becomes `layer.nvfp4`."""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kNvfp4Dynamic,
    kNvfp4DynamicToken,
)

from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.epilogue import ACTIVATIONS, Activation, ClampedSwiGLU
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, CODES, INPUT_SCALE
from hybrid_fp4.vllm import modular, parameters, refusals, reloading
from hybrid_fp4.vllm.building import Builder
from hybrid_fp4.vllm.loaders import Loader
from hybrid_fp4.vllm.marks import marked
from hybrid_fp4.vllm.parameters import BIAS
from hybrid_fp4.warming import warmup


class HybridFp4MoE(FusedMoEMethodBase):
    stems = "w13_", "w2_"
    """How the names of the parameters begin: those of gate and up, and those of down."""

    def __init__(self, builder: Builder, moe: Any) -> None:
        super().__init__(moe)
        refusals.check_experts(builder.name, moe)
        self.builder = _as_trained(builder, moe.qat_activation_key)
        self.activation = self._activation()
        self.is_modular = modular.is_needed(moe)
        # Each rank's experts get the tokens of all data-parallel ranks.
        tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        self.max_tokens = tokens * moe.dp_size * moe.pcp_size

    def _activation(self) -> Activation:
        return _activation(self.builder, self.moe)

    def maybe_roundup_sizes(self, hidden: int, inner: int, *others: Any) -> tuple[int, int]:
        """Rounds a rank's share up to whole blocks. The last ranks are then padded with zeros."""
        self.builder.require_blocks("hidden size", hidden)
        self.builder.require_blocks("intermediate size", inner * self.moe.tp_size)
        if (exchanged := super().maybe_roundup_sizes(hidden, inner, *others)[0]) != hidden:
            raise UnsupportedError(
                f"this --all2all-backend would pad the hidden size of {self.builder.name} from "
                f"{hidden} to {exchanged}; use allgather_reducescatter"
            )
        if inner % self.builder.block:
            self._split_in_whole_blocks(inner)
        return hidden, round_up(inner, self.builder.block)

    def _split_in_whole_blocks(self, inner: int) -> None:
        # vLLM would still split biases and adapters evenly.
        if self.moe.has_bias or self.moe.is_lora_enabled:
            extras = "biases" if self.moe.has_bias else "LoRA"
            raise UnsupportedError(
                f"{self.builder.name} has {extras}, so a rank's intermediate size must be a "
                f"multiple of {self.builder.block}, got {inner}; use --enable-expert-parallel"
            )
        self.moe.tp_shard_with_padding = True

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        weight_loader: Loader,
        **_: Any,
    ) -> None:
        count, hidden, inner = num_experts, hidden_size, intermediate_size_per_partition
        halves = 2 if self.moe.is_act_and_mul else 1
        shapes = (count, halves * inner, hidden), (count, hidden, inner)
        scale_shapes = (count, halves), (count,)
        for stem, shape, scales in zip(self.stems, shapes, scale_shapes, strict=True):
            tensors = dict(self.builder.unfilled(shape, scales))
            if INPUT_SCALE in tensors:
                of_all_ranks = tensors[INPUT_SCALE].new_empty(layer.global_num_experts, *scales[1:])
                tensors[INPUT_SCALE] = marked(INPUT_SCALE, of_all_ranks)
            if self.moe.has_bias:
                tensors[BIAS] = marked(BIAS, torch.empty(shape[:2], dtype=params_dtype))
            for part, data in tensors.items():
                loader = self._loader(layer, stem, part, weight_loader)
                is_matrix = part in (CODES, BLOCK_SCALES)
                # This tells vLLM's loader whether to cut the tensor among ranks.
                kind = "group" if is_matrix else "tensor"
                parameter = _parameter(data, weight_loader=loader, quant_method=kind)
                sizes = self._stored_sizes(stem, data) if is_matrix else {}
                parameters.register(layer, self.builder, stem, part, parameter, sizes)

    def _stored_sizes(self, stem: str, data: torch.Tensor) -> dict[int, int]:
        """Ranks do not split the hidden size, so every stored matrix has all of it."""
        dim = -1 if stem == self.stems[0] else -2
        return {dim: data.shape[dim]}

    def _loader(self, layer: Any, stem: str, part: str, vllms: Loader) -> Loader:
        return _load_input_scale if part == INPUT_SCALE else vllms

    def _rearrange(self, layer: Any) -> None:
        """Brings the loaded parameters into the layout that `Builder.experts` takes."""

    def process_weights_after_loading(self, layer: Any) -> None:
        reloading.mark_missing(layer)
        self._rearrange(layer)
        w13, w2 = (parameters.take(layer, self.builder, stem) for stem in self.stems)
        if self.moe.tp_rank * layer.intermediate_size_per_partition >= self.moe.intermediate_size:
            # This rank holds only padding, and scales of zero would be taken for damage.
            for tensors in (w13, w2):
                tensors[BLOCK_SCALES].fill_(1)
        biases: Any = None
        if self.moe.has_bias:
            biases = parameters.pop(layer, [stem + BIAS for stem in self.stems])
        settings = {
            "activation": self.activation,
            "weights_on_input": layer.apply_router_weight_on_input and not self.is_modular,
        }
        is_reload = reloading.is_reload(layer)
        reloading.put(
            layer,
            self.builder.name,
            lambda: self.builder.experts(w13, w2, biases, layer.expert_map, **settings),
        )
        if self.is_modular or self.moe.use_ep:
            self._leave_empty_parameters(layer)
        if not is_reload:
            self._start(layer)

    def _leave_empty_parameters(self, layer: Any) -> None:
        """vLLM's modular kernel reads the number of experts and the device off the weights.

        A reload also goes on looking them up for other ranks' experts, after ours are complete.
        """
        codes, name = layer.nvfp4.experts.down_proj.codes, self.builder.name
        is_here = None if layer.expert_map is None else (layer.expert_map >= 0).tolist()

        def skip_others(
            param: torch.Tensor,
            loaded_weight: torch.Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool:
            if is_here is None or is_here[expert_id]:
                raise UnsupportedError(f"{name} is loaded already; use vLLM's reload_weights")
            return False

        for own in ("weight", *(self.builder.scheme.names[part] for part in self.builder.parts)):
            for stem in HybridFp4MoE.stems:
                empty = codes.new_empty(len(codes), 0, 0)
                layer.register_parameter(stem + own, _parameter(empty, weight_loader=skip_others))

    def _start(self, layer: Any) -> None:
        if self.is_modular:
            self.moe_quant_config = modular.QUANT_CONFIG
            self.moe_kernel = modular.kernel_for(self.moe, layer.nvfp4)
        if self.moe.is_lora_enabled:
            unfused = self.moe_kernel.fused_experts.unfused
            unfused.warm_up(self.max_tokens * layer.top_k, layer.params_dtype)
        warmup(layer.nvfp4, self.max_tokens, dtype=layer.params_dtype, top_k=layer.top_k)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return modular.QUANT_CONFIG

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if not self.is_modular:
            # vLLM runs the shared experts itself, and adds up the ranks' results.
            return layer.nvfp4(x, topk_ids, topk_weights)
        return self.moe_kernel.apply(
            hidden_states=x,
            w1=layer.w13_weight,
            w2=layer.w2_weight,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )


class HybridFp4ModelOptMoE(HybridFp4MoE):
    """vLLM's loader knows ModelOpt's layouts of scales only if "ModelOpt" is in the class name."""

    def uses_weight_scale_2_pattern(self) -> bool:
        return True


def _activation(builder: Builder, moe: Any) -> Activation:
    name, limit = moe.activation.value, moe.swiglu_limit
    if limit is None:
        if (plain := name.removesuffix("_no_mul")) in ACTIVATIONS:
            return plain
    elif name == "silu":
        return ClampedSwiGLU(limit)
    elif name == "swigluoai_uninterleave":
        alpha = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha
        return ClampedSwiGLU(limit, alpha, moe.swiglu_beta or 0.0)
    clamped = "" if limit is None else " with a limit"
    raise UnsupportedError(f"{builder.name} uses {name}{clamped}, which hybrid_fp4 cannot serve")


def _as_trained(builder: Builder, activation_key: Any) -> Builder:
    """A model's code may know how its experts' inputs were quantized better than the checkpoint."""
    if activation_key in (None, kNvfp4Dynamic) or builder.is_mxfp4:
        return builder
    if activation_key != kNvfp4DynamicToken:
        raise UnsupportedError(
            f"{builder.name} was trained for inputs in {activation_key}, which hybrid_fp4 cannot "
            "serve"
        )
    scheme = builder.scheme
    scheme = scheme._replace(has_dynamic_inputs=scheme.reads_input_scale(builder.name))
    return replace(builder, scheme=scheme, has_placeholder_scales=True)


def _parameter(data: torch.Tensor, **attributes: Any) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(data, requires_grad=False)
    vars(parameter).update(attributes)
    return parameter


def _load_input_scale(
    param: torch.Tensor,
    loaded_weight: torch.Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool:
    """Replaces vLLM's loader, which would skip the experts of other ranks."""
    scales = param.data[expert_id]
    target = scales if shard_id == "w2" else scales[int(shard_id == "w3")]
    target.copy_(loaded_weight.reshape(()))
    return True


# Without this, some models would call the loader with no expert.
vars(_load_input_scale)["supports_moe_loading"] = True
