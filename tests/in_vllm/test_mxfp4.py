"""MXFP4 checkpoints under the flag. Whole engines are in `test_engines.py`."""

from unittest import mock

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.lora.layers import FusedMoE3DWithLoRA
from vllm.model_executor.layers import linear
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

import hybrid_fp4 as fp4
from hybrid_fp4.vllm import configs
from tests.in_vllm import lora_stand_ins
from tests.in_vllm.layers import EXPERTS, HIDDEN, build_experts, on_rank
from tests.support import mxfp4
from tests.support.helpers import relative_error
from tests.support.layers import assert_close, random_routing

pytestmark = pytest.mark.usefixtures("process_group")


def compressed_config():
    return configs.config_for(dict(mxfp4.COMPRESSED_SETTINGS))


def fill(layer, parts, shard_ids=(None,)):
    for tensors, shard in zip(parts, shard_ids, strict=True):
        for parameter, tensor in zip(
            (layer.weight_packed, layer.weight_scale), tensors, strict=False
        ):
            parameter.weight_loader(parameter, tensor, *[shard] * (shard is not None))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def test_merged_parts_of_which_one_needs_a_scale_for_each_row():
    parts, x = [mxfp4.random_mxfp4(16, HIDDEN) for _ in range(2)], torch.randn(7, HIDDEN).bfloat16()
    parts[0][1][::2] -= 30
    with on_rank():
        options = {"bias": False, "quant_config": compressed_config()}
        layer = fill(linear.MergedColumnParallelLinear(HIDDEN, [16, 16], **options), parts, (0, 1))
    wanted = torch.cat([mxfp4.decoded(*part) for part in parts])
    assert torch.equal(layer.nvfp4.linear.weight.dequantize(torch.float64), wanted)
    assert_close(layer(x)[0], x.double() @ wanted.T, 0.51)


def test_two_ranks_that_share_a_block():
    part, x = mxfp4.random_mxfp4(16, 96), torch.randn(7, 96).bfloat16()
    for rank, columns in enumerate(torch.arange(96).chunk(2)):
        with on_rank(rank, 2):
            layer = linear.RowParallelLinear(96, 16, False, quant_config=compressed_config())
            layer.reduce_results = False
            fill(layer, [part])
        wanted = x[:, columns].double() @ mxfp4.decoded(*part)[:, columns].T
        assert_close(layer(x[:, columns])[0], wanted, 0.51)


@pytest.mark.parametrize("layout", ["gpt-oss", "compressed-tensors"])
@pytest.mark.parametrize(
    ("ranks", "expert_parallel"),
    [(2, True), (2, False), (4, False)],
    ids=["expert parallel", "a rank with padding", "a rank with nothing"],
)
def test_the_ranks_experts_add_up(layout, ranks, expert_parallel):
    is_gpt_oss, x = layout == "gpt-oss", torch.randn(7, HIDDEN).bfloat16()
    gate_up, down = (
        mxfp4.random_mxfp4(EXPERTS, 192, HIDDEN),
        mxfp4.random_mxfp4(EXPERTS, HIDDEN, 96),
    )
    biases = [torch.randn(EXPERTS, rows).bfloat16() * is_gpt_oss for rows in (192, HIDDEN)]
    index, weights = random_routing(len(x), "cpu", EXPERTS)
    total = 0
    for rank in range(ranks):
        with on_rank(rank, ranks, expert_parallel):
            runner = (
                gpt_oss_experts(gate_up, down, biases) if is_gpt_oss else experts(gate_up, down)
            )
            layer = runner.routed_experts
            layer.quant_method.process_weights_after_loading(layer)
        total += layer.forward_modular(x, weights, index.int()).double()
    matrices = mxfp4.decoded(*gate_up), mxfp4.decoded(*down)
    wanted = interleaved_result(x, index, weights, matrices, biases, is_gpt_oss)
    assert relative_error(total, wanted) < 0.01


def test_lora_on_gpt_oss(monkeypatch):
    """Its adapters alternate gate and up along the rows, as its weights do."""
    lora_stand_ins.install(monkeypatch)
    weights = mxfp4.random_mxfp4(EXPERTS, 192, HIDDEN), mxfp4.random_mxfp4(EXPERTS, HIDDEN, 96)
    biases = [torch.randn(EXPERTS, rows).half() for rows in (192, HIDDEN)]
    a = [torch.randn(EXPERTS, 8, k).half() / 8 for k in (HIDDEN, 96)]
    b = [torch.randn(EXPERTS, n, 8).half() / 8 for n in (192, HIDDEN)]
    x, (index, picks) = torch.randn(5, HIDDEN).half(), random_routing(5, "cpu", EXPERTS)
    total = 0
    for rank in range(2):
        with on_rank(rank, 2) as engine:
            engine.lora_config = config = LoRAConfig(max_lora_rank=8, lora_dtype=x.dtype)
            runner = gpt_oss_experts(*weights, biases, params_dtype=x.dtype)
            runner.routed_experts.quant_method.process_weights_after_loading(runner.routed_experts)
            layer = FusedMoE3DWithLoRA(runner)
            layer.create_lora_weights(1, config, mock.Mock(architectures=["GptOssForCausalLM"]))
            layer.set_lora(0, a, b)
            layer.set_mapping(lora_stand_ins.wrapper_for(config, [1] * len(x)))
        total += runner.routed_experts.forward_modular(x, picks.float(), index.int()).double()
    merged = [mxfp4.decoded(*weights[i]) + b[i].double() @ a[i].double() for i in range(2)]
    assert relative_error(total, interleaved_result(x, index, picks, merged, biases, True)) < 0.002


def interleaved_result(x, index, weights, matrices, biases, is_gpt_oss):
    both = torch.einsum("tk,tpnk->tpn", x.double(), matrices[0][index])
    gate, up = (both + biases[0][index]).unflatten(-1, (-1, 2)).unbind(-1)
    hidden = torch.nn.functional.silu(gate) * up
    if is_gpt_oss:
        gate = gate.clamp(max=7)
        hidden = gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    outputs = torch.einsum("tpk,tpnk->tpn", hidden, matrices[1][index]) + biases[1][index]
    return (outputs * weights[..., None]).sum(1)


def experts(gate_up, down):
    runner, tensors = build_experts(compressed_config(), 96), {}
    for part, name in enumerate(("weight_packed", "weight_scale")):
        stacks = {"gate": gate_up[part][:, 0::2], "up": gate_up[part][:, 1::2], "down": down[part]}
        for own, stack in stacks.items():
            tensors |= {f"{expert}.{own}_proj.{name}": stack[expert] for expert in range(EXPERTS)}
    assert list(runner.load_weights(tensors.items()))
    return runner


def gpt_oss_experts(gate_up, down, biases, **options):
    options |= {"has_bias": True, "activation": "swigluoai"}
    config = configs.config_for(dict(mxfp4.GPT_OSS_SETTINGS))
    runner = build_experts(config, 96, routed_experts_cls=GptOssRoutedExperts, **options)
    for prefix, stacks in {"w13": (*gate_up, biases[0]), "w2": (*down, biases[1])}.items():
        for part, stack in zip(("weight", "weight_scale", "bias"), stacks, strict=True):
            parameter = getattr(runner.routed_experts, name := f"{prefix}_{part}")
            for expert, tensor in enumerate(stack):
                parameter.weight_loader(parameter, tensor, name, f"gpt_oss_{prefix}", expert)
    return runner


def test_dummy_weights():
    with on_rank() as engine:
        engine.load_config.load_format = "dummy"
        layer = linear.ReplicatedLinear(HIDDEN, 8, False, quant_config=compressed_config())
        for name, parameter in layer.named_parameters():
            initialize_single_dummy_weight(parameter, name=name)
        layer.quant_method.process_weights_after_loading(layer)
    assert layer(torch.randn(7, HIDDEN).bfloat16())[0].isfinite().all()


def test_refusals():
    with on_rank(), pytest.raises(ValueError, match="weight_scale of o_proj is missing"):
        options = {"quant_config": compressed_config(), "prefix": "o_proj"}
        fill(linear.ReplicatedLinear(HIDDEN, 8, **options), [mxfp4.random_mxfp4(8, HIDDEN)[:1]])
    with on_rank(activations="fp4"), pytest.raises(fp4.UnsupportedError, match="weight-only"):
        linear.ReplicatedLinear(HIDDEN, 8, quant_config=compressed_config())
    with on_rank(), pytest.raises(fp4.UnsupportedError, match="not laid out as in GPT-OSS"):
        build_experts(configs.config_for(dict(mxfp4.GPT_OSS_SETTINGS)), 32)
