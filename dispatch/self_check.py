"""Holds kernels against the reference in a child process, which a crash or a hang cannot outlive.

`main` is that child; its arguments are a device index and kernel names.
"""

import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from hybrid_fp4.core.checking.cases import find_fault
from hybrid_fp4.core.errors import ClusterTooLargeError, UnsupportedError
from hybrid_fp4.core.target import target_of
from hybrid_fp4.dispatch import registry
from hybrid_fp4.dispatch.compile import build_cases
from hybrid_fp4.ptx_kernels.moe_gemv import checking as moe_gemv
from hybrid_fp4.ptx_kernels.nvfp4_output import checking as nvfp4_output

DEFAULT_TIMEOUT = 180.0

_MARK = "hybrid_fp4 self-check: "
_CANNOT_CHECK = 69  # The exit status for a missing tool, which is no fault of a kernel.


class CannotCheckError(RuntimeError):
    """The kernel was not tried, so nothing is known."""


class Verdict(NamedTuple):
    kernel: str
    fault: str | None


def check_kernels(names: Sequence[str], device: torch.device, timeout: float) -> Iterator[Verdict]:
    """`timeout` is seconds per kernel. A fault may spoil the context, so it ends a child."""
    remaining = list(names)
    while remaining:
        for verdict in _run_child(remaining.copy(), device, timeout):
            remaining.remove(verdict.kernel)
            yield verdict


def _child_command(names: Sequence[str], device: torch.device) -> list[str]:
    return [sys.executable, "-c", f"import {__name__} as m; m.main()", str(device.index), *names]


def _run_child(names: list[str], device: torch.device, timeout: float) -> Iterator[Verdict]:
    package = os.path.abspath(sys.modules["hybrid_fp4"].__path__[0])
    search_path = os.pathsep.join([os.path.dirname(package), *sys.path])
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        try:
            child = subprocess.Popen(
                _child_command(names, device),
                env=os.environ | {"PYTHONPATH": search_path},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        except OSError as error:
            raise CannotCheckError(f"no child process could start: {error}") from error
        reports: queue.Queue[str] = queue.Queue()

        def forward_reports() -> None:
            assert child.stdout is not None
            with child.stdout as lines:
                for line in lines:
                    if line.startswith(_MARK):
                        reports.put(line.removeprefix(_MARK))
            reports.put("")

        def next_fault() -> str | None:
            try:
                report = reports.get(timeout=timeout)
            except queue.Empty:
                return f"no answer in {timeout:g} s"
            if report:
                return json.loads(report)
            status = child.wait()
            errors.seek(0)
            said = errors.read().strip()[-600:]
            if status == _CANNOT_CHECK:
                raise CannotCheckError(said)
            return f"the child process ended with status {status}: {said}"

        threading.Thread(target=forward_reports, daemon=True).start()
        try:
            if fault := next_fault():
                raise CannotCheckError(fault)
            for name in names:
                yield Verdict(name, fault := next_fault())
                if fault:
                    return
        finally:
            child.kill()
            child.wait()


def report(fault: str | None) -> None:
    print(_MARK + json.dumps(fault), flush=True)


def main() -> None:
    """Reports once when the GPU is usable, then once for each kernel."""
    device = torch.device("cuda", int(sys.argv[1]))
    torch.cuda.set_device(device)
    target = target_of(device)
    kernels = {kernel.name: kernel for kernel in registry.gpu_kernels(target)}
    # Lack of memory is no fault of a kernel, so let it show now.
    warm_up = torch.ones(4096, 4096, dtype=torch.float64, device=device)
    (warm_up[:64] @ warm_up).cpu()
    del warm_up
    report(None)
    for name in sys.argv[2:]:
        try:
            if name == registry.MOE_GEMV.name:
                report(moe_gemv.find_fault(target, device))
            else:
                kernel = kernels[name]
                build_cases([kernel], target)
                fault = find_fault(kernel, target, device)
                report(fault or nvfp4_output.find_fault(kernel, target, device))
        except ClusterTooLargeError as error:
            report(str(error))
        except (UnsupportedError, torch.OutOfMemoryError) as error:
            print(error, file=sys.stderr)
            sys.exit(_CANNOT_CHECK)
