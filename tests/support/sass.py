"""Checks of machine code, through the disassembler that comes with Triton."""

import re
import subprocess
import tempfile

from triton import knobs


def assert_cache_hints_are_legal(ptx, cubin):
    """A descriptor is a pair of registers, so it starts at an even one. ptxas has broken that for
    `cp.async` with a policy: see `csrc/ptx/async_copy.cuh`."""
    if not re.search(r"cp\.async\.c[ag]\S*cache_hint", ptx):
        return
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        sass = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    descriptors = re.findall(r"LDGSTS.* desc\[UR(\d+)\]", sass)
    assert descriptors
    assert all(int(number) % 2 == 0 for number in descriptors)
