"""The Triton kernels of training, as the installed Triton compiles them."""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.formats import FLOAT_DTYPES
from hybrid_fp4.core.launch_args import call_words
from hybrid_fp4.core.operands import Operands, words_of
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.core.tensor import tensors_of
from hybrid_fp4.dispatch import registry
from hybrid_fp4.triton_kernels.backward import launches
from tests.support.gradients import activated
from tests.support.helpers import CLAMPED, GATES
from tests.support.interpreter import device_for, start_triton
from tests.support.layers import assert_close


def run(launch, capability, words, inputs, outputs):
    # The interpreter then tolerates what Triton is known to do around any `tl.dot`.
    device = device_for(registry.kernels_by_name(ARCHITECTURES["sm_90"])["sliced_128x128"])
    for index, tensor in enumerate((*inputs, *outputs)):
        device.map(str(index), tensor, initialized=index < len(inputs))
    start_triton(device, launch, words, capability)


def weights(*shape, per_row):
    torch.manual_seed(0)
    return fp4.quantize(torch.randn(shape) * torch.rand(*shape[:-1], 1), per_row=per_row)


@pytest.mark.parametrize(
    ("capability", "name", "n", "k", "first", "width"),
    [(90, "bf16", 131, 112, 48, 48), (80, "fp16", 19, 560, 16, 544)],
)
def test_a_slice_has_the_bits_of_dequantize(capability, name, n, k, first, width):
    b, out = weights(n, k, per_row=name == "bf16"), torch.empty(n, width, dtype=FLOAT_DTYPES[name])
    launch = launches.dequantize_columns(n, k, first, width, name)
    run(launch, capability, [*words_of(b), out.data_ptr()], tensors_of(b), [out])
    assert torch.equal(out, b.dequantize(out.dtype)[:, first : first + width])
    assert "st.global.v4.b32" in launch.build(capability).ptx


@pytest.mark.parametrize(
    ("capability", "name", "n", "k"),
    [
        (80, "bf16", 72, 144),
        pytest.param(80, "fp16", 67, 48, marks=pytest.mark.full_only),
        pytest.param(120, "bf16", 72, 48, marks=pytest.mark.full_only),
    ],
)
def test_the_input_gradient_of_experts(capability, name, n, k):
    """The interpreter has no transposed wgmma or tcgen05 operands, so those are only built."""
    b, dtype = weights(4, n, k, per_row=name == "fp16"), FLOAT_DTYPES[name]
    gradient, out = torch.randn(140, n).to(dtype), torch.empty(140, k, dtype=dtype)
    gradient[137:], offsets = torch.nan, torch.tensor([-1, 3, 2, 137], dtype=torch.int32)
    words = call_words(0, [Operands(gradient, b, out, offsets=offsets)])
    launch = launches.experts_input_gradient(140, n, k, 4, name)
    run(launch, capability, words, [gradient, offsets, *tensors_of(b)], [out])
    sums = gradient.double() @ b.dequantize(dtype).double()
    assert_close(out[:137], torch.cat([sums[1, :3], sums[3, 3:137]]), 0.51)
    assert not out[137:].any()


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("sm_100", marks=pytest.mark.full_only)])
def test_the_input_gradient_of_experts_builds(arch):
    target = ARCHITECTURES[arch]
    binary = launches.experts_input_gradient(4096, 768, 2048, 128, "bf16").build(target.capability)
    assert ("wgmma" if arch == "sm_90" else "tcgen05") in binary.ptx
    assert "trap;" not in binary.ptx and binary.smem_bytes <= target.smem_bytes


@pytest.mark.parametrize(
    ("activation", "is_gated", "name", "count"),
    [
        *((activation, True, "fp32", 37) for activation in GATES),
        ("silu", True, "bf16", 2056),
        ("gelu", False, "fp16", 40),
    ],
    ids=str,
)
def test_the_gate_and_its_gradients(activation, is_gated, name, count):
    torch.manual_seed(0)
    gate, up, seed = (torch.randn(count).mul(2).to(FLOAT_DTYPES[name]) for _ in range(3))
    gate[:4] = up[4:8] = torch.tensor([0, CLAMPED.limit, -CLAMPED.limit, -100])
    result, *found = outs = [torch.empty_like(gate) for _ in range(3)]
    epilogue, inputs = Epilogue.of(is_gated, activation, name), [gate, up, seed]
    words = [tensor.data_ptr() for tensor in (*inputs, *found)]
    run(launches.gate_gradients(count, epilogue, name, name), 90, words, inputs, outs)
    leaves = [tensor.double().requires_grad_() for tensor in inputs[: 1 + is_gated]]
    wanted = activated(activation, *leaves)
    pairs = list(zip(found, torch.autograd.grad(wanted, leaves, seed.double()), strict=False))
    if name != "fp32":
        words[2] = result.data_ptr()
        run(launches.apply_gate(count, epilogue, name), 90, words, inputs, outs)
        pairs.append((result, wanted.detach()))
    for actual, own in pairs:
        rtol = max(torch.finfo(actual.dtype).eps, 1e-5)
        torch.testing.assert_close(actual.double(), own, rtol=rtol, atol=1e-5)
