"""Engines as they are deployed: with Inductor, CUDA graphs and vLLM's own ops and attention.

They are compared with `load_model` on the reference back end, which runs none of our kernels.
"""

import contextlib

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from vllm import LLM, SamplingParams
from vllm.compilation.counter import compilation_counter
from vllm.utils.torch_utils import aux_stream

import hybrid_fp4 as fp4
from hybrid_fp4.api import moe
from hybrid_fp4.nn.projection import Projection
from hybrid_fp4.ptx_kernels import norm, router
from tests.in_vllm.engines import TOP
from tests.support import served
from tests.support.checkpoints import tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:quantize_model left alone")]

# Sequences end one after another, so the batch passes through every captured size.
LENGTHS = [*range(24, 93, 3), 160]
REPEATS = 8
CONTROL_GAIN = 1.05
ENGINE = {
    "quantization": "hybrid_fp4",
    "additional_config": {"hybrid_fp4": {"activations": "16bit"}},
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": 256,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 1 << 30,
    # The cache has a size of its own. This is only what must be free at the start.
    "gpu_memory_utilization": 0.02,
    "compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32]},
    "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
}


@contextlib.contextmanager
def deployed(folder, **options):
    """Fails unless Inductor has compiled the model, and the longest decode ran in graphs."""
    compiles = compilation_counter.num_inductor_compiles
    replays, replay = [], torch.cuda.CUDAGraph.replay
    engine = LLM(str(folder), **ENGINE | options)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
            yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()
    assert compilation_counter.num_inductor_compiles > compiles
    assert len(replays) >= max(LENGTHS) - 1


def write_and_read(engine, prompt_tokens=1):
    """The model samples texts of its own. They come back as prompts, too long for any graph.

    An answer is a prompt, the new tokens, and the log-probabilities of the likeliest at each step.
    """

    def answer(prompts, lengths):
        sampling = [
            SamplingParams(seed=seed, max_tokens=n, ignore_eos=True, logprobs=TOP, detokenize=False)
            for seed, n in enumerate(lengths)
        ]
        given = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = [done.outputs[0] for done in engine.generate(given, sampling, use_tqdm=False)]
        assert [len(output.logprobs) for output in outputs] == lengths
        return [
            (prompt, list(output.token_ids), list(map(as_numbers, output.logprobs)))
            for prompt, output in zip(prompts, outputs, strict=True)
        ]

    def as_numbers(step):
        return {token: entry.logprob for token, entry in step.items()}

    firsts = range(500, 500 + len(LENGTHS))
    written = answer([list(range(first, first + prompt_tokens)) for first in firsts], LENGTHS)
    return written, answer([prompt + new for prompt, new, _ in written], [2] * len(LENGTHS))


@torch.no_grad()
def step_gaps(model, answers):
    """For each step of each answer, the mean distance of its log-probabilities from the model's."""
    texts = pad_sequence([torch.tensor(prompt + new) for prompt, new, _ in answers], True)
    gaps = []
    for logits, (prompt, _, steps) in zip(
        model(texts.to(model.device)).logits, answers, strict=True
    ):
        rows = logits[len(prompt) - 1 :][: len(steps)].float().log_softmax(-1).cpu()
        for row, step in zip(rows, steps, strict=True):
            gaps.append((row[list(step)] - torch.tensor(list(step.values()))).abs().mean())
    return torch.stack(gaps)


def assert_follows_load_model(monkeypatch, folder, dtype, passes, mean_limit, step_limit):
    """The control has all its NVFP4 weights 5% too large, and shows that the limit can see it."""
    monkeypatch.setenv("HYBRID_FP4_BACKEND", "reference")
    model = fp4.load_model(folder, activations="16bit", dtype=dtype)
    gaps = [step_gaps(model, answers) for answers in passes]
    for part in model.modules():
        if isinstance(part, Projection):
            part.global_scale = part.global_scale * CONTROL_GAIN
    controls = [step_gaps(model, answers).mean() for answers in passes]
    for found, control in zip(gaps, controls, strict=True):
        print(
            f"{len(found)} steps: mean gap {found.mean():.4f}, largest {found.max():.4f}, "
            f"and {control:.4f} to the control"
        )
    for found, control in zip(gaps, controls, strict=True):
        assert found.mean() < mean_limit < control
        assert found.max() < step_limit


def test_a_trained_model(monkeypatch, request):
    if not (folder := request.config.getoption("checkpoint")):
        pytest.skip("needs --checkpoint")
    # fp16 rounds eight times as finely as bf16. Triton's attention takes any size of head.
    with deployed(folder, dtype="float16", attention_backend="TRITON_ATTN") as engine:
        # A trained model's second token may half become an attention sink. Rounding to fp16 alone
        # then moves that step by up to 0.9 in SmolLM2, so the prompts reach past it.
        passes = write_and_read(engine, prompt_tokens=4)
    assert_follows_load_model(monkeypatch, folder, torch.float16, passes, 0.025, 0.3)


def with_shared_experts(folder, device):
    """Its layers are as wide as a real model's, so that they get the same decode kernels."""
    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2}
    sizes |= {"head_dim": 128, "vocab_size": 1024, "shared_expert_intermediate_size": 5632}
    sizes |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    with torch.device(device):
        model = tiny_model("qwen2_moe", norm_topk_prob=True, initializer_range=0.02, **sizes)
    fp4.quantize_model(model.bfloat16()).save_pretrained(folder)
    return folder


def note_what_graphs_capture(monkeypatch):
    captured = set()

    def note(name):
        if torch.cuda.is_current_stream_capturing():
            captured.add(
                name + " on the second stream" * (torch.cuda.current_stream() == aux_stream())
            )

    served.watch_gemms(monkeypatch, lambda problem: note(problem.op))
    served.watch(monkeypatch, moe, "run_gemvs", note)
    served.watch(monkeypatch, norm, "add_rms_norm", note)
    for name in ("logits", "softmax_top_k"):
        served.watch(monkeypatch, router, name, note)
    return captured


def test_shared_experts_beside_the_routed_ones(monkeypatch, tmp_path):
    """A race between the two streams would show as other bits in a repeat."""
    folder, captured = with_shared_experts(tmp_path, "cuda"), note_what_graphs_capture(monkeypatch)
    with deployed(folder) as engine:
        first, *repeats = (write_and_read(engine) for _ in range(REPEATS))
    # One step may be far off, where a near tie in the router has sent its token to another expert.
    assert_follows_load_model(monkeypatch, folder, torch.bfloat16, first, 0.025, 0.6)
    # The first run is left out, since it finds other leftovers in the rows that pad a batch.
    assert [repeat == repeats[0] for repeat in repeats] == [True] * len(repeats)
    shared = {f"{op} on the second stream" for op in ("dual_gemm", "gemm")}
    assert captured >= {"run_gemvs", "grouped_dual_gemm", "grouped_gemm", *shared}
    if torch.cuda.get_device_capability() == (9, 0):
        assert captured >= {"add_rms_norm", "logits", "softmax_top_k"}
