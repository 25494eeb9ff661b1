"""`hybrid-fp4 compile`."""

import argparse
from pathlib import Path

from hybrid_fp4.cli import machine
from hybrid_fp4.core.target import target_for_arch
from hybrid_fp4.dispatch import registry
from hybrid_fp4.dispatch.compile import build_cases
from hybrid_fp4.ptx_kernels.base import build_program
from hybrid_fp4.ptx_kernels.examples import example_programs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", required=True, help="such as sm_100")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")


def run(options: argparse.Namespace) -> None:
    """Build every kernel of an architecture, and write its PTX. Needs no GPU."""
    target = target_for_arch(options.arch)
    if not target.capability:
        raise ValueError("the CPU has no kernels to compile")
    for backend in registry.GPU_BACKENDS:
        machine.require_writable_folder(options.out / backend)
    files = [
        (f"{kernel.backend}/{kernel.name}-", binary)
        for kernel, binary in build_cases(registry.gpu_kernels(target), target)
    ]
    for program in example_programs(target):
        files += [("ptx/", binary) for binary in build_program(program, target)]
    written = set()
    for prefix, binary in files:
        # Kernels that differ only in their launch share a file, named for the first.
        if binary.name not in written:
            written.add(binary.name)
            path = options.out / f"{prefix}{binary.name}.ptx"
            path.write_text(binary.ptx)
    print(f"Wrote {len(written)} files under {options.out}")
