"""Formats benchmark rows as tables, with the headline rows apart from the other cases."""

from typing import Any

type Row = dict[str, Any]
type Record = dict[str, str]

CORE_OPS = ("polar_targets", "polar_iou_loss", "rasterize_rle", "rasterize", "fuse_masks_rle")
CORE_GROUP, END_TO_END_GROUP, OTHER_OPS_GROUP = "Core ops", "End to end", "Other ops"
HEADLINE_GROUPS = (CORE_GROUP, END_TO_END_GROUP, OTHER_OPS_GROUP)
DETAIL_GROUP = "Other cases"
SUMMARY_COLUMNS = ("op", "speedup", "goal", "ms", "fastest baseline", "workload")


def get_fastest_baseline(row: Row) -> tuple[str, float | None]:
    """Return the name and milliseconds of the fastest baseline, or of the reference if there is none."""
    baselines_ms = row["baselines_ms"] or {"reference": row["reference_ms"]}
    return min(baselines_ms.items(), key=lambda item: item[1] or 0)


def compute_speedup(row: Row) -> float | None:
    baseline_ms = get_fastest_baseline(row)[1]
    return baseline_ms and baseline_ms / row["ms"]


def format_number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_ratio(baseline_ms: float | None, ms: float) -> str:
    return f"{format_number(baseline_ms / ms)}x" if baseline_ms and ms else ""


def get_group(row: Row) -> str:
    """A row with a goal is a headline row. It is end to end unless it times an op or a drop-in."""
    if not row["goal"]:
        return DETAIL_GROUP
    if row["op"] in CORE_OPS:
        return CORE_GROUP
    name = row["op"].partition(".")[0]
    import cpseg_fast  # `make gpu-check` imports this module before it builds the package

    is_op = name in (*cpseg_fast.__all__, "compat") and name not in ("train", "load")
    return OTHER_OPS_GROUP if is_op else END_TO_END_GROUP


def group_rows(rows: list[Row]) -> dict[str, list[Row]]:
    """Return the nonempty groups, headline groups first. The rows of one op keep their order."""
    groups: dict[str, list[Row]] = {name: [] for name in (*HEADLINE_GROUPS, DETAIL_GROUP)}
    for row in sorted(rows, key=lambda row: row["op"].lower()):
        groups[get_group(row)].append(row)
    groups[CORE_GROUP].sort(key=lambda row: CORE_OPS.index(row["op"]))
    return {name: members for name, members in groups.items() if members}


def format_markdown(records: list[Record]) -> str:
    """Return an aligned Markdown table without the columns that are empty in every record."""
    columns = [name for name in records[0] if any(record[name] for record in records)]
    lines = [columns, ["---"] * len(columns), *([record[name] for name in columns] for record in records)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def format_sections(rows: list[Row]) -> list[str]:
    """Return the Markdown headings and tables of `rows`, with all columns."""
    if rows and "device_ms" in rows[0]:
        return [format_markdown(make_gpu_records(rows))]
    return [
        f"### {name}\n\n{format_markdown(list(map(make_cpu_record, members)))}"
        for name, members in group_rows(rows).items()
    ]


def format_terminal_table(groups: dict[str, list[Row]]) -> str:
    """Return one table of `SUMMARY_COLUMNS`, with a heading for each group. The last column is unpadded."""
    header = dict(zip(SUMMARY_COLUMNS, SUMMARY_COLUMNS, strict=True))
    records = {
        name: [make_cpu_record(row) | {"op": row["op"]} for row in members]
        for name, members in groups.items()
    }
    widths = {
        column: max(len(record[column]) for members in ([header], *records.values()) for record in members)
        for column in SUMMARY_COLUMNS
    }

    def format_line(record: Record) -> str:
        cells = (
            f"{record[column]:{'>' if column in ('speedup', 'ms') else '<'}{width}}"
            for column, width in widths.items()
        )
        return "  ".join(["", *cells]).rstrip()

    lines = [format_line(header)]
    for name, members in records.items():
        lines += [name, *map(format_line, members)]
    return "\n".join(lines)


def format_summary(rows: list[Row]) -> str:
    """Return the tables that end a run. The headline table is last, so that it stays on the screen."""
    headline_groups = group_rows(rows)
    detail_rows = headline_groups.pop(DETAIL_GROUP, None)
    parts = [format_terminal_table({DETAIL_GROUP: detail_rows})] if detail_rows else []
    parts += [format_terminal_table(headline_groups)] if headline_groups else []
    return "\n\n".join(parts)


def make_gpu_records(rows: list[Row]) -> list[Record]:
    """Return one record per case and backend. All backends of a case share its `torch.compile` times."""
    compiled_rows = {(row["op"], row["workload"]): row for row in rows if row["compiled_ms"]}
    unique_rows = {(row["op"], row["workload"], row["backend"]): row for row in rows}
    cases = list(dict.fromkeys(key[:2] for key in unique_rows))
    keys = sorted(unique_rows, key=lambda key: (key[0], cases.index(key[:2]), key[2]))
    return [make_gpu_record(unique_rows[key], compiled_rows.get(key[:2], {})) for key in keys]


def make_gpu_record(row: Row, compiled_row: Row) -> Record:
    ms, device_ms, bound_ms = row["ms"], row["device_ms"], row["bandwidth_bound_ms"]
    baseline, baseline_ms = get_fastest_baseline(row)
    return {
        "op": f"`{row['op']}`",
        "workload": row["workload"],
        "backend": row["backend"],
        "wall ms": format_number(ms),
        "device ms": format_number(device_ms),
        "launches": format_number(row["launches"]),
        "eager, wall": format_ratio(row["eager_ms"], ms),
        "eager, device": format_ratio(row["eager_device_ms"], device_ms),
        "compiled, wall": format_ratio(compiled_row.get("compiled_ms"), ms),
        "compiled, device": format_ratio(compiled_row.get("compiled_device_ms"), device_ms),
        "fastest baseline, wall": f"{format_ratio(baseline_ms, ms)} {baseline}" if baseline_ms else "",
        "of bandwidth": f"{bound_ms / device_ms:.0%}" if bound_ms and device_ms else "",
        "peak MB": f"{row['peak_mb']:.1f}",
        "note": row.get("note", ""),
    }


def make_cpu_record(row: Row) -> Record:
    baseline, baseline_ms = get_fastest_baseline(row)
    goal = row["goal"]
    return {
        "op": f"`{row['op']}`",
        "workload": row["workload"],
        "ms": format_number(row["ms"]),
        "fastest baseline": baseline,
        "baseline ms": format_number(baseline_ms),
        "speedup": format_ratio(baseline_ms, row["ms"]),
        "goal": f"{goal}x{'' if (compute_speedup(row) or 0) >= goal else ', missed'}" if goal else "",
        "reference ms": format_number(row["reference_ms"]),
        "bandwidth bound ms": format_number(row["bandwidth_bound_ms"]),
        "peak MB": f"{row['peak_mb']:.1f}",
        "note": row.get("note", ""),
    }
