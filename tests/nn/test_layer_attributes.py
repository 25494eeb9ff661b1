"""A change to a layer's attribute takes effect and is saved, or it raises."""

import copy
import io

import pytest
import torch
from accelerate.utils import set_module_tensor_to_device

import hybrid_fp4 as fp4
from tests.support.layers import (
    EXPERTS,
    HIDDEN,
    INNER,
    random_experts,
    random_linear,
    random_mlp,
    random_routing,
    unusual_experts,
)

kinds = pytest.mark.parametrize("kind", ["linear", "mlp", "experts"])


def built(kind, scale, device="cpu"):
    """Always with the same weights and inputs."""
    torch.manual_seed(0)
    inputs = [torch.randn(7, HIDDEN).bfloat16().to(device)]
    if kind == "experts":
        inputs += random_routing(7, device)
        return random_experts("fp4", device, input_scales=[scale] * 3), inputs
    make = random_linear if kind == "linear" else random_mlp
    return make("fp4", device, input_scale=scale), inputs


def projections(layer):
    return list(layer.children()) or [layer]


def assert_saved_as_it_runs(layer, blank, inputs):
    blank.load_state_dict(layer.state_dict())
    file = io.BytesIO()
    torch.save(layer, file)
    for other in (blank, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(other(*inputs), layer(*inputs))


@kinds
@pytest.mark.parametrize("old", [None, 0.0, 0.5])
@pytest.mark.parametrize(
    "new", [None, 0.0, 0.001, torch.tensor([0.001]), torch.nn.Parameter(torch.tensor(0.001))]
)
def test_an_assigned_input_scale(device, kind, old, new):
    (layer, inputs), (wanted, _) = built(kind, old, device), built(kind, new, device)
    layer(*inputs)
    for projection in projections(layer):
        projection.input_scale = new
    assert torch.equal(layer(*inputs), wanted(*inputs))
    assert_saved_as_it_runs(layer, built(kind, None, device)[0], inputs)


FILLS = {
    "attribute": lambda projection, value: projection.input_scale.fill_(value),
    "data": lambda projection, value: projection.input_scale.data.view(-1)[:].fill_(value),
    "buffer": lambda projection, value: dict(projection.named_buffers())["input_scale"].fill_(
        value
    ),
}


@kinds
@pytest.mark.parametrize(("old", "new"), [(0.0, 0.001), (0.001, 0.0), (0.5, 0.001)])
@pytest.mark.parametrize("fill", FILLS)
def test_an_input_scale_filled_in_place(device, kind, old, new, fill):
    (layer, inputs), (wanted, _) = built(kind, old, device), built(kind, new, device)
    layer(*inputs)
    for projection in projections(layer):
        FILLS[fill](projection, new)
    assert torch.equal(layer(*inputs), wanted(*inputs))
    assert_saved_as_it_runs(layer, built(kind, None, device)[0], inputs)


def test_one_experts_scale_may_move_too_far_from_the_others():
    with torch.inference_mode():
        layer, inputs = built("experts", 0.001)
        for projection in projections(layer):
            projection.input_scale[2] *= 1000
        assert torch.equal(layer(*inputs), built("experts", None)[0](*inputs))


@kinds
def test_compiled_and_exported_layers_follow_an_input_scale(kind):
    torch.compiler.reset()
    layer, inputs = built(kind, None)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    compiled(*inputs)
    for projection in projections(layer):
        projection.input_scale = 0.0
    compiled(*inputs)
    for projection in projections(layer):
        projection.input_scale += 0.001
        # accelerate reads a buffer as an attribute, and stores what `.to()` makes of it.
        set_module_tensor_to_device(projection, "input_scale", "cpu")
    wanted = built(kind, 0.001)[0](*inputs)
    assert torch.equal(compiled(*inputs), wanted)
    for strict in (False, True):
        exported = torch.export.export(layer, tuple(inputs), strict=strict)
        assert torch.equal(exported.module()(*inputs), wanted)


@kinds
def test_the_parts_of_a_weight(kind):
    layer, inputs = built(kind, None)
    results = [layer(*inputs)]
    for change in (
        lambda projection: setattr(projection, "global_scale", 0.001),
        lambda projection: setattr(projection, "codes", projection.codes.flip(-1)),
        lambda projection: projection.weight.scales.view(torch.uint8).clamp_(max=110),
        lambda projection: projection.weight_scale_2.mul_(2),
    ):
        change(projections(layer)[0])
        assert not torch.equal(layer(*inputs), results[-1])
        results.append(layer(*inputs))
        assert_saved_as_it_runs(layer, built(kind, None)[0], inputs)


@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_assigned_activations(device, kind):
    torch.compiler.reset()
    layer, inputs = built(kind, 0.001, device)
    compiled, in_fp4 = torch.compile(layer, fullgraph=True, backend="eager"), layer(*inputs)
    assert torch.equal(compiled(*inputs), in_fp4)
    layer.activations = "16bit"
    assert not torch.equal(layer(*inputs), in_fp4)
    assert torch.equal(compiled(*inputs), layer(*inputs))
    layer.activations = "fp4"
    assert torch.equal(layer(*inputs), in_fp4)


def test_one_bias_for_all_experts_is_saved_for_each():
    layer, inputs = unusual_experts("16bit", "cpu"), built("experts", None)[1]
    blank, before = copy.deepcopy(layer), layer(*inputs)
    layer.up_proj_bias = torch.nn.Parameter(torch.ones(INNER).bfloat16())
    assert layer.up_proj_bias.shape == (EXPERTS, INNER)
    assert not torch.equal(layer(*inputs), before)
    assert_saved_as_it_runs(layer, blank, inputs)


def test_a_gated_mlp_heeds_the_mode_of_a_new_up_proj():
    mlp, x = random_mlp("16bit", "cpu"), torch.randn(5, HIDDEN)
    mlp.up_proj = random_linear("fp4", "cpu")
    hidden = torch.nn.functional.silu(mlp.gate_proj(x)) * mlp.up_proj(x)
    assert torch.equal(mlp(x), mlp.down_proj(hidden))


PARAMETER = torch.nn.Parameter(torch.ones(INNER))


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("linear", "weight", PARAMETER),
        ("linear", "weight", fp4.quantize(torch.ones(INNER, HIDDEN))),
        ("linear", "weight_scale", torch.ones(1)),
        ("linear", "weight_scale_2", PARAMETER),
        ("linear", "codes", torch.zeros(8, 8, dtype=torch.uint8)),
        ("linear", "input_scale", -1.0),
        ("linear", "input_scale", torch.ones(3)),
        ("linear", "calibrated", False),
        ("linear", "activations", "auto"),
        ("linear", "activation", "relu"),
        ("linear", "allow_fp8", "no"),
        ("linear", "out_features", 8),
        ("mlp", "input_scale", 0.1),
        ("mlp", "activations", "16bit"),
        ("mlp", "activation", "swish"),
        ("mlp", "bias", PARAMETER),
        ("experts", "input_scale", 0.1),
        ("experts", "input_scales", (0.1,) * 3),
        ("experts", "biases", (None,) * 3),
        ("experts", "activations", "auto"),
        ("experts", "num_experts", 2),
        ("experts", "weights_on_input", "no"),
        ("experts", "gate_proj", None),
        ("experts", "up_proj", torch.nn.Identity()),
        ("experts", "up_proj.bias", PARAMETER),
        ("experts", "up_proj.allow_fp8", True),
    ],
)
def test_what_could_not_take_effect_raises(kind, name, value):
    layer, inputs = built(kind, 0.001)
    before, keys = layer(*inputs), list(layer.state_dict())
    path, _, name = name.rpartition(".")
    with pytest.raises((AttributeError, TypeError, ValueError), match=name):
        setattr(layer.get_submodule(path), name, value)
    assert torch.equal(layer(*inputs), before)
    assert list(layer.state_dict()) == keys


def test_ungated_experts_take_no_bias_for_a_gate():
    with pytest.raises(ValueError, match="gate_proj_bias must be None"):
        unusual_experts("16bit", "cpu", gated=False).gate_proj_bias = PARAMETER


def test_a_subclass_may_have_attributes_of_its_own():
    class Activated(fp4.nn.Linear):
        def forward(self, x):
            return self.activation(super().forward(x))

    layer = Activated(random_linear("16bit", "cpu").weight)
    layer.activation = torch.nn.ReLU()
    assert layer(torch.randn(3, HIDDEN)).min() == 0
