"""Calibrates a model that is not in memory: each block is read just before it runs."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from tqdm import tqdm

from hybrid_fp4.convert import calibration
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.hf import private
from hybrid_fp4.stream.lazy_model import LazyModel

GPU_ERRORS = (torch.OutOfMemoryError, torch.AcceleratorError)
"""What a GPU raises if it is too small, busy, or older than torch's build."""
# A block holds about this many bytes at once for each value of its widest activation.
_BYTES_PER_VALUE = 16


class _ReachedTheHead(Exception):
    """Ends a call early. The head is never quantized, and its logits would fill the memory."""


def calibrate(
    lazy: LazyModel, layers: Collection[str], windows: list[list[int]]
) -> calibration.Measured:
    """Runs the windows in batches whose activations are about as large as the largest block."""
    model = lazy.model
    batches = list(_batches(windows, _windows_per_batch(lazy, len(windows[0]))))
    _compute_buffers(lazy)
    with contextlib.ExitStack() as stack:
        total = sum(map(len, windows))
        progress = stack.enter_context(tqdm(desc="Calibrating", total=total, unit=" tokens"))
        done = 0

        def advance() -> None:
            """A batch may take minutes, so each block counts for its share of it."""
            share = batch.numel() // len(lazy.blocks)
            progress.update(min(share, done + batch.numel() - progress.n))

        stack.enter_context(lazy.loaded(_resident_names(lazy)))
        for name in lazy.blocks:
            _load_for_each_call(stack, lazy, name, advance)
        if (head := model.get_output_embeddings()) is not None:
            stack.enter_context(head.register_forward_pre_hook(_stop))
        records = stack.enter_context(calibration.recorded(model, layers, {}))
        for batch in batches:
            _run(model, batch.to(lazy.device))
            done += batch.numel()
            progress.update(done - progress.n)
    return calibration.summarize(records)


@torch.no_grad()
def _run(model: Any, tokens: torch.Tensor) -> None:
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    try:
        with contextlib.suppress(_ReachedTheHead):
            model(input_ids=tokens, use_cache=False, **decoder)
    except (*GPU_ERRORS, OSError):
        raise
    except Exception as error:  # A model that needs more than tokens fails in its own way.
        raise UnsupportedError(
            f"{type(model).__name__} cannot be calibrated on text, a layer at a time: {error!r}"
        ) from error


def _stop(*_: Any) -> None:
    raise _ReachedTheHead


def _resident_names(lazy: LazyModel) -> list[str]:
    """What is outside the blocks stays loaded, since models use it outside its module's call."""
    left_out = {name for names in lazy.blocks.values() for name in names}
    head = lazy.model.get_output_embeddings()
    for name, module in lazy.model.named_modules():
        if module is head:
            left_out.update(lazy.names_in(name))
    return [name for name in lazy.names_in("") if name not in left_out]


def _load_for_each_call(
    stack: contextlib.ExitStack, lazy: LazyModel, name: str, advance: Callable[[], None]
) -> None:
    """Wraps `forward` and uses no hook, since some models call it directly."""
    block = lazy.model.get_submodule(name)
    forward = block.forward

    def loading(*args: Any, **kwargs: Any) -> Any:
        with lazy.loaded(lazy.blocks[name]):
            result = forward(*args, **kwargs)
        advance()
        return result

    block.forward = loading
    stack.callback(delattr, block, "forward")


def _compute_buffers(lazy: LazyModel) -> None:
    """Fills the buffers that no file holds, such as rotary frequencies, as transformers does."""
    for name, buffer in list(lazy.model.named_buffers(remove_duplicate=False)):
        if name not in lazy.keys_of:
            owner, _, own = name.rpartition(".")
            values = torch.zeros_like(buffer, device=lazy.device)
            setattr(lazy.model.get_submodule(owner), own, values)
    private.initialize_again(lazy.model)


def _windows_per_batch(lazy: LazyModel, length: int) -> int:
    names = (name for block in lazy.blocks.values() for name in block)
    tensors = lazy.model.state_dict()
    widest = max((max(tensors[name].shape, default=1) for name in names), default=1)
    config = lazy.model.config.get_text_config()
    # Each token is copied for every expert that it picks, and attention may hold all its scores.
    widest *= getattr(config, "num_experts_per_tok", None) or 1
    heads = getattr(config, "num_attention_heads", 1)
    widest = max(widest, heads * length // 2 if isinstance(heads, int) else 0)
    return max(lazy.largest_bytes // (length * widest * _BYTES_PER_VALUE), 1)


def _batches(windows: list[list[int]], size: int) -> Iterator[torch.Tensor]:
    """A shorter last window gets a batch of its own, so that nothing is padded."""
    for _, alike in itertools.groupby(windows, len):
        yield from torch.tensor(list(alike)).split(size)
