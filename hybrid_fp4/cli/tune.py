"""`hybrid-fp4 tune`."""

import argparse
import statistics
from pathlib import Path

from tqdm import tqdm

from hybrid_fp4.bench import fitting, tuner
from hybrid_fp4.cli import machine, shapes
from hybrid_fp4.dispatch import registry, tuning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes.add_arguments(parser, [*shapes.SUITES])
    parser.add_argument("--candidates", type=int, default=12, help="kernels to time per back end")
    parser.add_argument("--out", type=Path, metavar="FILE", help="instead of this user's table")
    parser.add_argument("--backend", choices=registry.GPU_BACKENDS, help="time only this one")
    parser.add_argument("--times", type=Path, metavar="FILE", help="append every kernel's time")
    machine.add_stand_in_argument(parser)


def run(options: argparse.Namespace) -> None:
    """Time the candidate kernels on this GPU, and save the fastest for the dispatcher."""
    if options.candidates < 1:
        raise ValueError(f"--candidates must be at least 1, got {options.candidates}")
    if options.stand_in_for and (options.out or options.allow_fp8 or not options.times):
        raise ValueError(
            "--as saves no table and has no FP8: give --times, not --out or --allow-fp8"
        )
    jobs = {job.problem: job for own in shapes.jobs(options, has_gpu=True).values() for job in own}
    path = None
    if options.stand_in_for:
        device, target = machine.require_stand_in(options.stand_in_for)
    else:
        device, target = machine.require_gpu("tune")
        path = options.out or tuning.user_table_path(target.name)
        machine.require_writable_folder(path.parent)
        tuning.read_table_to_extend(path)
    if options.times:
        machine.require_writable_file(options.times)
    ratios = []
    backends = [options.backend] if options.backend else registry.GPU_BACKENDS
    shortlists = {
        problem: tuner.shortlist(problem, target, options.candidates, backends) for problem in jobs
    }
    if not (shortlists := tuner.keep_usable(shortlists, target, device, path)):
        raise ValueError("no kernel can be timed for these shapes; `hybrid-fp4 check` says why")
    for problem, kernels in tqdm(shortlists.items(), leave=False, disable=None):
        times = tuner.time_kernels(jobs[problem], kernels, target, device)
        if options.times:
            fitting.append_samples(options.times, jobs[problem], target, times)
        entry = tuner.table_entry(times)
        if path:
            tuning.update_table(path, target.name, {tuning.key_of(problem): entry})
        # A shortlist starts with the kernel that would run untuned.
        ratios.append(times[kernels[0]] / min(times.values()))
        fastest = ", ".join(f"{name} {us} us" for name, us in entry.items())
        tqdm.write(f"{problem}: {fastest}; untuned x{ratios[-1]:.2f}")
    mean = statistics.geometric_mean(ratios)
    print(f"Untuned, these take {mean:.3f} times as long, and at worst {max(ratios):.2f} times.")
    print(f"Saved to {path or options.times}")
