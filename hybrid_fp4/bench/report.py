"""The benchmark's rows as a table, as JSON and, through `charts`, as a picture."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from hybrid_fp4.bench import charts
from hybrid_fp4.bench.measure import FP8_CUBLAS, FP8_OURS, NF4, OURS, PEERS, Row, geometric_mean

_COLUMNS = (*OURS, FP8_OURS, *PEERS, FP8_CUBLAS, NF4)
_TITLES = {"triton": "Triton", "ptx": "PTX"}
_SHOWN_ARCHITECTURES = ("sm_80", "sm_90", "sm_100", "sm_120")


@dataclass
class Report:
    gpu: str | None
    activations: str
    versions: dict[str, str]
    rows: list[Row]
    stand_in_for: str | None = None
    """The architecture whose kernels this GPU ran in its place."""
    with_elementwise: bool = False

    @property
    def _hardware(self) -> str:
        return f"{self.gpu}" + f" standing in for {self.stand_in_for}" * bool(self.stand_in_for)

    def text(self, style: str) -> str:
        """`style` is one of tabulate's formats."""
        if self.gpu is None:
            caption = (
                "No GPU was found, so no GPU time was measured. These small shapes ran on the CPU "
                "reference.\nThe last columns name the kernel that each architecture would choose."
            )
            table = [_cpu_cells(row) for row in self.rows]
        else:
            versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
            caption = (
                f"{self._hardware}, {self.activations} activations (bf16 for models); {versions}.\n"
                "Microseconds per call. The speed-up is that of auto over the fastest peer."
            )
            if self.with_elementwise:
                caption += "\nEach GEMM's time includes an elementwise kernel after it."
            if self.stand_in_for:
                caption += f"\nThese are not the times of an {self.stand_in_for} card."
            table = self._gpu_cells()
        notes = [note for row in self.rows for note in row.notes]
        body = tabulate(table, "keys", style, disable_numparse=True)
        return "\n\n".join([caption, body, *notes]) + "\n"

    def json(self) -> str:
        content = dataclasses.asdict(self)
        for row, entry in zip(self.rows, content["rows"], strict=True):
            entry["speedup"] = row.speedup
        content["speedups"] = {
            suite: geometric_mean(row.speedup for row in rows)
            for suite, rows in self._suites().items()
        }
        return json.dumps(content, indent=2) + "\n"

    def plot(self, path: Path) -> None:
        only_models = all(row.tokens for row in self.rows)
        title = f"{self._hardware}, {'bf16' if only_models else self.activations} activations"
        charts.draw(self.rows, title, path)

    def _suites(self) -> dict[str, list[Row]]:
        suites: dict[str, list[Row]] = {}
        for row in self.rows:
            suites.setdefault(row.suite, []).append(row)
        return suites

    def _gpu_cells(self) -> list[dict[str, str]]:
        names = [name for name in _COLUMNS if any(name in row.microseconds for row in self.rows)]
        ratios = {"speed-up": "auto"} | ({"with allow_fp8": FP8_OURS} if FP8_OURS in names else {})

        def numbers(rows: list[Row]) -> dict[str, str]:
            times = {
                _TITLES.get(name, name): geometric_mean(row.microseconds.get(name) for row in rows)
                for name in names
            } | {"floor": geometric_mean(row.floor for row in rows)}
            cells = {name: f"{time:.1f}" if time else "-" for name, time in times.items()}
            for title, name in ratios.items():
                speedups = [row.speedup_of(name) for row in rows]
                mean = geometric_mean(speedups)
                cells[title] = f"{mean:.2f}" if mean else "-"
                if mean and len(rows) > 1:
                    cells[title] += f" ({min(filter(None, speedups)):.2f})"
            return cells

        table = []
        for suite, rows in self._suites().items():
            for row in rows:
                error = "-" if row.error is None else f"{row.error:.0e}"
                tail = {"error": error, "auto chose": row.kernels.get("auto", "-")}
                table.append({"suite": suite, "shape": row.shape} | numbers([row]) | tail)
            table.append({"suite": suite, "shape": "geometric mean (worst)"} | numbers(rows))
        return table


def _cpu_cells(row: Row) -> dict[str, str]:
    return {
        "shape": row.shape,
        "CPU ms": f"{row.microseconds['cpu'] / 1000:.1f}",
        "error": f"{row.error:.0e}",
    } | {arch: row.kernels[arch] for arch in _SHOWN_ARCHITECTURES}
