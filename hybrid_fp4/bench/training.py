"""The `lora` suite: one training step with peft's LoRA, on bf16, NVFP4 and NF4 weights.

The step is what `Trainer` runs with `bf16=True`: fp32 adapters on every linear layer, autocast, and
AdamW. It runs eagerly, so its time includes the host's.
"""

import gc
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from hybrid_fp4.bench.generating import MODELS, random_model
from hybrid_fp4.bench.measure import NF4, Row, WrongResultError
from hybrid_fp4.convert.quantize_model import quantize_model

_MODEL, _TOKENS, _RANK = "Llama 3 8B", 2048, 16
_WARM_STEPS, _TIMED_STEPS = 2, 5
# For the bf16 weights and a step's activations, with room to spare.
_NEEDED_BYTES = 44 << 30
_TITLES = {"torch": "bf16", "auto": "NVFP4", NF4: "NF4"}


class Step(NamedTuple):
    microseconds: float
    peak_bytes: int | None
    """None on the CPU, whose allocator keeps no count."""


def measure(device: torch.device) -> Iterator[Row]:
    gc.collect()
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(device)[0] < _NEEDED_BYTES:
        note = f"{_MODEL} was not trained: bf16 needs {_NEEDED_BYTES >> 30} GiB of free GPU memory."
        yield Row("lora", _MODEL, None, notes=[note])
    else:
        yield compare(_MODEL, MODELS[_MODEL], _TOKENS, device)


def compare(name: str, sizes: Mapping[str, Any], tokens: int, device: torch.device) -> Row:
    """Each contender gets the same weights, and is alone in memory."""

    def run(convert: Callable[[Any], Any]) -> Step:
        gc.collect()
        return time_step(convert(random_model(sizes, device)), tokens)

    steps, notes = {"torch": run(lambda model: model), "auto": run(quantize_model)}, []
    if importlib.util.find_spec("bitsandbytes") is None:
        notes.append("NF4 was not run: bitsandbytes is not installed.")
    else:
        try:
            steps[NF4] = run(_in_nf4)
        except Exception as error:  # A peer that cannot run here must not take our figures along.
            notes.append(f"NF4 was not run: {error!r}")
    shape = f"{name}, {tokens} tokens, rank {_RANK}"
    layers = _converted_layers(random_model(sizes, torch.device("meta"))).values()
    notes.insert(0, f"{shape}: {summary(steps, sum(layer.weight.nbytes for layer in layers))}")
    return Row(
        "lora", shape, None, {key: own.microseconds for key, own in steps.items()}, notes=notes
    )


def summary(steps: Mapping[str, Step], converted_bytes: int) -> str:
    """`converted_bytes` is the size in bf16 of the weights that the others hold in 4 bits."""
    base, parts = steps["torch"], []
    for key, (microseconds, peak) in steps.items():
        text = f"{_TITLES[key]} takes {microseconds / 1000:.1f} ms"
        if key != "torch":
            text += f" ({microseconds / base.microseconds:.3f} times bf16's)"
        if peak is not None and base.peak_bytes is not None:
            text += f" and {peak / 2**30:.2f} GiB at its peak"
            if key != "torch":
                share = (base.peak_bytes - peak) / converted_bytes
                text += f", which saves {share:.1%} of the converted weights' bf16 size"
        parts.append(text)
    return "; ".join(parts) + "."


def time_step(model: Any, tokens: int) -> Step:
    import peft

    device = model.device
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=device)
    model = peft.get_peft_model(model, peft.LoraConfig(r=_RANK, target_modules="all-linear"))
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            # Over NF4 and NVFP4, LoRA already skips a cast that autocast undoes. bf16 must be told.
            layer.cast_input_dtype_enabled = False
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    on_gpu, seconds, losses = device.type == "cuda", [], []
    for index in range(_WARM_STEPS + _TIMED_STEPS):
        if on_gpu and index == _WARM_STEPS:
            torch.cuda.reset_peak_memory_stats(device)
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # Reading the loss waits for all that was queued.
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    if not losses[-1] < losses[0]:
        raise WrongResultError(f"training did not lower the loss, which went through {losses}")
    peak = torch.cuda.max_memory_allocated(device) if on_gpu else None
    return Step(statistics.median(seconds[_WARM_STEPS:]) * 1e6, peak)


def _converted_layers(model: Any) -> dict[str, torch.nn.Linear]:
    head, modules = model.get_output_embeddings(), model.named_modules()
    return {
        name: layer
        for name, layer in modules
        if type(layer) is torch.nn.Linear and layer is not head
    }


def _in_nf4(model: Any) -> Any:
    """What transformers' `load_in_4bit` gives, with NF4 and bf16 arithmetic."""
    import bitsandbytes

    options = {"compress_statistics": False, "quant_type": "nf4"}
    for name in list(_converted_layers(model)):
        old = model.get_submodule(name)
        sizes = old.in_features, old.out_features
        new = bitsandbytes.nn.Linear4bit(*sizes, False, torch.bfloat16, device="meta", **options)
        weight = bitsandbytes.nn.Params4bit(old.weight.data, False, module=new, **options)
        # Its weights are quantized as they move.
        new.weight, new.bias = weight.to(old.weight.device), old.bias
        model.set_submodule(name, new)
    model.is_loaded_in_4bit = True
    return model
