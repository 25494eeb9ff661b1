"""The public GEMMs against float64, on the reference and on each GPU back end."""

import itertools

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.bench.workload import call_api
from hybrid_fp4.core.checking.samples import random_groups
from hybrid_fp4.core.epilogue import ACTIVATIONS, Epilogue
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import A_FORMATS, Problem
from hybrid_fp4.core.target import default_device, target_of
from hybrid_fp4.dispatch import registry
from tests.support.backends import also_interpreted
from tests.support.gemm_checks import assert_right
from tests.support.helpers import CLAMPED, bits

DENSE = Problem("dense", ((37, 136, 256),))


@also_interpreted
@pytest.mark.parametrize(
    "shape",
    [
        *(f"{m}x192x320" for m in (1, 129, 384)),
        *(f"5x{n}x64" for n in (1, 80, 352)),
        *(f"17x72x{k}" for k in (16, 48, 256, 464)),
        "33x144x64 L=2",
        "dual_gemm 1x80x48",
        "dual_gemm 129x352x320",
        "dual_gemm 20x144x64 L=3",
        "grouped_gemm [3,130,64]x[80,1,352]x[64,320,1024]",
        "grouped_gemm [3,130]x[80,16]x[48,464]",
        "grouped_gemm 9x40x96 G=60",
        "grouped_gemm 2x24x32 G=256",
        *(f"grouped_gemm 150x144x64 E={experts}" for experts in (1, 3, 60, 256)),
        "grouped_dual_gemm 40x72x96 E=600",
        "grouped_dual_gemm 300x72x464 E=3",
    ],
)
def test_shapes(backend, shape):
    backend.check(parse_shape(shape))


@pytest.mark.parametrize("a_format", A_FORMATS)
@pytest.mark.parametrize("out_format", ["fp16", "bf16", "fp32"])
def test_types_with_bias(backend, a_format, out_format):
    problem = DENSE._replace(a_format=a_format).with_epilogue(out_format=out_format)
    backend.check(problem, with_bias=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_activations(backend, activation, gated):
    backend.check(DENSE.with_epilogue(gated=gated, activation=activation, out_format="fp32"))


@pytest.mark.parametrize(
    ("shape", "activation"),
    [
        ("37x136x256 L=2", "relu2"),
        ("dual_gemm 37x136x256", CLAMPED),
        ("[3,70]x[80,24]x[64,352]", "gelu"),
        ("grouped_gemm 50x72x96 E=5", "relu2"),
        ("grouped_dual_gemm 50x72x96 E=5", CLAMPED),
    ],
    ids=str,
)
def test_the_whole_epilogue(backend, shape, activation):
    problem = parse_shape(shape)
    problem = problem._replace(epilogue=Epilogue.of(problem.dual, activation), a_row_scales=True)
    ends = [0, 9, 9, 30, 41] if problem.form == "experts" else None
    (group, *_) = backend.check(problem, with_bias=True, b_row_scales=True, ends=ends)
    assert ends is None or not group.out[41:].any()


def test_the_clamped_gate_follows_its_formula(backend):
    ((a, b, _, b2, bias, _, bias2),) = random_groups(
        DENSE.with_epilogue(gated=True), backend.device, with_bias=True
    )
    gate, up = (a.dequantize(torch.float64) @ w.dequantize(torch.float64).T for w in (b, b2))
    options = {"activation": CLAMPED, "out_dtype": torch.float32, "backend": backend.name}
    for pair, g, u in [((bias, None), gate + bias, up), ([None, bias2], gate, up + bias2)]:
        g, u = g.clamp(max=1.25), u.clamp(-1.25, 1.25)
        y = fp4.dual_gemm(a, b, b2, bias=pair, **options)
        wanted = g * torch.sigmoid(1.702 * g) * (u + 1)
        torch.testing.assert_close(y.double(), wanted, rtol=0, atol=1e-4)


def test_groups_differ_in_their_biases_and_kinds_of_global_scale(backend):
    problem = parse_shape("[3,70]x[80,24]x[64,352]")
    plain, _ = random_groups(problem, backend.device)
    by_row = problem._replace(a_row_scales=True)
    _, full = random_groups(by_row, backend.device, with_bias=True, b_row_scales=True)
    backend.run(problem, [plain, full])
    assert_right(problem, [plain, full])


def test_the_dispatcher_learns_of_row_scales_and_allow_fp8(monkeypatch):
    """Kernels are specialized on both, so calls that differ in them must not share a plan."""
    problems = []
    monkeypatch.setattr(
        "hybrid_fp4.api.eager.runner_for", lambda problem, *_: problems.append(problem) or len
    )
    x, w = torch.randn(4, 32), fp4.quantize(torch.randn(8, 32))
    stack, ends = fp4.quantize(torch.randn(1, 8, 32)), torch.tensor([4], dtype=torch.int32)
    for per_row, allow_fp8 in itertools.product((False, True), repeat=2):
        a = fp4.quantize(x, per_row=per_row)
        fp4.gemm(a, w, allow_fp8=allow_fp8)
        fp4.dual_gemm(a, w, w, allow_fp8=allow_fp8)
        fp4.grouped_gemm([w, a], [w, w], allow_fp8=allow_fp8)
        fp4.grouped_gemm(a, stack, offsets=ends, allow_fp8=allow_fp8)
        fp4.grouped_dual_gemm(a, stack, stack, offsets=ends, allow_fp8=allow_fp8)
        assert [(p.a_row_scales, p.allow_fp8) for p in problems] == [(per_row, allow_fp8)] * 5
        problems.clear()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", ["2048x4096x4096", "dual_gemm 2048x2048x4096", "grouped_gemm 4096x2048x2048 E=8"]
)
def test_allow_fp8_gives_the_rounding_that_explain_announces(shape):
    problem, device = parse_shape(shape, "bf16")._replace(allow_fp8=True), default_device()
    experts = problem.count if problem.form == "experts" else None
    options = {"experts": experts, "a_dtype": torch.bfloat16, "allow_fp8": True}
    name = fp4.explain(problem.op, *problem.shapes[0], **options).kernel
    groups = random_groups(problem, device, with_bias=True, b_row_scales=True)
    call_api(problem, groups, "auto")
    assert_right(problem, groups, registry.kernels_by_name(target_of(device))[name].rounds_to_fp8)


def test_the_reference_stays_exact_with_allow_fp8():
    ((a, b, *_),) = random_groups(DENSE, torch.device("cpu"))
    assert torch.equal(fp4.gemm(a, b, allow_fp8=True), fp4.gemm(a, b))


@pytest.mark.parametrize("a_format", ["fp16", "bf16"])
@pytest.mark.parametrize("shape", ["[3,70]x[80,24]x[64,352]", "grouped_dual_gemm 50x72x96 E=5"])
def test_groups_take_16_bit_activations(backend, shape, a_format):
    backend.check(parse_shape(shape, a_format))


@also_interpreted
@pytest.mark.parametrize(
    "ends",
    [[0, 1, 1, 130], [0, 0, 0, 0], [5, 9, 9, 60], [50, 20, 90, 70], [-5, 40, 2**31 - 1, -(2**31)]],
    ids=["ragged", "all empty", "rows left over", "decreasing", "out of range"],
)
@pytest.mark.parametrize("activation", [None, "silu"])
def test_offsets(backend, ends, activation):
    problem = Problem(
        "experts", ((130, 144, 64),), 4, Epilogue.of(activation is not None, activation)
    )
    (group,) = backend.check(problem, ends=ends)
    assert not group.out[max(ends) :].any()


@also_interpreted
def test_an_empty_experts_weights_do_not_matter(backend):
    problem = Problem("experts", ((40, 144, 64),), 3)
    (group,) = random_groups(problem, backend.device, ends=[0, 30, 30])
    for expert in (0, 2):
        group.b.scales.view(torch.uint8)[expert] = 0x7F
        group.b.global_scale[expert] = torch.nan
    backend.run(problem, [group])
    assert group.out.isfinite().all()
    assert_right(problem, [group])


@also_interpreted
@pytest.mark.parametrize(
    "problem",
    [
        Problem("dense", ((0, 8, 32),)),
        Problem("dense", ((8, 0, 32),), 2, Epilogue(True, "silu")),
        Problem("dense", ((3, 8, 0),)),
        Problem("list", ((0, 8, 32), (1, 8, 32), (0, 8, 32), (129, 8, 32), (4, 8, 0))),
        Problem("list", ((0, 8, 32), (0, 16, 64))),
        Problem("experts", ((0, 8, 32),), 3),
    ],
    ids=str,
)
def test_empty_dimensions(backend, problem):
    backend.check(problem, with_bias=True)


def test_no_groups(backend):
    assert fp4.grouped_gemm([], [], backend=backend.name) == []
    a = torch.ones(3, 32, dtype=torch.half, device=backend.device)
    b = fp4.quantize(torch.ones(0, 8, 32, device=backend.device))
    ends = torch.zeros(0, dtype=torch.int32, device=backend.device)
    assert fp4.grouped_gemm(a, b, offsets=ends, backend=backend.name).tolist() == [[0] * 8] * 3


def test_output_type_defaults(backend):
    ((a, b, *_),) = random_groups(DENSE, backend.device)
    half = a.dequantize(torch.float16)
    out = half.new_empty(37, 136, dtype=torch.float32)
    assert fp4.gemm(a, b, backend=backend.name).dtype == torch.bfloat16
    assert fp4.gemm(half, b, backend=backend.name).dtype == torch.float16
    assert fp4.gemm(half, b, out_dtype=torch.bfloat16, backend=backend.name).dtype == torch.bfloat16
    assert fp4.gemm(half, b, out=out, backend=backend.name) is out
    assert fp4.grouped_gemm([half], [b], backend=backend.name)[0].dtype == torch.float16


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 5)])
def test_leading_dimensions(backend, leading):
    b = random_groups(DENSE, backend.device)[0].b
    a = torch.randn(*leading, 256, device=backend.device).half()
    out = fp4.gemm(a, b, backend=backend.name)
    assert out.shape == (*leading, 136)
    assert_right(DENSE, [Operands(a.view(-1, 256), b, out.view(-1, 136))])


def test_a_stack_of_activations_meets_one_weight(backend):
    a = fp4.quantize(torch.randn(3, 37, 256, device=backend.device))
    b = random_groups(DENSE, backend.device)[0].b
    repeated = fp4.NVFP4Tensor(b.data.repeat(3, 1, 1), b.scales.repeat(3, 1), b.global_scale)
    assert_right(DENSE, [Operands(a, repeated, fp4.gemm(a, b, backend=backend.name))])


@also_interpreted
def test_a_stack_shares_one_global_scale_and_one_bias(backend):
    problem = DENSE._replace(count=3)
    (group,) = random_groups(problem, backend.device, with_bias=True)
    a, b = (fp4.NVFP4Tensor(x.data, x.scales, x.global_scale[1]) for x in group[:2])
    group = group._replace(a=a, b=b, bias=group.bias[0].float())
    backend.run(problem, [group])
    assert_right(problem, [group])


def test_gaps_between_the_matrices_of_a(backend):
    backend.check(DENSE._replace(count=3, a_row_gap=5))


def test_strided_and_misaligned_activations(backend):
    b = random_groups(DENSE, backend.device)[0].b
    x = torch.randn(3, 20, 512, device=backend.device).half()
    misaligned = x.flatten()[1 : 1 + 37 * 256].view(37, 256)
    for a in (
        x[0, :, :256],
        x[:, 3:, 256:],
        x[..., ::2],
        misaligned,
        x[0, :1, :256].expand(4, 256),
    ):
        wanted = fp4.gemm(a.contiguous().clone(), b, backend=backend.name)
        assert torch.equal(fp4.gemm(a, b, backend=backend.name), wanted)


@also_interpreted
def test_strided_and_misaligned_nvfp4_tensors(backend):
    def shifted(tensor):
        buffer = tensor.new_empty(tensor.numel() + 1, dtype=torch.uint8)[1:]
        return buffer.view(tensor.shape).copy_(tensor.view(torch.uint8))

    ((a, b, _, _, bias, *_),) = random_groups(DENSE, backend.device, with_bias=True)
    wanted = fp4.gemm(a, b, bias=bias, backend=backend.name)
    a = fp4.NVFP4Tensor.from_blocked(shifted(a.data), shifted(a.scales), a.global_scale)
    b = fp4.NVFP4Tensor.from_blocked(b.data.repeat(1, 2)[:, 128:], b.scales, b.global_scale)
    bias = bias.repeat_interleave(2)[::2]
    assert torch.equal(fp4.gemm(a, b, bias=bias, backend=backend.name), wanted)


@also_interpreted
def test_strided_and_misaligned_outputs(backend):
    b = random_groups(DENSE, backend.device)[0].b
    a = torch.randn(2, 9, 256, device=backend.device).half()
    wanted = fp4.gemm(a, b, backend=backend.name)
    for view in (
        lambda buffer: buffer[:, :9, 3:139],
        lambda buffer: buffer.transpose(1, 2)[:, :9, :136],
        lambda buffer: buffer.view(-1)[1 : 1 + 2 * 9 * 136].view(2, 9, 136),
    ):
        buffer = a.new_full((2, 150, 150), torch.nan)
        fp4.gemm(a, b, out=view(buffer), backend=backend.name)
        assert torch.equal(view(buffer), wanted)
        assert buffer.isfinite().sum() == wanted.numel()


@also_interpreted
def test_outputs_may_be_columns_of_one_buffer(backend):
    ((a, b, *_),) = random_groups(DENSE, backend.device)
    buffer = torch.empty(37, 272, dtype=torch.bfloat16, device=backend.device)
    fp4.grouped_gemm([a, a], [b, b], out=buffer.chunk(2, dim=1), backend=backend.name)
    assert_right(DENSE, [Operands(a, b, half) for half in buffer.chunk(2, dim=1)])


def test_the_same_call_gives_the_same_bits(backend):
    ((a, b, *_),) = random_groups(Problem("dense", ((16, 256, 8192),)), backend.device)
    first, *others = (
        fp4.gemm(a, b, out_dtype=torch.float32, backend=backend.name) for _ in range(20)
    )
    assert all(torch.equal(bits(first), bits(other)) for other in others)


def test_inference_mode(backend):
    with torch.inference_mode():
        backend.check(DENSE)
        backend.check(parse_shape("[3,70]x80x64"))
