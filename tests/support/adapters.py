"""A tiny model under each kind of peft adapter."""

import copy

import peft
import torch

from tests.support.checkpoints import tiny_model

TARGETS = {"target_modules": ["q_proj", "up_proj", "down_proj"]}


ADAPTERS = {
    "lora": peft.LoraConfig(r=16, modules_to_save=["o_proj"], **TARGETS),
    "dora": peft.LoraConfig(r=16, use_dora=True, **TARGETS),
    "ia3": peft.IA3Config(feedforward_modules=["down_proj"], **TARGETS),
    "loha": peft.LoHaConfig(r=16, **TARGETS),
    "oft": peft.OFTConfig(oft_block_size=16, r=0, **TARGETS),
    "hra": peft.HRAConfig(**TARGETS),
    "vera": peft.VeraConfig(r=16, **TARGETS),
    "p-tuning": peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=32
    ),
}


def adapted(method):
    model = peft.get_peft_model(tiny_model("llama").float(), copy.deepcopy(ADAPTERS[method]))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    return model.eval()
