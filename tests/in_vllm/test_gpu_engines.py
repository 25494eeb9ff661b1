"""Whole engines on one GPU, against `load_model` on the CPU. vLLM's compiler is off."""

import pytest
import torch
from vllm import LLM

import hybrid_fp4 as fp4
from tests.in_vllm.engines import NEW_TOKENS, SMALL_ENGINE, assert_matches, generate, uneven_export
from tests.support.checkpoints import DATA

pytestmark = pytest.mark.gpu


def serve(folder, mode, graphs):
    compilation = {"mode": "NONE", "cudagraph_mode": graphs, "cudagraph_capture_sizes": [2, 4, 32]}
    engine = LLM(
        str(folder),
        skip_tokenizer_init=True,
        # Each rounding to bf16 could move a quantized input by a whole code.
        dtype="float16",
        additional_config={"hybrid_fp4": {"activations": mode}},
        attention_backend="TRITON_ATTN",
        enforce_eager=graphs == "NONE",
        max_num_batched_tokens=64,
        # The cache has a size of its own. This is only what must be free at the start.
        gpu_memory_utilization=0.02,
        **SMALL_ENGINE | {"compilation_config": SMALL_ENGINE["compilation_config"] | compilation},
    )
    try:
        layers = engine.apply_model(lambda model: [hasattr(m, "nvfp4") for m in model.modules()])
        assert sum(*layers) == 7
        return generate(engine)
    finally:
        engine.llm_engine.engine_core.shutdown()


@pytest.mark.parametrize("graphs", ["NONE", "FULL"], ids=["eager", "graphs"])
@pytest.mark.parametrize(
    ("exporter", "mode", "limit"),
    [("compressed-tensors", "16bit", 0.005), ("modelopt", "fp4", 0.02)],
    ids=["a16", "a4"],
)
def test_an_engine(monkeypatch, tmp_path, exporter, mode, limit, graphs):
    # It would compile kernels for random sampling, and the test takes the likeliest token.
    runner = "vllm.v1.worker.gpu.model_runner.GPUModelRunner"
    monkeypatch.setattr(f"{runner}._dummy_sampler_run", lambda *_, **__: None)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    folder = uneven_export(exporter)[0].save(tmp_path)
    answers = serve(folder, mode, graphs)
    assert len(replays) >= NEW_TOKENS if graphs == "FULL" else not replays
    model, control = (
        fp4.load_model(path, activations=mode, dtype=torch.float16, device="cpu")
        for path in (folder, DATA / exporter)
    )
    assert_matches(answers, model, control, limit)
