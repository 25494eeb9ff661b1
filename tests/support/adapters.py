"""A tiny model under each kind of peft adapter."""

import copy

import peft
import torch

from tests.support.checkpoints import nvfp4_layers, tiny_model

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


def trained(model, config):
    """The model under an adapter with random values, which depend only on its shapes."""
    model = peft.get_peft_model(model, copy.deepcopy(config))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            noise = torch.randn(parameter.shape, generator=generator).to(parameter) * 0.05
            parameter.data = noise if "lora_" in name else parameter.data + noise
    return model.eval()


def adapted(method):
    return trained(tiny_model("llama").float(), ADAPTERS[method])


def dequantized(model):
    """A tiny Llama in fp32, with the values of this one's NVFP4 weights."""
    floats = tiny_model("llama").to(model.device, torch.float32)
    for name, layer in nvfp4_layers(model).items():
        floats.get_submodule(name).weight.data = layer.weight.dequantize()
    return floats
