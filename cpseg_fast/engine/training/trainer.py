"""The training loop."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from cpseg_fast.data.batches import Batches, PackedBatches
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.encoded_batches import EncodedBatches
from cpseg_fast.data.loader import stream_batches, stream_packed_batches
from cpseg_fast.data.packing import PackedBatch
from cpseg_fast.engine.allocator import retain_training_memory
from cpseg_fast.engine.evaluate import score_dataset
from cpseg_fast.engine.predict import Predictor
from cpseg_fast.engine.reporting.curves import write_curves
from cpseg_fast.engine.reporting.metrics import format_validation_metrics
from cpseg_fast.engine.reporting.samples import select_samples
from cpseg_fast.engine.run import Run
from cpseg_fast.engine.training.checkpoint import DivergenceError, Progress, save_checkpoint
from cpseg_fast.engine.training.distributed import DistributedContext
from cpseg_fast.engine.training.graphs import GraphedTrainingStep, GraphRecorder
from cpseg_fast.engine.training.optimizer import Optimizer, compute_learning_rate
from cpseg_fast.engine.training.single_value_norm import allow_single_value_norm
from cpseg_fast.engine.training.step import TrainingStep
from cpseg_fast.engine.training.threshold import ThresholdSelector
from cpseg_fast.engine.training.time_budget import TimeBudget
from cpseg_fast.models import Batch, Model

LOG_INTERVAL_STEPS = 20
MIN_TIMED_STEPS = 30  # a run with `minutes` that ends sooner has learned nothing
VALIDATION_INTERVAL_SECONDS = 600.0
LAST_VALIDATION_FRACTION = 0.9  # after this, only the final validation runs


@dataclass
class Trainer:
    """Trains `model` from `progress` to the end of `run`.

    `start_time` is the `time.monotonic()` value at which the run would have started if never interrupted.
    """

    run: Run
    model: Model
    optimizer: Optimizer
    progress: Progress
    dataset: Dataset
    validation: Dataset | None
    distributed: DistributedContext
    start_time: float
    worker_count: int
    cuda_graphs: bool
    callbacks: Sequence[Callable[[dict[str, float]], object]] = ()

    def __post_init__(self) -> None:
        self.is_cuda = self.optimizer.device.type == "cuda"
        self.step = self._create_step()
        self.predictor = Predictor(self.model, self.run)
        self.threshold_selector = ThresholdSelector(
            self.run, self.predictor, self.validation or self.dataset, self.distributed.is_main_process
        )
        self.budget = TimeBudget(self.run, self.progress, self.start_time, first_step_compiles=self.is_cuda)
        self.samples = select_samples(self.validation or self.dataset, self.run.config)
        self.pending_losses: list[Tensor] = []  # of the steps since the last log entry
        self.last_checkpoint_seconds = self.last_validation_seconds = self.progress.seconds
        self.progress_bar = tqdm(
            total=1,
            mininterval=0.5,
            bar_format="Training {l_bar}{bar}| {elapsed}<{remaining}{postfix}",
            disable=not self.distributed.is_main_process,
        )

    def train(self) -> None:
        """Run the remaining steps, validate, and write the run's plots and overlays."""
        config, progress = self.run.config, self.progress
        has_one_sample = config.divide_batch(self.distributed.world_size).batch_size == 1
        norm_context = allow_single_value_norm(self.model) if has_one_sample else nullcontext()
        with (
            self.progress_bar,
            norm_context,
            retain_training_memory(),
            closing(self._stream_batches()) as batches,
        ):
            self.model.train()
            while (progress_fraction := self._update_progress()) < 1:
                if progress.seconds - self.last_checkpoint_seconds >= config.checkpoint_seconds:
                    self._save_checkpoint()
                    self.threshold_selector.update_if_due()
                if (
                    progress_fraction < LAST_VALIDATION_FRACTION
                    and progress.seconds - self.last_validation_seconds >= VALIDATION_INTERVAL_SECONDS
                ):
                    self._validate()
                if self.budget.needs_estimate(progress_fraction):
                    self._estimate_finalization_time()

                learning_rate = compute_learning_rate(config, progress.step, progress_fraction)
                self.pending_losses.append(self.step.run(next(batches), learning_rate))
                progress.step += 1
                if progress.step % LOG_INTERVAL_STEPS == 0:
                    self._log_losses()
            self._save_checkpoint()
        if config.minutes and progress.step < MIN_TIMED_STEPS:
            raise ValueError(
                f"minutes={config.minutes:g} allowed only {progress.step} steps, too few to learn; "
                f"continue {self.run.directory} with --resume and a larger --minutes"
            )

        if self.validation:
            self._validate()
        else:
            self.threshold_selector.update_threshold()
        if self.distributed.is_main_process:
            print(f"predict will keep the objects that score above {self.predictor.score_threshold:g}")
            write_curves(self.run, progress.log)
            for sample in self.samples:
                sample.save_overlay(self.run, self.predictor)
            print(f"Saved {self.run.directory} after {progress.step:,} steps")

    def _create_step(self) -> TrainingStep:
        if self.distributed.world_size > 1:
            # Ranks meet new shapes at different steps, so a warm-up's extra all-reduces would deadlock.
            return TrainingStep(DistributedDataParallel(self.model), self.optimizer)
        if self.cuda_graphs and self.is_cuda:
            return GraphedTrainingStep(self.model, self.optimizer, GraphRecorder())
        return TrainingStep(self.model, self.optimizer)

    def _stream_batches(self) -> Generator[Batch | PackedBatch, None, None]:
        rank, world_size = self.distributed.rank, self.distributed.world_size
        config = self.run.config.divide_batch(world_size)
        arguments = (self.dataset, config, rank, world_size, self.worker_count)
        if self.is_cuda:
            return stream_packed_batches(PackedBatches(*arguments), self.progress.step, pin_memory=True)
        if config.encoder and self.optimizer.device.type == "cpu":  # workers would each repeat the encoding
            batches = EncodedBatches(self.dataset, config, self.model.get_encoder(), rank, world_size)
            return stream_batches(batches, self.progress.step)
        return stream_batches(Batches(*arguments), self.progress.step)

    def _update_progress(self) -> float:
        """Return the completed fraction by the main process's clock, so that all ranks stop together."""
        fraction, self.progress.seconds = self.distributed.broadcast_object(self.budget.measure_progress())
        self.progress_bar.update(min(fraction, 1) - self.progress_bar.n)
        return fraction

    def _log(self, entry: dict[str, float]) -> None:
        self.progress.log.append(entry)
        if self.distributed.is_main_process:
            for callback in self.callbacks:
                callback(dict(entry))

    def _log_losses(self) -> None:
        history = torch.stack(self.pending_losses, 1).cpu()  # [terms,steps]
        means = {name: row.mean().item() for name, row in zip(self.step.loss_names, history, strict=True)}
        step, loss = self.progress.step, sum(means.values())
        if not math.isfinite(loss):
            raise DivergenceError(step)
        self._log({"step": step, "seconds": round(self.progress.seconds, 2), "loss": loss, **means})
        self.progress_bar.set_postfix_str(f"step {step}, loss {loss:.3f}", refresh=False)
        self.pending_losses.clear()

    def _save_checkpoint(self) -> None:
        if self.pending_losses:
            self._log_losses()
        if self.distributed.is_main_process:
            save_checkpoint(self.run, self.model, self.optimizer, self.progress)
        self.last_checkpoint_seconds = self.progress.seconds

    def _validate(self) -> None:
        if not self.validation:
            return
        # Batch norm statistics differ between ranks, and those of the main process are the ones saved.
        self.distributed.broadcast_tensors(self.model.buffers())
        with self.budget.time_task("validation"):
            is_fixed = self.run.calibration.is_threshold_fixed
            metrics = score_dataset(
                self.predictor, self.validation, self.distributed, select_threshold=not is_fixed
            )
        self.model.train()
        self.last_validation_seconds = self.distributed.broadcast_object(self.budget.measure_progress())[1]
        if self.distributed.is_main_process:
            self.threshold_selector.store_threshold(metrics["score_threshold"])
            scores = {name: value for name, value in metrics.items() if isinstance(value, float)}
            self._log({"step": self.progress.step, **scores})
            self.run.write_log(self.progress.log)
            tqdm.write(f"Step {self.progress.step}: {format_validation_metrics(metrics)}")

    def _estimate_finalization_time(self) -> None:
        self.budget.estimate_finalization_time(
            self.predictor, self.samples, self.validation, self.distributed
        )
        if not self.validation:
            with self.budget.time_task("threshold"):
                self.threshold_selector.update_threshold()
        self.model.train()
