"""Lets vLLM's Triton kernels for LoRA run on the CPU, interpreted.

Its CPU code has no LoRA for experts. The kernels need one compiled op, for which torch stands in.
"""

import torch
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU

GPU_WRAPPER = "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"


def install(patch):
    patch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    patch.setattr("vllm._custom_ops.moe_lora_align_block_size", sort_picks)
    patch.setattr("vllm.platforms.cpu.CpuPlatform.get_punica_wrapper", lambda *_: GPU_WRAPPER)


def wrapper_for(config, has_adapter):
    """The state of a batch. `has_adapter` holds 1 for each token that uses the one adapter."""
    wrapper = PunicaWrapperGPU(8, 8, "cpu", lora_config=config)
    wrapper.update_metadata(LoRAMapping(has_adapter, has_adapter), [1], 1, 128)
    return wrapper


def sort_picks(index, slot_of_token, experts, block, slots, *outputs):
    """For each adapter's slot, lists its tokens' picks by expert, in whole blocks."""
    *_, order, block_experts, counts, is_enabled, _, expert_map = outputs
    order, block_experts = order.view(slots, -1), block_experts.view(slots, -1)
    order.fill_(index.numel())
    for slot in range(slots):
        is_own, end = (slot_of_token[: len(index), None] == slot) & bool(is_enabled[slot]), 0
        for expert in range(experts):
            (picks,) = torch.nonzero((is_own & (index == expert)).flatten(), as_tuple=True)
            order[slot, end : end + len(picks)] = picks
            first, end = end, end + -(-len(picks) // block) * block
            local = expert if expert_map is None else expert_map[expert]
            block_experts[slot, first // block : end // block] = local
        counts[slot] = end
