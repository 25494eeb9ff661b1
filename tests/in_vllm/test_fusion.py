"""A dense MLP runs `dual_gemm`, wherever that gives what its own code would."""

import pytest
import torch
import transformers
from vllm.config import LoRAConfig
from vllm.model_executor.layers import activation, linear
from vllm.model_executor.models.falcon_h1 import FalconH1MLP

import hybrid_fp4 as fp4
from hybrid_fp4.vllm import whole_model
from tests.in_vllm.layers import HIDDEN, config_of, fill, on_rank
from tests.support import served
from tests.support.checkpoints import DATA, tiny_model
from tests.support.helpers import relative_error

pytestmark = pytest.mark.usefixtures("process_group")


@pytest.fixture
def dual_gemms(monkeypatch):
    calls = []
    served.watch_gemms(monkeypatch, lambda gemm: gemm.dual and calls.append(gemm.epilogue.argument))
    return calls


class Mlp(torch.nn.Module):
    def __init__(self, act_fn, widths=(48, 48), **options):
        super().__init__()
        options = {"bias": False, "quant_config": config_of("modelopt")} | options
        self.gate_up_proj = linear.MergedColumnParallelLinear(HIDDEN, list(widths), **options)
        self.act_fn = act_fn

    def forward(self, x):
        return self.act_fn(self.gate_up_proj(x)[0])


@pytest.mark.parametrize("mode", ["16bit", "fp4"])
@pytest.mark.parametrize(
    ("kind", "arguments", "ours"),
    [
        (activation.SiluAndMul, (), "silu"),
        (activation.GeluAndMul, (), "gelu"),
        (activation.GeluAndMul, ("tanh",), "gelu_tanh"),
        (activation.SiluAndMulWithClamp, (0.5, 1.7, 1), fp4.ClampedSwiGLU(0.5, 1.7, 1)),
    ],
)
def test_the_second_rank_with_biases(dual_gemms, mode, kind, arguments, ours):
    parts, x = served.random_parts([48, 48], HIDDEN), torch.randn(2, 3, HIDDEN).bfloat16()
    bias, own = torch.randn(96).bfloat16(), [*range(24, 48), *range(72, 96)]
    with on_rank(1, 2, activations=mode) as engine:
        mlp = Mlp(act_fn := kind(*arguments), bias=True)
        whole_model.prepare(mlp, engine)
        mlp.gate_up_proj.bias.copy_(bias[own])
        fill(mlp.gate_up_proj, parts, (0, 1))
    dual_gemms.clear()
    both = (served.linear_result(x.flatten(0, 1), parts, mode) + bias)[:, own]
    assert relative_error(mlp(x), act_fn.forward_native(both).view(2, 3, 24)) < 0.004
    assert dual_gemms == [ours]


class ReadsTheGateAgain(Mlp):
    def forward(self, x):
        both, _ = self.gate_up_proj(x)
        return self.act_fn(both) + both[..., :48]


class ActivatesTwice(Mlp):
    def forward(self, x):
        return self.act_fn(super().forward(x))


class BranchesOnItsInput(Mlp):
    def forward(self, x):
        self.seen = x
        return super().forward(x) if len(x) else x


def falcon():
    config = transformers.FalconH1Config(hidden_size=HIDDEN, mlp_multipliers=[0.5, 2.0])
    return FalconH1MLP(config, config_of("modelopt"))


UNFUSED = {
    "a gate that is scaled": falcon,
    "a second reader": lambda: ReadsTheGateAgain(activation.SiluAndMul()),
    "a second activation": lambda: ActivatesTwice(activation.SiluAndMul()),
    "a branch": lambda: BranchesOnItsInput(activation.SiluAndMul()),
    "up before gate": lambda: Mlp(activation.MulAndSilu()),
    "unequal parts": lambda: Mlp(activation.SiluAndMul(), (32, 64)),
    "gathered ranks": lambda: Mlp(activation.SiluAndMul(), gather_output=True),
    "not quantized": lambda: Mlp(activation.SiluAndMul(), quant_config=None),
}


def is_untouched(mlp):
    is_fused = getattr(mlp.gate_up_proj.quant_method, "activation", None)
    return not is_fused and type(mlp.act_fn) is not torch.nn.Identity and not hasattr(mlp, "seen")


@pytest.mark.parametrize("case", UNFUSED)
def test_what_stays_unfused(case):
    with on_rank() as engine:
        whole_model.prepare(mlp := UNFUSED[case](), engine)
    assert is_untouched(mlp)


def test_lora_leaves_it_unfused():
    with on_rank() as engine:
        engine.lora_config = LoRAConfig()
        whole_model.prepare(mlp := Mlp(activation.SiluAndMul()), engine)
    assert is_untouched(mlp)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe"])
def test_the_mlps_of_models(load_in_vllm, dual_gemms, tmp_path, kind):
    """vLLM runs Llama on its transformers back end, and the others on code of its own."""
    folder = DATA / "compressed-tensors" if kind == "qwen3_moe" else tmp_path
    if folder == tmp_path:
        fp4.quantize_model(tiny_model(kind).bfloat16()).save_pretrained(folder)
    served_model, x = load_in_vllm(folder), torch.randn(5, HIDDEN).bfloat16()
    assert type(served_model).__name__.startswith("Transformers") == (kind == "llama")
    wanted = fp4.load_model(folder).model.layers[0].mlp(x)
    dual_gemms.clear()
    assert torch.equal(served_model.model.layers[0].mlp(x), wanted)
    assert dual_gemms == ["silu"]
