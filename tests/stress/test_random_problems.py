"""2,048 random problems on each back end, against float64, with guard bands around the outputs."""

import random

import pytest

from hybrid_fp4.core.epilogue import ACTIVATIONS, Epilogue
from hybrid_fp4.core.formats import FLOAT_DTYPES
from hybrid_fp4.core.problem import A_FORMATS, Problem
from hybrid_fp4.core.target import target_of
from hybrid_fp4.dispatch import registry
from tests.support.gemm_checks import Backend
from tests.support.helpers import GATES

FAMILIES, PROBLEMS_EACH = 32, 64


class Pinned(Backend):
    """Runs one kernel, which the dispatcher might never pick for these shapes."""

    def run(self, problem, groups):
        self.name.load(problem, target_of(self.device), self.device)(groups)


def family(seed, backend):
    """Problems and their experts' ends. They share their types, so that few kernels compile."""
    chance = random.Random(seed)
    form, a_format = ("dense", "experts", "list", "dense")[seed % 4], A_FORMATS[seed % 3]
    gated = form != "list" and chance.random() < 0.5
    activation = chance.choice(GATES if gated else [None] * len(ACTIVATIONS) + list(ACTIVATIONS))
    a_row_scales = a_format == "fp4" and chance.random() < 0.5
    out_format = chance.choice(list(FLOAT_DTYPES))
    n_step, most_experts = chance.choice([1, 8]), chance.choice([4, 30])
    k_step = chance.choice([32, 128] if backend == "ptx" else [16, 32, 128])

    def size(most_bits, step=1):
        """An odd multiple of the step, so that all of a family's sizes are aligned alike."""
        return (chance.randint(1, max(2 ** chance.randint(3, most_bits) // step, 1)) | 1) * step

    for _ in range(PROBLEMS_EACH):
        groups = chance.randint(1, 12) if form == "list" else 1
        shapes = tuple(
            (size(9) + chance.randint(0, 1), size(11, n_step), size(12, k_step))
            for _ in range(groups)
        )
        count = chance.choice([1, 1, 1, 2, 5]) if form == "dense" else 1
        ends = None
        if form == "experts":
            count, m = chance.randint(1, most_experts), shapes[0][0]
            ends = [chance.randint(-2, m + 2) for _ in range(count)]
            ends = sorted(ends) if chance.random() < 0.9 else ends
        epilogue = Epilogue.of(gated, activation, out_format)
        yield Problem(form, shapes, count, epilogue, a_format, a_row_scales=a_row_scales), ends


@pytest.mark.parametrize("seed", range(FAMILIES))
def test_random_problems(gpu_backend, seed):
    name, device = gpu_backend
    cases, target = list(family(seed, name)), target_of(device)
    able = [
        kernel
        for kernel in registry.kernels_for(name, target)
        if not any(kernel.declines(problem, target) for problem, _ in cases)
    ]
    if not able:
        pytest.skip(f"{name} does not run these activations on this GPU")
    pinned = Pinned(random.Random(seed).choice(able), device)
    for index, (problem, ends) in enumerate(cases):
        backend = pinned if index % 2 else gpu_backend
        backend.check(
            problem, seed=index, ends=ends, with_bias=index % 3 > 0, b_row_scales=index % 5 > 2
        )
