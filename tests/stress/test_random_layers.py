"""432 random layers on each back end, against float64, into poisoned outputs."""

import random

import pytest
import torch

from hybrid_fp4.core.formats import FLOAT_DTYPES
from hybrid_fp4.core.target import target_of
from tests.support.helpers import GATES
from tests.support.layer_problems import KINDS, LayerProblem, check_layer

FAMILIES, LAYERS_EACH = 18, 24


def family(seed, backend):
    """They share their types and alignments, so that few kernels compile."""
    chance, floats = random.Random(seed), list(FLOAT_DTYPES.values())
    kind, dtype, activations = KINDS[seed % 3], floats[seed // 3 % 3], ("16bit", "fp4")[seed // 9]
    activation, weights_dtype = chance.choice(GATES), chance.choice(floats)
    index_dtype = chance.choice([torch.int32, torch.int64])
    n_step, most_experts = (1, 4, 8)[(seed // 3 + seed // 9) % 3], chance.choice([4, 30])
    k_step = chance.choice([32, 128] if backend == "ptx" else [16, 32, 128])

    def size(most_bits, step=1):
        return (chance.randint(1, max(2 ** chance.randint(1, most_bits) // step, 1)) | 1) * step

    for _ in range(LAYERS_EACH):
        yield LayerProblem(
            kind,
            chance.choice([(size(8) + chance.randint(0, 1),), (2, size(6))]),
            size(11, k_step),
            size(10, k_step),
            size(11, n_step),
            dtype,
            activations,
            chance.choice([None, 0.002]),
            activation,
            chance.random() < 0.5,
            chance.randint(1, most_experts),
            chance.randint(1, 10),
            index_dtype,
            weights_dtype,
            row_scales=chance.random() < 0.5,
            gated=seed not in (5, 11),
            weights_on_input=chance.random() < 0.3,
        )


@pytest.mark.parametrize("seed", range(FAMILIES))
def test_random_layers(gpu_backend, seed, monkeypatch):
    name, device = gpu_backend
    problems = list(family(seed, name))
    if name == "ptx" and target_of(device).has_fp4_cores and problems[0].activations == "16bit":
        pytest.skip("ptx does not run these activations on this GPU")
    monkeypatch.setenv("HYBRID_FP4_BACKEND", name)
    for index, problem in enumerate(problems):
        check_layer(problem, device, index)
