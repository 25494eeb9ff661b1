"""The `generate` suite: whole transformers models with random weights, in bf16 and in NVFP4.

The prefill and one decode step are each captured in a CUDA graph over a static cache, since plain
`generate` spends its time on the host.
"""

import gc
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from hybrid_fp4.bench.measure import FP8_OURS, Row, WrongResultError
from hybrid_fp4.convert.quantize_model import quantize_model
from hybrid_fp4.replace.layers import nvfp4_layers

MODELS: dict[str, dict[str, Any]] = {
    "Llama 3 8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
}
_BATCHES = (1, 32)
_PROMPT_TOKENS, _STEPS = 128, 32
_ROUNDS = 3
_TITLES = {"torch": "bf16", "auto": "W4A16", FP8_OURS: "allow_fp8"}
# For the cache, activations and graphs, beside the bf16 weights.
_SPARE_BYTES = 6 << 30


def measure(device: torch.device) -> Iterator[Row]:
    for name, sizes in MODELS.items():
        gc.collect()
        torch.cuda.empty_cache()
        needed = random_model(sizes, torch.device("meta")).get_memory_footprint() + _SPARE_BYTES
        if needed > torch.cuda.mem_get_info(device)[0]:
            note = f"{name} was not run: bf16 needs {needed >> 30} GiB of free GPU memory."
            yield Row("generate", name, None, notes=[note])
        else:
            yield from compare(name, random_model(sizes, device), _time_in_graphs)


def random_model(sizes: Mapping[str, Any], device: torch.device) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(**sizes)
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # With small embeddings, attention makes all tokens alike, and they pick the same few experts.
    model.get_input_embeddings().weight.data.normal_()
    return model.eval().requires_grad_(False)


class Generation:
    """Greedy decoding whose whole state lies in tensors that never move, so a graph can hold it."""

    def __init__(self, model: Any, prompt: torch.Tensor, steps: int) -> None:
        import transformers

        self._model, self._prompt, self.steps = model, prompt, steps
        length = prompt.shape[1] + steps
        self._cache = transformers.StaticCache(model.config, max_cache_len=length)
        self._slots = torch.arange(length, device=prompt.device)
        self._position = prompt.new_zeros(1)
        self.token = prompt.new_zeros(len(prompt), 1)
        self.logits = prompt.new_zeros(len(prompt), model.config.vocab_size, dtype=model.dtype)

    def reset(self) -> None:
        # A cache's own `reset` is free to let go of its tensors. The mask hides their old values.
        for layer in self._cache.layers:
            layer.cumulative_length.zero_()  # type: ignore[union-attr]
        self._position.zero_()

    def prefill(self) -> None:
        self._advance(self._prompt)

    def step(self) -> None:
        self._advance(self.token)

    @torch.no_grad()
    def _advance(self, tokens: torch.Tensor) -> None:
        positions = self._position + self._slots[: tokens.shape[1]]
        # Given a whole mask, transformers reads nothing back from the GPU to make one.
        mask = self._slots <= positions.view(1, 1, -1, 1)
        output = self._model(
            tokens,
            attention_mask=mask.expand(len(tokens), -1, -1, -1),
            position_ids=positions.unsqueeze(0),
            past_key_values=self._cache,
            logits_to_keep=1,
        )
        self.logits.copy_(output.logits[:, 0])
        self.token.copy_(output.logits.argmax(-1))
        self._position += tokens.shape[1]


def compare(
    name: str, model: Any, time: Callable[[Generation], tuple[float, float]]
) -> Iterator[Row]:
    """Quantizes `model` on the way. `time` gives the microseconds of a prefill and of a step."""
    shape = max(_BATCHES), _PROMPT_TOKENS
    prompts = torch.randint(model.config.vocab_size, shape, device=model.device)
    prefills: dict[int, dict[str, float]] = {batch: {} for batch in _BATCHES}
    steps: dict[int, dict[str, float]] = {batch: {} for batch in _BATCHES}
    for contender, title in _TITLES.items():
        if contender == "auto":
            quantize_model(model, ignore=["lm_head", *(["mlp.gate"] if _is_sparse(model) else [])])
        for layer in nvfp4_layers(model).values():
            layer.allow_fp8 = contender == FP8_OURS
        for batch in _BATCHES:
            generation = Generation(model, prompts[:batch], _STEPS)
            prefills[batch][contender], steps[batch][contender] = time(generation)
            if not generation.logits.isfinite().all():
                raise WrongResultError(f"{name} in {title} gave a NaN or an infinity")
    for batch in _BATCHES:
        where = f"{name}, batch {batch}"
        rates = (f"{batch * 1e6 / steps[batch][key]:,.0f} in {_TITLES[key]}" for key in _TITLES)
        note = f"{where}, tokens a second: {'; '.join(rates)}."
        yield Row("generate", f"{where}, prefill of {_PROMPT_TOKENS}", None, prefills[batch])
        yield Row("generate", f"{where}, decode step", None, steps[batch], notes=[note])


def _is_sparse(model: Any) -> bool:
    return hasattr(model.config, "num_experts")


def capture(generation: Generation) -> list[torch.cuda.CUDAGraph]:
    """The graphs of the prefill and of one step."""
    calls, stream = (generation.prefill, generation.step), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # This compiles the kernels and allocates the cache.
        for call in calls:
            call()
    torch.cuda.synchronize()
    graphs = [torch.cuda.CUDAGraph() for _ in calls]
    for graph, call in zip(graphs, calls, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            call()
    return graphs


def _time_in_graphs(generation: Generation) -> tuple[float, float]:
    prefill, step = capture(generation)
    prefills, steps = [], []
    for _ in range(_ROUNDS):
        start, middle, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        generation.reset()
        start.record()
        prefill.replay()
        middle.record()
        for _ in range(generation.steps):
            step.replay()
        end.record()
        end.synchronize()
        prefills.append(start.elapsed_time(middle) * 1000)
        steps.append(middle.elapsed_time(end) * 1000 / generation.steps)
    return statistics.median(prefills), statistics.median(steps)
