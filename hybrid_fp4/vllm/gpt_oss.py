"""The experts of GPT-OSS, whose checkpoints hold whole stacks with gate and up interleaved."""

from typing import Any

import torch

from hybrid_fp4.core.epilogue import Activation, ClampedSwiGLU
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.vllm.moe_method import HybridFp4MoE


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

    def _split_in_whole_blocks(self, inner: int) -> None:
        """vLLM does so by itself for this method, with biases and adapters too."""

    def process_weights_after_loading(self, layer: Any) -> None:
        # The loader does not write the last ranks' padding, whose scales would count as missing.
        inner = layer.intermediate_size_per_partition
        held = max(self.moe.intermediate_size - self.moe.tp_rank * inner, 0)
        layer.w13_weight_scale.data[:, 2 * held :] = 0
        layer.w2_weight_scale.data[..., held // self.builder.block :] = 0
        # Gate and up alternate along the rows.
        for parameter in (layer.w13_weight, layer.w13_weight_scale, layer.w13_bias):
            parameter.data = torch.cat([parameter.data[:, 0::2], parameter.data[:, 1::2]], 1)
        super().process_weights_after_loading(layer)
