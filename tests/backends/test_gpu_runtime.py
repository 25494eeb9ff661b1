"""Streams, threads, graphs, reused memory and large sizes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.bench.suites import SUITES, parse_shape
from hybrid_fp4.core.checking.samples import random_groups
from hybrid_fp4.core.formats import unpack_e2m1
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.core.tensor import tensors_of
from hybrid_fp4.dispatch import helper_kernels
from hybrid_fp4.dispatch.plan import choose
from tests.support.gemm_checks import assert_right
from tests.support.helpers import captured

EVERY_FORM = [
    "4x512x2048",
    "dual_gemm 200x512x1024",
    "grouped_gemm [3,130,64]x[80,256,352]x[64,320,1024]",
    "grouped_gemm 9x40x96 G=40",
    "grouped_dual_gemm 300x256x512 E=8",
]


def all_tensors(group):
    return [tensor for value in group if value is not None for tensor in tensors_of(value)]


@pytest.mark.parametrize("shape", [shape for shapes in SUITES.values() for shape in shapes])
def test_benchmark_shapes(gpu_backend, shape):
    gpu_backend.check(parse_shape(shape))


@pytest.mark.parametrize("shape", EVERY_FORM)
@pytest.mark.parametrize("whole_epilogue", [False, True])
def test_a_graph_follows_changes_in_place(gpu_backend, shape, whole_epilogue):
    """Capture also proves that a call neither synchronizes nor allocates outside torch."""
    problem = parse_shape(shape)
    options = {"with_bias": whole_epilogue, "b_row_scales": whole_epilogue}
    problem = problem._replace(a_row_scales=whole_epilogue)
    groups = random_groups(problem, gpu_backend.device, **options)
    graph, _ = captured(lambda: gpu_backend.run(problem, groups))
    for seed in (1, 2):
        fresh = random_groups(problem, gpu_backend.device, seed=seed, **options)
        for old, new in zip(groups, fresh, strict=True):
            for destination, source in zip(all_tensors(old), all_tensors(new), strict=True):
                destination.copy_(source)
        graph.replay()
        assert_right(problem, groups)


@pytest.mark.parametrize("shape", EVERY_FORM)
def test_threads_on_their_own_streams(gpu_backend, shape):
    problem = parse_shape(shape)
    all_groups = [random_groups(problem, gpu_backend.device, seed=seed) for seed in range(4)]
    torch.cuda.synchronize()

    def work(groups):
        gpu_backend.run(problem, groups)  # This thread has no CUDA context yet.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(30):
                groups[0].out.fill_(torch.nan)
                gpu_backend.run(problem, groups)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, all_groups))
    torch.cuda.synchronize()
    for groups in all_groups:
        assert_right(problem, groups)


@pytest.mark.parametrize("m", [4, 300])
def test_each_call_sees_the_one_before(gpu_backend, m):
    """Launches start early, and a graph leaves no gap between them."""
    b = random_groups(parse_shape(f"{m}x2048x2048"), gpu_backend.device)[0].b
    chain = torch.randn(9, m, 2048, device=gpu_backend.device).half()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(8):
            fp4.gemm(chain[index], b, out=chain[index + 1], backend=gpu_backend.name)
    for _ in range(3):
        chain.normal_()
        graph.replay()
        groups = [Operands(chain[index], b, chain[index + 1]) for index in range(8)]
        assert_right(parse_shape("1x1x16"), groups)


def test_a_call_sees_the_offsets_that_the_launch_before_wrote(gpu_backend):
    """A wgmma kernel that follows its prepass reads them before it waits."""
    device, problem = gpu_backend.device, parse_shape("grouped_gemm 1024x512x1024 E=4")
    assert choose(problem, ARCHITECTURES["sm_90"], "ptx").kernel.tile.has_prepass(problem)
    (group,) = random_groups(problem, device)
    index = torch.randint(4, (8, 1024, 1), device=device)
    offsets, places = torch.empty(2, 4 + 1024, dtype=torch.int32, device=device)
    outs = torch.full((8, *group.out.shape), torch.nan, dtype=group.out.dtype, device=device)

    def sorted_anew(at):
        assert helper_kernels.sort_picks(index[at], offsets, places[:1024].view(1024, 1))
        return [group._replace(offsets=offsets[:4], out=outs[at])]

    graph, _ = captured(lambda: [gpu_backend.run(problem, sorted_anew(at)) for at in range(8)])
    graph.replay()
    for at in range(8):
        assert_right(problem, sorted_anew(at))


def test_another_weight_at_the_same_address(gpu_backend):
    buffer = torch.empty(256 * 256, dtype=torch.uint8, device=gpu_backend.device)
    for shape in ("8x256x512", "8x512x256", "8x128x1024"):
        problem = parse_shape(shape)
        (group,) = random_groups(problem, gpu_backend.device)
        data = buffer.view(group.b.data.shape).copy_(group.b.data)
        group = group._replace(b=fp4.NVFP4Tensor(data, group.b.scales, group.b.global_scale))
        gpu_backend.run(problem, [group])
        assert_right(problem, [group])


@pytest.mark.parametrize(
    ("m", "n", "k"), [(66_048, 33_024, 32), (256, 540_672, 8192), (270_336, 256, 8192)]
)
def test_offsets_beyond_32_bits(gpu_backend, m, n, k):
    """The output, the weights and the expanded activations each pass 2^31 in one of these."""
    ((a, b, *_),) = random_groups(parse_shape(f"{min(m, 256)}x256x{k}"), gpu_backend.device)

    def repeated(tensor, rows):
        times = rows // 256
        data, scales = tensor.data.repeat(times, 1), tensor.scales.view(torch.uint8).repeat(times)
        return fp4.NVFP4Tensor.from_blocked(data, scales, tensor.global_scale)

    out = torch.full((m, n), torch.nan, dtype=torch.bfloat16, device=gpu_backend.device)
    fp4.gemm(repeated(a, m), repeated(b, n), out=out, backend=gpu_backend.name)
    corner = out[-256:, -256:]
    assert_right(parse_shape("1x1x16"), [Operands(a, b, corner)])
    assert (out.view(m // 256, 256, n // 256, 256) == corner[:, None]).all()


@pytest.mark.parametrize("shape", ["1x16x32 L=70000", "3x16x1048576"])
def test_long_stacks_and_the_longest_k(gpu_backend, shape):
    """More than 65,535 tiles; the reference would take the matrices one by one."""
    problem = parse_shape(shape, "bf16").with_epilogue(out_format="fp32")
    (group,) = random_groups(problem, gpu_backend.device)
    gpu_backend.run(problem, [group])
    ((_, n, k),) = problem.shapes
    scales = fp4.from_blocked(group.b.scales, n, k // 16).double().repeat_interleave(16, -1)
    weights = unpack_e2m1(group.b.data) * scales * group.b.global_scale[..., None, None]
    torch.testing.assert_close(group.out.double(), group.a.double() @ weights.mT, rtol=0, atol=5e-3)
