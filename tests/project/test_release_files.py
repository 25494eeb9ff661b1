"""What earlier releases stored opens whole, and gives the outputs that it gave then."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file

import hybrid_fp4 as fp4
from tests.support.helpers import ROOT, bits, run_python
from tests.support.layers import random_linear, random_weight

SAVED = ROOT / "tests/data/saved-by-cdb8361"
EXPECTED = load_file(SAVED / "expected.safetensors")
SECOND = ROOT / "tests/data/saved-by-fab7b93"
SECOND_EXPECTED = load_file(SECOND / "expected.safetensors")

opens_pickled_models = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"),
    reason="transformers cannot open a newer release's pickles of its own models",
)


def unpickled():
    return torch.load(SAVED / "objects.pt", weights_only=False)


def outputs_of(layers):
    x, routing = EXPECTED["x"], (EXPECTED["top_k_index"], EXPECTED["top_k_weights"])
    return {
        "linear": layers.linear(x),
        "mlp": layers.mlp(x),
        "experts": layers.experts(x, *routing),
    }


def assert_same_outputs(layers):
    for name, y in outputs_of(layers).items():
        assert y.dtype == EXPECTED[name].dtype
        assert torch.equal(y, EXPECTED[name]), name


def assert_same_tensors(state, wanted):
    assert set(state) == set(wanted)
    for key, value in state.items():
        assert (value.dtype, value.shape) == (wanted[key].dtype, wanted[key].shape), key
        assert torch.equal(bits(value), bits(wanted[key])), key


def other_layers():
    """Of the saved shapes, with other weights."""
    sizes = (32, 64), (32, 64), (64, 32)
    bias = torch.zeros(40, dtype=torch.bfloat16)
    parts = (random_linear("16bit", "cpu", *size) for size in sizes)
    return torch.nn.ModuleDict(
        {
            "linear": fp4.nn.Linear(random_weight(40, 64), bias, input_scale=1, activations="fp4"),
            "mlp": fp4.nn.GatedMLP(*parts, activation="gelu"),
            "experts": fp4.nn.Experts(*(random_weight(3, *size) for size in sizes)),
        }
    )


def test_a_pickled_tensor():
    weight = unpickled()["weight"]
    assert type(weight) is fp4.NVFP4Tensor
    assert torch.equal(weight.dequantize(), EXPECTED["weight"])


def test_pickled_layers():
    layers = unpickled()["layers"]
    assert list(map(type, layers.values())) == [fp4.nn.Linear, fp4.nn.GatedMLP, fp4.nn.Experts]
    assert_same_outputs(layers)
    assert_same_tensors(layers.state_dict(), load_file(SAVED / "state.safetensors"))


def test_pickled_layers_can_do_what_new_ones_can():
    """They lack every attribute that a constructor has gained since."""
    layers, other = unpickled()["layers"], other_layers()
    assert repr(layers) == repr(other)
    assert_same_outputs(copy.deepcopy(layers).to("cpu"))
    compiled = torch.compile(outputs_of, fullgraph=True, backend="eager")
    assert_same_tensors(compiled(layers), outputs_of(layers))
    layers.load_state_dict(other.state_dict())
    assert_same_tensors(outputs_of(layers), outputs_of(other))


def test_a_pickle_opens_with_the_classes_allowed_by_name():
    """`weights_only` compares a class's present module with the one in the file."""
    projection = type(other_layers().experts.gate_proj)
    ours = [fp4.NVFP4Tensor, fp4.nn.Linear, fp4.nn.GatedMLP, fp4.nn.Experts, projection]
    with torch.serialization.safe_globals([*ours, torch.nn.ModuleDict]):
        assert_same_outputs(torch.load(SAVED / "objects.pt", weights_only=True)["layers"])


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict(assign):
    layers = other_layers()
    layers.load_state_dict(load_file(SAVED / "state.safetensors"), assign=assign)
    assert_same_outputs(layers)


@pytest.mark.parametrize(("release", "mode"), [(SAVED, "auto"), (SECOND, "fp4")])
def test_a_saved_model(release, mode, tmp_path):
    expected = load_file(release / "expected.safetensors")
    model = fp4.load_model(release / "model", device="cpu", activations=mode)
    assert torch.equal(model(expected["tokens"]).logits, expected["logits"])
    model.save_pretrained(tmp_path)
    saves = (load_file(folder / "model.safetensors") for folder in (tmp_path, release / "model"))
    assert_same_tensors(*saves)


def assert_second_outputs(layers):
    x, *routing = (SECOND_EXPECTED[key] for key in ("x", "top_k_index", "top_k_weights"))
    outputs = {name: layers[name](x) for name in ("joined", "mlp")}
    outputs |= {name: layers[name](x, *routing) for name in ("biased", "ungated")}
    assert_same_tensors(outputs, {name: SECOND_EXPECTED[name] for name in layers})


def test_the_pickled_layers_and_tensor_of_fab7b93():
    objects = torch.load(SECOND / "objects.pt", weights_only=False)
    assert torch.equal(objects["weight"].dequantize(), SECOND_EXPECTED["weight"])
    assert_second_outputs(objects["layers"])
    assert_second_outputs(copy.deepcopy(objects["layers"]).to("cpu"))
    assert_same_tensors(objects["layers"].state_dict(), load_file(SECOND / "state.safetensors"))
    assert objects["layers"].joined.allow_fp8


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_dict_of_fab7b93(assign):
    def weights(*stack):
        return [random_weight(*stack, *size) for size in ((32, 64), (32, 64), (64, 32))]

    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    parts = map(fp4.nn.Linear, weights(), (zeros(32), zeros(32), None))
    layers = {
        "joined": fp4.nn.Linear(random_weight(40, 64), zeros(40), activations="fp4"),
        "mlp": fp4.nn.GatedMLP(*parts, activation=fp4.ClampedSwiGLU(1.5, 1.702, 1.0)),
        "biased": fp4.nn.Experts(
            *weights(3),
            biases=[zeros(3, 32), zeros(3, 32), zeros(3, 64)],
            activation=fp4.ClampedSwiGLU(7.0, 1.702, 1.0),
        ),
        "ungated": fp4.nn.Experts(None, *weights(3)[1:], activation="relu2", weights_on_input=True),
    }
    layers = torch.nn.ModuleDict(layers)
    layers.load_state_dict(load_file(SECOND / "state.safetensors"), assign=assign)
    assert_second_outputs(layers)


@opens_pickled_models
@pytest.mark.parametrize(
    ("name", "output", "mode"),
    [("converted", "logits", "fp4"), ("loaded", "logits", "fp4"), ("gpt-oss", "gpt-oss", "16bit")],
)
def test_the_pickled_models_of_fab7b93_run_and_save(name, output, mode, tmp_path):
    model = torch.load(SECOND / "models.pt", weights_only=False)[name]
    model.save_pretrained(tmp_path)
    for opened in (model, fp4.load_model(tmp_path, device="cpu", activations=mode)):
        assert torch.equal(opened(SECOND_EXPECTED["tokens"]).logits, SECOND_EXPECTED[output])


@opens_pickled_models
def test_a_pickled_gpt_oss_saves_its_fused_experts_in_a_new_process(tmp_path):
    script = f"""
import torch
models = torch.load({str(SECOND / "models.pt")!r}, weights_only=False)
models["gpt-oss"].save_pretrained({str(tmp_path)!r})
"""
    run_python("-c", script)
    folders = tmp_path, ROOT / "tests/data/families/gpt-oss"
    saved, exported = (load_file(folder / "model.safetensors") for folder in folders)
    assert saved.keys() == exported.keys()


@opens_pickled_models
def test_the_other_pickled_modules_of_fab7b93():
    """Llama 4's block of experts, and a linear layer whose weight its model reads."""
    saved = torch.load(SECOND / "modules.pt", weights_only=False)
    for opened in (saved, copy.deepcopy(saved)):
        x, linear = opened["x"], opened["linear"]
        assert torch.equal(opened["moe"](x[:, :32])[0], saved["moe(x)"])
        assert torch.equal(linear(x), saved["linear(x)"])
        assert torch.equal(opened["weight"] @ x.T, linear.weight @ x.T)
        assert linear.half().weight.dtype is torch.float16


def test_an_old_name_imports_transformers_only_if_its_class_needs_that():
    script = """
import pickle, sys
names = "experts Form", "placement Llama4Moe", "scheme Scheme", "weight_reads ReadableLinear"
for name in (*names, "integration NVFP4Config"):
    module, kind = name.split()
    pickle.loads(f"chybrid_fp4.models.{module}\\n{kind}\\n.".encode())
    print("transformers" in sys.modules)
"""
    assert run_python("-c", script).split() == ["False"] * 4 + ["True"]


def test_the_tuning_table_of_fab7b93(tmp_path):
    (tmp_path / "tables").mkdir()
    table = shutil.copy(SECOND / "some_gpu.json", tmp_path / "tables")
    script = """
import torch
import hybrid_fp4 as fp4
card = {"arch": "sm_90", "gpu": "Some GPU", "a_dtype": torch.bfloat16}
print(fp4.explain("gemm", 512, 4096, 4096, allow_fp8=True, **card).kernel)
print(fp4.explain("gemm", 384, 1024, 8192, **card).kernel)
"""
    with open(table) as file:
        fastest = [min(times, key=times.get) for times in json.load(file)["entries"].values()]
    assert run_python("-c", script, HYBRID_FP4_CACHE=tmp_path).split() == fastest


@pytest.mark.parametrize(
    ("variable", "folder"),
    [("HYBRID_FP4_CACHE", "."), ("XDG_CACHE_HOME", "hybrid_fp4"), ("HOME", ".cache/hybrid_fp4")],
)
def test_a_tuning_table_wherever_the_cache_lay(variable, folder, tmp_path):
    (tmp_path / folder / "tables").mkdir(parents=True)
    shutil.copy(SAVED / "some_gpu.json", tmp_path / folder / "tables")
    script = """
import hybrid_fp4 as fp4
for backend in ("auto", "ptx"):
    print(fp4.explain("gemm", 96, 512, 1024, arch="sm_90", gpu="Some GPU", backend=backend).kernel)
"""
    environment = {"HYBRID_FP4_CACHE": "", "XDG_CACHE_HOME": "", variable: tmp_path}
    assert run_python("-c", script, **environment).split() == [
        "decode_64x128_k4",
        "wgmma_64x128_k2",
    ]
