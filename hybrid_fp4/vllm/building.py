"""Builds our layers from the tensors that vLLM's loader has filled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from hybrid_fp4.api.quantize import concat
from hybrid_fp4.checkpoint import mxfp4, nvfp4, w4a4
from hybrid_fp4.checkpoint.quant_config import Scheme
from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.epilogue import Activation
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.nn import Experts, Linear
from hybrid_fp4.nn.input_scales import is_calibrated
from hybrid_fp4.nn.state_dict.modelopt import (
    BLOCK_SCALES,
    CODES,
    GLOBAL_SCALE,
    INPUT_SCALE,
    PARTS,
    StoredMatrix,
    check_part,
)
from hybrid_fp4.vllm.layers import K_MULTIPLE, DualLinear, RankExperts, RankLinear, Window, padded
from hybrid_fp4.vllm.marks import marked, require_codes
from hybrid_fp4.vllm.options import Options


@dataclass(frozen=True)
class Builder:
    """Builds one layer, from tensors that `unfilled` made."""

    name: str
    scheme: Scheme
    """The scheme of this layer alone, from `Scheme.for_layer`."""
    options: Options
    is_mxfp4: bool = False
    has_placeholder_scales: bool = False
    """Whether the stored input scales mean nothing, so that W4A4 takes dynamic ones."""

    @property
    def block(self) -> int:
        """The values along K that share a stored scale."""
        return mxfp4.MX_BLOCK if self.is_mxfp4 else BLOCK

    @property
    def parts(self) -> Sequence[str]:
        """The tensors that a checkpoint may hold for a matrix."""
        return (CODES, BLOCK_SCALES) if self.is_mxfp4 else PARTS

    def require_blocks(self, noun: str, size: int) -> None:
        if size % self.block:
            raise UnsupportedError(
                f"the {noun} of {self.name} is {size}, and its format needs a multiple of "
                f"{self.block}"
            )

    def unfilled(self, shape: Sequence[int], scales: Sequence[int]) -> StoredMatrix:
        """Allocates the `parts` of a weight of `shape`, all marked as missing.

        Its global and input scales have the shape `scales`.
        """
        *outer, k = shape
        scale_dtype = torch.uint8 if self.is_mxfp4 else torch.float8_e4m3fn
        tensors = {
            CODES: torch.empty(*outer, k // 2, dtype=torch.uint8),
            BLOCK_SCALES: torch.empty(*outer, k // self.block, dtype=scale_dtype),
            GLOBAL_SCALE: torch.empty(scales, dtype=torch.float32),
            INPUT_SCALE: torch.empty(scales, dtype=torch.float32),
        }
        return {part: marked(part, tensors[part]) for part in self.parts}

    def linear(
        self,
        tensors: StoredMatrix,
        widths: Sequence[int],
        window: Window,
        activation: Activation | None = None,
    ) -> RankLinear:
        """`widths` has the number of rows of each merged part. Any rows after them give zeros.

        With an `activation`, the parts are gate and up, and the layer returns their gated product.
        """
        mode = "16bit" if self.is_mxfp4 else self._mode(tensors[INPUT_SCALE][: len(widths)])
        weights, input_scales, first = [], [], 0
        for index, width in enumerate(widths):
            part = _select(tensors, slice(first, first + width), index)
            weight, input_scale = nvfp4.join([self._checked(part, mode)], stacked=False)
            weights.append(weight)
            input_scales += [] if input_scale is None else [input_scale]
            first += width
        k = round_up(weights[0].shape[-1], K_MULTIPLE)
        settings: dict[str, Any] = {
            # The parts read one quantized input, and the largest scale clips it for none of them.
            "input_scale": max(input_scales, default=None),
            "activations": mode,
            "allow_fp8": self.options.allow_fp8,
        }
        if activation is not None:
            gate, up = (padded(weight, widths[0], k) for weight in weights)
            return RankLinear(DualLinear(gate, up, activation, **settings), window)
        # Each row gets a global scale even if the parts agree, since after a reload they may not.
        weight = padded(concat(weights) if len(weights) > 1 else weights[0], len(tensors[CODES]), k)
        return RankLinear(Linear(weight, **settings), window)

    def experts(
        self,
        w13: StoredMatrix,
        w2: StoredMatrix,
        biases: tuple[torch.Tensor, torch.Tensor] | None,
        expert_map: torch.Tensor | None,
        **settings: Any,
    ) -> RankExperts:
        """Builds this rank's experts. `settings` go to `Experts`.

        `w13` is [E, 2I, H] with scales [E, 2], gate first, or with no gate [E, I, H] with scales
        [E, 1]. `w2` is [E, H, I] with scales [E]. The input scales may be those of all ranks'
        experts, and so have more rows.
        """
        if any(bias.isnan().any() for bias in biases or ()):
            raise ValueError(f"the checkpoint lacks a bias of {self.name}, or it is NaN")
        mode = "16bit"
        if not self.is_mxfp4:
            mode = self._mode(torch.cat([w13[INPUT_SCALE].flatten(), w2[INPUT_SCALE]]))
        count, hidden, inner = len(w2[CODES]), w2[CODES].shape[1], w2[CODES].shape[2] * 2
        halves = w13[CODES].shape[1] // inner
        wider = round_up(inner, K_MULTIPLE)

        def stack(matrices: list[StoredMatrix], rows: int, k: int) -> NVFP4Tensor:
            checked = [self._checked(matrix, "16bit") for matrix in matrices]
            return padded(nvfp4.join(checked, stacked=True)[0], rows, k)

        weights: list[Any] = [None] * (2 - halves)
        all_biases: list[torch.Tensor | None] = [None] * (2 - halves)
        for half in range(halves):
            rows = slice(half * inner, (half + 1) * inner)
            matrices = [_select(w13, (expert, rows), (expert, half)) for expert in range(count)]
            weights.append(stack(matrices, wider, hidden))
            all_biases.append(biases and functional.pad(biases[0][:, rows], (0, wider - inner)))
        weights.append(
            stack([_select(w2, expert, expert) for expert in range(count)], hidden, wider)
        )
        all_biases.append(biases and biases[1])
        input_scales: list[torch.Tensor | None] = [None] * 3
        if mode == "fp4" and not self.has_placeholder_scales:
            stored = [*w13[INPUT_SCALE].unbind(1), w2[INPUT_SCALE]]
            input_scales[2 - halves :] = map(self._shared_input_scale, stored)
        experts = Experts(
            *weights,
            biases=all_biases,
            input_scales=input_scales,
            activations=mode,
            allow_fp8=self.options.allow_fp8,
            **settings,
        )
        return RankExperts(experts, expert_map)

    def _shared_input_scale(self, stored: torch.Tensor) -> torch.Tensor | None:
        """Returns the scale for all experts' inputs, or None if each row is to get its own.

        Every rank decides from the scales of all experts, so their split does not change a result.
        """
        scales, name = stored[~stored.isnan()], self._key(INPUT_SCALE)
        if not len(scales):
            return None
        if self.scheme.divides:
            scales, name = nvfp4.inverted(INPUT_SCALE, scales), f"1 / {name}"
        for extreme in scales.aminmax():
            check_part(INPUT_SCALE, name, extreme, 0, 0)
        return scales.amax() if is_calibrated(scales) else None

    def _mode(self, input_scales: torch.Tensor) -> str:
        requested, key = self.options.activations, self._key(INPUT_SCALE)
        loaded = (~input_scales.isnan()).tolist()
        held = {f"{key} (matrix {index})": is_held for index, is_held in enumerate(loaded)}
        possible = w4a4.is_possible(self.scheme, held, requested)
        # Layers are built one at a time, so we cannot wait to see whether any has input scales.
        if requested == "fp4" and not possible and self.scheme.reads_input_scale(self.name):
            raise w4a4.missing_scale_error(key)
        return w4a4.choose_activations(requested, possible, input_scales.device)

    def _checked(self, matrix: StoredMatrix, mode: str) -> StoredMatrix:
        require_codes(matrix[CODES], self._key(CODES))
        if self.is_mxfp4:
            return mxfp4.as_nvfp4(matrix, {part: self._key(part) for part in matrix})
        parts = dict(matrix)
        if mode == "16bit" or parts[INPUT_SCALE].isnan():
            del parts[INPUT_SCALE]
        if parts[GLOBAL_SCALE].isnan():
            raise ValueError(f"the checkpoint lacks {self._key(GLOBAL_SCALE)}, or it is NaN")
        rows, row_bytes = parts[CODES].shape
        names = {part: self._key(part) for part in parts}
        return nvfp4.checked(parts, names, self.scheme, rows, row_bytes * 2)

    def _key(self, part: str) -> str:
        return f"{self.scheme.names[part]} of {self.name}"


def _select(tensors: StoredMatrix, matrix: Any, scale: Any) -> StoredMatrix:
    """Views one matrix. `matrix` indexes its codes and block scales, and `scale` the rest."""
    return {
        part: tensor[matrix if part in (CODES, BLOCK_SCALES) else scale]
        for part, tensor in tensors.items()
    }
