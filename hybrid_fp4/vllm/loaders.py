"""Checks each tensor on its way to vLLM's loader, which would cast it and cut it to fit."""

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
)

from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, CODES
from hybrid_fp4.vllm import reloading

Loader = Callable[..., Any]

# By a parameter's part and type, the other types in which exporters store the same bits.
_SAME_BITS = {
    (CODES, torch.uint8): (torch.int8, torch.float4_e2m1fn_x2),
    (BLOCK_SCALES, torch.float8_e4m3fn): (torch.uint8,),
    (BLOCK_SCALES, torch.uint8): (torch.int8, torch.float8_e8m0fnu),
}


def checked(layer: Any, loader: Loader, part: str, name: str, sizes: Mapping[int, int]) -> Loader:
    """`sizes` has the sizes that a stored tensor must have, by dimension.

    The result is a method of `layer`. If a loader held its layer in any other way, vLLM's record of
    the parameters would keep the model alive for good.
    """
    unbound = _unbound(loader, layer)

    def load(
        layer: Any, param: torch.Tensor, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """A reload passes its new parameter by the name `param`."""
        try:
            for dim, size in sizes.items():
                if loaded_weight.shape[dim] != size:
                    raise ValueError(f"its dimension {dim} must be {size}")
            if part in (CODES, BLOCK_SCALES):
                rows = _rows_read(layer, unbound, *args, **kwargs)
                if rows is not None and len(loaded_weight) > rows:
                    raise ValueError(f"the model's config gives it only {rows} rows")
            tensor = _as_type(loaded_weight, part, param.dtype)
            return unbound(layer, param, tensor, *args, **kwargs)
        except (AssertionError, IndexError, RuntimeError, ValueError) as error:
            given = f"{loaded_weight.dtype} {list(loaded_weight.shape)}"
            reason = str(error) or "it does not fit the layer"
            return reloading.refuse(layer, ValueError(f"cannot load {given} as {name}: {reason}"))

    # Without this, some models would call a loader of experts with no expert.
    vars(load)["supports_moe_loading"] = getattr(loader, "supports_moe_loading", False)
    return MethodType(load, layer)


def _unbound(loader: Loader, layer: Any) -> Loader:
    """The loader as a function that takes the layer first."""
    if isinstance(loader, MethodType) and loader.__self__ is layer:
        return loader.__func__
    return lambda _, *args, **kwargs: loader(*args, **kwargs)


def _rows_read(
    layer: Any, loader: Loader, loaded_shard_id: Any = None, *_: Any, **__: Any
) -> int | None:
    """The rows that all ranks together read, if `loader` would drop any further ones."""
    if loader is ColumnParallelLinear.weight_loader_v2:
        return int(layer.output_size)
    rows: dict[int | str, int]
    if loader is MergedColumnParallelLinear.weight_loader_v2:
        rows = {shard: layer.output_sizes[shard] for shard in layer.shard_ids}
    elif loader is QKVParallelLinear.weight_loader_v2:
        # Its `output_sizes` would count a head once for each rank that holds it.
        rows = {
            "q": layer.total_num_heads * layer.head_size,
            "k": layer.total_num_kv_heads * layer.head_size,
            "v": layer.total_num_kv_heads * layer.v_head_size,
        }
    else:
        return None
    if loaded_shard_id is None:
        return sum(rows.values())
    shards = loaded_shard_id if isinstance(loaded_shard_id, tuple) else (loaded_shard_id,)
    # A subclass may have further shards, whose sizes we do not know.
    return sum(rows[shard] for shard in shards) if rows.keys() >= set(shards) else None


def _as_type(tensor: torch.Tensor, part: str, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype == dtype or (part, dtype) not in _SAME_BITS:
        return tensor
    if tensor.dtype in _SAME_BITS[part, dtype]:
        return tensor.view(dtype)
    if dtype.is_floating_point and tensor.is_floating_point():
        if torch.equal(tensor.to(dtype).float(), tensor.float()):
            return tensor
        raise ValueError(f"its values are not those of {dtype}")
    raise ValueError(f"it must be {dtype}, as a quantized checkpoint has it")
