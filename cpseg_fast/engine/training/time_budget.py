"""Measures the progress of a run. With `minutes`, it reserves time for the work after the last step."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.images import compute_input_size
from cpseg_fast.engine.evaluate import score_dataset
from cpseg_fast.engine.predict import Predictor
from cpseg_fast.engine.reporting.samples import Sample
from cpseg_fast.engine.run import Run
from cpseg_fast.engine.training.checkpoint import Progress
from cpseg_fast.engine.training.distributed import DistributedContext

SHUTDOWN_SECONDS = 2.5  # the last checkpoint, the plot and interpreter exit
SAFETY_FACTOR = 1.5  # on measured durations, because a better model can produce more detections
ESTIMATE_FRACTION = 0.15  # late enough for the model to detect objects, and before the earliest possible end


class TimeBudget:
    """`start_time` is the `time.monotonic()` value from which `config.minutes` are counted.

    With `first_step_compiles`, the duration of the first step is not used to predict that of later ones.
    """

    def __init__(
        self, run: Run, progress: Progress, start_time: float, *, first_step_compiles: bool = False
    ) -> None:
        self.run, self.config, self.progress, self.start_time = run, run.config, progress, start_time
        self.first_timed_step, self.timing_start = progress.step + first_step_compiles, time.monotonic()
        self.task_seconds: dict[str, float] = {}  # the expected duration of each finalization task

    def measure_progress(self) -> tuple[float, float]:
        """Return the completed fraction of the run, and the elapsed seconds."""
        now = time.monotonic()
        elapsed = now - self.start_time
        if self.config.steps:
            return self.progress.step / self.config.steps, elapsed
        timed_step_count = self.progress.step - self.first_timed_step
        if timed_step_count <= 0:
            self.timing_start = now
        if not self.progress.step:
            return 0.0, elapsed
        step_seconds = (now - self.timing_start) / max(1, timed_step_count)
        budget = 60 * self.config.minutes
        reserved = SHUTDOWN_SECONDS + SAFETY_FACTOR * sum(self.task_seconds.values())
        return (elapsed + step_seconds) / max(budget - reserved, budget / 4), elapsed

    def needs_estimate(self, progress_fraction: float) -> bool:
        """Return whether `estimate_finalization_time` is due."""
        is_pending = bool(self.config.minutes) and "samples" not in self.task_seconds
        return is_pending and progress_fraction >= ESTIMATE_FRACTION

    def estimate_finalization_time(
        self,
        predictor: Predictor,
        samples: list[Sample],
        validation: Dataset | None,
        distributed: DistributedContext,
    ) -> None:
        """Time one overlay and 1/16 of the validation images, at most 16 for each process."""
        samples[0].predict_region(predictor)  # the first call also compiles kernels
        areas = [sample.height * sample.width for sample in samples]
        with self.time_task("samples", fraction=areas[0] / sum(areas)):
            if distributed.is_main_process:
                samples[0].save_overlay(self.run, predictor)
        if validation:
            indices = validation.sample_image_indices(
                min(math.ceil(len(validation) / 16), 16 * distributed.world_size)
            )
            areas = [math.prod(compute_input_size(size, self.config)) for size in validation.sizes.tolist()]
            with self.time_task("validation", fraction=sum(areas[i] for i in indices) / sum(areas)):
                score_dataset(predictor, validation, distributed, indices)

    @contextmanager
    def time_task(self, name: str, fraction: float = 1) -> Iterator[None]:
        """Record the duration of task `name` from a block that performs `fraction` of it."""
        start_time = time.monotonic()
        yield
        self.task_seconds[name] = (time.monotonic() - start_time) / fraction
