"""The values of the `backend` fixture. One of them runs the public API on an interpreted B200."""

import pytest

from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import registry
from hybrid_fp4.dispatch.plan import Choice, choose
from tests.support.interpreter import device_for, run

GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in registry.GPU_BACKENDS]
BACKENDS = ["reference", *GPU_BACKENDS]

also_interpreted = pytest.mark.parametrize("backend", [*BACKENDS, "interpreted"], indirect=True)
"""Gives a test one more `backend`: whatever sm_100 would choose, run in the PTX interpreter."""

_SMALL_B200 = ARCHITECTURES["sm_100"]._replace(sms=4)


class _InterpretedKernel:
    backend = "interpreted"
    cluster = 1

    def __init__(self, kernel):
        self.kernel = kernel

    def load(self, problem, target, device):
        # An interpreted device remembers the tensors that it has seen, so each call gets a new one.
        return lambda groups: run(
            device_for(self.kernel), self.kernel, problem, _SMALL_B200, groups
        )


def interpreted_choices(problem, target, backend):
    """Stands in for `plan.choices`."""
    kernel = choose(problem, _SMALL_B200, "auto").kernel
    aligned = all(k % 32 == 0 for _, _, k in problem.shapes)
    assert ("tcgen05" in kernel.name) == (aligned and problem.a_format == "fp4"), kernel.name
    yield Choice(_InterpretedKernel(kernel), "")
