"""The interpreter's entry point: map tensors into a `Device`, then launch kernels on them."""

import functools
import itertools
import math

import numpy as np
import torch

import tests.ptxsim.instructions  # noqa: F401  (registers the decoders)
from tests.ptxsim.decoding import RESERVED_SHARED_BYTES, Kernel
from tests.ptxsim.faults import Reporter, Rule, require
from tests.ptxsim.lanes import WARP_SIZE
from tests.ptxsim.machine import Cluster, Grid
from tests.ptxsim.memory import GlobalMemory
from tests.ptxsim.scheduler import LATE, run_cluster

_MOST_SHARED_BYTES = 232_448
_MOST_PARAMETER_BYTES = 32_764

_decode = functools.lru_cache(maxsize=8)(Kernel)


class Device:
    """Runs kernels on CPU tensors, in place. A broken rule raises `Fault` unless tolerated."""

    def __init__(self, schedule=LATE, tolerate=()):
        self._schedule = schedule
        self._report = Reporter(tolerate)
        self._memory = GlobalMemory(self._report)
        self._next_serial = 1

    @property
    def findings(self):
        """The first breach of each tolerated rule."""
        return self._report.findings

    def map(self, name, tensor, initialized=True):
        """Lets kernels reach a tensor, from its first byte to its last."""
        if not tensor.numel():
            return None
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        span = tensor.as_strided((last + 1,), (1,))
        return self._memory.map(name, span.view(torch.uint8).numpy(), initialized)

    def writers_of(self, tensor):
        """For each byte of a mapped tensor, a number for the cluster that last stored to it."""
        return self._memory.buffer_at(tensor.data_ptr()).writers

    def launch(self, ptx, blocks, threads, arguments, smem_bytes=0, cluster=1, use_pdl=False):
        """Runs a kernel to its end. `arguments` has an int or bytes for each parameter.

        With `use_pdl`, it is checked as if it had started before the previous launch ended.
        """
        kernel = _decode(ptx)
        size = (*blocks, 1, 1)[:3] if isinstance(blocks, tuple) else (blocks, 1, 1)
        _check_launch(kernel, size, threads, smem_bytes, cluster)
        self._memory.begin_launch(use_pdl)
        grid = Grid(
            kernel,
            size,
            threads // WARP_SIZE,
            smem_bytes,
            _parameter_space(kernel, arguments),
            self._memory,
            use_pdl,
            self._next_serial,
        )
        corners = itertools.product(range(size[2]), range(size[1]), range(0, size[0], cluster))
        with np.errstate(all="ignore"):
            for z, y, x in corners:
                positions = [(x + rank, y, z) for rank in range(cluster)]
                self._next_serial += 1
                serial = self._next_serial - 1
                run_cluster(Cluster(grid, positions, serial, self._schedule, self._report))


def _check_launch(kernel, size, threads, smem_bytes, cluster):
    def declared(directive, default):
        return math.prod(kernel.directives.get(directive, [default]))

    smem_bytes += kernel.static_shared_end - RESERVED_SHARED_BYTES
    rules = {
        "a grid within the limits": min(size) > 0 and size[0] < 2**31 and max(size[1:]) < 2**16,
        "whole warps": threads > 0 and threads % WARP_SIZE == 0,
        "the declared threads": declared("reqntid", threads)
        == threads
        <= declared("maxntid", 1024),
        "whole clusters of at most 8": size[0] % cluster == 0 and cluster <= 8,
        "the declared cluster": declared("reqnctapercluster", cluster) == cluster,
        "shared memory that fits": smem_bytes <= _MOST_SHARED_BYTES,
        "parameters that fit": kernel.parameter_bytes <= _MOST_PARAMETER_BYTES,
    }
    for rule, holds in rules.items():
        require(holds, Rule.ILLEGAL, f"a launch needs {rule}")


def _parameter_space(kernel, arguments):
    require(len(arguments) == len(kernel.parameters), Rule.ILLEGAL, "wrong count of arguments")
    space = np.zeros(kernel.parameter_bytes, np.uint8)
    for (name, _, size), value in zip(kernel.parameters, arguments, strict=True):
        if isinstance(value, int):
            value = value.to_bytes(size, "little", signed=value < 0)
        require(len(value) == size, Rule.ILLEGAL, f"{len(value)} bytes for {name}, of {size}")
        offset = kernel.parameter_offsets[name]
        space[offset : offset + size] = np.frombuffer(value, np.uint8)
    return space
