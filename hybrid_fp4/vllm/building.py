"""From the tensors that vLLM's loader has filled, to our layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from hybrid_fp4.api.quantize import concat
from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.core.target import target_of
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.models.matrices import checked_nvfp4
from hybrid_fp4.models.scheme import Scheme
from hybrid_fp4.nn import Experts, Linear, stored
from hybrid_fp4.nn.stored import BLOCK_SCALES, CODES, GLOBAL_SCALE, INPUT_SCALE, StoredMatrix
from hybrid_fp4.vllm.layers import K_MULTIPLE, RankExperts, RankLinear, Window, padded
from hybrid_fp4.vllm.options import Options


def unfilled(shape: Sequence[int], scales: Sequence[int]) -> StoredMatrix:
    """Room for values of `shape`, with global and input scales of the shape `scales`.

    A scale that is still NaN after loading was not in the checkpoint.
    """
    *outer, k = shape
    return {
        CODES: torch.zeros(*outer, k // 2, dtype=torch.uint8),
        BLOCK_SCALES: torch.full((*outer, k // BLOCK), torch.nan, dtype=torch.float8_e4m3fn),
        GLOBAL_SCALE: torch.full(scales, torch.nan, dtype=torch.float32),
        INPUT_SCALE: torch.full(scales, torch.nan, dtype=torch.float32),
    }


@dataclass(frozen=True)
class Builder:
    """Builds one layer. Tensors come by `stored.PARTS`, as `unfilled` made them."""

    name: str
    scheme: Scheme
    options: Options
    is_weight_only: bool
    """Whether the checkpoint's config lists this layer as W4A16."""

    def linear(self, tensors: StoredMatrix, widths: Sequence[int], window: Window) -> RankLinear:
        """`widths` are the rows of each merged part. Any rows after them give zeros."""
        mode = self._mode(tensors[INPUT_SCALE][: len(widths)])
        weights, input_scales, first = [], [], 0
        for index, width in enumerate(widths):
            part = _select(tensors, slice(first, first + width), index)
            weight, input_scale = stored.join([self._checked(part, mode)], stacked=False)
            weights.append(weight)
            input_scales += [] if input_scale is None else [input_scale]
            first += width
        weight = _merged(weights)
        product = Linear(
            padded(weight, len(tensors[CODES]), round_up(weight.shape[-1], K_MULTIPLE)),
            # The parts read one operand, and the largest scale clips it for none of them.
            input_scale=max(input_scales, default=None),
            activations=mode,
            allow_fp8=self.options.allow_fp8,
        )
        return RankLinear(product, window)

    def experts(
        self,
        w13: StoredMatrix,
        w2: StoredMatrix,
        biases: tuple[torch.Tensor, torch.Tensor] | None,
        expert_map: torch.Tensor | None,
        **settings: Any,
    ) -> RankExperts:
        """`w13` is [E, 2I, H] with scales [E, 2], gate first, or [E, I, H] with scales [E, 1] if
        there is no gate. `w2` is [E, H, I] with scales [E]. `settings` go to `Experts`."""
        mode = self._mode(torch.cat([w13[INPUT_SCALE].flatten(), w2[INPUT_SCALE]]))
        count, halves = w13[GLOBAL_SCALE].shape
        hidden, inner = w2[CODES].shape[1], w2[CODES].shape[2] * 2
        wider = round_up(inner, K_MULTIPLE)

        def stack(matrices: list[StoredMatrix], rows: int, k: int) -> tuple[Any, Any]:
            checked = [self._checked(matrix, mode) for matrix in matrices]
            weight, input_scales = stored.join(checked, stacked=True)
            return padded(weight, rows, k), input_scales

        stacks = [(None, None)] * (2 - halves)
        all_biases: list[torch.Tensor | None] = [None] * (2 - halves)
        for half in range(halves):
            rows = slice(half * inner, (half + 1) * inner)
            matrices = [_select(w13, (e, rows), (e, half)) for e in range(count)]
            stacks.append(stack(matrices, wider, hidden))
            all_biases.append(biases and functional.pad(biases[0][:, rows], (0, wider - inner)))
        stacks.append(stack([_select(w2, e, e) for e in range(count)], hidden, wider))
        all_biases.append(biases and biases[1])
        weights, input_scales = zip(*stacks, strict=True)
        experts = Experts(
            *weights,
            biases=all_biases,
            input_scales=input_scales,
            activations=mode,
            allow_fp8=self.options.allow_fp8,
            **settings,
        )
        return RankExperts(experts, expert_map)

    def _mode(self, input_scales: torch.Tensor) -> str:
        wanted, lacking = self.options.activations, input_scales.isnan()
        if wanted == "16bit":
            return wanted
        if self.is_weight_only or lacking.all():
            can_run_w4a4 = self.scheme.has_dynamic_inputs
            is_broken = wanted == "fp4" and not can_run_w4a4 and not self.is_weight_only
        else:
            can_run_w4a4, is_broken = True, bool(lacking.any())
        if is_broken:
            raise ValueError(
                f"the checkpoint lacks {self._key(INPUT_SCALE)}, which W4A4 needs; "
                "set activations to '16bit'"
            )
        prefers_fp4 = wanted == "fp4" or target_of(input_scales.device).has_fp4_cores
        return "fp4" if can_run_w4a4 and prefers_fp4 else "16bit"

    def _checked(self, matrix: StoredMatrix, mode: str) -> StoredMatrix:
        parts = dict(matrix)
        if mode == "16bit" or self.is_weight_only or parts[INPUT_SCALE].isnan():
            del parts[INPUT_SCALE]
        if parts[GLOBAL_SCALE].isnan():
            raise ValueError(f"the checkpoint lacks {self._key(GLOBAL_SCALE)}, or it is NaN")
        rows, row_bytes = parts[CODES].shape
        names = {part: self._key(part) for part in parts}
        return checked_nvfp4(parts, names, self.scheme, rows, row_bytes * 2)

    def _key(self, part: str) -> str:
        return f"{self.scheme.names[part]} of {self.name}"


def _select(tensors: StoredMatrix, matrix: Any, scale: Any) -> StoredMatrix:
    """Views of one matrix: `matrix` indexes its codes and block scales, and `scale` the rest."""
    return {
        part: tensor[matrix if part in (CODES, BLOCK_SCALES) else scale]
        for part, tensor in tensors.items()
    }


def _merged(parts: list[NVFP4Tensor]) -> NVFP4Tensor:
    """Parts that agree on their global scale need none per row."""
    if len(parts) == 1:
        return parts[0]
    whole, scale = concat(parts), parts[0].global_scale
    agree = all(part.global_scale == scale for part in parts)
    return NVFP4Tensor(whole.data, whole.scales, scale) if agree else whole
