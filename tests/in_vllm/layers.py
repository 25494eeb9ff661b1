"""Builds and fills vLLM's layers, with no engine."""

import contextlib
import json

import pytest
import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.utils.torch_utils import set_default_torch_dtype

from hybrid_fp4.vllm import configs
from tests.support import served
from tests.support.helpers import ROOT

HIDDEN, EXPERTS = 64, 4


@contextlib.contextmanager
def on_rank(rank=0, ranks=1, expert_parallel=False, **options):
    """As while vLLM builds and loads a model."""
    engine = VllmConfig(additional_config={"hybrid_fp4": options})
    engine.parallel_config.enable_expert_parallel = expert_parallel
    engine.scheduler_config.max_num_batched_tokens = 8
    with (
        pytest.MonkeyPatch.context() as patch,
        set_current_vllm_config(engine),
        set_default_torch_dtype(torch.bfloat16),
    ):
        patch.setattr(distributed.get_tp_group(), "rank_in_group", rank)
        patch.setattr(distributed.get_tp_group(), "world_size", ranks)
        yield engine


def config_of(export, **changes):
    settings = json.loads((ROOT / "tests/data" / export / "config.json").read_text())
    return configs.config_for(settings["quantization_config"] | changes)


def fill(layer, parts, shard_ids=(None,)):
    scheme = layer.quant_config.nvfp4_scheme
    for weight, shard in zip(parts, shard_ids, strict=True):
        for part, tensor in served.as_stored(weight, scheme).items():
            parameter = getattr(layer, scheme.names[part])
            parameter.weight_loader(parameter, tensor, *[shard] * (shard is not None))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def build_experts(config, inner, **options):
    sizes = EXPERTS, 3, HIDDEN, inner
    return FusedMoEFactory(*sizes, quant_config=config, prefix="mlp.experts", **options)


def expert_tensors(stacks, scheme, biases=None, input_scales=(served.INPUT_SCALE,) * EXPERTS):
    tensors = {}
    for which, name in enumerate(("gate_proj", "up_proj", "down_proj")[-len(stacks) :]):
        for expert, weight in enumerate(stacks[which]):
            for part, tensor in served.as_stored(weight, scheme, input_scales[expert]).items():
                tensors[f"{expert}.{name}.{scheme.names[part]}"] = tensor
            if biases:
                tensors[f"{expert}.{name}.bias"] = biases[which][expert]
    return tensors


def fill_experts(runner, stacks, *extras, **named):
    layer = runner.routed_experts
    tensors = expert_tensors(stacks, layer.quant_config.nvfp4_scheme, *extras, **named)
    assert list(layer.load_weights(tensors.items()))
    layer.quant_method.process_weights_after_loading(layer)
    return layer
