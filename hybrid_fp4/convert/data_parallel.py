"""Lets `DistributedDataParallel` take a model with NVFP4 layers.

It would broadcast every buffer before every step, and so all of the frozen weights. Also, gloo
cannot send e4m3. So it is told to ignore those buffers, and they are broadcast once, as bytes.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from hybrid_fp4.core.private import ignored_by_ddp
from hybrid_fp4.core.tensor import own_copy
from hybrid_fp4.nn.projection import Projection


def initialize(
    original: Callable[..., None], ddp: Any, module: torch.nn.Module, *args: Any, **kwargs: Any
) -> None:
    """Stands for the constructor of `DistributedDataParallel`."""
    weights = {
        name: buffer
        for prefix, layer in module.named_modules()
        if isinstance(layer, Projection)
        for name, buffer in layer.named_buffers(prefix, recurse=False)
    }
    if not weights:
        return original(ddp, module, *args, **kwargs)
    with ignored_by_ddp(module, weights) as unshared:
        original(ddp, module, *args, **kwargs)
    given = inspect.signature(original).bind(ddp, module, *args, **kwargs).arguments
    if not given.get("init_sync", True) or given.get("broadcast_buffers") is False:
        return
    for name, buffer in weights.items():
        if name not in unshared:
            _broadcast(buffer, ddp.process_group)


def _broadcast(buffer: torch.Tensor, group: Any) -> None:
    with torch.inference_mode(buffer.is_inference()):
        values = own_copy(buffer)
        distributed.broadcast(values.view(-1).view(torch.uint8), group=group, group_src=0)
        # Unlike a collective, this counts as a write, by which a layer notices a new input scale.
        buffer.copy_(values)
