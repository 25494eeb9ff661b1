"""A worker extension. Importing it stands in for the compiled CPU ops, which vLLM's wheel lacks.

None of them touches a quantized weight. Caches are [block, head, slot in the block, feature].
"""

import gc

import torch
from vllm import _cpu_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    for token, slot in enumerate(slot_mapping.tolist()):
        if slot >= 0:
            block, place = divmod(slot, key_cache.shape[2])
            key_cache[block, :, place] = key[token]
            value_cache[block, :, place] = value[token]


def attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **rest):
    assert rest["causal"] and not rest["softcap"]
    block_size, bounds = key_cache.shape[2], query_start_loc.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        first, end = bounds[request : request + 2]
        positions = torch.arange(length)
        blocks = rest["block_table"][request, positions // block_size].long()
        keys, values = (
            cache[blocks, :, positions % block_size]
            .float()
            .repeat_interleave(query.shape[1] // cache.shape[1], 1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[first:end].float(), keys) * rest["scale"]
        scores.masked_fill_(positions > positions[length - (end - first) :, None], -torch.inf)
        if (sinks := rest.get("s_aux")) is not None:
            scores = torch.cat(
                [scores, sinks.float()[:, None, None].expand(-1, end - first, 1)], -1
            )
        output[first:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values)


def gather_unevenly(communicator, tensors, dim=0, sizes=None):
    everyones = [None] * communicator.world_size
    torch.distributed.all_gather_object(everyones, tensors, communicator.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*everyones, strict=True)]


def scatter_sums_unevenly(communicator, tensor, dim=-1, sizes=None):
    total = tensor.float()
    torch.distributed.all_reduce(total, group=communicator.cpu_group)
    return total.split(sizes, dim)[communicator.rank_in_group].to(tensor.dtype)


# Data parallelism needs these two, which vLLM has only for GPUs.
CpuCommunicator.all_gatherv = gather_unevenly
CpuCommunicator.reduce_scatterv = scatter_sums_unevenly
torch.ops._C.init_cpu_memory_env = lambda *_: None
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache = write_cache
_cpu_ops.cpu_attention_with_kv_cache = attention


class Extension:
    def our_weights(self):
        """The shape of each of our weights on this rank, and the activations of its layer."""
        model = self.model_runner.get_model()
        return {
            name: [list(weight.weight.shape), layer.activations]
            for name, module in model.named_modules()
            if hasattr(module, "nvfp4")
            for layer in module.nvfp4.children()
            for weight in [getattr(layer, "down_proj", layer)]
        }

    def count_loaded_codes(self):
        """The parameters that vLLM's loader filled with codes, and that something still holds."""
        gc.collect()
        parameters = (
            value for value in gc.get_objects() if issubclass(type(value), torch.nn.Parameter)
        )
        held = [value for value in parameters if value.numel() and not value.is_meta]
        return sum(value.dtype == torch.uint8 for value in held)
