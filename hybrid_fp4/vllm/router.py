"""Runs the router of our experts on our kernels, where there are few tokens.

vLLM's GEMM and its choice of experts would each take about as long as a token's down projection.
"""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.target import default_device
from hybrid_fp4.dispatch import helper_kernels
from hybrid_fp4.ptx_kernels import router

_MOST_TOKENS = 256
# Each tile reads all of its tokens' K, so past one wave cuBLAS's larger tiles are faster.
_MOST_TILES = 128


def take_over(runner: Any) -> None:
    """`runner` is vLLM's `MoERunner`. A gate or a router of any other kind is left as it is."""
    method = getattr(runner.gate, "quant_method", None)
    if type(method) is UnquantizedLinearMethod:
        method.__class__ = RouterGemm
    choice = runner.router
    if type(choice) is FusedTopKRouter and choice.scoring_func == "softmax":
        choice.__class__ = SoftmaxTopK
    _compile_ahead(runner)


def _compile_ahead(runner: Any) -> None:
    """vLLM's first runs may all have too many tokens to reach these kernels."""
    moe, gate = runner.moe_config, runner.gate
    x = torch.zeros(1, moe.hidden_dim, dtype=moe.in_dtype, device=default_device())
    if isinstance(getattr(gate, "quant_method", None), RouterGemm) and _suits_gemm(x, gate.weight):
        helper_kernels.router_logits(x, torch.zeros_like(gate.weight, device=x.device))
    if isinstance(choice := runner.router, SoftmaxTopK):
        logits = x.new_zeros(1, moe.num_experts, dtype=getattr(gate, "out_dtype", None))
        if _suits_top_k(logits, choice.top_k):
            helper_kernels.softmax_top_k(logits, choice.top_k, choice.renormalize, None)


class RouterGemm(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if bias is None and not is_traced(x) and _suits_gemm(x, layer.weight):
            return helper_kernels.router_logits(x, layer.weight)
        return super().apply(layer, x, bias)


class SoftmaxTopK(FusedTopKRouter):
    def _compute_routing(
        self, hidden_states: torch.Tensor, router_logits: torch.Tensor, *others: Any, **named: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits = router_logits
        if is_traced(logits) or not _suits_top_k(logits, self.top_k):
            return super()._compute_routing(hidden_states, logits, *others, **named)
        # vLLM converts the index itself, if the experts want another type.
        is_padding = get_moe_padding_mask(len(logits))
        return helper_kernels.softmax_top_k(logits, self.top_k, self.renormalize, is_padding)


def _suits_gemm(x: torch.Tensor, weight: torch.Tensor) -> bool:
    if x.dtype is not weight.dtype or x.dtype not in (torch.float16, torch.bfloat16):
        return False
    if x.ndim != 2 or x.shape[1:] != weight.shape[1:] or x.shape[1] % router.K_MULTIPLE:
        return False
    return router.gemm_tiles(len(x), len(weight)) <= _MOST_TILES


def _suits_top_k(logits: torch.Tensor, top_k: int) -> bool:
    tokens, experts = logits.shape
    fits = top_k <= min(experts, router.MOST_PICKS) and experts <= router.MOST_EXPERTS
    return fits and tokens <= _MOST_TOKENS and logits.dtype in FLOAT_NAMES
