"""Runs a kernel's launch descriptions in the interpreter, as its loader would on a GPU."""

import itertools
import sys

import pytest
import torch

from hybrid_fp4.core.launch_args import call_words
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.dispatch import registry
from hybrid_fp4.ptx_kernels.runtime.compiler import compile_source
from hybrid_fp4.ptx_kernels.runtime.packing import Packer
from hybrid_fp4.triton_kernels.versions import installed_release
from tests.ptxsim import EARLY, LATE, Device, Rule, shuffled
from tests.ptxsim.tensor_map import TiledMap
from tests.support.helpers import poison_new_tensors

SCHEDULES = LATE, shuffled(1), EARLY, shuffled(2)
SMALL_HOPPER = ARCHITECTURES["sm_90"]._replace(sms=2)

# Past an edge these families read whatever a stage holds, and discard the result. Fresh shared
# memory holds NaN in the interpreter, so a result that was kept would show.
_FAMILIES_THAT_READ_PAST_EDGES = {"wgmma"}


def with_schedules(pairs):
    """Test parameters: each kernel and case, with the next schedule in turn."""
    schedules = itertools.cycle(SCHEDULES)
    return [
        pytest.param(kernel, case, schedule, id=f"{kernel.name}-{case}-{schedule}")
        for (kernel, case), schedule in zip(pairs, schedules, strict=False)
    ]


def device_for(kernel, schedule=LATE):
    """An interpreted GPU that tolerates only what this kernel's family is known to do."""
    family, tolerated = registry.family_of(kernel).name, []
    if family in _FAMILIES_THAT_READ_PAST_EDGES:
        tolerated.append(Rule.UNINITIALIZED)
    if kernel.backend == "triton":
        # Triton orders its tcgen05 work by barriers alone, and emits neither of the ISA's fences.
        tolerated.append(Rule.THREAD_FENCE)
        if installed_release() < (3, 7):
            # It lets an MMA read what a finished cp.async wrote, with a barrier but no proxy fence.
            tolerated.append(Rule.PROXY_FENCE)
        if family != "scaled" and installed_release() < (3, 9):
            # After a loop of no steps, 3.6 loads the fresh accumulator and then selects zeros.
            # Fresh memory holds NaN here, so a value that was kept would show.
            tolerated.append(Rule.UNINITIALIZED)
    return Device(schedule, tolerated)


def encode_map(layout, base):
    return TiledMap(base, layout.dims, layout.strides, layout.box, layout.swizzle).encode()


def unedited(ptx):
    return ptx


def run(device, kernel, problem, target, groups, edit=unedited, words_of=None):
    """Fills each group's `out`. `edit` may change each launch's PTX first. `words_of` gives the
    call's words in place of the groups."""
    program = kernel.program(problem, target)
    scratch = aligned_bytes(program.scratch_bytes)
    device.map("scratch", scratch, initialized=False)
    for index, group in enumerate(groups):
        _map_operands(device, f"group {index}", group, kernel.rounds_to_fp8)
    words = call_words(scratch.data_ptr(), words_of or groups)
    for launch in program.launches:
        start = start_ptx if kernel.backend == "ptx" else start_triton
        start(device, launch, words, target.capability, edit)


def aligned_bytes(size, alignment=256):
    room = torch.full((size + alignment,), 0xFF, dtype=torch.uint8)
    return room[-room.data_ptr() % alignment :][:size]


def start_ptx(device, launch, words, capability, edit=unedited):
    device.launch(
        edit(compile_source(launch.source, capability).ptx),
        launch.blocks,
        launch.threads,
        [Packer(launch.params, encode_map)(words)],
        launch.smem_bytes,
        launch.cluster,
        launch.use_pdl,
    )


def call_interpreted(target, function, *arguments):
    """Calls a helper kernel's Python entry point on an interpreted GPU, into poisoned results."""
    device = Device(shuffled(1))
    for index, tensor in enumerate(filter(torch.is_tensor, arguments)):
        device.map(f"input {index}", tensor)

    def map_result(tensor):
        device.map(f"result at {tensor.data_ptr()}", tensor, initialized=False)

    def load_described(describe, _, *sizes):
        (launch,) = describe(*sizes, target).launches
        return lambda words: start_ptx(device, launch, words, target.capability)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules[function.__module__], "load_described", load_described)
        poison_new_tensors(patch, map_result)
        return function(*arguments)


def start_triton(device, launch, words, capability, edit=unedited):
    compiled = launch.compile(capability)
    arguments = list(launch.values(words))
    descriptors = list(filter(None, launch.descriptors))
    layouts = compiled.metadata.tensordesc_meta if descriptors else ()
    for descriptor, layout in zip(descriptors, layouts, strict=True):
        arguments += _descriptor_arguments(descriptor.bind(words), layout)
    unused_scratch_pointers = 0, 0
    device.launch(
        edit(compiled.asm["ptx"]),
        launch.blocks,
        compiled.metadata.num_warps * 32,
        [*arguments, *unused_scratch_pointers],
        compiled.metadata.shared,
    )


def _descriptor_arguments(descriptor, layout):
    """What Triton's launcher passes, given the box and the swizzle that its compiler chose."""
    size = layout["elem_size"]
    assert not layout["fp4_padded"]
    tiled = TiledMap(
        descriptor.base.data_ptr(),
        tuple(reversed(descriptor.shape)),
        tuple(stride * size for stride in reversed(descriptor.strides[:-1])),
        tuple(reversed(layout["block_size"])),
        swizzle=(0, 32, 64, 128)[layout["swizzle"]],
        element_bits=8 * size,
    )
    return [tiled.encode(), *descriptor.shape, *descriptor.strides]


def _map_operands(device, prefix, group, in_fp8):
    for name, value in group._asdict().items():
        if isinstance(value, NVFP4Tensor):
            device.map(f"{prefix} {name} global scale", value.global_scale)
            for part in ("data", "scales"):
                buffer = device.map(f"{prefix} {name} {part}", getattr(value, part))
                # The FP8 prepass scans the scales of every expert, since it reads no offsets.
                is_scanned = in_fp8 and part == "scales"
                if name != "a" and group.offsets is not None and not is_scanned:
                    # Reading an empty expert's weights then counts as an uninitialized read.
                    buffer.initialized.reshape(value.shape[0], -1)[_empty_experts(group)] = False
        elif value is not None:
            device.map(f"{prefix} {name}", value, initialized=name != "out")


def _empty_experts(group):
    ends = group.offsets[: group.b.shape[0]].clamp(0, len(group.out)).cummax(0).values
    return (ends.diff(prepend=ends.new_zeros(1)) == 0).numpy()
