"""The PTX for sm_80 and sm_89, which the driver compiles for whatever later GPU is here.

This checks the instructions that stand in for newer ones, and launches that do not start early.
"""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.core.checking.cases import all_cases, cases_for, listed, run_case
from hybrid_fp4.core.reference import routing as reference_routing
from hybrid_fp4.core.target import ARCHITECTURES, default_device, target_of
from hybrid_fp4.ptx_kernels import base, routing
from hybrid_fp4.ptx_kernels.direct import kernel as direct
from hybrid_fp4.ptx_kernels.direct.tile import TileConfig
from hybrid_fp4.ptx_kernels.ring import kernel as ring
from hybrid_fp4.ptx_kernels.runtime import driver
from hybrid_fp4.ptx_kernels.runtime.compiler import compile_source
from tests.support.gemm_checks import assert_every_weight_is_exact
from tests.support.helpers import assert_same_bits, awkward_floats

pytestmark = pytest.mark.gpu

DEVICE = default_device()


@pytest.fixture(params=[80, 89], ids="sm_{}".format, scope="module")
def older(request):
    """This GPU, taken for an older one. The driver gets PTX in place of each cubin."""
    here = target_of(DEVICE)
    if here.capability <= request.param:
        pytest.skip("the other GPU tests run this code")
    smem_bytes = min(here.smem_bytes, ARCHITECTURES[f"sm_{request.param}"].smem_bytes)
    target, loaded = here._replace(capability=request.param, name="", smem_bytes=smem_bytes), []

    def compile_to_ptx(source, capability):
        assert capability == target.capability
        compiled = compile_source(source, capability)
        loaded.append(source.entry)
        return compiled._replace(cubin=compiled.ptx.encode() + b"\0")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "compile_source", compile_to_ptx)
        patch.setattr(base, "target_of", lambda device: target)
        base.load_described.cache_clear()
        yield target, loaded
    base.load_described.cache_clear()


def test_direct_products(older):
    """Each case on one of the widest tiles, since only those take dual products."""
    target, loaded = older
    kernels = [kernel for kernel in direct.KERNELS if kernel.tile.weight_rows == 64]
    cases = [*cases_for(kernels[0], target), listed(*[(3, 40, 96)] * 9, a_format="bf16")]
    for index, case in enumerate(cases):
        kernel = kernels[index % len(kernels)]
        assert run_case(kernel, case, target, DEVICE) is None, f"{kernel.name} on {case}"
    assert {"direct_gemm", "upload"} <= set(loaded)


@pytest.mark.parametrize("kernel", ring.KERNELS, ids=lambda kernel: kernel.name)
def test_ring_kernels(older, kernel):
    """Each kernel takes a third of its cases, in turn. Only here do the FP8 ones meet a GPU."""
    target, loaded = older
    cases = all_cases(kernel, target)
    assert cases or (kernel.rounds_to_fp8 and not target.has_fp8_cores)
    for case in cases if kernel.rounds_to_fp8 else cases[ring.KERNELS.index(kernel) % 3 :: 3]:
        assert run_case(kernel, case, target, DEVICE) is None, str(case)
        assert "ring_gemm" in loaded


@pytest.mark.parametrize("a_format", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "kernel", [direct.DirectKernel(TileConfig(16, 32, 4)), ring.KERNELS[1]], ids=["direct", "ring"]
)
def test_every_weight_is_exact(older, kernel, a_format):
    def multiply(problem, groups):
        kernel.load(problem, older[0], DEVICE)(groups)

    assert_every_weight_is_exact(multiply, a_format, DEVICE)


def test_the_quantizer_gives_the_references_bits(older):
    for dtype, shape, options in (
        (torch.bfloat16, (2, 130, 272), {}),
        (torch.float16, (33, 1040), {}),
        (torch.float32, (70, 80), {"global_scale": 0.0123}),
        (torch.bfloat16, (5, 1040), {"per_row": True}),
    ):
        x = awkward_floats(shape, dtype)
        assert_same_bits(fp4.quantize(x.to(DEVICE), **options), fp4.quantize(x, **options))
    assert {"quantize_tiles", "quantize_rows"} <= set(older[1])


def test_routing(older):
    torch.manual_seed(0)
    experts, x = 32, torch.randn(13, 2064).bfloat16()
    index, weights = torch.randint(-1, experts + 1, (13, 8)), torch.rand(13, 8)
    rows, ends, places = routing.spread(x.to(DEVICE), index.to(DEVICE), experts)
    assert torch.equal(ends.cpu(), reference_routing.spread(x, index, experts)[1])
    named, where = (index >= 0) & (index < experts), places.cpu()
    assert (where[~named] == -1).all()
    assert torch.equal(torch.searchsorted(ends.cpu(), where[named], right=True), index[named])
    assert torch.equal(rows.cpu()[where[named]], x[named.nonzero()[:, 0]])

    result = routing.combine(rows, places, weights.to(DEVICE))
    wanted = x.double() * (weights * named).sum(1, keepdim=True)
    torch.testing.assert_close(result.cpu().double(), wanted, rtol=2**-7, atol=1e-6)
    assert {"spread", "combine"} <= set(older[1])
