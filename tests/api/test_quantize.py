"""Each quantizer against ModelOpt's vectors and the recipe's edge cases."""

import pytest
import torch
from safetensors.torch import load_file

import hybrid_fp4 as fp4
from hybrid_fp4.core.reference import quantizer
from hybrid_fp4.core.tensor import tensors_of
from tests.support.helpers import ROOT, assert_same_bits, awkward_floats, bits

VECTORS = load_file(ROOT / "tests/data/quantized.safetensors")


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cuda reference", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    name, _, backend = request.param.partition(" ")
    monkeypatch.setenv("HYBRID_FP4_BACKEND", backend)
    return name


@pytest.mark.parametrize("case", ["bf16", "fp16_small", "fp32_wide_range", "ties"])
@pytest.mark.parametrize("given", [False, True])
def test_modelopt_vectors(device, case, given):
    wanted = {name: VECTORS[f"{case}.{name}"] for name in ("data", "blocked", "global_scale")}
    result = fp4.quantize(
        VECTORS[f"{case}.x"].to(device), wanted["global_scale"] if given else None
    )
    for actual, expected in zip(
        (result.data, result.scales, result.global_scale), wanted.values(), strict=True
    ):
        assert actual.shape == expected.shape
        assert torch.equal(bits(actual), bits(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("global_scale", [None, 0.0123, 1.0, 0.0, 1e-40])
@pytest.mark.parametrize("shape", [(1, 16), (3, 130, 208), (1000, 4096)], ids=str)
def test_the_gpu_gives_the_references_bits(dtype, global_scale, shape):
    x = awkward_floats(shape, dtype)
    assert_same_bits(fp4.quantize(x.cuda(), global_scale), fp4.quantize(x, global_scale))


def test_each_matrix_of_a_stack_gets_its_own_global_scale(device):
    x = torch.randn(3, 130, 48) * torch.tensor([1, 100, 0.01])[:, None, None]
    stack = fp4.quantize(x.to(device))
    for index, matrix in enumerate(x):
        own = fp4.NVFP4Tensor(stack.data[index], stack.scales[index], stack.global_scale[index])
        assert_same_bits(own, fp4.quantize(matrix))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 16), (2, 131, 48), (3, 70_000)], ids=str)
def test_each_row_is_quantized_as_if_alone(device, dtype, shape):
    x = awkward_floats(shape, dtype)
    alone = [[fp4.quantize(row[None]) for row in matrix] for matrix in x.view(-1, *shape[-2:])]
    parts = zip(*(tensors_of(fp4.concat(rows)) for rows in alone), strict=True)
    wanted = fp4.NVFP4Tensor(*(torch.stack(p) if len(shape) == 3 else p[0] for p in parts))
    fitted = fp4.quantize(x.to(device), per_row=True)
    assert fitted.global_scale.shape == (*shape[:-1], 1)
    assert_same_bits(fitted, wanted)
    assert_same_bits(fp4.quantize(x.to(device), wanted.global_scale), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1000, 4096), (3, 300, 768), (140, 40_000)], ids=str)
def test_the_gpu_gives_the_references_bits_per_row(shape):
    x = awkward_floats(shape, torch.bfloat16)
    assert_same_bits(fp4.quantize(x.cuda(), per_row=True), fp4.quantize(x, per_row=True))


@pytest.mark.parametrize("per_row", [False, True])
def test_padding_is_zero(device, per_row):
    for size in (512, 1024, 4096):
        torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
    scales = fp4.quantize(torch.ones(1, 48, device=device), per_row=per_row).scales
    assert bits(scales).tolist() == [0x7E] * 3 + [0] * 509


def test_a_scale_that_overflows_saturates(device):
    result = fp4.quantize(torch.full((1, 16), 6000.0, device=device), 1.0)
    assert result.dequantize().tolist() == [[2688.0] * 16]


@pytest.mark.parametrize("global_scale", [None, 0.0, 1e-40])
def test_zeros_stay_zeros(device, global_scale):
    assert not fp4.quantize(torch.zeros(1, 16, device=device), global_scale).dequantize().any()


@pytest.mark.parametrize("global_scale", [0.0, 1e-40])
def test_a_vanishing_global_scale_gives_finite_values(device, global_scale):
    values = fp4.quantize(torch.arange(32.0, device=device)[None], global_scale).dequantize()
    assert values.abs().max() <= 2688 * 1.001e-40


def test_a_small_fp16_tensor_keeps_its_values(device):
    x = torch.full((1, 16), 0.02, dtype=torch.float16, device=device)
    assert torch.equal(fp4.quantize(x).dequantize(torch.float16), x)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("global_scale", [None, 0.01])
def test_a_non_finite_value_spoils_its_block_only(device, bad, global_scale):
    x = torch.ones(2, 32, device=device)
    x[1, 20] = bad
    spoiled = fp4.quantize(x, global_scale).dequantize().isnan()
    assert spoiled[1, 16:].all()
    assert spoiled.sum() == 16


def test_strided_input(device):
    x = torch.randn(3, 40, 100, device=device).bfloat16()
    for view in (x[0, :, :32], x[:, 3:, 1:33], x[0].T[:, :32]):
        assert_same_bits(fp4.quantize(view), quantizer.quantize(view.cpu().contiguous(), None))


@pytest.mark.parametrize("shape", [(0, 16), (4, 0), (0, 4, 16)])
@pytest.mark.parametrize("per_row", [False, True])
def test_empty_input(device, shape, per_row):
    result = fp4.quantize(torch.ones(shape, device=device), per_row=per_row)
    assert result.dequantize().shape == shape


def test_a_parameter_is_accepted(device):
    weight = torch.nn.Linear(32, 4, device=device).weight
    assert not fp4.quantize(weight).dequantize().requires_grad


@pytest.mark.parametrize("bad", [-0.01, [0.01, -1e-40]])
def test_a_negative_scale_on_the_host_is_refused(device, bad):
    with pytest.raises(ValueError, match="global_scale must not be negative"):
        fp4.quantize(torch.ones(2, 3, 16, device=device), torch.tensor(bad))


@pytest.mark.parametrize("bad", [-0.01, -1e-40, -torch.inf, torch.inf, torch.nan])
def test_a_bad_scale_that_the_host_cannot_read_gives_nan(device, bad):
    x, scales = torch.randn(2, 3, 32, device=device), torch.tensor([bad, 0.01], device=device)
    x[0, 1] = 0
    run = fp4.quantize if x.is_cuda else torch.compile(fp4.quantize, backend="eager")
    values = run(x, scales).dequantize()
    assert values[0].isnan().all()
    assert torch.equal(values[1], fp4.quantize(x[1], 0.01).dequantize())
