"""Our experts as the middle step of vLLM's modular MoE kernel.

vLLM's own steps before and after it send tokens to their experts' ranks and back, and its LoRA
layer works only through such a kernel.
"""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from hybrid_fp4.vllm.layers import RankExperts
from hybrid_fp4.vllm.unfused import UnfusedExperts

QUANT_CONFIG = FUSED_MOE_UNQUANTIZED_CONFIG
"""Tokens travel between ranks in 16 bits, and in W4A4 our layer quantizes what arrives."""


def is_needed(moe: Any) -> bool:
    """Otherwise our layer is called directly, which takes the host less time and saves a copy."""
    return moe.is_lora_enabled or moe.moe_parallel_config.use_all2all_kernels


def kernel_for(moe: Any, layer: RankExperts) -> Any:
    return make_moe_kernel(QUANT_CONFIG, moe, ModularExperts, experts_kwargs={"layer": layer})


class ModularExperts(LoRAExpertsMixin, FusedMoEExpertsModular):
    expects_unquantized_inputs = True

    def __init__(self, moe_config: Any, quant_config: Any, layer: RankExperts) -> None:
        super().__init__(moe_config, quant_config)
        count, hidden = layer.experts.num_experts, moe_config.hidden_dim
        inner = moe_config.intermediate_size_per_partition
        self.layer, self.unfused = layer, UnfusedExperts(layer, inner)
        # vLLM's LoRA kernels choose their tiles from the shapes of the weights.
        self.weight_shapes = {
            "w1": torch.empty(count, moe_config.w13_num_shards * inner, hidden, device="meta"),
            "w2": torch.empty(count, hidden, inner, device="meta"),
        }

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def _is_checked_by_our_method(*_: Any) -> bool:
        """vLLM asks the questions below only to choose among its own experts."""
        return True

    _supports_current_device = _supports_no_act_and_mul = _is_checked_by_our_method
    _supports_quant_scheme = _supports_activation = _is_checked_by_our_method
    _supports_parallel_config = _is_checked_by_our_method

    def workspace_shapes(self, tokens: int, _: int, hidden: int, *__: Any) -> tuple[Any, ...]:
        """We need neither of the two workspaces. The last shape is the result's."""
        return (0,), (0,), (tokens, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        """`apply` has already weighted and summed each token's picks."""
        return TopKWeightAndReduceNoOP()

    def apply(
        self,
        *,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if apply_router_weight_on_input:  # The step before ours has done so.
            topk_weights = torch.ones_like(topk_weights)
        if self._lora_context is None:
            output.copy_(self.layer(hidden_states, topk_ids, topk_weights))
        else:
            rows = self._with_adapters(hidden_states, topk_ids, topk_weights, expert_map)
            torch.sum(rows, 1, out=output)

    def _with_adapters(
        self, x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor, expert_map: Any
    ) -> torch.Tensor:
        context, parts = self._lora_context, self.unfused.gate_and_up(x, index)
        shared = {"topk_weights": weights, "num_tokens": len(x), "top_k_num": index.shape[1]}
        shared |= self.weight_shapes
        # With GPT-OSS's activation, vLLM takes gate and up to alternate. Otherwise they are halves.
        axis = -1 if self.moe_config.activation.value == "swigluoai" else -2
        both = torch.stack(parts, axis)
        order, experts, padded_count, mapping = self.apply_w13_lora(
            context, y=both.flatten(-2), x=x, topk_ids=index, expert_map=expert_map, **shared
        )
        hidden = self.unfused.activate(list(both.unbind(axis))).contiguous()
        rows = self.unfused.down(hidden, index, weights)
        self.apply_w2_lora(
            context,
            y=rows,
            x=hidden.flatten(0, 1),
            sorted_token_ids_lora=order,
            expert_ids_lora=experts,
            num_tokens_post_padded_lora=padded_count,
            token_lora_mapping=mapping,
            **shared,
        )
        return rows
