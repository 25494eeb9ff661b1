"""A model with shared experts, and with a layer that predicts a further token (MTP)."""

import pytest
import torch

import hybrid_fp4 as fp4
from tests.in_vllm.engines import IS_0_35, assert_matches, generate, reload, retrained, running
from tests.support.checkpoints import Export, tiny_model
from tests.support.helpers import relative_error
from tests.support.layers import random_routing

pytestmark = pytest.mark.full_only
# Every token picks all experts, so that no near tie in a router matters.
EXPERTS = {"n_routed_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32}


def with_a_draft_layer(folder):
    """The last of three layers becomes the draft."""
    model = tiny_model("glm4_moe", num_hidden_layers=3, first_k_dense_replace=1, **EXPERTS)
    fp4.quantize_model(model).save_pretrained(folder)
    export = Export(folder)
    export.config |= {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    export.config["quantization_config"]["ignore"].append("model.layers.2.head")
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        export.tensors[f"model.layers.2.{norm}.weight"] = torch.ones(64).half()
    export.tensors["model.layers.2.eh_proj.weight"] = torch.eye(64, 128).half()
    return export


def as_plain_model(export, folder, layers):
    """Without the tensors that only a draft has."""
    plain = Export(export.save(folder))
    plain.config["num_hidden_layers"] = layers
    extras = "enorm", "hnorm", "shared_head", "eh_proj", f"layers.{layers}."
    plain.tensors = {k: v for k, v in plain.tensors.items() if not any(e in k for e in extras)}
    return fp4.load_model(plain.save(folder))


@pytest.mark.filterwarnings("ignore:quantize_model left alone")
def test_the_draft_runs_on_our_layers_and_follows_a_reload(tmp_path):
    old = with_a_draft_layer(tmp_path / "old")
    new, calls = retrained(old), []
    draft = {"method": "mtp", "num_speculative_tokens": 1}
    with running(old.save(tmp_path / "old"), speculative_config=draft) as engine:
        (model,) = engine.collective_rpc(lambda worker: worker.model_runner.get_draft_model())
        mlp = model.model.layers["2"].mtp_block.mlp
        experts = mlp.experts.routed_experts.nvfp4
        experts.register_forward_hook(lambda *_: calls.append(True))
        damaged = retrained(old)
        del damaged.tensors["model.layers.2.self_attn.o_proj.weight"]
        if not IS_0_35:
            with pytest.raises(ValueError, match=r"lacks weight of model\.layers\.2\."):
                reload(engine, damaged.save(tmp_path / "damaged"))
        reload(engine, new.save(tmp_path / "new"))
        answers = generate(engine)
    assert calls
    target, control = (as_plain_model(export, tmp_path / "plain", 2) for export in (new, old))
    assert_matches(answers, target, control, 0.005)
    # vLLM 0.35 reloads no draft.
    wanted = as_plain_model(old if IS_0_35 else new, tmp_path / "plain", 3).model.layers[2].mlp
    x, routing = torch.randn(7, 64).half(), random_routing(7, "cpu", 3)
    assert torch.equal(experts(x, *routing), wanted.experts(x, *routing))
    assert mlp.shared_experts.gate_up_proj.nvfp4.linear.activation == "silu"
    assert relative_error(mlp.shared_experts(x), wanted.shared_experts(x)) < 0.001
