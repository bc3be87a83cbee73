"""Runs the commands of docs/cells.md on 16-bit TIFFs with two channels."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import tifffile

from cpseg_fast.cli import main

PAGE = Path(__file__).parents[2] / "docs" / "cells.md"
BACKGROUND, CELL_INTENSITIES = 300, (2000, 41_000)


def write_well(number, cell_count, *, is_annotated):
    """Write disks on a 3x3 grid, and return their label image."""
    rng, labels = np.random.default_rng(number), np.zeros((72, 72), np.uint16)
    rows, columns = np.indices(labels.shape)
    for label, position in enumerate(rng.permutation(9)[:cell_count], 1):
        y, x = 24 * np.array(divmod(position, 3)) + rng.uniform(10, 14, 2)
        labels[np.hypot(rows - y, columns - x) < rng.uniform(6, 9)] = label
    image = rng.poisson([np.where(labels, value, BACKGROUND) for value in CELL_INTENSITIES]).astype(np.uint16)
    tifffile.imwrite(f"cells/well{number:02}.tif", image, imagej=True, metadata={"axes": "CYX"})
    if is_annotated:
        tifffile.imwrite(f"cells/well{number:02}_masks.tif", labels)
    return labels


def test_two_commands_give_counts_measurements_and_label_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cells").mkdir()
    cell_counts = [5, 7, 6, 0, 4, 8, 5, 3, 7, 6]
    label_images = [
        write_well(number, count, is_annotated=number not in (3, 4))
        for number, count in enumerate(cell_counts, 1)
    ]
    train_command, predict_command = re.findall(r"(?m)^cpseg-fast (.*)", PAGE.read_text())
    # A few small steps replace the time budget, so that the result does not depend on the machine's load.
    assert main(re.sub(r"--minutes \S+", "--steps 150 --batch-size 2 --crop 64", train_command).split()) == 0
    assert main(predict_command.split()) == 0

    counts, objects = (
        list(csv.DictReader(Path("results", name).read_text().splitlines()))
        for name in ("counts.csv", "objects.csv")
    )
    assert [int(row["count"]) for row in counts] == cell_counts
    actual, expected = tifffile.imread("results/well03.labels.tif"), label_images[2]
    assert np.logical_and(actual, expected).sum() > 0.85 * np.logical_or(actual, expected).sum()
    rows = [row for row in objects if row["file_name"] == "cells/well03.tif"]
    assert [int(row["area"]) for row in rows] == np.bincount(actual.ravel())[1:].tolist()
    for channel, intensity in enumerate(CELL_INTENSITIES):
        means = [float(row[f"mean_intensity_{channel}"]) for row in rows]
        assert means == pytest.approx([intensity] * len(rows), rel=0.15)
    assert Path("results/well03.overlay.png").is_file()
