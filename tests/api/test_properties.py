"""What holds for any input. Hypothesis is seeded, in conftest.py."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import hybrid_fp4 as fp4
from hybrid_fp4.api.validate import check_sizes
from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.checking.samples import random_groups
from hybrid_fp4.core.epilogue import ACTIVATIONS, Epilogue
from hybrid_fp4.core.formats import FLOAT_DTYPES
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import A_FORMATS, MAX_GROUPS, Problem
from hybrid_fp4.core.target import ARCHITECTURES, target_of
from hybrid_fp4.dispatch.plan import choose
from hybrid_fp4.ptx_kernels.runtime.structs import TensorMap, layout_of, leaves_of
from tests.support.gemm_checks import assert_right
from tests.support.helpers import CODE_VALUES, GATES, assert_same_bits
from tests.support.layer_problems import KINDS, LayerProblem, check_layer

seeds = st.integers(0, 2**31)
stacks = st.lists(st.integers(0, 3), max_size=1)


def up_to(bits):
    """As likely small as large, and often a power of two."""
    return st.integers(0, bits).flatmap(lambda most: st.just(2**most) | st.integers(1, 2**most))


@st.composite
def problems(draw, rows, blocks, counts):
    form = draw(st.sampled_from(["dense", "list", "experts"]))
    shape = st.tuples(rows, rows, blocks.map(lambda count: 16 * count))
    gated = form != "list" and draw(st.booleans())
    activation = draw(st.sampled_from(GATES) if gated else st.none() | st.sampled_from(ACTIVATIONS))
    a_format = draw(st.sampled_from(A_FORMATS))
    return Problem(
        form,
        tuple(draw(st.lists(shape, min_size=1, max_size=10 if form == "list" else 1))),
        1 if form == "list" else draw(counts),
        Epilogue.of(gated, activation, draw(st.sampled_from(list(FLOAT_DTYPES)))),
        a_format,
        a_row_scales=a_format == "fp4" and draw(st.booleans()),
    )


@given(stacks, st.integers(0, 300), st.integers(0, 11), seeds)
def test_the_scale_layout_round_trips_and_follows_its_formula(stack, rows, columns, seed):
    torch.manual_seed(seed)
    scales = torch.randint(1, 256, (*stack, rows, columns), dtype=torch.uint8)
    blocked = fp4.to_blocked(scales)
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    at = (r // 128 * math.ceil(columns / 4) + c // 4) * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4
    assert torch.equal(blocked[..., at], scales)
    assert blocked.count_nonzero() == scales.numel()
    assert torch.equal(fp4.from_blocked(blocked, rows, columns), scales)


@given(st.integers(1, 140), st.integers(1, 9), st.integers(-60, 60), seeds)
def test_nvfp4_values_quantize_to_themselves(device, rows, blocks, exponent, seed):
    torch.manual_seed(seed)
    codes = torch.randint(16, (rows, blocks * 16), dtype=torch.uint8)
    codes[codes == 8] = 0
    codes[:, ::16] = 7
    scales = torch.randint(1, 127, (rows, blocks), dtype=torch.uint8)
    data = codes[:, ::2] | codes[:, 1::2] << 4
    tensor = fp4.NVFP4Tensor.from_rowmajor(data, scales, 2.0**exponent).to(device)
    assert_same_bits(fp4.quantize(tensor.dequantize(), 2.0**exponent), tensor)


@given(st.integers(1, 140), st.integers(1, 9), st.sampled_from(list(FLOAT_DTYPES.values())), seeds)
def test_each_value_gets_the_nearest_code(device, rows, blocks, dtype, seed):
    torch.manual_seed(seed)
    x = torch.randn(rows, blocks, 16) * 2.0 ** torch.randint(-12, 12, (rows, blocks, 1))
    x = x.flatten(1).to(dtype)
    tensor = fp4.quantize(x.to(device)).to("cpu")
    step = fp4.from_blocked(tensor.scales, rows, blocks).double() * tensor.global_scale
    step = step.repeat_interleave(16, 1)
    nearest = (x[..., None] - step[..., None] * torch.tensor(CODE_VALUES)).abs().amin(-1)
    assert ((tensor.dequantize(torch.float64) - x).abs() <= nearest + 2e-6 * step).all()


def strided(value, draw):
    """The same values at other strides and another alignment."""
    if isinstance(value, fp4.NVFP4Tensor):
        scales = strided(value.scales.view(torch.uint8), draw).view(torch.float8_e4m3fn)
        return fp4.NVFP4Tensor(strided(value.data, draw), scales, strided(value.global_scale, draw))
    if value is None or not draw(st.booleans()):
        return value
    strides, extent = [0] * value.ndim, draw(st.integers(1, 2))
    for dimension in draw(st.permutations(range(value.ndim))):
        strides[dimension] = extent
        extent = extent * max(value.shape[dimension], 1) + draw(st.sampled_from([0, 1, 16]))
    offset = draw(st.sampled_from([0, 1, 16]))
    return value.new_empty(offset + extent).as_strided(value.shape, strides, offset).copy_(value)


@settings(max_examples=25)
@pytest.mark.parametrize("form", ["dense", "list", "experts"])
@given(st.data(), seeds)
def test_any_shape_stride_and_type(backend, form, data, seed):
    drawn = problems(st.integers(0, 150), st.integers(1, 24), st.integers(1, 4))
    problem = data.draw(drawn.filter(lambda problem: problem.form == form))
    options = {name: data.draw(st.booleans()) for name in ("with_bias", "b_row_scales")}
    groups = random_groups(problem, backend.device, seed=seed, **options)
    moved = [Operands._make(strided(value, data.draw) for value in group) for group in groups]
    backend.run(problem, moved)
    assert_right(
        problem, [g._replace(out=m.out.contiguous()) for g, m in zip(groups, moved, strict=True)]
    )


def layer_problems(kind, k_step):
    floats = st.sampled_from(list(FLOAT_DTYPES.values()))
    depths = st.integers(1, 8).map(lambda steps: steps * k_step)
    return st.builds(
        LayerProblem,
        kind=st.just(kind),
        leading=st.tuples(st.integers(0, 70)) | st.lists(st.integers(0, 5), max_size=3).map(tuple),
        in_features=depths,
        inner=depths,
        out_features=st.integers(0, 150),
        dtype=floats,
        activations=st.sampled_from(["16bit", "fp4"]),
        input_scale=st.sampled_from([None, 0.002]),
        activation=st.sampled_from(GATES),
        bias=st.booleans(),
        experts=st.integers(1, 6),
        top_k=st.integers(0, 10),
        index_dtype=st.sampled_from([torch.int32, torch.int64]),
        weights_dtype=floats,
        row_scales=st.booleans(),
        gated=st.booleans(),
        weights_on_input=st.booleans(),
    )


@settings(max_examples=25)
@pytest.mark.parametrize("kind", KINDS)
@given(st.data(), seeds)
def test_a_layer_of_any_shape_stride_and_type(backend, monkeypatch, kind, data, seed):
    monkeypatch.setenv("HYBRID_FP4_BACKEND", backend.name)
    problem = data.draw(layer_problems(kind, k_step=32 if backend.name == "ptx" else 16))
    if backend.name == "ptx" and target_of(backend.device).has_fp4_cores:
        problem = problem._replace(activations="fp4")
    check_layer(problem, backend.device, seed, lambda tensor: strided(tensor, data.draw))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [1, 4, 100, 131])
def test_experts_whose_rows_are_not_whole_vectors(backend, monkeypatch, width, dtype):
    monkeypatch.setenv("HYBRID_FP4_BACKEND", backend.name)
    options = dtype, "fp4", None, "silu", False, 2, 2, torch.int64, torch.float32
    check_layer(LayerProblem("experts", (9,), 64, 32, width, *options), backend.device, seed=0)


def is_legal(problem):
    try:
        for m, n, k in problem.shapes:
            check_sizes(m * problem.batches, n, k, problem.count)
    except ValueError:
        return False
    return problem.form != "experts" or problem.count <= MAX_GROUPS


def assert_encodable(tensor_map):
    """The rules of cuTensorMapEncodeTiled."""
    assert all(0 < size <= 2**32 for size in tensor_map.dims)
    assert all(stride % 16 == 0 and stride < 2**40 for stride in tensor_map.strides)
    assert all(0 < side <= 256 for side in tensor_map.box)
    assert tensor_map.box[0] % 16 == 0
    assert tensor_map.box[0] <= (tensor_map.swizzle or 256)


@settings(max_examples=200)
@pytest.mark.parametrize("target", ARCHITECTURES.values(), ids=ARCHITECTURES)
@given(problems(up_to(14) | up_to(30), up_to(16), up_to(6) | up_to(20)))
def test_every_legal_problem_gets_a_launch_that_fits(target, problem):
    assume(is_legal(problem))
    kernel = choose(problem, target, "auto").kernel
    assert kernel.backend != "reference"
    program = kernel.program(problem, target)
    for launch in program.launches:
        assert 0 < launch.blocks < 2**31
        if kernel.backend == "ptx":
            assert launch.smem_bytes <= target.smem_bytes
            assert launch.threads <= 1024
            assert launch.cluster <= 8
            assert launch.blocks % launch.cluster == 0
            assert layout_of(launch.params).size <= 32764
            for leaf in leaves_of(launch.params):
                if isinstance(leaf, TensorMap):
                    assert_encodable(leaf)

    # A 16-bit copy of the activations, partial sums or a slice of weights, and the groups' records.
    padded = sum(round_up(m, 8) * round_up(k, 128) for m, _, k in problem.shapes) * problem.batches
    beyond = 2**28 if kernel.name.startswith("sliced") else 2**27 + 2**16
    assert program.scratch_bytes <= 2 * padded + beyond
