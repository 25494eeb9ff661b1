#!/usr/bin/env python3
"""Measures the tokens a second that vLLM serves on our kernels and on its own.

Run it with the Python of any environment that has vLLM and hybrid_fp4. It installs nothing.
Each contender gets an engine in a process of its own, one after another.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

_OURS = {"quantization": "hybrid_fp4"}
# The format of each contender's checkpoint, and the arguments of its engine.
CONTENDERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ours": ("nvfp4", _OURS),
    "ours-fp8": ("nvfp4", _OURS | {"additional_config": {"hybrid_fp4": {"allow_fp8": True}}}),
    "stock": ("nvfp4", {}),
    "fp8": ("fp8", {}),
    "bf16": ("bf16", {}),
}
_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
_QWEN = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
_SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"),
    *("num_attention_heads", "num_key_value_heads"),
    *("num_experts", "num_experts_per_tok", "moe_intermediate_size"),
)
SHAPES = {
    "llama3-8b": (_LLAMA, (32, 4096, 14336, 128256, 32, 8)),
    "qwen3-30b-a3b": (_QWEN, (48, 2048, 6144, 151936, 32, 4, 128, 8, 768)),
    "tiny": (_LLAMA, (1, 256, 256, 1024, 2, 1)),
    "tiny-moe": (_QWEN, (1, 256, 256, 1024, 2, 1, 8, 2, 128)),
}
WORK = (
    *("decode:1x32+128", "decode:32x32+128", "decode:128x32+128"),
    *("prefill:1x640", "prefill:4x2048", "chat:64x256+96"),
)
TOLERANCE, AGREEING_SAMPLES = 0.03, 3


class Work(NamedTuple):
    kind: str
    sequences: int
    prompt: int
    new: int

    def __str__(self) -> str:
        return f"{self.kind}:{self.sequences}x{self.prompt}" + f"+{self.new}" * bool(self.new)


class Figure(NamedTuple):
    tokens_per_second: float
    is_stable: bool
    samples: list[float]


def parse_work(text: str) -> Work:
    found = re.fullmatch(r"(decode|prefill|chat):([1-9]\d*)x([1-9]\d*)(?:\+([1-9]\d*))?", text)
    if not found or (found[1] == "prefill") != (found[4] is None):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form of {WORK[0]} or {WORK[3]}")
    return Work(found[1], int(found[2]), int(found[3]), int(found[4] or 0))


def settle(sample: Callable[[], float], most_samples: int) -> Figure:
    """Samples until the last few agree. If they never do, the figure is the median of all."""
    samples: list[float] = []
    while len(samples) < most_samples:
        samples.append(sample())
        last = samples[-AGREEING_SAMPLES:]
        if len(last) == AGREEING_SAMPLES and max(last) - min(last) <= TOLERANCE * min(last):
            return Figure(statistics.median(last), True, samples)
    return Figure(statistics.median(samples), False, samples)


def sample_rate(run: Callable[[Work, int], float], work: Work, least_seconds: float) -> float:
    """`run` gives the seconds for the work's prompts and so many new tokens for each.

    A prefill counts prompt tokens, and the others new ones. A decode leaves out the time until the
    second token, by which every prompt has been read.
    """
    tokens, seconds, spent = 0, 0.0, 0.0
    while not tokens or spent < least_seconds:
        if work.kind == "decode":
            whole, start = run(work, work.new + 2), run(work, 2)
        else:
            whole, start = run(work, work.new or 1), 0.0
        tokens += work.sequences * (work.new or work.prompt)
        seconds, spent = seconds + whole - start, spent + whole + start
    return tokens / seconds


def write_config(shape: str, number_format: str, folder: Path) -> str:
    family, sizes = SHAPES[shape]
    config: dict[str, Any] = family | dict(zip(_SIZES, sizes, strict=False))
    config |= {"head_dim": 128, "max_position_embeddings": 32768, "dtype": "bfloat16"}
    if family is _QWEN:
        config["norm_topk_prob"] = True
    if number_format != "bf16":
        routers = [f"model.layers.{layer}.mlp.gate" for layer in range(sizes[0])]
        config["quantization_config"] = {
            "quant_method": "modelopt",
            "quant_algo": number_format.upper(),
            "group_size": 16,
            "ignore": ["lm_head", *(routers if family is _QWEN else ())],
        }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def fill_randomly(model: Any) -> None:
    """Draws values of a trained model's size.

    With vLLM's dummy weights all codes are zero, so every token would pick the same experts, and
    the tensor cores would draw little power.
    """
    import torch

    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        values, own = parameter.data, name.rpartition(".")[2]
        if values.dtype == torch.uint8:
            values.random_(0, 256)
        elif values.dtype == torch.float8_e4m3fn:
            drawn = torch.empty_like(values, dtype=torch.bfloat16)
            values.copy_(drawn.uniform_(32, 256) if "scale" in own else drawn.normal_(0, 64))
        elif "input_scale" in own:
            values.fill_(0.01)
        elif "weight_scale" in own:
            values.fill_(1e-5 if own.endswith("_2") else 5e-5)
        elif "norm" in name:
            values.fill_(1)
        elif "scale" not in own:
            is_choice = "lm_head" in name or ".gate." in name
            values.normal_(0, 1 if "embed" in name else 0.03 if is_choice else 0.003)


def start_engine(model: str, options: dict[str, Any], is_random: bool) -> Any:
    # The engine stays in this process, so that it sees the loader below.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    @register_model_loader("random")
    class RandomLoader(DummyModelLoader):
        def load_weights(self, model: Any, model_config: Any) -> None:
            fill_randomly(model)

    return LLM(model, **{"load_format": "random" if is_random else "auto"} | options)


def measure(contender: str, model: str, arguments: argparse.Namespace) -> dict[str, Any]:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to where the table will go.
    options = {
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": max(work.prompt + work.new for work in arguments.work) + 2,
        "max_num_seqs": max(work.sequences for work in arguments.work),
    }
    options |= CONTENDERS[contender][1] | arguments.engine
    engine = start_engine(model, options, arguments.model in SHAPES)
    from vllm import SamplingParams
    from vllm.platforms import current_platform

    vocabulary = range(engine.model_config.get_vocab_size())

    def run(work: Work, new: int) -> float:
        draw = random.Random(0)
        prompts = [
            {"prompt_token_ids": draw.choices(vocabulary, k=work.prompt)}
            for _ in range(work.sequences)
        ]
        sampling = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        results = engine.generate(prompts, sampling, use_tqdm=False)
        seconds = time.perf_counter() - start
        if any(len(result.outputs[0].token_ids) != new for result in results):
            raise RuntimeError(f"{contender} stopped early in {work}; raise max_model_len")
        return seconds

    def figure(work: Work) -> Figure:
        sample_rate(run, work, 0)  # The first run may compile kernels.
        return settle(lambda: sample_rate(run, work, arguments.seconds), arguments.samples)

    try:
        figures = {str(work): figure(work)._asdict() for work in arguments.work}
    finally:
        engine.llm_engine.engine_core.shutdown()
    device = "CPU" if current_platform.is_cpu() else current_platform.get_device_name()
    return {"device": device, "figures": figures}


def table(results: dict[str, Any], all_work: list[Work]) -> str:
    """Markdown. Where stock NVFP4 ran, each other figure comes with its ratio to that."""
    lines = [f"| Tokens a second | {' | '.join(results)} |", "|---|" + "--:|" * len(results)]
    for work in map(str, all_work):
        figures = {name: Figure(**result["figures"][work]) for name, result in results.items()}
        cells = []
        for name, (rate, is_stable, _) in figures.items():
            has_ratio = "stock" in figures and name != "stock"
            ratio = f" ({rate / figures['stock'].tokens_per_second:.2f})" if has_ratio else ""
            cells.append(f"{rate:,.0f}{ratio}" + ("" if is_stable else " unstable"))
        lines.append(f"| {work} | {' | '.join(cells)} |")
    return "\n".join(lines)


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help=f"an NVFP4 checkpoint, or for random weights one of {', '.join(SHAPES)}")
    add("--fp8", metavar="CHECKPOINT", help="the same model in FP8")
    add("--bf16", metavar="CHECKPOINT", help="the same model unquantized")
    add("--contenders", nargs="+", choices=CONTENDERS, help="default: all that have weights")
    add(
        "--work",
        nargs="+",
        type=parse_work,
        default=list(map(parse_work, WORK)),
        help=f"KIND:SEQUENCESxPROMPT+NEW, in tokens (default: {' '.join(WORK)})",
    )
    add("--engine", type=json.loads, default={}, metavar="JSON", help="more arguments of vllm.LLM")
    add("--seconds", type=float, default=1.0, help="the least time of a sample (default: 1)")
    add("--samples", type=int, default=15, help="the most samples of a figure (default: 15)")
    add("--json", type=Path, metavar="FILE", help="also write every sample there")
    arguments = parser.parse_args(words)
    if arguments.samples < 1 or not isinstance(arguments.engine, dict):
        parser.error("--samples must be at least 1, and --engine a JSON object")
    if arguments.model in SHAPES and (arguments.fp8 or arguments.bf16):
        parser.error("--fp8 and --bf16 go with a checkpoint, and not with random weights")
    arguments.checkpoints = {"nvfp4": arguments.model, "fp8": arguments.fp8, "bf16": arguments.bf16}
    possible = [
        name
        for name, (number_format, _) in CONTENDERS.items()
        if arguments.model in SHAPES or arguments.checkpoints[number_format]
    ]
    arguments.contenders = arguments.contenders or possible
    for name in set(arguments.contenders) - set(possible):
        parser.error(f"the contender {name} needs --{name} CHECKPOINT")
    return arguments


def main(words: list[str]) -> int:
    arguments, results = parse_arguments(words), {}
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("vllm", "torch"))
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.contenders:
            number_format = CONTENDERS[name][0]
            model = arguments.checkpoints[number_format]
            if arguments.model in SHAPES:
                model = write_config(arguments.model, number_format, Path(folder, number_format))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                try:
                    results[name] = process.submit(measure, name, model, arguments).result()
                except Exception as error:  # One that does not fit must not cost the others.
                    print(f"{name} failed: {error!r}", file=sys.stderr)
    if results:
        device = next(iter(results.values()))["device"]
        print(f"{arguments.model} on {device}, {versions}\n\n{table(results, arguments.work)}")
    if arguments.json:
        report = {"model": arguments.model, "versions": versions, "results": results}
        arguments.json.write_text(json.dumps(report, indent=1))
    return int(len(results) < len(set(arguments.contenders)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
