"""Each family has a loader of its own in vLLM, which must fill our parameters rightly.

The models are only loaded, since most need compiled ops to run.
"""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.nn.projection import Projection
from tests.support.checkpoints import DATA, nvfp4_layers, with_listed_dynamic_layers


def nvfp4_rows(model):
    """Sorted, since vLLM renames layers, merges them and reorders their rows. Without padding."""
    layers = [layer for layer in model.modules() if isinstance(layer, Projection)]
    matrices = [layer.weight.dequantize(torch.float64).flatten(0, -2) for layer in layers]
    return sorted(row[row != 0].tolist() for matrix in matrices for row in matrix if row.any())


@pytest.mark.filterwarnings("ignore:hybrid_fp4 dequantized")
@pytest.mark.parametrize(
    "family",
    [
        "gpt-oss",
        "llama-fp8-attention",
        "llama4",
        "minimax",
        "nemotron-relu2",
        "qwen3-vl",
        "qwen3.6-mixed",
    ],
)
def test_vllm_loads_the_weights_that_load_model_does(load_in_vllm, family):
    folder = DATA / "families" / family
    rows = nvfp4_rows(load_in_vllm(folder))
    assert rows and rows == nvfp4_rows(fp4.load_model(folder))


@pytest.mark.filterwarnings("ignore:quantize_model left alone")
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_listed_layers_run_w4a4_with_dynamic_scales(load_in_vllm, kind, tmp_path):
    """The list has the checkpoint's names, and vLLM merges q, k and v, and gate and up."""
    with_listed_dynamic_layers(kind).save_pretrained(tmp_path)
    for model in (
        load_in_vllm(tmp_path, activations="fp4"),
        fp4.load_model(tmp_path, activations="fp4"),
    ):
        modes = {
            (name.split(".")[2], "self_attn" in name, layer.activations)
            for name, layer in nvfp4_layers(model).items()
        }
        attention = {("0", True, "16bit"), ("1", True, "fp4")}
        assert modes == attention | {("0", False, "fp4"), ("1", False, "16bit")}
