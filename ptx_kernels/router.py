"""An MoE layer's router for few tokens: its GEMM, and the choice of experts. See `csrc/routing`.

Tensors are contiguous, not empty and on the current device. Those of the GEMM start at a multiple
of 16 bytes.
"""

import torch

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.base import load_described
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Struct, Words

MOST_EXPERTS, MOST_PICKS = 512, 32
K_MULTIPLE = 32

_TILE_TOKENS, _TILE_EXPERTS = 16, 8
_GEMM_WARPS, _TOP_K_WARPS = 16, 4
_VECTOR_VALUES = 8


def gemm_tiles(tokens: int, experts: int) -> int:
    return ceil_div(tokens, _TILE_TOKENS) * ceil_div(experts, _TILE_EXPERTS)


def logits(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    tokens, (experts, k) = x.shape[0], weight.shape
    start = load_described(describe_gemm, x.device, FLOAT_NAMES[x.dtype], tokens, experts, k)
    result = x.new_empty(tokens, experts)
    start([0, x.data_ptr(), weight.data_ptr(), result.data_ptr()])
    return result


def softmax_top_k(
    logits: torch.Tensor, top_k: int, renormalizes: bool, is_padding: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, experts = logits.shape
    arguments = FLOAT_NAMES[logits.dtype], tokens, experts, top_k, renormalizes
    start = load_described(describe_top_k, logits.device, *arguments)
    weights = logits.new_empty(tokens, top_k, dtype=torch.float32)
    index = logits.new_empty(tokens, top_k, dtype=torch.int32)
    padding = 0 if is_padding is None else is_padding.data_ptr()
    start([0, logits.data_ptr(), padding, weights.data_ptr(), index.data_ptr()])
    return weights, index


def describe_gemm(x_format: str, tokens: int, experts: int, k: int, target: Target) -> Program:
    launch = Launch(
        Source("routing/router_gemm.cu", (("FORMAT", x_format), ("WARPS", _GEMM_WARPS))),
        blocks=gemm_tiles(tokens, experts),
        threads=_GEMM_WARPS * 32,
        params=Struct(
            Words(1, ("x", "weight", "logits")),
            tokens=tokens,
            experts=experts,
            row_vectors=k // _VECTOR_VALUES,
            expert_tiles=ceil_div(experts, _TILE_EXPERTS),
        ),
        use_pdl=target.has_dependent_launch,
    )
    return Program((launch,))


def describe_top_k(
    logits_format: str, tokens: int, experts: int, top_k: int, renormalizes: bool, target: Target
) -> Program:
    defines = ("FORMAT", logits_format), ("VALUES", ceil_div(experts, 32)), ("WARPS", _TOP_K_WARPS)
    launch = Launch(
        Source("routing/softmax_top_k.cu", defines),
        blocks=ceil_div(tokens, _TOP_K_WARPS),
        threads=_TOP_K_WARPS * 32,
        params=Struct(
            Words(1, ("logits", "is_padding", "weights", "index")),
            tokens=tokens,
            experts=experts,
            top_k=top_k,
            renormalizes=int(renormalizes),
        ),
        use_pdl=target.has_dependent_launch,
    )
    return Program((launch,))
