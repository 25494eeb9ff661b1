"""Our linear and MoE methods for vLLM.

Each gives vLLM's loader parameters to fill. After loading, it replaces them with one of our layers,
which becomes `layer.nvfp4`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    MergedColumnParallelLinear,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import ModelWeightParameter, PerTensorScaleParameter

from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.epilogue import ACTIVATIONS, Activation, ClampedSwiGLU
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, CODES, StoredMatrix
from hybrid_fp4.vllm.building import Builder
from hybrid_fp4.vllm.layers import Window
from hybrid_fp4.warming import warmup

_BIASES = ("w13_bias", "w2_bias")


@register_weight_loader_v2_supported_method
class HybridFp4Linear(LinearMethodBase):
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
        _require_blocks(self.builder, "input size", input_size)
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
            else:
                parameter = PerTensorScaleParameter(data=data, weight_loader=weight_loader)
            _register(layer, self.builder, "", part, parameter)

    def _load_window(self, parameter: torch.Tensor, whole: torch.Tensor) -> None:
        """Replaces vLLM's loader, which cuts K evenly, where that would cut a block."""
        blocks = self.window.blocks
        per_block = parameter.shape[1] // len(blocks)
        parameter.data.copy_(whole[:, blocks.start * per_block : blocks.stop * per_block])

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.nvfp4 = self.builder.linear(_take(layer, self.builder, ""), self.widths, self.window)
        # Some models read `weight.device`. This is the layer's own buffer, and no copy.
        layer.weight = layer.nvfp4.linear.codes
        warmup(layer.nvfp4, self.max_tokens, dtype=self.dtype)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return layer.nvfp4(x, bias)


class HybridFp4MoE(FusedMoEMethodBase):
    def __init__(self, builder: Builder, moe: Any) -> None:
        super().__init__(moe)
        self.builder = builder
        self.activation = self._activation()
        # Each rank's experts get the tokens of all data-parallel ranks.
        tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        self.max_tokens = tokens * moe.dp_size * moe.pcp_size

    def _activation(self) -> Activation:
        return _activation(self.builder, self.moe)

    def maybe_roundup_sizes(self, hidden: int, inner: int, *_: Any) -> tuple[int, int]:
        """Rounds a rank's share up to whole blocks. The last ranks are then padded with zeros."""
        _require_blocks(self.builder, "hidden size", hidden)
        _require_blocks(self.builder, "intermediate size", inner * self.moe.tp_size)
        if inner % (block := self.builder.block):
            if self.moe.has_bias:
                raise UnsupportedError(
                    f"{self.builder.name} has biases, so a rank's intermediate size must be a "
                    f"multiple of {block}, got {inner}; use --enable-expert-parallel"
                )
            self.moe.tp_shard_with_padding = True
        return hidden, round_up(inner, block)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
        **_: Any,
    ) -> None:
        count, hidden, inner = num_experts, hidden_size, intermediate_size_per_partition
        halves = 2 if self.moe.is_act_and_mul else 1
        stacks = {
            "w13_": self.builder.unfilled((count, halves * inner, hidden), (count, halves)),
            "w2_": self.builder.unfilled((count, hidden, inner), (count,)),
        }

        def as_parameter(data: torch.Tensor, **attributes: Any) -> torch.nn.Parameter:
            parameter = torch.nn.Parameter(data, requires_grad=False)
            vars(parameter).update(attributes, weight_loader=weight_loader)
            return parameter

        for prefix, tensors in stacks.items():
            for part, data in tensors.items():
                # This tells vLLM's loader whether to cut the tensor among ranks.
                kind = "group" if part in (CODES, BLOCK_SCALES) else "tensor"
                _register(layer, self.builder, prefix, part, as_parameter(data, quant_method=kind))
        if self.moe.has_bias:
            for name, rows in zip(_BIASES, (halves * inner, hidden), strict=True):
                bias = torch.zeros(count, rows, dtype=params_dtype)
                layer.register_parameter(name, as_parameter(bias))

    def process_weights_after_loading(self, layer: Any) -> None:
        w13, w2 = (_take(layer, self.builder, prefix) for prefix in ("w13_", "w2_"))
        if self.moe.tp_rank * layer.intermediate_size_per_partition >= self.moe.intermediate_size:
            # This rank holds only padding, and scales of zero would be taken for damage.
            for tensors in (w13, w2):
                tensors[BLOCK_SCALES].fill_(1)
        biases: Any = _pop(layer, _BIASES) if self.moe.has_bias else None
        layer.nvfp4 = self.builder.experts(
            w13,
            w2,
            biases,
            layer.expert_map,
            activation=self.activation,
            weights_on_input=layer.apply_router_weight_on_input,
        )
        warmup(layer.nvfp4, self.max_tokens, dtype=layer.params_dtype, top_k=layer.top_k)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Returns None: only vLLM's modular kernels need such a config."""

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """vLLM runs the shared experts itself, and adds up the ranks' results."""
        return layer.nvfp4(x, topk_ids, topk_weights)


class HybridFp4ModelOptMoE(HybridFp4MoE):
    """vLLM loads separate input scales for gate and up only if "ModelOpt" is in the class name."""

    def uses_weight_scale_2_pattern(self) -> bool:
        return True


class HybridFp4GptOssMoE(HybridFp4MoE):
    """The MXFP4 experts of GPT-OSS, which vLLM's model loads as whole stacks."""

    weight_dtype = "gpt_oss_mxfp4"
    """By this, vLLM's loader splits the stacks among ranks in whole blocks."""

    def _activation(self) -> Activation:
        if self.moe.activation.value != "swigluoai":
            raise UnsupportedError(
                f"the checkpoint's quant_method is mxfp4, and {self.builder.name} is not laid out "
                "as in GPT-OSS, which is the only such model that hybrid_fp4 serves"
            )
        # vLLM's own kernels fix these numbers too.
        return ClampedSwiGLU(7.0, 1.702, 1.0)

    def maybe_roundup_sizes(self, hidden: int, inner: int, *_: Any) -> tuple[int, int]:
        _require_blocks(self.builder, "hidden size", hidden)
        _require_blocks(self.builder, "intermediate size", inner * self.moe.tp_size)
        return hidden, round_up(inner, self.builder.block)

    def process_weights_after_loading(self, layer: Any) -> None:
        _refuse_reloading(layer, self.builder)
        # The loader does not write the last ranks' padding, whose scales would count as missing.
        inner = layer.intermediate_size_per_partition
        held = max(self.moe.intermediate_size - self.moe.tp_rank * inner, 0)
        layer.w13_weight_scale.data[:, 2 * held :] = 0
        layer.w2_weight_scale.data[..., held // self.builder.block :] = 0
        # Gate and up alternate along the rows.
        for parameter in (layer.w13_weight, layer.w13_weight_scale, layer.w13_bias):
            parameter.data = torch.cat([parameter.data[:, 0::2], parameter.data[:, 1::2]], 1)
        super().process_weights_after_loading(layer)


def _activation(builder: Builder, moe: Any) -> Activation:
    name, limit = moe.activation.value, moe.swiglu_limit
    if limit is None:
        if (plain := name.removesuffix("_no_mul")) in ACTIVATIONS:
            return plain
    elif name == "silu":
        return ClampedSwiGLU(limit)
    elif name == "swigluoai_uninterleave":
        alpha = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha
        return ClampedSwiGLU(limit, alpha, moe.swiglu_beta or 0.0)
    clamped = "" if limit is None else " with a limit"
    raise UnsupportedError(f"{builder.name} uses {name}{clamped}, which hybrid_fp4 cannot serve")


def _require_blocks(builder: Builder, noun: str, size: int) -> None:
    if size % builder.block:
        raise UnsupportedError(
            f"the {noun} of {builder.name} is {size}, and its format needs a multiple of "
            f"{builder.block}"
        )


def _register(layer: Any, builder: Builder, prefix: str, part: str, parameter: Any) -> None:
    if builder.is_mxfp4 and part == BLOCK_SCALES:
        # `--load-format dummy` leaves integers as they are, which here means missing.
        if get_current_vllm_config().load_config.load_format == "dummy":
            parameter.data.fill_(1)
    elif part != CODES:
        # `--load-format dummy` would draw negative scales.
        small = 1e3 if builder.scheme.divides else 1e-3
        parameter.dummy_weight_value = 1.0 if part == BLOCK_SCALES else small
    layer.register_parameter(prefix + builder.scheme.names[part], parameter)


def _refuse_reloading(layer: Any, builder: Builder) -> None:
    if hasattr(layer, "nvfp4"):
        # Captured graphs would go on reading the old weights.
        raise UnsupportedError(f"hybrid_fp4 cannot reload {builder.name}; start a new engine")


def _take(layer: Any, builder: Builder, prefix: str) -> StoredMatrix:
    _refuse_reloading(layer, builder)
    names = [prefix + builder.scheme.names[part] for part in builder.parts]
    return dict(zip(builder.parts, _pop(layer, names), strict=True))


def _pop(layer: Any, names: Sequence[str]) -> list[torch.Tensor]:
    """Takes parameters off the layer, so that ours is the only copy."""
    return [layer._parameters.pop(name).data for name in names]
