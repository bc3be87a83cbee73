"""The `demo` command: training, evaluation and prediction on generated shapes."""

import tempfile
from pathlib import Path
from typing import Any

from cpseg_fast import load
from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.files import walk_files
from cpseg_fast.data.shapes import write_shapes
from cpseg_fast.engine.evaluate import METRICS_FILE, evaluate_dataset
from cpseg_fast.engine.outputs.atomic import open_atomic
from cpseg_fast.engine.outputs.directory import restore_on_failure
from cpseg_fast.engine.outputs.lock import lock_output
from cpseg_fast.engine.predict import predict_files
from cpseg_fast.engine.reporting.metrics import Metrics
from cpseg_fast.engine.reporting.results import FAILURES_FILE, RESULTS_FILE
from cpseg_fast.engine.reporting.writers import OVERLAY_SUFFIX
from cpseg_fast.engine.run import CHECKPOINT_FILE
from cpseg_fast.engine.train import train
from cpseg_fast.engine.training.recipes import get_duration_settings

DEFAULT_MINUTES = 1.25
MARKER_FILE = ".cpseg-fast-demo"  # marks a directory whose contents the next demo may replace
OUTPUT_NAMES = ("data", "run", "overlays", RESULTS_FILE, METRICS_FILE)
OVERLAY_STEMS = [f"val-{number:03}" for number in range(1, 9)]
REPLACED_NAMES = (
    "run",
    METRICS_FILE,
    *(f"{directory}/{name}" for directory in (".", "overlays") for name in (RESULTS_FILE, FAILURES_FILE)),
    *(f"overlays/{stem}{OVERLAY_SUFFIX}" for stem in OVERLAY_STEMS),
)


def run_demo(output_directory: Path, *, device: str | None = None, **settings: Any) -> Metrics:
    """Train and evaluate on generated shapes, and write overlays. `settings` are fields of `Config`."""
    if not (output_directory / MARKER_FILE).exists() and (
        existing := [name for name in OUTPUT_NAMES if (output_directory / name).exists()]
    ):
        raise ValueError(
            f"{output_directory / existing[0]} exists and is not from a demo: choose another --out"
        )
    settings = {
        "recipe": "small",
        "encoder": "",
        "minutes": DEFAULT_MINUTES,
        **settings,
        **get_duration_settings(settings),
    }
    data_directory, run_directory = output_directory / "data", output_directory / "run"
    images = data_directory / "images"
    with lock_output(output_directory / MARKER_FILE):
        with lock_output(run_directory / CHECKPOINT_FILE):  # raises if `train --resume` is using the run
            (output_directory / MARKER_FILE).touch()
            _write_data(data_directory)
        with restore_on_failure(output_directory, REPLACED_NAMES):
            train(images, data_directory / "train.json", run_directory, device=device, **settings)
            predictor = load(run_directory, device)
            overlay_inputs = [images / f"{stem}.png" for stem in OVERLAY_STEMS]
            predict_files(predictor, overlay_inputs, output_directory / "overlays", formats=["coco"])
            return evaluate_dataset(
                predictor, read_coco(images, data_directory / "val.json"), output_directory
            )


def _write_data(data_directory: Path) -> None:
    """Write the same images and annotations in every demo. A link is replaced, not written through."""
    with tempfile.TemporaryDirectory() as name:
        source_directory = Path(name)
        write_shapes(source_directory / "images", source_directory / "train.json", 200, seed=0)
        write_shapes(source_directory / "images", source_directory / "val.json", 40, seed=1)
        for path in walk_files(source_directory):
            with open_atomic(data_directory / path.relative_to(source_directory)) as file:
                file.write(path.read_bytes())
