"""Launches one share of this GPU's PTX kernels, for compute-sanitizer to watch."""

import itertools
import sys

import torch

import hybrid_fp4 as fp4
from hybrid_fp4.core.checking.cases import (
    all_cases,
    gathered_and_copied,
)
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import MAX_K
from hybrid_fp4.core.target import default_device, target_of
from hybrid_fp4.dispatch import helper_kernels, moe, registry
from hybrid_fp4.ptx_kernels.moe_gemv import checking as moe_gemv
from hybrid_fp4.ptx_kernels.nvfp4_output import checking as nvfp4_output
from hybrid_fp4.ptx_kernels.runtime import compiler
from tests.support import decoder_checks
from tests.support.layers import HIDDEN, random_experts, random_routing

# Under racecheck, K is only long enough for the ring to wrap.
_MOST_K = {"synccheck": MAX_K, "racecheck": 1824}
_QUANTIZING_STEP = 11


def kernels_and_cases(tool, share, shares):
    """The tools patch each binary that a process loads, so a tile's splits stay in one share."""
    target = target_of(default_device())
    by_tile = itertools.groupby(
        registry.kernels_for("ptx", target), lambda kernel: getattr(kernel, "tile", kernel)
    )
    for index, (_, kernels) in itertools.islice(enumerate(by_tile), share, None, shares):
        for split, kernel in enumerate(kernels):
            cases = all_cases(kernel, target)
            if tool != "memcheck":
                cases = [with_fewer_tiles(case, _MOST_K[tool]) for case in cases]
            # racecheck is the slowest by far, so a tile's splits take the cases in turn.
            if tool == "racecheck":
                cases = [cases[(index + split) % len(cases)]] if cases else []
            yield from ((kernel, case) for case in cases)


def with_fewer_tiles(case, most_k):
    """These tools keep state for every block."""
    shapes = tuple((min(m, 40), min(n, 136), min(k, most_k)) for m, n, k in case.problem.shapes)
    ends = case.ends and tuple(end // 9 for end in case.ends)
    return case._replace(problem=case.problem._replace(shapes=shapes), ends=ends)


def let_every_lane_arrive():
    """racecheck sees no order between the lane that arrives for a warp and the other 31."""
    headers, name = compiler._headers(), "ptx/mbarrier.cuh"
    assert "kWarpArrivals = 1;" in headers[name]
    headers[name] = headers[name].replace("kWarpArrivals = 1;", "kWarpArrivals = 32;")


def launch_decoder_kernels(device):
    for shape in ((3, 2888), (40, 8200)):
        decoder_checks.check_norm(helper_kernels.add_rms_norm, device, torch.bfloat16, shape)
    decoder_checks.check_logits(helper_kernels.router_logits, device, torch.half, 25, 13, 2400)
    decoder_checks.check_top_k(helper_kernels.softmax_top_k, device, torch.half, 7, 60, 4, False)


def main(tool, share, shares):
    if tool == "racecheck":
        let_every_lane_arrive()
    device, on_device = default_device(), {}
    for kernel, case in kernels_and_cases(tool, share, shares):
        if case not in on_device:
            groups = gathered_and_copied(case)[:1] if case.problem.a_gathered else case.operands()
            on_device[case] = [
                Operands._make(None if value is None else value.to(device) for value in group)
                for group in groups
            ]
        kernel.load(case.problem, target_of(device), device)(on_device[case])
        torch.cuda.synchronize()
        print(kernel.name, case.problem, flush=True)
    if not share:
        for dtype in (torch.float16, torch.float32):
            for per_row in (False, True):
                fp4.quantize(torch.randn(3, 130, 208, dtype=dtype).to(device), per_row=per_row)
        x = torch.randn(70, HIDDEN).half().to(device)
        routing = [tensor.to(device) for tensor in random_routing(70, "cpu")]
        for width in (HIDDEN, 37):
            random_experts("fp4", device, width=width)(x, *routing)
        assert moe_gemv.find_fault(target_of(device), device) is None
        for kernel in registry.kernels_for("ptx", target_of(device))[::_QUANTIZING_STEP]:
            assert nvfp4_output.find_fault(kernel, target_of(device), device) is None
        launch_decoder_kernels(device)
        # Only weights as large as these are prefetched.
        weight = fp4.quantize(torch.randn(2120, 8224, device=device))
        for tokens in (1, 12, 40):
            fp4.dual_gemm(torch.randn(tokens, 8224, device=device).half(), weight, weight)
            fp4.gemm(torch.randn(tokens, 8224, device=device).half(), weight)
        # Gathering does not pay for so small a layer.
        moe.should_gather = lambda *arguments: True
        random_experts("16bit", device)(x, *routing)
    torch.cuda.synchronize()
    print("launched")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
