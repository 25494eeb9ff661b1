"""A rank's experts in separate steps, so that an adapter can add to the result of each GEMM."""

import torch
from torch.nn import functional

from hybrid_fp4.api.gating import gated
from hybrid_fp4.api.gemm import grouped_gemm
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.problem import MAX_ROWS
from hybrid_fp4.core.target import OLDEST_CAPABILITY, target_of
from hybrid_fp4.dispatch import helper_kernels, precompile, runners
from hybrid_fp4.nn.inputs import operand
from hybrid_fp4.vllm.layers import RankExperts


class UnfusedExperts:
    """Each step gives a row for each pick, [T, k, N]. A pick of another rank's expert gives zeros.

    `inner` is the intermediate size without our padding, which an adapter does not have.
    """

    def __init__(self, layer: RankExperts, inner: int) -> None:
        self.layer, self.inner = layer, inner
        self.is_gated = layer.experts.gate_proj is not None

    def gate_and_up(self, x: torch.Tensor, index: torch.Tensor) -> list[torch.Tensor]:
        """Without a gate, the list holds the up projection alone."""
        names = ["gate_proj", "up_proj"] if self.is_gated else ["up_proj"]
        ones = torch.ones_like(index, dtype=torch.float32)
        return [rows[..., : self.inner] for rows in self._project(names, x, index, ones)]

    def activate(self, parts: list[torch.Tensor]) -> torch.Tensor:
        activation, dtype = self.layer.experts.activation, parts[0].dtype
        if self.is_gated:
            return gated(activation, parts[0], parts[1], dtype)
        return Epilogue.of(False, activation).activate(parts[0].float()).to(dtype)

    def down(
        self, hidden: torch.Tensor, index: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """The rows come multiplied by the router's weights."""
        padding = self.layer.experts.down_proj.weight.shape[-1] - self.inner
        rows = functional.pad(hidden, (0, padding)) if padding else hidden
        # Each pick has an input of its own, so it travels as a token with one pick.
        (out,) = self._project(["down_proj"], rows.flatten(0, 1), index.reshape(-1, 1), weights)
        return out.view(*index.shape, -1)

    def warm_up(self, max_picks: int, dtype: torch.dtype) -> None:
        """Compiles these GEMMs, which `warmup` does not know: it sees the fused ones."""
        up = self.layer.experts.up_proj.weight
        x = torch.zeros(1, up.shape[-1], dtype=dtype, device=up.device)
        index = x.new_zeros(1, 1, dtype=torch.int32)
        with runners.noting_problems() as noted:
            self.down(self.activate(self.gate_and_up(x, index)), index, index.float())
        if target_of(x.device).capability >= OLDEST_CAPABILITY:
            most_rows = {problem: min(max_picks, MAX_ROWS) for problem, _ in noted}
            precompile.prepare(most_rows, x.device)

    def _project(
        self, names: list[str], x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor
    ) -> list[torch.Tensor]:
        experts = self.layer.experts
        rows, ends, places = helper_kernels.spread(x, self.layer.local(index), experts.num_experts)
        projections = [getattr(experts, name) for name in names]
        a, results = operand(rows, experts.activations, *projections), []
        for name, projection in zip(names, projections, strict=True):
            by_expert = grouped_gemm(
                a,
                projection.current_weight(),
                offsets=ends,
                bias=getattr(experts, f"{name}_bias"),
                out_dtype=x.dtype,
                allow_fp8=experts.allow_fp8,
            )
            by_pick = helper_kernels.combine(by_expert, places.view(-1, 1), weights.reshape(-1, 1))
            results.append(by_pick.view(*index.shape, -1))
        return results
