"""The plot of a run's losses and validation scores."""

import math

from matplotlib.figure import Figure

from cpseg_fast.engine.outputs.atomic import open_atomic
from cpseg_fast.engine.run import CURVES_FILE, Run


def write_curves(run: Run, log: list[dict[str, float]]) -> None:
    loss_entries = [entry for entry in log if "loss" in entry]
    validation_entries = [entry for entry in log if "mask_ap" in entry]
    if not loss_entries:  # a finished run was resumed without its log
        return
    panels = [
        (
            "training loss",
            loss_entries,
            [name for name in loss_entries[-1] if name not in ("step", "seconds")],
        )
    ]
    if validation_entries:
        uncapped = ["mask_ap_uncapped"] if "mask_ap_uncapped" in validation_entries[-1] else []
        panels.append(("validation", validation_entries, ["mask_ap", "mask_ap50", "mask_ap75", *uncapped]))

    figure = Figure(figsize=(6 * len(panels), 4), layout="tight")
    for axes, (title, entries, names) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        for name in names:
            steps, values = (
                [entry["step"] for entry in entries],
                [entry.get(name, math.nan) for entry in entries],
            )
            axes.plot(steps, values, label=name, linewidth=1, marker="o" if len(entries) < 30 else "")
        axes.set(title=title, xlabel="step", ylim=(0, None))
        axes.legend(loc="best" if entries is validation_entries else "upper right")
    with open_atomic(run.directory / CURVES_FILE) as file:
        figure.savefig(file, format="png")
