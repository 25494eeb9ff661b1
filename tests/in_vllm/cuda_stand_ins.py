"""Lets vLLM's CUDA platform run where its compiled extensions are missing, or do not load.

Torch code then stands in for the few ops that the tests reach. None touches a quantized weight.
"""

import importlib
import sys
import types

import torch

_FLASH_ATTENTION = "vllm.vllm_flash_attn._vllm_fa2_C"


def install():
    if _replace_if_missing("vllm._C_stable_libtorch"):
        from vllm.utils import platform_utils

        # FlashAttention is imported whichever attention runs.
        sys.modules[_FLASH_ATTENTION] = types.ModuleType(_FLASH_ATTENTION)
        torch.ops._C.cutlass_scaled_mm_supports_fp8 = lambda _: False
        torch.ops._C.cutlass_scaled_mm_supports_block_fp8 = lambda _: False
        torch.ops._C.weak_ref_tensor = torch.Tensor.detach
        torch.ops._C.silu_and_mul = None  # It is looked up, but with no custom ops never called.
        # vLLM then copies its inputs to the GPU, and needs no op to map pinned memory.
        platform_utils.is_uva_available = lambda: False
    if _replace_if_missing("vllm._moe_C_stable_libtorch"):
        torch.ops._moe_C.topk_softmax = _topk_softmax
    # An engine calls this as it shuts down, and torch 2.11 lacks it.
    vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)


def _replace_if_missing(name):
    try:
        importlib.import_module(name)
    except ImportError:
        sys.modules[name] = types.ModuleType(name)
        return True
    return False


def _topk_softmax(weights, index, _, logits, renormalize, bias, is_padding):
    assert bias is None
    top, picks = logits.float().softmax(-1).topk(index.shape[1])
    weights.copy_(top / top.sum(-1, keepdim=True) if renormalize else top)
    index.copy_(picks if is_padding is None else picks.masked_fill(is_padding[:, None], -1))
