"""Our experts inside vLLM's modular kernel: under its LoRA layer, and between its exchanges."""

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.lora.layers import FusedMoEWithLoRA
from vllm.model_executor.layers.fused_moe.oracle import base as oracle
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.platforms import current_platform

from hybrid_fp4.core.epilogue import Epilogue
from tests.in_vllm import lora_stand_ins
from tests.in_vllm.layers import EXPERTS, HIDDEN, build_experts, config_of, fill_experts, on_rank
from tests.support import served
from tests.support.helpers import relative_error
from tests.support.layers import as_seen, assert_close, random_routing

pytestmark = pytest.mark.usefixtures("process_group")
RANK, HAS_ADAPTER = 8, [1, 0, 1, 1, 0]


def random_adapter(stacks):
    """A and B for each stack."""
    return [
        (torch.randn(EXPERTS, RANK, k).half() / 8, torch.randn(EXPERTS, n, RANK).half() / 8)
        for n, k in (stack[0].shape for stack in stacks)
    ]


def under_lora(runner, config, adapter):
    """Wraps the layer as vLLM's manager does, and gives the adapter to some of the tokens."""
    layer = FusedMoEWithLoRA(runner)
    layer.create_lora_weights(1, config)
    own = slice(None) if runner.expert_map is None else runner.expert_map >= 0
    gate, up, down = adapter[0], adapter[-2], adapter[-1]
    layer.set_lora(
        0, *([matrix[own] for matrix in side] for side in zip(gate, down, up, strict=True))
    )
    layer.set_mapping(lora_stand_ins.wrapper_for(config, HAS_ADAPTER))
    return runner.routed_experts


def adapted_result(x, index, weights, stacks, adapter, activation, mode):
    """An adapter reads its input unquantized."""

    def project(rows, which):
        a, b = (matrix.double()[index] for matrix in adapter[which])
        rows = rows.expand(*index.shape, -1)
        seen = as_seen(rows.flatten(0, 1), mode, served.INPUT_SCALE).view(rows.shape)
        base = torch.einsum("tpk,tpnk->tpn", seen, served.values(stacks[which])[index])
        extra = torch.einsum("tpk,tprk,tpnr->tpn", rows.double(), a, b)
        return base + extra * torch.tensor(HAS_ADAPTER)[:, None, None]

    hidden = Epilogue.of(False, activation).activate(project(x[:, None], 0))
    if len(stacks) == 3:
        hidden = hidden * project(x[:, None], 1)
    return (project(hidden.half(), -1) * weights[..., None]).sum(1)


@pytest.mark.parametrize(
    ("inner", "ranks", "expert_parallel", "activation", "mode"),
    [
        (96, 2, False, "silu", "16bit"),
        (32, 2, True, "gelu", "16bit"),
        (48, 1, False, "relu2", "16bit"),
        (32, 1, False, "silu", "fp4"),
    ],
    ids=["padded halves", "expert parallel", "no gate", "a4"],
)
def test_lora(monkeypatch, inner, ranks, expert_parallel, activation, mode):
    """In fp16, since Triton's interpreter has no bf16."""
    lora_stand_ins.install(monkeypatch)
    gated, options = activation != "relu2", {"activation": activation}
    if not gated:
        monkeypatch.setattr(current_platform, "is_xpu", lambda: True)
        options = {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}
    stacks, x = served.random_stacks(EXPERTS, HIDDEN, inner, gated), torch.randn(5, HIDDEN).half()
    adapter, (index, weights) = random_adapter(stacks), random_routing(len(x), "cpu", EXPERTS)
    total = 0
    for rank in range(ranks):
        with on_rank(rank, ranks, expert_parallel, activations=mode) as engine:
            engine.lora_config = LoRAConfig(max_lora_rank=RANK, lora_dtype=torch.float16)
            runner = build_experts(config_of("modelopt"), inner, params_dtype=x.dtype, **options)
            fill_experts(runner, stacks)
            monkeypatch.setattr(current_platform, "is_xpu", lambda: False)
            layer = under_lora(runner, engine.lora_config, adapter)
        total += layer.forward_modular(x, weights.float(), index.int()).double()
    wanted = adapted_result(x, index, weights, stacks, adapter, activation, mode)
    assert relative_error(total, wanted) < (0.002 if mode == "16bit" else 0.03)
    plain = served.experts_result(x, index, weights, stacks, activation, mode=mode)
    assert relative_error(plain, wanted) > 0.1


class PaddingExchange(MoEPrepareAndFinalizeNoDPEPModular):
    """Delivers what DeepEP and FlashInfer may: int64 picks, and rows that hold no token."""

    def prepare(self, x, weights, index, experts, *others, **named):
        x = super().prepare(x, weights, index, experts, *others, **named)[0]
        no_picks = torch.tensor([[-1], [experts]]).expand(2, index.shape[1])
        x, weights = (torch.cat([rows, rows[:2] * torch.nan]) for rows in (x, weights))
        return x, None, None, torch.cat([index.long(), no_picks]), weights

    def finalize(self, output, rows, *others):
        assert not rows[-2:].any()
        super().finalize(output, rows[:-2], *others)


@pytest.mark.parametrize(("mode", "on_input"), [("16bit", False), ("fp4", False), ("16bit", True)])
def test_rows_that_an_exchange_delivers(monkeypatch, mode, on_input):
    monkeypatch.setattr(oracle, "maybe_make_prepare_finalize", lambda **_: PaddingExchange())
    stacks, x = served.random_stacks(EXPERTS, HIDDEN, 32), torch.randn(7, HIDDEN).bfloat16()
    with on_rank(0, 1, True, activations=mode) as engine:
        engine.parallel_config.all2all_backend = "flashinfer_nvlink_one_sided"
        options = {"dp_size": 2, "apply_router_weight_on_input": on_input}
        layer = fill_experts(build_experts(config_of("modelopt"), 32, **options), stacks)
    assert isinstance(layer.quant_method.moe_kernel.prepare_finalize, PaddingExchange)
    # vLLM weights an input only for a single pick.
    picks = slice(1 if on_input else None)
    index, weights = (part[:, picks] for part in random_routing(len(x), "cpu", EXPERTS))
    own = index.where(index < EXPERTS // 2, -1)
    wanted = served.experts_result(x, own, weights, stacks, mode=mode, on_input=on_input)
    assert_close(layer.forward_modular(x, weights, index.int()), wanted, 4)
