"""DeepSeek V4: FP8 layers that stay with vLLM, and experts in MXFP4 or NVFP4.

The model is only loaded, since its attention needs compiled ops. Its experts are run alone.
"""

import re
from unittest import mock

import pytest
import torch
import transformers
from vllm.model_executor.layers.quantization import fp8
from vllm.models.deepseek_v4.cpu.model import DeepseekV4ForCausalLM

import hybrid_fp4 as fp4
from tests.support import served
from tests.support.checkpoints import Export
from tests.support.helpers import relative_error
from tests.support.layers import random_routing
from tests.support.mxfp4 import random_mxfp4

SIZES = {"vocab_size": 128, "hidden_size": 128, "num_hidden_layers": 1, "o_groups": 1}
SIZES |= {"n_routed_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
SIZES |= {"num_attention_heads": 1, "o_lora_rank": 128, "q_lora_rank": 128, "swiglu_limit": 0.5}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
FP8 |= {"scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
NVFP4 = {"quant_algo": "NVFP4", "moe_quant_algo": "NVFP4", "group_size": 16}


def v4_export(folder, is_nvfp4):
    config = transformers.AutoConfig.for_model("deepseek_v4", initializer_range=0.1, **SIZES)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        folder
    )
    export = Export(folder)
    export.config |= {
        "expert_dtype": "fp4",
        "quantization_config": FP8 | (NVFP4 if is_nvfp4 else {}),
    }
    for key, weight in list(export.tensors.items()):
        layer = key.removesuffix("weight")
        if ".experts." in key and is_nvfp4:
            ours = fp4.nn.Linear(fp4.quantize(weight), input_scale=served.INPUT_SCALE)
            export.tensors |= ours.state_dict(prefix=layer)
        elif ".experts." in key:
            codes, exponents = random_mxfp4(*weight.shape)
            export.tensors[key] = codes.view(torch.int8)
            export.tensors[f"{layer}scale"] = exponents.view(torch.float8_e8m0fnu)
        elif re.search(r"(\.attn\.w(q_a|q_b|kv|o_a|o_b)|\.shared_experts\.w\d)\.", key):
            export.tensors[key] = (weight * 256).to(torch.float8_e4m3fn)
            exponents = torch.full([size // 128 for size in weight.shape], 127 - 8).byte()
            export.tensors[f"{layer}scale"] = exponents.view(torch.float8_e8m0fnu)
    return export


@pytest.fixture
def as_on_an_nvidia_gpu(monkeypatch):
    # vLLM's model for CPUs renames input scales for Quark. Its model for NVIDIA GPUs does not.
    renames = DeepseekV4ForCausalLM.hf_to_vllm_mapper.orig_to_new_suffix
    monkeypatch.delitem(renames, ".input_scale", raising=False)
    monkeypatch.setattr(torch.cuda, "Event", mock.Mock())
    # Its FP8 kernels need AMX and compiled ops. No FP8 layer is run here.
    monkeypatch.setattr(torch.ops._C, "convert_weight_packed", torch.clone, raising=False)
    monkeypatch.setattr(fp8, "init_fp8_linear_kernel", mock.Mock())
    monkeypatch.setattr(fp8.Fp8LinearMethod, "process_weights_after_loading", lambda *_: None)


@pytest.mark.usefixtures("as_on_an_nvidia_gpu")
@pytest.mark.filterwarnings("ignore:hybrid_fp4 dequantized")
@pytest.mark.parametrize("is_nvfp4", [True, False], ids=["nvfp4", "mxfp4"])
def test_the_experts_are_those_of_load_model(load_in_vllm, tmp_path, is_nvfp4):
    export = v4_export(tmp_path, is_nvfp4)
    folder = export.save(tmp_path / "whole")
    # transformers saves some other tensors under names that the published checkpoints do not use.
    export.tensors = {key: tensor for key, tensor in export.tensors.items() if "experts." in key}
    layer = load_in_vllm(export.save(tmp_path / "experts")).model.layers[0]
    assert type(layer.ffn.shared_experts.down_proj.quant_method).__module__.startswith("vllm.")
    x, (index, weights) = torch.randn(7, 128).bfloat16(), random_routing(7, "cpu", 4)
    found = layer.ffn.experts.routed_experts.forward_modular(x, weights, index.int())
    wanted = fp4.load_model(folder).model.layers[0].mlp.experts(x, index, weights)
    assert relative_error(found, wanted) < 0.005


def test_fp8_experts_are_refused(load_in_vllm, tmp_path):
    export = v4_export(tmp_path, False)
    export.config["expert_dtype"] = "fp8"
    with pytest.raises(fp4.UnsupportedError, match="deepseek_v4 with fp8 experts"):
        load_in_vllm(export.save(tmp_path))
