"""`method="mse"` finds the best of its scales, and calibration finds the columns that matter."""

import pytest
import torch
from torch import nn

import hybrid_fp4 as fp4
from hybrid_fp4.convert.calibration import measure
from tests.support.checkpoints import TOKENS, logits, tiny_model
from tests.support.helpers import CODE_VALUES, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:quantize_model left alone")


def block_errors(values, x, importance):
    return ((values - x).square() * importance).unflatten(-1, (-1, 16)).sum(-1)


@pytest.mark.parametrize("magnitude", [1e-25, 1.0, 1e25])
@pytest.mark.parametrize("importance_shape", [None, (48,), (2, 48)])
def test_each_block_gets_the_best_of_nine_scales(magnitude, importance_shape, device):
    torch.manual_seed(0)
    x = torch.randn(2, 130, 48) * torch.rand(2, 130, 1) ** 4 * magnitude
    importance = importance_shape and torch.rand(importance_shape) ** 4 * magnitude
    got = fp4.quantize(x.to(device), method="mse", importance=importance).to("cpu")
    assert torch.equal(got.global_scale, x.abs().amax((1, 2)) / torch.tensor([1536.0] * 2))

    usual = fp4.from_blocked(fp4.quantize(x, got.global_scale).scales, 130, 3).view(torch.uint8)
    tried = (usual + torch.arange(-2, 7).view(9, 1, 1, 1)).clamp(1, 126).byte()
    units = tried.view(torch.float8_e4m3fn).double() * got.global_scale.view(2, 1, 1)
    grid = units.repeat_interleave(16, -1).unsqueeze(-1) * torch.tensor(CODE_VALUES)
    nearest = grid.gather(-1, (grid - x.unsqueeze(-1)).abs().argmin(-1, keepdim=True)).squeeze(-1)
    weights = 1.0 if importance is None else importance.view(-1, 1, 48)
    least = block_errors(nearest, x, weights).amin(0)
    assert (block_errors(got.dequantize(torch.float64), x, weights) <= least * 1.001).all()


def test_special_values_rows_and_empty_tensors(device):
    x = torch.randn(4, 32, device=device)
    x[0, 3], x[1, 20], x[2] = torch.nan, torch.inf, 0
    values = fp4.quantize(x, method="mse", importance=torch.zeros(32)).dequantize()
    assert torch.equal(values.isnan(), fp4.quantize(x).dequantize().isnan())
    assert not values[2].any()
    by_row = fp4.quantize(x, method="mse", per_row=True)
    assert torch.equal(by_row.dequantize()[3:], fp4.quantize(x[3:], method="mse").dequantize())
    for shape in ((0, 16), (3, 0), (0, 2, 16)):
        assert fp4.quantize(x.new_empty(shape), method="mse").shape == shape


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "MSE"}, "method must be"),
        ({"importance": torch.ones(16)}, "unless method='mse'"),
        ({"method": "mse", "importance": torch.ones(4, 16)}, r"importance must be \[16\]"),
        ({"method": "mse", "importance": -torch.ones(16)}, "not negative"),
        ({"method": "mse", "importance": torch.full((16,), torch.nan)}, "finite"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(ValueError, match=words):
        fp4.quantize(torch.ones(4, 16), **options)


def test_calibration_lowers_the_error_of_the_outputs(device):
    torch.manual_seed(0)
    x = (torch.randn(256, 64) * torch.randn(64).exp()).to(device, torch.float16)
    errors = []
    for options in (
        {},
        {"method": "mse"},
        {"method": "mse", "calibration": iter(x.cpu().split(8))},
    ):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(64, 64, bias=False)).to(device, torch.float16)
        wanted = model(x)
        errors.append(relative_error(fp4.quantize_model(model, **options)(x), wanted))
        assert model.training and not model[0]._forward_pre_hooks
    assert errors[0] > 1.05 * errors[1] > 1.2 * errors[2]


def test_each_expert_is_calibrated_on_its_own_tokens():
    model = tiny_model("mixtral", num_local_experts=3).float()
    block, seen = model.model.layers[0].mlp.experts, []
    block.register_forward_pre_hook(lambda module, arguments: seen.append(arguments))
    name = "model.layers.0.mlp.experts"
    importance = measure(model, [name], [{"input_ids": TOKENS}] * 20).importance
    x, index, _ = seen[0]
    rows = x[(index == 1).any(1)]
    gate, up = (rows @ block.gate_up_proj[1].T).chunk(2, 1)
    assert relative_error(importance[f"{name}.up_proj"][1], rows.square().mean(0)) < 0.02
    hidden = nn.functional.silu(gate) * up
    assert relative_error(importance[f"{name}.down_proj"][1], hidden.square().mean(0)) < 0.05


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"calibration": [TOKENS], "method": "amax"}, ValueError, "unless method='mse'"),
        ({"calibration": []}, ValueError, "got none"),
        ({"calibration": TOKENS}, TypeError, "list of inputs"),
        ({"calibration": ["some text"]}, TypeError, "model's inputs"),
        ({"calibration": list(TOKENS)}, TypeError, r"\[batch, tokens\]"),
        ({"calibration": TOKENS.tolist()}, TypeError, r"\[batch, tokens\]"),
        ({"calibration": [{"input_ids": [1, 2]}]}, TypeError, "return_tensors"),
        (
            {"calibration": [{"inputs_embeds": torch.full((1, 2, 64), torch.nan).half()}]},
            ValueError,
            "NaN",
        ),
    ],
)
def test_bad_calibration_changes_nothing(options, error, words):
    model = tiny_model("llama")
    before = logits(model)
    with pytest.raises(error, match=words):
        fp4.quantize_model(model, **{"method": "mse"} | options)
    assert torch.equal(logits(model), before)
    assert not any(module._forward_pre_hooks for module in model.modules())
