"""Saved benchmark results, and the tables and docs that are generated from them."""

import re

import pytest

from benchmarks import report, tables


def make_row(op, goal=None, ms=2.0):
    timings = {"ms": ms, "baselines_ms": {"slow": 90.0, "fast": 30.0}, "reference_ms": None}
    description = {"case": f"{op}-{goal}", "seed": 1, "op": op, "workload": "usual", "goal": goal}
    return description | timings | {"bandwidth_bound_ms": None, "peak_mb": 0.0}


@pytest.fixture
def root(tmp_path, monkeypatch):
    for directory in ("docs/images", "benchmarks"):
        (tmp_path / directory).mkdir(parents=True)
    for page in ("README.md", "docs/benchmarks.md"):
        (tmp_path / page).write_text((report.ROOT / page).read_text())
    monkeypatch.setattr(report, "ROOT", tmp_path)
    return tmp_path


def test_summary_ends_with_core_ops_then_end_to_end_then_other_ops():
    rows = [make_row(op, 20) for op in ("mask_iou", "scoring", "fuse_masks_rle", "polar_targets")]
    summary = tables.format_summary([*rows, make_row("rasterize")])
    ops = re.findall(r"(?m)^  (\w+) +15x", summary)
    assert ops == ["rasterize", "polar_targets", "fuse_masks_rle", "scoring", "mask_iou"]
    assert summary.count("20x, missed") == 4


def test_merge_replaces_only_same_case(root):
    for row in (make_row("rasterize", 1), make_row("rasterize"), make_row("rasterize", 1, ms=3.0)):
        report.merge_row("cpu", row)
    assert [(row["goal"], row["ms"]) for row in report.read_saved_rows("cpu")] == [(1, 3.0), (None, 2.0)]


def test_docs_follow_saved_results(root):
    def read_pages():
        return [(root / page).read_text() for page in ("README.md", "docs/benchmarks.md")]

    report.write_docs()
    pages_without_results = read_pages()
    path = report.save_results(
        report.make_results("cpu", 1, [make_row("rasterize", 1), make_row("mask_nms")])
    )
    (chart,) = (root / "docs/images").iterdir()
    assert all(f"images/{chart.name})" in page for page in read_pages())
    assert re.search(r"(?s)### Core ops.*`rasterize`.*### Other cases.*`mask_nms`", read_pages()[1])

    path.unlink()
    report.write_docs()
    assert read_pages() == pages_without_results
    assert not chart.exists()
