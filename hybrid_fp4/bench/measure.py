"""One row of the benchmark: check every contender against float64, then time it."""

import contextlib
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from hybrid_fp4.bench.peers import cublas_in_fp8, torch_peers, weight_only_peers
from hybrid_fp4.bench.roofline import measure_roofline
from hybrid_fp4.bench.suites import Job
from hybrid_fp4.bench.timing import time_contenders
from hybrid_fp4.bench.workload import Contender, Workload
from hybrid_fp4.core.checking import accuracy
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.target import ARCHITECTURES, Target
from hybrid_fp4.dispatch.compile import build_all
from hybrid_fp4.dispatch.plan import choose, resolve_backend

OURS = ("triton", "ptx", "auto")
PEERS = ("cuBLAS", "humming", "Marlin", "_scaled_mm", "torch")
FP8_OURS, FP8_CUBLAS = "allow_fp8", "FP8 cuBLAS"
"""Two more columns of the `models` suite. The second is no peer, since it runs another model."""
NF4 = "NF4"
"""bitsandbytes' column in the `lora` suite. It too runs another model, and is no peer."""

# Peers round more than once, some in bf16. This bound only shows that they were called correctly.
_PEER_ERROR = 2e-2
_FP8_PEER_ERROR = 0.1


class WrongResultError(RuntimeError):
    pass


@dataclass
class Row:
    suite: str
    shape: str
    error: float | None = 0.0
    """The largest relative error among our back ends, against the reference that each has."""
    microseconds: dict[str, float] = field(default_factory=dict)
    """By contender. A peer has the time of its fastest way."""
    kernels: dict[str, str] = field(default_factory=dict)
    """What each back end chose; with no GPU, what each architecture would."""
    floor: float | None = None
    notes: list[str] = field(default_factory=list)
    tokens: int | None = None

    @property
    def speedup(self) -> float | None:
        return self.speedup_of("auto")

    def speedup_of(self, name: str) -> float | None:
        """Over the fastest peer."""
        times = self.microseconds
        peers = [times[peer] for peer in PEERS if peer in times]
        return min(peers) / times[name] if peers and name in times else None


def geometric_mean(values: Iterable[float | None]) -> float | None:
    """None if any value is missing, since the rest would not be comparable."""
    present = []
    for value in values:
        if value is None:
            return None
        present.append(value)
    return statistics.geometric_mean(present)


def _columns(job: Job, target: Target) -> list[tuple[str, str, bool]]:
    """Our columns: each one's name, back end and `allow_fp8`."""
    columns = [(backend, backend, job.problem.allow_fp8) for backend in OURS]
    return [*columns, (FP8_OURS, "auto", True)] if _compares_fp8(job, target) else columns


def _compares_fp8(job: Job, target: Target) -> bool:
    """Hopper emulates Ada's FP8 MMA in fp16, so a stand-in's time would say nothing."""
    return bool(job.tokens) and target.stand_in is None


def build_ahead(jobs: Sequence[Job], target: Target) -> None:
    """Compiles on every core what the rows would compile one by one."""
    work = []
    for job in jobs:
        for _, backend, allow_fp8 in _columns(job, target):
            problem = job.problem._replace(allow_fp8=allow_fp8)
            with contextlib.suppress(UnsupportedError):
                work.append((choose(problem, target, backend).kernel, problem))
    # A kernel that does not compile is reported by its row.
    with contextlib.suppress(Exception):
        build_all(list(dict.fromkeys(work)), target)


def measure_on_gpu(job: Job, target: Target, device: torch.device) -> Row:
    problem = job.problem
    workload = Workload(problem, device, job.expert_rows)
    floor = measure_roofline(device, problem.a_format).floor(workload)
    row = Row(job.suite, str(problem), floor=floor, tokens=job.tokens)
    contenders: dict[tuple[str, int], Contender] = {}
    for name, backend, allow_fp8 in _columns(job, target):
        posed = problem._replace(allow_fp8=allow_fp8)
        try:
            kernel = choose(posed, target, resolve_backend(backend)).kernel
            if target.stand_in:
                contender = workload.through_runner(kernel.load(posed, target, device))
            else:
                contender = workload.through_api(backend, allow_fp8)
            error = checked_error(name, contender, workload, kernel.rounds_to_fp8)
        except UnsupportedError as refusal:
            row.notes.append(str(refusal))
            continue
        contenders[name, 0] = contender
        row.error, row.kernels[name] = max(row.error or 0, error), kernel.name

    others = [*weight_only_peers(workload)]
    if target.stand_in is None:
        others += torch_peers(workload)
    if _compares_fp8(job, target):
        others.append((FP8_CUBLAS, cublas_in_fp8))
    for way, (name, make) in enumerate(others):
        try:
            contender = make(workload)
            error = accuracy.relative_error(contender.fresh_call()(), workload.expected())
        except Exception as failure:  # A peer may refuse a shape in any way it likes.
            row.notes.append(f"{name} failed on {problem}: {failure!r:.200}")
            continue
        if error < (_FP8_PEER_ERROR if name == FP8_CUBLAS else _PEER_ERROR):
            contenders[name, way] = contender
        else:
            row.notes.append(f"{name} was off by {error:.1e} on {problem}")

    times = time_contenders(contenders, floor, with_elementwise=job.with_elementwise)
    for (name, _), taken in times.items():
        row.microseconds[name] = min(taken, row.microseconds.get(name, taken))
    return row


def measure_on_cpu(job: Job) -> Row:
    workload = Workload(job.problem, torch.device("cpu"), job.expert_rows)
    contender = workload.through_api("reference")
    row = Row(job.suite, str(job.problem), checked_error("reference", contender, workload))
    call = contender.fresh_call()
    start = time.perf_counter()
    call()
    row.microseconds["cpu"] = (time.perf_counter() - start) * 1e6
    for arch, target in ARCHITECTURES.items():
        row.kernels[arch] = choose(job.problem, target, "auto").kernel.name
    return row


def checked_error(
    name: str, contender: Contender, workload: Workload, in_fp8: bool = False
) -> float:
    """This must be the contender's first call."""
    workload.poison_outputs()
    outs, expected = contender.fresh_call()(), workload.expected(in_fp8)
    if mismatch := accuracy.first_mismatch(outs, expected):
        raise WrongResultError(f"{name} is wrong on {workload.problem}: {mismatch}")
    return accuracy.relative_error(outs, expected)
