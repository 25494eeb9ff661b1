"""The experts of GPT-OSS, whose checkpoints hold whole stacks with gate and up interleaved."""

import re
from typing import Any

import torch
from vllm.model_executor.models.utils import WeightsMapper

from hybrid_fp4.core.epilogue import Activation, ClampedSwiGLU
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.nn.state_dict.modelopt import CODES, GLOBAL_SCALE, INPUT_SCALE
from hybrid_fp4.vllm.loaders import Loader
from hybrid_fp4.vllm.moe_method import HybridFp4MoE
from hybrid_fp4.vllm.parameters import BIAS

# vLLM's own kernels fix these numbers too.
_SWIGLU = ClampedSwiGLU(7.0, 1.702, 1.0)


class GptOssMxfp4MoE(HybridFp4MoE):
    """The MXFP4 experts of GPT-OSS, which vLLM's model loads as whole stacks."""

    weight_dtype = "gpt_oss_mxfp4"
    """By this, vLLM's loader splits the stacks among ranks in whole blocks."""

    def _activation(self) -> Activation:
        if self.moe.activation.value != "swigluoai":
            raise UnsupportedError(
                f"the checkpoint's quant_method is mxfp4, and {self.builder.name} is not laid out "
                "as in GPT-OSS, which is the only such model that hybrid_fp4 serves"
            )
        return _SWIGLU

    def _split_in_whole_blocks(self, inner: int) -> None:
        """vLLM does so by itself for this method, with biases and adapters too."""

    def _stored_sizes(self, stem: str, data: torch.Tensor) -> dict[int, int]:
        """Codes may arrive with a dimension for the blocks, which vLLM's loader flattens."""
        return {}

    def _rearrange(self, layer: Any) -> None:
        # The loader does not write the last ranks' padding, which would count as missing.
        inner = layer.intermediate_size_per_partition
        held = max(self.moe.intermediate_size - self.moe.tp_rank * inner, 0)
        layer.w2_weight.data[..., held // 2 :] = 0
        layer.w2_weight_scale.data[..., held // self.builder.block :] = 0
        for parameter in (layer.w13_weight, layer.w13_weight_scale, layer.w13_bias):
            parameter.data[:, 2 * held :] = 0
            # Gate and up alternate along the rows.
            parameter.data = torch.cat([parameter.data[:, 0::2], parameter.data[:, 1::2]], 1)


class GptOssNvfp4MoE(HybridFp4MoE):
    """ModelOpt's export of these experts. vLLM's model would take its stacks for unquantized ones.

    So `mapper` gives them names that the model does not know, and it then calls our loaders.
    """

    stems = "whole_w13_", "whole_w2_"

    @classmethod
    def mapper(cls) -> Any:
        renames = {}
        for stored, stem in zip(("gate_up_proj", "down_proj"), cls.stems, strict=True):
            ours = f".experts.routed_experts.{stem}"
            renames[re.compile(rf"\.experts\.{stored}$")] = ours + CODES
            renames[re.compile(rf"\.experts\.{stored}_")] = ours
        return WeightsMapper(orig_to_new_regex=renames)

    def _activation(self) -> Activation:
        return _SWIGLU

    def _stored_sizes(self, stem: str, data: torch.Tensor) -> dict[int, int]:
        """The loaders below check the whole shape."""
        return {}

    def _loader(self, layer: Any, stem: str, part: str, vllms: Loader) -> Loader:
        moe, is_down = self.moe, stem == self.stems[1]
        everyone = range(moe.num_experts)
        own = [
            index for index in everyone if layer.expert_map is None or layer.expert_map[index] >= 0
        ]

        def load_scales(param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
            if loaded_weight.numel() not in (1, len(everyone)):
                raise ValueError("it must be one number, or one for each expert")
            scales = loaded_weight.flatten().expand(len(everyone))
            scales = scales if part == INPUT_SCALE else scales[own]
            param.data.copy_(scales if is_down else scales[:, None].expand(param.shape))

        def load_stack(param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
            # Matrices are stored transposed, as [E, K, N].
            whole = [len(everyone), *param.shape[:0:-1]]
            if not is_down:
                whole[-1] *= moe.tp_size
            elif part != BIAS:
                whole[1] *= moe.tp_size
            if list(loaded_weight.shape) != whole:
                raise ValueError(
                    f"that is not how ModelOpt stores the experts of this model: it must be {whole}"
                )
            stack = loaded_weight if part == BIAS else loaded_weight.mT
            if not is_down:
                rows = stack.chunk(moe.tp_size, 1)[moe.tp_rank]
                stack = torch.cat([rows[:, 0::2], rows[:, 1::2]], 1)
            elif part != BIAS:
                stack = stack.chunk(moe.tp_size, 2)[moe.tp_rank]
            elif moe.tp_rank:  # The ranks' results are added up, so only one has the bias.
                stack = torch.zeros_like(stack)
            for local, index in enumerate(own):
                param.data[local].copy_(stack[index])

        return load_scales if part in (GLOBAL_SCALE, INPUT_SCALE) else load_stack
