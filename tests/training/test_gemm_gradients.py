"""The four GEMMs give `a` and the biases the gradients of float64 autograd."""

import copy
import io
import weakref

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.core.epilogue import ACTIVATIONS
from hybrid_fp4.dispatch import backward
from tests.support.gradients import activated, assert_gradients
from tests.support.helpers import CLAMPED, relative_error
from tests.support.layers import random_weight

N, K = 136, 96


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.randn(shape).to(device, dtype).requires_grad_()


def linear(a, b, bias=None):
    sums = a.double() @ b.dequantize(torch.float64).mT
    return sums if bias is None else sums + bias.double().unsqueeze(-2)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_of_a_plain_gemm(activation):
    a, b = leaf(19, K), random_weight(N, K)
    assert_gradients(
        fp4.gemm(a, b, activation=activation), activated(activation, linear(a, b)), (a,)
    )


@pytest.mark.parametrize(
    ("activation", "dtype"), [(None, torch.float16), ("gelu", torch.bfloat16)], ids=str
)
def test_gemm(backend, activation, dtype):
    b = fp4.quantize(torch.randn(N, K, device=backend.device) / 10, per_row=True)
    a, bias = leaf(2, 19, K, dtype=dtype, device=b.device), leaf(N, dtype=dtype, device=b.device)
    options = {"bias": bias, "activation": activation, "backend": backend.name}
    result = fp4.gemm(a, b, **options)
    with torch.no_grad():
        assert torch.equal(result, fp4.gemm(a, b, **options))
    assert_gradients(result, activated(activation, linear(a, b, bias)), (a, bias))


def test_dual_gemm(backend):
    b1, b2 = (random_weight(N, K, gain=gain, device=backend.device) for gain in (2, 0.5))
    a, *biases = (leaf(*shape, device=b1.device) for shape in [(2, 19, K), (N,), (N,)])
    result = fp4.dual_gemm(a, b1, b2, bias=biases, backend=backend.name)
    wanted = activated("silu", linear(a, b1, biases[0]), linear(a, b2, biases[1]))
    assert_gradients(result, wanted, (a, *biases))


@pytest.mark.parametrize("bias_shape", [(N,), (3, N)], ids=str)
def test_a_stack(backend, bias_shape):
    b = random_weight(3, N, K, gain=torch.tensor([0.5, 1, 3]).view(3, 1, 1), device=backend.device)
    a, bias = leaf(3, 5, K, device=b.device), leaf(*bias_shape, device=b.device)
    assert_gradients(fp4.gemm(a, b, bias=bias, backend=backend.name), linear(a, b, bias), (a, bias))


def test_a_list_in_which_only_some_inputs_need_a_gradient(backend):
    sizes = (5, 24, 64), (9, N, K), (3, 8, 32)
    b = [random_weight(n, k, device=backend.device) for _, n, k in sizes]
    a = [leaf(m, k, device=backend.device) for m, _, k in sizes]
    a[1:], bias = [rows.detach() for rows in a[1:]], leaf(N, device=backend.device)
    results = fp4.grouped_gemm(a, b, bias=[None, bias, None], backend=backend.name)
    assert_gradients(results[0], linear(a[0], b[0]), (a[0],))
    assert_gradients(results[1], linear(a[1], b[1], bias), (bias,))
    assert not results[2].requires_grad


@pytest.mark.parametrize("activation", [None, CLAMPED], ids=["plain", "dual"])
def test_experts_with_empty_groups_bad_ends_and_spare_rows(backend, activation):
    device = backend.device
    b1, b2 = (random_weight(5, N, K, device=device) for _ in range(2))
    a, bias1, bias2 = (leaf(*shape, device=device) for shape in [(150, K), (5, N), (N,)])
    offsets = torch.tensor([-1, 3, 2, 140, 146], dtype=torch.int32, device=device)
    experts = torch.tensor([1] * 3 + [3] * 137 + [4] * 6, device=device)
    options, rows = {"offsets": offsets, "backend": backend.name}, torch.arange(146, device=device)
    gate, up = (linear(a, *pair)[experts, rows] for pair in [(b1, bias1), (b2, bias2)])
    if activation:
        biases = bias1, bias2
        result = fp4.grouped_dual_gemm(a, b1, b2, bias=biases, activation=activation, **options)
        wanted = activated(activation, gate, up)
    else:
        biases, wanted, result = (bias1,), gate, fp4.grouped_gemm(a, b1, bias=bias1, **options)
    assert_gradients(result, torch.nn.functional.pad(wanted, (0, 0, 0, 4)), (a, *biases))


@pytest.mark.filterwarnings("error:An output with one or more elements was resized")
@pytest.mark.parametrize(("columns", "rows"), [(1, (7,)), (48, ()), (300, (2, 7)), (600, ())])
def test_weights_are_dequantized_a_bounded_slice_at_a_time(device, columns, rows, monkeypatch):
    b, sizes, mm = random_weight(N, 592, device=device), [], torch.matmul
    a = leaf(*rows, 592, device=device)
    result = fp4.gemm(a, b)
    monkeypatch.setattr(backward, "MAX_SLICE_BYTES", columns * N * 2)
    monkeypatch.setattr(
        torch, "matmul", lambda x, w, out: sizes.append(w.shape[1]) or mm(x, w, out=out)
    )
    assert_gradients(result, linear(a, b), (a,))
    assert sum(sizes) == 592 and max(sizes) <= max(columns, 16)


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2), (2, 1, 0)], ids=str)
def test_a_gradient_in_any_layout(device, order):
    a, b = leaf(3, 5, K, device=device), random_weight(N, K, device=device)
    assert_gradients(fp4.gemm(a, b).permute(order), linear(a, b).permute(order), (a,))


def test_a_plain_gemm_saves_only_the_packed_weights():
    b, saved = random_weight(N, K), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fp4.gemm(leaf(7, K), b)
    parts = b.data, b.scales, b.global_scale
    assert [tensor.data_ptr() for tensor in saved] == [part.data_ptr() for part in parts]


def test_an_fp32_gradient_beyond_the_range_of_fp16():
    a, b = leaf(7, K, dtype=torch.float16), random_weight(N, K, gain=1e-6)
    seed = torch.randn(7, N) * 1e7
    fp4.gemm(a, b, out_dtype=torch.float32).backward(seed)
    assert relative_error(a.grad, seed.double() @ b.dequantize(torch.float64)) < 1e-3


@pytest.mark.parametrize("method", ["amax", "mse"])
def test_quantized_activations_pass_the_gradient_straight_through(method):
    x, b = leaf(7, K), random_weight(N, K)
    rounded = 2 * x
    a, alive = fp4.quantize(rounded, method=method).to("cpu"), weakref.ref(rounded)
    seen = 2 * x.double() + (a.dequantize(torch.float64) - rounded).detach()
    del rounded
    assert alive() is None
    assert_gradients(fp4.gemm(a, b, activation="gelu"), activated("gelu", linear(seen, b)), (x,))
    assert fp4.grouped_gemm([a, fp4.quantize(x.detach())], [b, b])[0].requires_grad
    torch.save(a, file := io.BytesIO())
    assert type(copy.deepcopy(a)) is fp4.NVFP4Tensor and b"Tracked" not in file.getvalue()


def test_a_parameter_is_quantized_as_a_weight_and_can_be_freed():
    weight = torch.nn.Parameter(torch.randn(N, K))
    b, alive = fp4.quantize(weight), weakref.ref(weight)
    del weight
    assert alive() is None and type(b) is fp4.NVFP4Tensor


def test_outs_that_are_parts_of_one_tensor():
    a, b, out = leaf(8, K), random_weight(N, K), torch.empty(8, N, dtype=torch.bfloat16)
    fp4.grouped_gemm([a[:3], a[3:]], [b, b], out=[out[:3], out[3:]])
    assert_gradients(out, linear(a, b), (a,))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 16), (3, 0, 16), (3, 8, 0)])
def test_empty_sizes(m, n, k):
    a, bias, b = leaf(m, k), leaf(n), fp4.quantize(torch.randn(n, k))
    fp4.gemm(a, b, bias=bias).sum().backward()
    assert torch.equal(a.grad, torch.zeros_like(a)) and (bias.grad == m).all()


def test_what_would_give_a_wrong_gradient_raises():
    a, b = leaf(7, K), random_weight(N, K)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(fp4.gemm(a, b).sum(), a, create_graph=True)
    result = fp4.gemm(a, b)
    b.data.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("prepare", [torch.clone, fp4.quantize], ids=["16bit", "fp4"])
def test_a_derivative_that_is_missing_raises_under_torch_func(activation, prepare):
    a, b = leaf(7, K).detach(), random_weight(N, K)

    def loss(rows):
        result = fp4.gemm(prepare(rows), b, activation=activation)
        return (result if activation else result.square()).sum()

    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.func.grad(lambda rows: torch.func.grad(loss)(rows).sum())(a)
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(torch.vmap(loss), (a[None],), (a[None],))
    assert torch.equal(torch.func.jacrev(loss)(a), torch.func.grad(loss)(a))


def test_weights_that_were_made_in_inference_mode():
    with torch.inference_mode():
        b = random_weight(N, K)
    a = leaf(7, K)
    assert_gradients(fp4.gemm(a, b), linear(a, b), (a,))


def test_vmap_and_func_grad():
    a, b = leaf(3, 7, K), random_weight(N, K)
    wanted = activated("silu", linear(a, b), linear(a, b))
    assert_gradients(torch.vmap(lambda rows: fp4.dual_gemm(rows, b, b))(a), wanted, (a,))
    each = torch.vmap(torch.func.grad(lambda rows: fp4.gemm(rows, b).sum()))(a.detach())
    assert relative_error(each, b.dequantize().sum(0).expand_as(a)) < 2**-7


@pytest.mark.gpu
def test_a_large_layer_on_the_gpu_within_the_bound_on_memory():
    """Its weights take two slices."""
    b = fp4.quantize(torch.randn(20000, 4096, dtype=torch.bfloat16, device="cuda"))
    a, seed = leaf(256, 4096, device="cuda"), torch.randn(256, 20000, device="cuda").bfloat16()
    fp4.gemm(a, b).backward(seed)
    result, a.grad = fp4.gemm(a, b), None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result.backward(seed)
    assert torch.cuda.max_memory_allocated() - before < backward.MAX_SLICE_BYTES + (8 << 20)
    assert relative_error(a.grad, seed.double() @ b.dequantize(torch.float64)) < 2**-7


@pytest.mark.parametrize("grad_mode", [False, True])
def test_a_tangent_is_never_dropped(grad_mode):
    w, x = fp4.quantize(torch.randn(2, 32, 32)), torch.randn(2, 4, 32).bfloat16()
    for run in (
        lambda x: fp4.gemm(x, w),
        lambda x: fp4.dual_gemm(x, w, w),
        lambda x: fp4.gemm(fp4.quantize(x), w),
        lambda x: fp4.grouped_gemm([x[0]], [fp4.quantize(torch.ones(32, 32))])[0],
    ):
        wanted = run(x)
        with torch.set_grad_enabled(grad_mode):
            with pytest.raises(RuntimeError, match="no forward-mode"):
                torch.func.jvp(run, (x,), (x,))
            with torch.autograd.forward_ad.dual_level():
                assert torch.equal(run(x), wanted)
                with pytest.raises(RuntimeError, match="no forward-mode"):
                    run(torch.autograd.forward_ad.make_dual(x, x))
