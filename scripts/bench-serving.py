#!/usr/bin/env python3
"""Measures the tokens a second that vLLM serves on our kernels and on its own.

Run it with the Python of any environment that has vLLM and hybrid_fp4. It installs nothing.
Each contender gets an engine in a process of its own, and only one is timed at a time.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import random
import re
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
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
PROFILED_STEPS, PROFILED_KERNELS = 32, 25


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


class Profile(NamedTuple):
    """The GPU's work in one step of a decode, or in a prefill."""

    busy_microseconds: float
    kernels: list[tuple[str, float, float]]
    """Name, microseconds and launches. One that starts early counts its wait for the one before."""


def parse_work(text: str) -> Work:
    found = re.fullmatch(r"(decode|prefill|chat):([1-9]\d*)x([1-9]\d*)(?:\+([1-9]\d*))?", text)
    if not found or (found[1] == "prefill") != (found[4] is None):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form of {WORK[0]} or {WORK[3]}")
    return Work(found[1], int(found[2]), int(found[3]), int(found[4] or 0))


def figure_of(samples: list[float]) -> Figure:
    """If the last few samples disagree, the figure is the median of all."""
    last = samples[-AGREEING_SAMPLES:]
    is_stable = len(last) == AGREEING_SAMPLES and max(last) - min(last) <= TOLERANCE * min(last)
    return Figure(statistics.median(last if is_stable else samples), is_stable, samples)


def settle(sample_each: Callable[[], dict[str, float]], most_samples: int) -> dict[str, Figure]:
    """Takes rounds of one sample from each contender, until all figures are stable at once.

    The host's speed drifts, so figures from different stretches of time would not compare.
    """
    samples: dict[str, list[float]] = {}
    for _ in range(most_samples):
        samples = {name: [*samples.get(name, ()), rate] for name, rate in sample_each().items()}
        if all(figure_of(own).is_stable for own in samples.values()):
            break
    return {name: figure_of(own) for name, own in samples.items()}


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


def busy_time(spans: Iterable[tuple[float, float]]) -> float:
    """How long at least one kernel ran, given the start and the end of each."""
    busy, reached = 0.0, float("-inf")
    for begin, end in sorted(spans):
        busy, reached = busy + max(end - max(begin, reached), 0), max(reached, end)
    return busy


def merged(own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Goes into nested settings, so that the user's additional config keeps a contender's."""
    result = own | given
    for key in own.keys() & given.keys():
        if isinstance(own[key], dict) and isinstance(given[key], dict):
            result[key] = merged(own[key], given[key])
        elif own[key] != given[key]:
            raise ValueError(f"--engine sets {key}, which this contender needs to be {own[key]!r}")
    return result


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

    vLLM's dummy weights are not of that size, which decides how tokens spread over the experts,
    and how much power the tensor cores draw.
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


class Contender:
    """An engine. Each lives in a process of its own, which `ask` reaches."""

    started: "Contender"

    def __init__(self, name: str, model: str, arguments: argparse.Namespace) -> None:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to where the table will go.
        options = {
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_model_len": max(work.prompt + work.new for work in arguments.work) + 2,
            "max_num_seqs": max(work.sequences for work in arguments.work),
        }
        if arguments.together:
            # With a cache of a given size, the share is only what must be free at the start.
            options["kv_cache_memory_bytes"] = int(arguments.together * (1 << 30))
            options["gpu_memory_utilization"] = 0.01
        options |= merged(CONTENDERS[name][1], arguments.engine)
        self.arguments = arguments
        self.engine = start_engine(model, options, arguments.model in SHAPES)

    def warm_up(self) -> str:
        """The first run of a work may compile kernels. Returns the name of the device."""
        from vllm.platforms import current_platform

        cache = self.engine.llm_engine.vllm_config.cache_config
        for work in self.arguments.work:
            blocks = -(-(work.prompt + work.new + 2) // cache.block_size) * work.sequences
            # Otherwise sequences would wait for each other, and the figure be of a smaller batch.
            if blocks >= cache.num_gpu_blocks:
                raise RuntimeError(
                    f"{work} needs {blocks + 1} blocks of KV cache, and there are "
                    f"{cache.num_gpu_blocks}"
                )
            sample_rate(self.run, work, 0)
        return "CPU" if current_platform.is_cpu() else current_platform.get_device_name()

    def run(self, work: Work, new: int) -> float:
        from vllm import SamplingParams

        draw, vocabulary = random.Random(0), range(self.engine.model_config.get_vocab_size())
        prompts = [
            {"prompt_token_ids": draw.choices(vocabulary, k=work.prompt)}
            for _ in range(work.sequences)
        ]
        sampling = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        results = self.engine.generate(prompts, sampling, use_tqdm=False)
        seconds = time.perf_counter() - start
        if any(len(result.outputs[0].token_ids) != new for result in results):
            raise RuntimeError(f"a sequence stopped early in {work}; raise max_model_len")
        return seconds

    def sample(self, work: Work) -> float:
        return sample_rate(self.run, work, self.arguments.seconds)

    def profile(self, work: Work) -> dict[str, Any]:
        from torch import profiler

        kinds = profiler.ProfilerActivity
        # The host's events would take far longer to read than the work takes to run.
        activities = profiler.supported_activities() - {kinds.CPU} or {kinds.CPU}
        times: Counter[str] = Counter()
        launches: Counter[str] = Counter()
        busy, steps = 0.0, min(work.new, PROFILED_STEPS) or 1
        for new, sign in ((2 + steps, 1), (2, -1)) if work.new else ((1, 1),):
            with profiler.profile(activities=activities) as recorded:
                self.run(work, new)
            on_gpu = [
                event
                for event in recorded.events()
                if event.device_type.name == "CUDA" and not event.is_user_annotation
            ]
            busy += sign * busy_time((own.time_range.start, own.time_range.end) for own in on_gpu)
            for event in on_gpu:
                times[event.key] += sign * event.time_range.elapsed_us()
                launches[event.key] += sign
        kernels = [
            (name, total / steps, launches[name] / steps)
            for name, total in times.most_common()
            if launches[name] > 0
        ]
        return Profile(busy / steps, kernels)._asdict()

    def stop(self) -> None:
        self.engine.llm_engine.engine_core.shutdown()


def start(name: str, model: str, arguments: argparse.Namespace) -> str:
    Contender.started = Contender(name, model, arguments)
    return Contender.started.warm_up()


def ask(method: str, *arguments: Any) -> Any:
    return getattr(Contender.started, method)(*arguments)


class Report:
    """It is written anew after each figure, so that an interrupted run keeps those that it has."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.began = arguments, time.monotonic()
        self.versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("vllm", "torch"))
        self.results: dict[str, Any] = {}
        self.failed: set[str] = set()

    def note(self, text: str) -> None:
        print(f"[{time.monotonic() - self.began:.0f} s] {text}", file=sys.stderr)
        if path := self.arguments.json:
            head = {"model": self.arguments.model, "versions": self.versions}
            path.write_text(json.dumps(head | {"results": self.results}, indent=1))

    def add(self, kind: str, work: Work, by_contender: dict[str, Any]) -> None:
        for name, found in by_contender.items():
            self.results[name][f"{kind}s"][str(work)] = found
            self.note(f"{name} has its {kind} of {work}")

    @contextlib.contextmanager
    def trying(self, name: str) -> Iterator[None]:
        """A contender that fails, as by not fitting, must not cost the others."""
        try:
            yield
        except Exception as error:
            self.failed.add(name)
            traceback.print_exception(error)
            self.note(f"{name} failed: {error!r}")

    def show(self) -> None:
        if self.results:
            device = next(iter(self.results.values()))["device"]
            print(f"{self.arguments.model} on {device}, {self.versions}\n")
            print(table(self.results, self.arguments.work))
            if self.arguments.profile:
                print(f"\n{busy_table(self.results, self.arguments.profile)}")
        for name, result in self.results.items():
            for work, profile in result["profiles"].items():
                print(f"\n| Kernels of {name} in {work} | Microseconds | Launches |\n|---|--:|--:|")
                for kernel, microseconds, launches in profile["kernels"][:PROFILED_KERNELS]:
                    print(f"| {kernel[:80]} | {microseconds:,.0f} | {launches:g} |")


def measure(models: dict[str, str], arguments: argparse.Namespace, report: Report) -> None:
    """Starts an engine for each of these contenders. Once all are idle, times them in turn."""
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in models}
        starts = {
            name: processes[name].submit(start, name, model, arguments)
            for name, model in models.items()
        }
        for name, started in starts.items():
            with report.trying(name):
                report.results[name] = {"device": started.result(), "figures": {}, "profiles": {}}
                report.note(f"{name} is ready")

        def ask_each(method: str, work: Work) -> dict[str, Any]:
            answers = {}
            for name, process in processes.items():
                if name not in report.failed:
                    with report.trying(name):
                        answers[name] = process.submit(ask, method, work).result()
            return answers

        for work in arguments.work:
            figures = settle(functools.partial(ask_each, "sample", work), arguments.samples)
            report.add("figure", work, {name: own._asdict() for name, own in figures.items()})
        # The profiler slows a process from its first use on.
        for work in arguments.profile:
            report.add("profile", work, ask_each("profile", work))
        for process in processes.values():
            with contextlib.suppress(BrokenExecutor):
                process.submit(ask, "stop")


def table(results: dict[str, Any], all_work: list[Work]) -> str:
    """Where stock NVFP4 ran, each other figure comes with its ratio to that."""

    def cell(own: dict[str, Any], stock: dict[str, Any] | None) -> str:
        rate, is_stable, _ = Figure(**own)
        ratio = f" ({rate / Figure(**stock).tokens_per_second:.2f})" if stock else ""
        return f"{rate:,.0f}{ratio}" + ("" if is_stable else " unstable")

    return markdown("Tokens a second", results, "figures", all_work, cell)


def busy_table(results: dict[str, Any], all_work: list[Work]) -> str:
    """These times leave out the GPU's waits for the host. The ratios are speed-ups."""

    def cell(own: dict[str, Any], stock: dict[str, Any] | None) -> str:
        busy = Profile(**own).busy_microseconds
        ratio = f" ({Profile(**stock).busy_microseconds / busy:.2f})" if stock and busy else ""
        return f"{busy / 1000:.2f}{ratio}"

    return markdown("GPU's milliseconds in a step", results, "profiles", all_work, cell)


def markdown(
    title: str, results: dict[str, Any], kind: str, all_work: list[Work], cell: Callable[..., str]
) -> str:
    """`cell` takes a contender's result, and that of stock NVFP4 to compare with, or None."""
    lines = [f"| {title} | {' | '.join(results)} |", "|---|" + "--:|" * len(results)]
    for work in map(str, all_work):
        found = {name: result[kind].get(work) for name, result in results.items()}
        cells = [
            cell(own, None if name == "stock" else found.get("stock")) if own else ""
            for name, own in found.items()
        ]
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
    add(
        "--together",
        type=float,
        metavar="GIB",
        help="start all engines at once, each with a KV cache of this size, to take turns",
    )
    add(
        "--profile",
        nargs="+",
        type=parse_work,
        default=[],
        metavar="WORK",
        help="also give the GPU's time and kernels in a step of these, which must be in --work",
    )
    add("--json", type=Path, metavar="FILE", help="also write every sample there")
    arguments = parser.parse_args(words)
    if arguments.samples < 1 or not isinstance(arguments.engine, dict):
        parser.error("--samples must be at least 1, and --engine a JSON object")
    if arguments.together is not None and not arguments.together > 0:
        parser.error("--together takes the size of a cache, which must be above 0")
    if not set(arguments.profile) <= set(arguments.work):
        parser.error("--profile takes only what is in --work")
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
    arguments = parse_arguments(words)
    report, models = Report(arguments), {}
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.contenders:
            number_format = CONTENDERS[name][0]
            model = arguments.checkpoints[number_format]
            if arguments.model in SHAPES:
                model = write_config(arguments.model, number_format, Path(folder, number_format))
            models[name] = model
        for names in [list(models)] if arguments.together else [[name] for name in models]:
            measure({name: models[name] for name in names}, arguments, report)
    report.show()
    return int(bool(report.failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
