"""The tensors of a state dict. As with torch's layers, a write to one reaches the layer."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.core.tensor import NVFP4Tensor, own_copy, rowmajor_scales, tensors_of
from hybrid_fp4.core.wrappers import is_wrapper
from hybrid_fp4.nn.state_dict.modelopt import (
    BLOCK_SCALES,
    CODES,
    GLOBAL_SCALE,
    INPUT_SCALE,
    StoredMatrix,
)
from hybrid_fp4.nn.state_dict.sync import Link, Mirror, PendingLinks, ScaleMirror
from hybrid_fp4.nn.state_dict.write_through import WriteThroughTensor

# For each block of CPU memory that has been sliced, the storage that owns it, by address.
_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def views_of(
    weight: NVFP4Tensor,
    input_scale: torch.Tensor | None,
    pending: PendingLinks,
    on_input_scale: Callable[[], None],
    is_repeat: bool,
) -> list[StoredMatrix]:
    """Returns the state's tensors for each matrix of a weight.

    `on_input_scale` is called after a write to an input scale. `is_repeat` says that the state
    already holds this weight under another name. Each tensor is then mirrored, since safetensors
    and transformers refuse tensors that share memory.
    """
    *stack, rows, k = weight.shape
    whole = {CODES: weight.data, BLOCK_SCALES: weight.scales, GLOBAL_SCALE: weight.global_scale}
    if input_scale is not None:
        whole[INPUT_SCALE] = input_scale
    if not has_memory(weight):
        whole[BLOCK_SCALES] = rowmajor_scales(weight)
        return [
            {part: own_copy(tensor[index]) for part, tensor in whole.items()}
            for index in (range(stack[0]) if stack else [...])
        ]

    def entries(part: str) -> list[torch.Tensor]:
        tensor = whole[part].detach()
        matrices = list(tensor) if stack else [tensor]
        if part == BLOCK_SCALES:
            mirrors = [ScaleMirror(scales, rows, k // BLOCK, pending) for scales in matrices]
            return [
                WriteThroughTensor.over(link.values.view(tensor.dtype), link) for link in mirrors
            ]
        notify = on_input_scale if part == INPUT_SCALE else None
        if is_repeat or not tensor.is_contiguous():
            return [mirrored(matrix, pending, notify) for matrix in matrices]
        if stack:
            matrices = _with_own_storages(whole[part])
        if notify is None:
            return matrices
        return [
            WriteThroughTensor.over(matrix, Link(matrix, pending, notify)) for matrix in matrices
        ]

    return [
        dict(zip(whole, parts, strict=True)) for parts in zip(*map(entries, whole), strict=True)
    ]


def has_memory(weight: NVFP4Tensor) -> bool:
    """False on the meta device, and while a tracer fakes the buffers or the results of ops."""
    if torch.compiler.is_compiling() or weight.data.is_meta:
        return False
    return not any(map(is_wrapper, (*tensors_of(weight), weight.data.detach())))


def mirrored(
    tensor: torch.Tensor, pending: PendingLinks, notify: Callable[[], None] | None = None
) -> torch.Tensor:
    """Returns a tensor that acts as a view of `tensor`, but has memory of its own."""
    link = Mirror(tensor.detach(), pending, notify)
    return WriteThroughTensor.over(link.values, link)


def _with_own_storages(stack: torch.Tensor) -> list[torch.Tensor]:
    """Returns views of a contiguous stack's entries, each with a storage that covers only itself.

    Savers take tensors that share a storage for tied weights, and refuse them or keep only one.
    """
    memory, size = _lasting_storage(stack), stack[0].nbytes
    first = stack.storage_offset() * stack.itemsize
    return [
        stack.new_empty(0).set_(
            memory[begin : begin + size], 0, stack.shape[1:], stack.stride()[1:]
        )
        for begin in (first + index * size for index in range(len(stack)))
    ]


def _lasting_storage(tensor: torch.Tensor) -> Any:
    """Returns the tensor's storage, made safe to slice.

    `share_memory_` moves a CPU tensor's storage and frees the old memory, even if slices still
    point into it. So the tensor is given a slice too. Then only that slice moves, and the memory
    stays.
    """
    storage: Any = tensor.untyped_storage()
    if not tensor.is_cpu or storage.is_shared() or not storage.nbytes():
        return storage
    owner = _owners.get(storage.data_ptr())
    if owner is not None and (owner.data_ptr(), len(owner)) == (storage.data_ptr(), len(storage)):
        return owner
    _owners[storage.data_ptr()] = storage
    with torch.inference_mode(tensor.is_inference()):
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        tensor.data = tensor.new_empty(0).set_(storage[:], *layout)
    return storage
