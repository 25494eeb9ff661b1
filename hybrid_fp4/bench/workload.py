"""The data of one benchmark row, which every contender shares, and our own contenders."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hybrid_fp4.api import gemm
from hybrid_fp4.core.checking import accuracy
from hybrid_fp4.core.checking.samples import random_groups
from hybrid_fp4.core.formats import NVFP4_BYTES
from hybrid_fp4.core.kernel import Runner
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.tensor import NVFP4Tensor

_MOST_EXPERTS_PER_TOKEN = 8
_THREE_OCTAVES = 3 * 8

Call = Callable[[], Sequence[torch.Tensor]]


class Contender(NamedTuple):
    fresh_call: Callable[[], Call]
    """Each result works on its own copy of the inputs."""
    input_bytes: float


class Workload:
    def __init__(
        self, problem: Problem, device: torch.device, expert_rows: Sequence[int] | None = None
    ) -> None:
        self.problem = problem
        self.rows = list(expert_rows or _rows_per_matrix(problem))
        """For each weight matrix, the rows of `a` that it meets."""
        ends = torch.tensor(self.rows).cumsum(0).tolist() if problem.form == "experts" else None
        self.groups = random_groups(problem, device, ends=ends)
        for group in self.groups:
            # Not every peer takes a global scale, so the block scales keep the results in range.
            for tensor in (group.a, group.b, group.b2):
                if isinstance(tensor, NVFP4Tensor):
                    tensor.scales.view(torch.uint8).sub_(_THREE_OCTAVES)
                    tensor.global_scale.fill_(1)
        self._expected: dict[bool, list[accuracy.Expected]] = {}
        self._copies: list[list[Operands]] = []

    def expected(self, in_fp8: bool = False) -> list[accuracy.Expected]:
        if in_fp8 not in self._expected:
            epilogue = self.problem.epilogue
            self._expected[in_fp8] = [
                accuracy.expect(epilogue, group, in_fp8) for group in self.groups
            ]
        return self._expected[in_fp8]

    def input_bytes(
        self, per_activation: float | None = None, per_weight: float = NVFP4_BYTES
    ) -> float:
        """What a call must read. The weights of an empty expert do not count."""
        if per_activation is None:
            per_activation = NVFP4_BYTES if self.problem.a_format == "fp4" else 2
        shapes = self.problem.shapes * self.problem.count
        return sum(
            (rows * per_activation + (1 + self.problem.dual) * n * per_weight) * k
            for rows, (_, n, k) in zip(self.rows, shapes, strict=True)
            if rows
        )

    def through_api(self, backend: str, allow_fp8: bool = False) -> Contender:
        problem = self.problem._replace(allow_fp8=allow_fp8)
        return self.through_runner(functools.partial(call_api, problem, backend=backend))

    def poison_outputs(self) -> None:
        """Of the copy that each of our contenders takes first."""
        for group in self._copy(0):
            group.out.fill_(torch.nan)

    def _copy(self, index: int) -> list[Operands]:
        if index == len(self._copies):
            self._copies.append([Operands._make(map(_clone, group)) for group in self.groups])
        return self._copies[index]

    def through_runner(self, run: Runner) -> Contender:
        """Our contenders never run at the same time, so they share their copies."""
        indices = itertools.count()

        def fresh_call() -> Call:
            groups = self._copy(next(indices))

            def call() -> list[torch.Tensor]:
                run(groups)
                return [group.out for group in groups]

            return call

        return Contender(fresh_call, self.input_bytes())


def call_api(problem: Problem, groups: Sequence[Operands], backend: str) -> None:
    """Computes the problem as a user would."""
    a, b, out, b2, bias, offsets, bias2 = groups[0]
    options: dict[str, Any] = {
        "activation": problem.epilogue.argument,
        "allow_fp8": problem.allow_fp8,
        "backend": backend,
    }
    if problem.form == "list":
        all_a, all_b, outs, _, biases, *_ = zip(*groups, strict=True)
        gemm.grouped_gemm(all_a, all_b, bias=biases, out=outs, **options)
    elif offsets is not None and b2 is not None:
        gemm.grouped_dual_gemm(a, b, b2, offsets=offsets, bias=(bias, bias2), out=out, **options)
    elif offsets is not None:
        gemm.grouped_gemm(a, b, offsets=offsets, bias=bias, out=out, **options)
    elif b2 is not None:
        gemm.dual_gemm(a, b, b2, bias=(bias, bias2), out=out, **options)
    else:
        gemm.gemm(a, b, bias=bias, out=out, **options)


def _clone(value: NVFP4Tensor | torch.Tensor | None) -> NVFP4Tensor | torch.Tensor | None:
    if isinstance(value, NVFP4Tensor):
        return NVFP4Tensor(value.data.clone(), value.scales.clone(), value.global_scale.clone())
    return None if value is None else value.clone()


def _rows_per_matrix(problem: Problem) -> list[int]:
    """Experts are routed as in a model: each token picks several, at random."""
    if problem.form != "experts":
        return [m for m, _, _ in problem.shapes] * problem.count
    # A token picks at most a quarter of them, as in Mixtral. Picking all would give even rows.
    picks = min(_MOST_EXPERTS_PER_TOKEN, max(problem.count // 4, 1))
    rows = problem.shapes[0][0]
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(rows // picks + 1, problem.count, generator=generator)
    return scores.topk(picks).indices.flatten()[:rows].bincount(minlength=problem.count).tolist()
