"""Only a module that computes a gated MLP becomes a `GatedMLP`."""

import pytest
from torch import nn

import hybrid_fp4 as fp4
from tests.support.checkpoints import Mlp


@pytest.mark.parametrize(
    ("body", "activation"),
    [
        (lambda gate, up: nn.functional.silu(gate) * up, "silu"),
        (lambda gate, up: up * nn.functional.gelu(gate, approximate="tanh"), "gelu_tanh"),
        (lambda gate, up: nn.functional.silu(up) * gate, None),
        (lambda gate, up: nn.functional.silu(gate) * up.clamp(max=7), None),
        (lambda gate, up: nn.functional.relu6(gate) * up, None),
        (lambda gate, up: nn.functional.silu(gate) + up, None),
    ],
)
def test_only_a_true_gated_mlp_is_fused(body, activation):
    model = nn.Sequential(Mlp(body))
    del model[0].gate
    assert getattr(fp4.quantize_model(model)[0], "activation", None) == activation
