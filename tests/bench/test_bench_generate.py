"""The `generate` suite decodes what transformers does, in a way that a graph can hold."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hybrid_fp4 as fp4
from hybrid_fp4.bench import generating
from hybrid_fp4.bench.report import Report
from tests.support.checkpoints import TOKENS
from tests.support.helpers import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:quantize_model left alone")
models = pytest.mark.parametrize("name", generating.MODELS)


def tiny(name, device):
    sizes = generating.MODELS[name]
    small = {"vocab_size": 128, "hidden_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    small |= {"num_attention_heads": 8, "num_experts": 8, "initializer_range": 0.1}
    small |= {"intermediate_size": 64, "moe_intermediate_size": 64}
    extra = {"initializer_range", "head_dim"}
    small = {key: value for key, value in small.items() if key in sizes.keys() | extra}
    return generating.random_model(sizes | small, torch.device(device))


@pytest.mark.parametrize(("name", "billions"), [("Llama 3 8B", 8.03), ("Qwen3-30B-A3B", 30.53)])
def test_the_models_have_their_published_sizes(name, billions):
    model = generating.random_model(generating.MODELS[name], torch.device("meta"))
    assert round(model.num_parameters() / 1e9, 2) == billions


@models
@pytest.mark.parametrize("is_quantized", [False, True])
def test_the_steps_give_the_logits_of_the_whole_sequence(name, is_quantized, device):
    model, prompt = tiny(name, device), TOKENS.to(device)
    if is_quantized:
        fp4.quantize_model(model)
    generation = generating.Generation(model, prompt, steps=4)
    prefill, step = generation.prefill, generation.step
    if device.type == "cuda":
        prefill, step = (graph.replay for graph in generating.capture(generation))
    for _ in range(2):
        generation.reset()
        prefill()
        sequence = prompt
        for _ in range(generation.steps):
            sequence = torch.cat((sequence, generation.token), 1)
            step()
        assert relative_error(generation.logits, model(sequence).logits[:, -1]) < 0.03


@models
def test_transformers_reads_nothing_back_during_a_step(name):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    generation, called = generating.Generation(tiny(name, "cpu"), TOKENS, steps=1), set()
    with Recorder():
        generation.prefill()
        generation.step()
    assert "mm" in called
    assert not called & {"_local_scalar_dense", "nonzero", "lift_fresh", "equal", "is_nonzero"}


def test_the_report_has_times_and_tokens_a_second():
    model, seen = tiny("Qwen3-30B-A3B", "cpu"), []

    def time(generation):
        seen.append(getattr(model.model.layers[0].mlp.experts, "allow_fp8", None))
        return 5000.0, 2000.0 if seen[-1] is None else 1000.0

    rows = list(generating.compare("Tiny", model, time))
    assert seen == [None, None, False, False, True, True]
    assert [row.speedup for row in rows] == [1, 2, 1, 2]
    text = Report("Some GPU", "fp4", {}, rows).text("simple")
    assert "Tiny, batch 32, tokens a second: 16,000 in bf16; 32,000 in W4A16" in text
