"""Runs an engine, and holds its log-probabilities against those of `load_model`."""

import contextlib
import copy

import torch
import vllm
from vllm import LLM, SamplingParams

from hybrid_fp4.checkpoint.quant_config import read_scheme
from hybrid_fp4.nn.state_dict.modelopt import GLOBAL_SCALE
from tests.support.checkpoints import DATA, Export

PROMPTS = [list(range(3, 120, 9)), [7, 1, 99, 42, 42]]
IS_0_35 = vllm.__version__.startswith("0.35.")
NEW_TOKENS, TOP = 6, 20
SMALL_ENGINE = {
    "quantization": "hybrid_fp4",
    "max_model_len": 64,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 64 << 20,
    # vLLM's own ops in torch, since its compiled ones may be missing.
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {
        "enable_jit_warmup": False,
        "ir_op_priority": {
            op: ["native"] for op in ("rms_norm", "fused_add_rms_norm", "rotary_embedding")
        },
    },
}
ENGINE = SMALL_ENGINE | {"worker_extension_cls": "tests.in_vllm.worker.Extension"}


@contextlib.contextmanager
def running(folder, **options):
    """An eager engine on the CPU, in this process."""
    engine = LLM(
        str(folder), skip_tokenizer_init=True, **{"enforce_eager": True} | ENGINE | options
    )
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()


def uneven_export(exporter):
    """Exporters give merged parts one global scale. Here each gets its own."""
    export = Export(DATA / exporter)
    scheme = read_scheme(export.config["quantization_config"])
    for key in export.tensors:
        for layer, gain in {"k_proj": 2, "v_proj": 0.25, "gate_proj": 8, "up_proj": 3}.items():
            if key.endswith(f"{layer}.{scheme.names[GLOBAL_SCALE]}"):
                export.tensors[key] = export.tensors[key] * gain ** (-1 if scheme.divides else 1)
    return export, scheme


def retrained(export):
    """The same checkpoint with other numbers in every matrix, and in its biases and norms."""
    export = copy.deepcopy(export)
    # safetensors gives another order each time, and with it the seed would give other numbers.
    for key, tensor in sorted(export.tensors.items()):
        if tensor.dtype == torch.uint8 and "scale" not in key:
            export.tensors[key] = tensor ^ (torch.randint_like(tensor, 256) & 0x88)
        elif "input" in key and "scale" in key:  # Merged parts must go on sharing theirs.
            export.tensors[key] = tensor * 1.5
        elif tensor.dtype == torch.float32 or "bias" in key or "norm" in key:
            export.tensors[key] = tensor * (1 + torch.rand(()).item() / 2)
    return export


@torch.no_grad()
def mean_gap(model, answers):
    """An answer is a prompt, the new tokens, and for each of those the engine's log-probabilities.

    A mean, because the tiny model's near ties can send a token to another expert.
    """
    gaps = []
    for prompt, tokens, steps in answers:
        assert len(tokens) == len(steps) == NEW_TOKENS and all(len(step) >= TOP for step in steps)
        logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
        for wanted, step in zip(logits.float().log_softmax(-1), steps, strict=True):
            gaps += [abs(wanted[token].item() - value) for token, value in step.items()]
    return sum(gaps) / len(gaps)


def generate(engine, **options):
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=TOP, detokenize=False)
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    results = engine.generate(prompts, sampling, **options)
    answers = []
    for prompt, result in zip(PROMPTS, results, strict=True):
        (output,) = result.outputs
        steps = [
            {token: entry.logprob for token, entry in step.items()} for step in output.logprobs
        ]
        answers.append((prompt, output.token_ids, steps))
    return answers


def reload(engine, folder):
    engine.reset_prefix_cache()
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def assert_matches(answers, model, control, limit):
    """`control` is a slightly different model, which shows that the limit can tell them apart."""
    gap, control_gap = mean_gap(model, answers), mean_gap(control, answers)
    print(f"mean gap {gap:.4f}, and {control_gap:.4f} to the control")
    assert gap < limit < control_gap, (gap, control_gap)
