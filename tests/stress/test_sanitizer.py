"""Every PTX kernel under compute-sanitizer, with each tensor in an allocation of its own."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

pytestmark = pytest.mark.gpu

SHARES = 4
OUR_KERNELS = "_gem[mv]|prepass|^reduce$|upload|quantize_|find_maxima|spread|combine|norm$|top_k$"


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("tool", ["memcheck", "synccheck", "racecheck"])
def test_clean(tool, share):
    sanitizer = shutil.which("compute-sanitizer")
    assert sanitizer, "compute-sanitizer, which comes with the CUDA toolkit, must be on the PATH"
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", f"regex={OUR_KERNELS}"]
    options += ["--show-backtrace", "device"]
    if tool == "memcheck":
        # cuda-bindings probes the driver for newer functions, which would count as errors.
        options += ["--report-api-errors", "no"]
    else:
        # A whole cluster's. The tool would go by the first kernel that it sees.
        options += ["--num-cuda-barriers", "320"]
    program = ["-m", "tests.stress.launch_all", tool, share, SHARES]
    result = subprocess.run(
        [sanitizer, *options, sys.executable, *map(str, program)],
        cwd=ROOT,
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "launched" in result.stdout
    assert "Warning" not in result.stdout, result.stdout
