"""Compiles many kernels at once, into the disk caches."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from hybrid_fp4.core.checking.cases import all_cases
from hybrid_fp4.core.kernel import Binary, Kernel
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.nvfp4_output import checking as nvfp4_output


def build_all(
    work: Sequence[tuple[Kernel, Problem]], target: Target
) -> list[tuple[Kernel, Binary]]:
    """Threads suffice, since both compilers release the interpreter's lock."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        builds = pool.map(lambda job: job[0].build(job[1], target), work)
        done = tqdm(builds, "compiling", len(work), leave=False, disable=None)
        return [
            (kernel, binary)
            for (kernel, _), binaries in zip(work, done, strict=True)
            for binary in binaries
        ]


def build_cases(kernels: Sequence[Kernel], target: Target) -> list[tuple[Kernel, Binary]]:
    """For the problems that the self-check runs."""
    work = [(kernel, case.problem) for kernel in kernels for case in all_cases(kernel, target)]
    for kernel in kernels:
        for case in nvfp4_output.cases_for(kernel, target):
            work += [(kernel, case.problem), (kernel, case.problem.unquantized())]
    return build_all(work, target)
