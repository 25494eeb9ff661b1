"""The documented attributes and names, and the docstrings of all that is public."""

import doctest
import inspect

import pytest
import torch

import hybrid_fp4 as fp4
from tests.support.layers import random_experts, random_linear, random_mlp

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (fp4, fp4.nn, fp4.gpumode)
    for name in module.__all__
    if callable(getattr(module, name)) and name != "UnsupportedError"
} | {
    f"hybrid_fp4.NVFP4Tensor.{name}": method
    for name, method in inspect.getmembers(fp4.NVFP4Tensor, inspect.isroutine)
    if not name.startswith("_")
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_names_every_argument_and_has_an_example_that_runs(name):
    text = inspect.getdoc(PUBLIC[name])
    _, _, arguments = text.partition("Args:")
    parameters = inspect.signature(PUBLIC[name]).parameters
    assert [word for word in parameters if word not in arguments and word != "self"] == []
    example = doctest.DocTestParser().get_doctest(text, {"fp4": fp4, "torch": torch}, name, "", 0)
    assert example.examples
    assert not doctest.DocTestRunner().run(example).failed


def test_unsupported_is_a_runtime_error():
    assert issubclass(fp4.UnsupportedError, RuntimeError)


def test_attributes():
    linear = random_linear("fp4", "cpu", 24, 32, bias=True, input_scale=0.5)
    assert (linear.out_features, linear.in_features, linear.activations) == (24, 32, "fp4")
    assert (linear.bias.shape, linear.input_scale.item()) == ((24,), 0.5)
    w = linear.weight
    assert (w.shape, w.device) == ((24, 32), torch.device("cpu"))
    assert [(part.dtype, part.shape) for part in (w.data, w.scales, w.global_scale)] == [
        (torch.uint8, (24, 16)),
        (torch.float8_e4m3fn, (512,)),
        (torch.float32, ()),
    ]
    experts = random_experts("16bit", "cpu", 3)
    assert (experts.num_experts, experts.activations) == (3, "16bit")
    for layer in (random_mlp("16bit", "cpu"), experts):
        assert layer.activation == "silu"
        for projection in (layer.gate_proj, layer.up_proj, layer.down_proj):
            assert isinstance(projection.weight, fp4.NVFP4Tensor)
    model = fp4.quantize_model(torch.nn.Sequential(torch.nn.Linear(16, 4)))
    assert (model.nvfp4_activations, model.nvfp4_skipped) == ("16bit", {})


@pytest.mark.parametrize(
    ("activation", "at_1"),
    [("silu", 0.7310586), ("gelu", 0.8413447), ("gelu_tanh", 0.8411920), ("relu", 1.0)],
)
def test_names_of_activations(activation, at_1):
    w, x = fp4.quantize(torch.ones(1, 16)), torch.eye(1, 16).half()
    y = fp4.dual_gemm(x, w, w, activation=activation, out_dtype=torch.float32)
    assert y.item() == pytest.approx(at_1, rel=1e-6)
