"""Our method for vLLM's linear layers and heads.

It gives vLLM's loader parameters to fill. After loading, it replaces them with one of our layers,
which becomes `layer.nvfp4`.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    MergedColumnParallelLinear,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import ModelWeightParameter, PerTensorScaleParameter
from vllm.model_executor.utils import refill_derived

from hybrid_fp4.core.epilogue import Activation
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.core.tensor import has_row_scales, rowmajor_scales
from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, CODES
from hybrid_fp4.vllm import parameters, reloading
from hybrid_fp4.vllm.building import Builder
from hybrid_fp4.vllm.layers import K_MULTIPLE, Window
from hybrid_fp4.warming import warmup


@register_weight_loader_v2_supported_method
class HybridFp4Linear(LinearMethodBase):
    activation: Activation | None = None
    """Set if the layer is the gate and up of an MLP, and is to apply the MLP's activation too."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.max_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
        **_: Any,
    ) -> None:
        self.builder.require_blocks("input size", input_size)
        k, widths = input_size_per_partition, list(output_partition_sizes)
        start = 0 if k == input_size else layer.tp_rank * k
        block = self.builder.block
        self.window, self.dtype = Window(start, start + k, block), params_dtype
        # A merged layer may end in a part that only pads it, and is in no checkpoint.
        is_padded = isinstance(layer, MergedColumnParallelLinear) and layer.padding_size
        self.widths = widths[:-1] if is_padded else widths
        # Other parts of vLLM read these off a quantized layer.
        layer.logical_widths, layer.input_size_per_partition = widths, k
        layer.output_size_per_partition = sum(widths)
        shape = sum(widths), len(self.window.blocks) * block
        for part, data in self.builder.unfilled(shape, [len(widths)]).items():
            if part in (CODES, BLOCK_SCALES):
                loader = self._load_window if k % block else weight_loader
                parameter = ModelWeightParameter(
                    data=data, input_dim=1, output_dim=0, weight_loader=loader
                )
                sizes = {-1: input_size // (2 if part == CODES else block)}
            else:
                parameter = PerTensorScaleParameter(data=data, weight_loader=weight_loader)
                sizes = {}
            parameters.register(layer, self.builder, "", part, parameter, sizes)

    def _load_window(self, param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
        """Replaces vLLM's loader, which cuts K evenly, where that would cut a block."""
        blocks = self.window.blocks
        per_block = param.shape[1] // len(blocks)
        window = loaded_weight[:, blocks.start * per_block : blocks.stop * per_block]
        if len(window) != len(param):
            raise ValueError(f"it must have {len(param)} rows")
        param.data.copy_(window)

    def process_weights_after_loading(self, layer: Any) -> None:
        reloading.mark_missing(layer)
        tensors, is_reload = parameters.take(layer, self.builder, ""), reloading.is_reload(layer)
        reloading.put(
            layer,
            self.builder.name,
            lambda: self.builder.linear(tensors, self.widths, self.window, self.activation),
        )
        if getattr(layer, "_retain_weight_for_gather", False):
            self._keep_for_gathering(layer)
        if not is_reload:
            # Some models read `weight.device`. This is no copy, and a reload puts a buffer back.
            layer.register_buffer("weight", layer.nvfp4.linear.codes, persistent=False)
            warmup(layer.nvfp4, self.max_tokens, dtype=self.dtype)

    def _keep_for_gathering(self, layer: Any) -> None:
        """DSpark's draft reads single rows of its head, from row-major tensors of these names."""
        weight = layer.nvfp4.linear.weight
        if has_row_scales(weight) or layer.nvfp4.padding != (0, 0):
            raise UnsupportedError(
                f"dspark_draft_topk needs {self.builder.name} to have one global scale, and an "
                f"input size that is a multiple of {K_MULTIPLE}"
            )
        layer.is_w4a16_nvfp4, layer._nvfp4_group_size_for_gather = True, BLOCK
        layer._nvfp4_weight_for_gather = weight.data
        layer._nvfp4_weight_global_scale_for_gather = weight.global_scale
        refill_derived(
            layer, "_nvfp4_weight_scale_for_gather", rowmajor_scales(weight).contiguous()
        )

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return layer.nvfp4(x, bias)
