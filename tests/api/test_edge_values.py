"""Values at the edges of the formats, whose right results are known exactly."""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.core.checking.samples import random_groups
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import Problem
from tests.support.backends import also_interpreted
from tests.support.helpers import CODE_VALUES, from_codes

ONE, LARGEST, NAN = 0x38, 0x7E, 0x7F


@also_interpreted
@pytest.mark.parametrize("k", [16, 32])
@pytest.mark.parametrize("a_format", ["fp16", "fp4"])
def test_the_global_scale_comes_before_rounding(backend, k, a_format):
    b = from_codes([[7] * 16 + [0] * (k - 16)], LARGEST, 1 / 2688, backend.device)
    a = torch.full((1, k), 2.0, dtype=torch.float16, device=backend.device)
    group = Operands(fp4.quantize(a) if a_format == "fp4" else a, b, a.new_full((1, 1), torch.nan))
    backend.run(Problem("dense", ((1, 1, k),)), [group])
    assert group.out.item() == 32


@also_interpreted
@pytest.mark.parametrize("scales", [(2.0**-133, 2.0**-20), (2.0**-20, 2.0**-133), (2.0**-76,) * 2])
def test_tiny_global_scales_do_not_vanish_together(backend, scales):
    """Their product is below every fp32 number, and the result is a normal one."""
    a, b = (from_codes([[7] * 64], LARGEST, scale, backend.device) for scale in scales)
    out = fp4.gemm(a, b, out_dtype=torch.float32, backend=backend.name)
    assert out.item() == 64 * 2688**2 * scales[0] * scales[1]


def every_value(device):
    """Row r has all 16 codes, twice, under scale byte r."""
    scale_bytes = torch.arange(NAN, dtype=torch.uint8)[:, None]
    values = torch.tensor(CODE_VALUES * 2) * scale_bytes.view(torch.float8_e4m3fn).float()
    return from_codes([[*range(16)] * 2] * NAN, scale_bytes, device=device), values


@also_interpreted
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, None])
def test_every_weight_is_exact(backend, dtype):
    b, values = every_value(backend.device)
    a = torch.eye(32, device=backend.device).to(dtype)
    if dtype is None:
        a = from_codes(torch.eye(32) * 2, ONE, device=backend.device)
    assert torch.equal(
        fp4.gemm(a, b, out_dtype=torch.float32, backend=backend.name).cpu(), values.T
    )


@also_interpreted
@pytest.mark.parametrize("scale_byte", [0x01, ONE, LARGEST])
def test_every_activation_is_exact(backend, scale_byte):
    a, values = every_value(backend.device)
    b = from_codes(torch.eye(32), scale_byte, device=backend.device)
    out = fp4.gemm(a, b, out_dtype=torch.float32, backend=backend.name)
    assert torch.equal(out.cpu(), values * b.dequantize()[0, 0].item())


@also_interpreted
@pytest.mark.parametrize("size", [2.0**100, 2.0**-100])
def test_bf16_keeps_its_range(backend, size):
    a = torch.full((1, 32), size, dtype=torch.bfloat16, device=backend.device)
    b = from_codes([[2] * 32], ONE, device=backend.device)
    assert fp4.gemm(a, b, backend=backend.name).item() == 32 * size


@also_interpreted
@pytest.mark.parametrize("a_format", ["bf16", "fp4"])
@pytest.mark.parametrize(
    ("a_value", "code", "scale_byte", "b_global"),
    [
        (2688 * 2.0**98, 7, LARGEST, 2.0**-100),
        (2.0**-100, 1, 0x01, 2.0**120),
    ],
    ids=["largest", "smallest"],
)
def test_the_ends_of_the_documented_range(backend, a_format, a_value, code, scale_byte, b_global):
    """For K = 32, activations may be 2^110. Every step here is exact in fp32."""
    b = from_codes([[code] * 32], scale_byte, b_global, backend.device)
    if a_format == "bf16":
        a = torch.full((1, 32), a_value, dtype=torch.bfloat16, device=backend.device)
    elif a_value > 1:
        a = from_codes([[7] * 32], LARGEST, a_value / 2688, backend.device)
    else:
        a = from_codes([[2] * 32], ONE, a_value, backend.device)
    out = fp4.gemm(a, b, out_dtype=torch.float32, backend=backend.name)
    assert out.item() == 32 * a_value * b.dequantize(torch.float64)[0, 0].item()


@also_interpreted
@pytest.mark.parametrize(("gate", "up"), [(1.0, 2.0), (2.0, 1.0)])
def test_gate_and_up_keep_their_own_global_scales(backend, gate, up):
    a, b1, b2 = (from_codes([[2] + [0] * 31], ONE, g, backend.device) for g in (1.0, gate, up))
    out = fp4.dual_gemm(a, b1, b2, out_dtype=torch.float32, backend=backend.name)
    wanted = {1.0: 1.4621171572600098, 2.0: 1.7615941559557646}[gate]
    assert out.item() == pytest.approx(wanted, rel=1e-6)


@also_interpreted
@pytest.mark.parametrize("k", [48, 96, 160])
@pytest.mark.parametrize("filler", [0x7F, 0xFF])
def test_padding_does_not_leak(backend, k, filler):
    problem = Problem("dense", ((1, 5, k),))
    results = []
    for byte in (0, filler):
        (group,) = random_groups(problem, backend.device)
        for scales in (group.a.scales.view(torch.uint8), group.b.scales.view(torch.uint8)):
            scales[scales == NAN] = byte
        backend.run(problem, [group])
        results.append(group.out)
    assert torch.equal(*results)


@also_interpreted
@pytest.mark.parametrize("activation", [None, "silu", "relu"])
@pytest.mark.parametrize("spoiler", ["scale", "nan", "inf", "quantized nan", "quantized inf"])
def test_a_non_finite_value_spoils_its_own_row_only(backend, spoiler, activation):
    problem = Problem("dense", ((20, 72, 128),), 1, Epilogue.of(activation is not None, activation))
    (group,) = random_groups(problem, backend.device)
    x = torch.randn(20, 128, device=backend.device).half()

    def product(spoiled):
        a = x.clone()
        if spoiled and spoiler != "scale":
            a[7, 40] = float(spoiler.split()[-1])
        if spoiler not in ("nan", "inf"):
            a = fp4.quantize(a, 0.01)
        if spoiled and spoiler == "scale":
            a.scales.view(torch.uint8)[7 * 16 + 2] = NAN
        backend.run(problem, [group._replace(a=a)])
        return group.out.clone()

    clean, spoiled = product(False), product(True)
    others = torch.arange(20) != 7
    assert not spoiled[7].isfinite().any()
    assert torch.equal(spoiled[others], clean[others])


@also_interpreted
def test_a_nan_weight_scale_spoils_its_own_column_only(backend):
    problem = Problem("dense", ((20, 72, 128),))
    (group,) = random_groups(problem, backend.device)
    group.b.scales.view(torch.uint8)[5 * 16] = NAN
    backend.run(problem, [group])
    assert group.out.isnan().all(0).nonzero().tolist() == [[5]]
    assert group.out.isnan().sum() == 20
