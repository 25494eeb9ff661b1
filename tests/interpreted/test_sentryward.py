"""A second opinion: SentryWard proves a launch free of races and deadlock in every schedule.

It follows only branches that the parameters decide. So it cannot take the experts form, whose
offsets lie in memory, or a table of groups in global memory.
It refuses MMAs of 16, 32 or 96 columns, and orders a `tcgen05.cp` only before those MMAs whose
scales start where the copy does.
"""

import json
import re
import struct

import pytest

from hybrid_fp4.core.checking.cases import dense, listed
from hybrid_fp4.core.launch_args import Word, call_words
from hybrid_fp4.ptx_kernels.runtime.compiler import compile_source
from hybrid_fp4.ptx_kernels.runtime.structs import TensorMap, Words, layout_of, leaves_of
from hybrid_fp4.ptx_kernels.tcgen05.kernel import Tcgen05Kernel
from hybrid_fp4.ptx_kernels.tcgen05.tile import TileConfig
from tests.support.interpreter import unedited
from tests.support.ptx_edits import alter
from tests.support.tcgen05_cases import SINGLE, small_target

# `scripts/test` fails without it, so only a bare run of pytest can skip these tests.
sentryward = pytest.importorskip("sentryward")

_SMALLEST_ADDRESS = 1 << 16


def adapted(ptx):
    """Its pointers are symbolic, so `out` is declared aligned. Predicates need a `%`, and it does
    not know the collector, which is only a hint."""
    ptx = re.sub(r"\.collector::a::\w+", "", ptx)
    ptx = re.sub(r"and\.b64\s+(%rd\d+), %rd\d+, (15|16|31);", r"mov.b64 \1, 0;", ptx)
    return re.sub(r"(?<=[ |])p(?=[,;])", "%flag", ptx)


def placed_leaves(params):
    formats = layout_of(params).format
    fields = re.finditer(r"\d*[qifs]", formats)
    offsets = (struct.calcsize("<" + formats[: field.start()]) for field in fields)
    leaves = []
    for leaf in leaves_of(params):
        is_run = isinstance(leaf, Words)
        leaves += map(Word, range(leaf.first, leaf.first + len(leaf.names))) if is_run else [leaf]
    return zip(offsets, leaves, strict=True)


def kernel_input(launch, words):
    declarations, arguments, maps = [], [], []
    for offset, leaf in placed_leaves(launch.params):
        place = {"parameter": 0, "offset": offset}
        if isinstance(leaf, TensorMap):
            place["object"] = f"word{leaf.base.position}"
            declarations.append(place | {"type": "tensor_map"})
            maps.append(place | _described(leaf))
        elif isinstance(leaf, int):
            arguments.append(place | {"type": "u32", "value": leaf})
        elif isinstance(leaf, float):
            (bits,) = struct.unpack("<I", struct.pack("<f", leaf))
            arguments.append(place | {"type": "u32", "value": bits})
        elif words[leaf.position] < _SMALLEST_ADDRESS:
            arguments.append(place | {"type": "u64", "value": words[leaf.position]})
        else:
            pointer = {"type": "pointer", "space": "global", "object": f"word{leaf.position}"}
            declarations.append(place | pointer)
    return {
        "schema": "spverify.kernel-input/v1",
        "launch": {
            "grid_dim": [launch.blocks, 1, 1],
            "block_dim": [launch.threads, 1, 1],
            "cluster_dim": [launch.cluster, 1, 1],
            "dynamic_shared_bytes": launch.smem_bytes,
        },
        "declarations": declarations,
        "arguments": arguments,
        "tma_descriptors": maps,
    }


def _described(layout):
    return {
        "element_type": "u8",
        "rank": len(layout.dims),
        "global_shape": layout.dims,
        "global_strides_bytes": layout.strides,
        "box_shape": layout.box,
        "element_strides": [1] * len(layout.dims),
        "swizzle": f"{layout.swizzle}B" if layout.swizzle else "none",
        "interleave": "none",
        "oob_fill": "zero",
    }


def verdict(folder, kernel, case, edit=unedited):
    (launch,) = kernel.program(case.problem, small_target(kernel)).launches
    ptx, description = folder / "kernel.ptx", folder / "input.json"
    ptx.write_text(adapted(edit(compile_source(launch.source, 100).ptx)))
    description.write_text(json.dumps(kernel_input(launch, call_words(0, case.operands()))))
    return sentryward.verify(ptx, input=description, timeout_seconds=300)


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        *(
            (Tcgen05Kernel(TileConfig(*shape)), dense(1, 16, 256))
            for shape in ((128, 256), (256, 256))
        ),
        (Tcgen05Kernel(TileConfig(128, 64), split=2), dense(1, 32, 256)),
        (Tcgen05Kernel(TileConfig(128, 128, swap_ab=True)), dense(40, 16, 288)),
        # Its time grows steeply with the work, so only this kernel reuses tensor memory.
        (SINGLE, dense(1, 16, 256, count=3)),
        (SINGLE, listed((1, 16, 256), (2, 16, 64))),
        (Tcgen05Kernel(TileConfig(256, 64)), dense(1, 16, 96, gate="silu")),
    ],
    ids=lambda value: getattr(value, "name", None) or str(value),
)
def test_no_schedule_races(kernel, case, tmp_path):
    report = verdict(tmp_path, kernel, case)
    assert report["result"] == "race_free", report["diagnostics"]


def test_it_finds_a_planted_fault(tmp_path):
    too_few_bytes = alter("mbarrier.arrive.expect_tx", 1, "sub.u32", 8192)
    report = verdict(tmp_path, SINGLE, dense(1, 16, 256), too_few_bytes)
    assert report["result"] == "not_wellsynced", report["diagnostics"]
