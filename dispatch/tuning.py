"""Tuning tables: for one GPU model, the measured time of each back end's best kernel by problem.

The package ships some. `hybrid-fp4 tune` writes the user's own, whose entries win.
"""

import functools
import json
import math
import os
import re
import warnings
from pathlib import Path

from hybrid_fp4.core.cache import cache_directory, write_atomically
from hybrid_fp4.core.problem import Problem

VERSION = 1

Entries = dict[str, dict[str, float]]
"""Problem key -> kernel name -> microseconds."""

_SHIPPED = Path(__file__).resolve().parent / "tables"
_M_IN_KEY = re.compile(r"(?<= )\d+(?=x)")

# Version 1 tables may name tiles that no longer exist. Each stands for the nearest one that does.
_REPLACED = {
    "mma_16x128_fused": "wgmma_32x128_fused",
    "mma_16x192_fused": "wgmma_32x192_fused",
    "mma_16x256_fused": "wgmma_32x256_fused",
    "wgmma_64x128_fused": "wgmma_64x128",
    "wgmma_96x256": "wgmma_96x256_permuted",
}


class Table(Entries):
    @functools.cached_property
    def by_m(self) -> dict[str, dict[int, dict[str, float]]]:
        """A key without its M -> M -> kernel name -> microseconds."""
        index: dict[str, dict[int, dict[str, float]]] = {}
        for key, times in self.items():
            if m := _M_IN_KEY.search(key):
                index.setdefault(_M_IN_KEY.sub("", key, 1), {})[int(m[0])] = times
        return index


def key_of(problem: Problem) -> str:
    """The activation and the output type barely move the choice, so they are left out."""
    return f"{problem} {problem.a_format}" + " allow_fp8" * problem.allow_fp8


def times_by_m(gpu: str, problem: Problem) -> dict[int, dict[str, float]]:
    """The entries for a dense or experts problem, whatever its M."""
    return entries_for(gpu).by_m.get(_M_IN_KEY.sub("", key_of(problem), 1), {})


def neighbours(gpu: str, problem: Problem) -> list[tuple[Problem, dict[str, float]]]:
    """The nearest entries that differ only in M, one to each side and within a factor of two."""
    if problem.form == "list":
        return []
    m, by_m = problem.shapes[0][0], times_by_m(gpu, problem)
    above = min((timed for timed in by_m if m < timed <= 2 * m), default=0)
    below = max((timed for timed in by_m if timed < m <= 2 * timed), default=0)
    nearest = sorted(filter(None, (above, below)), key=lambda timed: abs(timed - m))
    return [(problem.with_m(timed), by_m[timed]) for timed in nearest]


def user_table_path(gpu: str) -> Path:
    return cache_directory() / "tables" / _file_name(gpu)


@functools.cache
def entries_for(gpu: str) -> Table:
    entries = Table()
    for path in (_SHIPPED / _file_name(gpu), user_table_path(gpu)):
        try:
            for key, times in read_table(path).items():
                entries[key] = {_present_name(name): time for name, time in times.items()}
        except (OSError, ValueError) as error:
            warnings.warn(
                f"hybrid_fp4 ignores the tuning table {path}: {error}. "
                "Delete it, and run `hybrid-fp4 tune` to make a new one.",
                stacklevel=2,
            )
    return entries


def missing_table(gpu: str) -> str | None:
    """What to tell a user who names a card that has no table, perhaps by mistyping."""
    folders = _SHIPPED, user_table_path(gpu).parent
    if any(os.path.exists(folder / _file_name(gpu)) for folder in folders):
        return None
    known = sorted({path.stem for folder in folders for path in folder.glob("*.json")})
    return f"there is no tuning table for {gpu!r}, only for {', '.join(known)}"


def read_table(path: Path) -> Entries:
    """An absent file is an empty table."""
    try:
        table = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    version = table.get("version") if isinstance(table, dict) else None
    if version != VERSION:
        raise ValueError(f"its version is {version!r}, and this release reads {VERSION}")
    entries = table.get("entries")
    if not isinstance(entries, dict) or not all(map(_is_entry, entries.values())):
        raise ValueError("its entries must map each problem to kernel names and times")
    return entries


def read_table_to_extend(path: Path) -> Entries:
    """Refuses a damaged table before the slow work whose results would go there."""
    try:
        return read_table(path)
    except ValueError as error:
        raise ValueError(f"cannot add to {path}: {error}. Delete or move it.") from error


def update_table(path: Path, gpu: str, entries: Entries) -> None:
    """Add entries to the table at `path`, keeping its others."""
    lines = [
        f"    {json.dumps(key)}: {json.dumps(times)}"
        for key, times in (read_table(path) | entries).items()
    ]
    head = f'{{\n  "version": {VERSION},\n  "gpu": {json.dumps(gpu)},\n  "entries": {{\n'
    write_atomically(path, (head + ",\n".join(lines) + "\n  }\n}\n").encode())
    entries_for.cache_clear()


def _present_name(name: str) -> str:
    tile = re.sub(r"_k\d$", "", name)
    return _REPLACED.get(tile, tile) + name.removeprefix(tile)


def _is_entry(times: object) -> bool:
    return isinstance(times, dict) and all(
        isinstance(time, int | float) and 0 <= time < math.inf for time in times.values()
    )


def _file_name(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", gpu.lower()).strip("_") + ".json"
