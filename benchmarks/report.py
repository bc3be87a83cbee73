"""Stores results as JSON and generates the docs' tables and charts. Run it as a module to regenerate them."""

import json
import platform
import re
from pathlib import Path
from typing import Any

import torch

from benchmarks import tables
from benchmarks.tables import Row

type Results = dict[str, Any]

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = "benchmarks/results"
CHART_PREFIX = "speedup-"
CHART_COLORS = {tables.CORE_GROUP: "#2a6fbb", tables.END_TO_END_GROUP: "#d9822b"}
START_MARKER = "<!-- Start of the text that benchmarks/report.py generates. -->"
END_MARKER = "<!-- End of the generated text. -->"


def get_hardware_name(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name()
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = re.sub(r"\((R|TM)\)", "", match[1]) if match else platform.machine()
    return (
        f"{processor}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability().lower()}"
    )


def make_results(device: str, seed: int, rows: list[Row]) -> Results:
    return {"hardware": get_hardware_name(device), "torch": torch.__version__, "seed": seed, "rows": rows}


def format_table(results: Results, *, summarize: bool = False) -> str:
    """Return a title and the tables of `results`: for a terminal if `summarize`, or else in Markdown."""
    title = f"{results['hardware']}; torch {results['torch']}; seed {results['seed']}."
    rows = results["rows"]
    return "\n\n".join(
        [title, *([tables.format_summary(rows)] if summarize else tables.format_sections(rows))]
    )


def get_results_path(hardware: str) -> Path:
    return ROOT / RESULTS_DIRECTORY / f"{re.sub(r'[^a-z0-9]+', '-', hardware.lower())}.json"


def read_saved_rows(device: str) -> list[Row]:
    path = get_results_path(get_hardware_name(device))
    return json.loads(path.read_text())["rows"] if path.exists() else []


def write_results(results: Results) -> Path:
    """Replace the file of `results["hardware"]` atomically, and return its path."""
    path = get_results_path(results["hardware"])
    path.parent.mkdir(exist_ok=True)
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(results, indent=1) + "\n")
    return temporary_path.replace(path)


def merge_row(device: str, row: Row) -> None:
    """Add `row` to the saved results of this hardware, or replace the saved row of the same case."""
    rows_by_case = {(entry["case"], entry.get("backend")): entry for entry in (*read_saved_rows(device), row)}
    write_results(make_results(device, row["seed"], list(rows_by_case.values())))


def save_results(results: Results) -> Path:
    path = write_results(results)
    write_docs()
    return path


def write_chart(groups: dict[str, list[Row]], hardware: str, path: Path) -> None:
    """Plot one bar per row. Bars start at 1x, so a slowdown points left."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 0.42 * sum(map(len, groups.values()))), layout="constrained")
    axes = figure.subplots()
    for name, rows in groups.items():
        cases = [f"{row['op']}\n{row['workload']}" for row in rows]
        speedups = list(map(tables.compute_speedup, rows))
        widths = [speedup - 1 for speedup in speedups]
        axes.barh(cases, widths, left=1, color=CHART_COLORS[name], log=True, label=name)
        for case, speedup, row in zip(cases, speedups, rows, strict=True):
            label = f" {tables.format_number(speedup)}x {tables.get_fastest_baseline(row)[0]}"
            axes.text(max(speedup, 1), case, label, size=8, va="center")
    speedups = [tables.compute_speedup(row) for rows in groups.values() for row in rows]
    axes.set_xlim(0.8 * min(1, *speedups), 10 * max(1, *speedups))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(loc="lower right", frameon=False, fontsize=8)
    figure.suptitle(f"Speedup over the fastest baseline ({hardware})")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.tick_params(labelsize=7.5)
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def replace_generated_text(page: Path, sections: list[str]) -> None:
    before, _, rest = page.read_text().partition(START_MARKER)
    _, after = rest.split(END_MARKER)
    page.write_text("\n\n".join([before + START_MARKER, *sections, END_MARKER + after]))


def write_docs() -> None:
    """Regenerate the charts, the benchmarks page and the README's chart from all saved results."""
    image_directory = ROOT / "docs/images"
    for path in image_directory.glob(f"{CHART_PREFIX}*.png"):
        path.unlink()
    sections, readme_charts = [], []
    for path in sorted((ROOT / RESULTS_DIRECTORY).glob("*.json")):
        results = json.loads(path.read_text())
        sections += [f"## {results['hardware']}", f"With torch {results['torch']}."]
        measured_rows = [row for row in results["rows"] if tables.compute_speedup(row)]
        groups = {
            name: rows for name, rows in tables.group_rows(measured_rows).items() if name in CHART_COLORS
        }
        if groups:
            chart_name = f"{CHART_PREFIX}{path.stem}.png"
            write_chart(groups, results["hardware"], image_directory / chart_name)
            sections.append(f"![Speedup over the fastest baseline](images/{chart_name})")
            readme_charts.append(f"![Speedup over the fastest baseline](docs/images/{chart_name})")
        sections += tables.format_sections(results["rows"])
    replace_generated_text(ROOT / "docs/benchmarks.md", sections)
    replace_generated_text(ROOT / "README.md", readme_charts[:1])


if __name__ == "__main__":
    write_docs()
