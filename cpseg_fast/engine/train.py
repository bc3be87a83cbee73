"""The `train` entry point: creates or resumes a run and passes it to the training loop."""

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cpseg_fast.config import get_setting_names
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.loader import select_worker_count
from cpseg_fast.data.readers import PathArgument
from cpseg_fast.engine.evaluate import check_classes
from cpseg_fast.engine.inference.calibration import Calibration
from cpseg_fast.engine.outputs.lock import lock_output
from cpseg_fast.engine.outputs.protection import ProtectedFiles
from cpseg_fast.engine.reporting.upper_bounds import get_model_advice
from cpseg_fast.engine.run import CHECKPOINT_FILE, WEIGHTS_FILE, Run, get_run_paths
from cpseg_fast.engine.training.arguments import DataSources, parse_settings
from cpseg_fast.engine.training.checkpoint import Progress, copy_weights, restore_checkpoint, save_checkpoint
from cpseg_fast.engine.training.distributed import init_distributed, select_device
from cpseg_fast.engine.training.optimizer import Optimizer
from cpseg_fast.engine.training.recipes import Settings, get_duration_settings, resolve_available_config
from cpseg_fast.engine.training.trainer import Trainer
from cpseg_fast.models import build_model


def train(
    images: PathArgument | None = None,
    annotations: PathArgument | None = None,
    out: PathArgument | None = None,
    *,
    dataset: Any = None,
    classes: Sequence[str] | None = None,
    callbacks: Iterable[Callable[[dict[str, float]], object]] = (),
    val_dataset: Any = None,
    val_annotations: PathArgument | None = None,
    val_images: PathArgument | None = None,
    resume: bool = False,
    init_from: PathArgument | None = None,
    device: str | torch.device | None = None,
    workers: int | None = None,
    cuda_graphs: bool = True,
    start_time: float | None = None,
    **settings: Any,
) -> Run:
    """The implementation of `cpseg_fast.train`, which documents the other arguments.

    `start_time` is the `time.monotonic()` value from which `minutes` are counted; by default, now.
    """
    start_time = time.monotonic() if start_time is None else start_time
    sources = DataSources(images, annotations, dataset, classes, val_images, val_annotations, val_dataset)
    settings = parse_settings(settings)
    if out is None:
        raise TypeError("train needs out, the run directory")
    if not isinstance(callbacks, Iterable) or not all(map(callable, callbacks := tuple(callbacks))):
        raise TypeError(f"callbacks must be a sequence of callables, not {callbacks!r}")
    directory, device = Path(out), select_device(device)
    if workers is not None and workers < 0:
        raise ValueError(f"workers must be at least 0, got {workers}")
    with init_distributed(device) as distributed, ExitStack() as stack:
        distributed.call_on_main_process(
            lambda: stack.enter_context(lock_output(directory / CHECKPOINT_FILE))
        )
        # All ranks use the main process's view of the directory, taken before anything is written.
        run_exists, has_checkpoint = distributed.broadcast_object(
            (Run.exists(directory), (directory / CHECKPOINT_FILE).exists())
        )
        if run_exists and not resume:
            raise ValueError(f"{out} already holds a run: continue it with --resume, or choose another --out")
        if not has_checkpoint and (directory / WEIGHTS_FILE).exists():
            raise ValueError(
                f"{out} has no {CHECKPOINT_FILE} to resume: start a new run from it with --init-from"
            )

        dataset = sources.read_training_set()
        validation = sources.read_validation_set(dataset)
        source = Run.open(Path(init_from)) if init_from and not has_checkpoint else None
        input_paths = [
            path
            for data in (dataset, validation)
            if data
            for path in (*data.annotation_paths, *data.paths.tolist())
        ]
        distributed.call_on_main_process(lambda: _check_run_paths(directory, input_paths))
        if run_exists:
            run = _reopen_run(directory, dataset, settings)
        else:
            run = _create_run(directory, dataset, device, source, settings)
        run.config.divide_batch(distributed.world_size)  # raises before the run is saved
        if distributed.is_main_process:
            _print_summary(run, dataset, validation, device)

        torch.manual_seed(run.config.seed)
        model = build_model(run.config, len(run.classes))
        if source:
            copy_weights(source, model, run.classes)
        elif run.config.encoder and not has_checkpoint:
            model.get_encoder().download_weights()
        elif run.config.pretrained and not has_checkpoint:
            model.pyramid.download_weights(run.config.backbone)
        model.move_to_device(device)
        optimizer = Optimizer(model, run.config, device)
        progress = restore_checkpoint(run, model, optimizer) if has_checkpoint else Progress()
        if distributed.is_main_process:
            run.save()
            save_checkpoint(run, model, optimizer, progress)
        Trainer(
            run=run,
            model=model,
            optimizer=optimizer,
            progress=progress,
            dataset=dataset,
            validation=validation,
            distributed=distributed,
            start_time=start_time - progress.seconds,
            worker_count=select_worker_count(device) if workers is None else workers,
            cuda_graphs=cuda_graphs,
            callbacks=tuple(callbacks),
        ).train()
    return run


def _check_run_paths(directory: Path, input_paths: list[str | Path]) -> None:
    protected_files = ProtectedFiles(input_paths)
    for path in get_run_paths(directory):
        protected_files.check_output(path, allow_run_files=True)


def _create_run(
    directory: Path, dataset: Dataset, device: torch.device, source: Run | None, overrides: Settings
) -> Run:
    if source:
        overrides = {name: getattr(source.config, name) for name in get_setting_names("network")} | overrides
    config = resolve_available_config(dataset, device, overrides)
    calibration = Calibration.from_dataset(dataset, config, overrides)
    return Run(
        directory, config, dataset.classes, dataset.category_ids, _compute_digest(dataset), calibration
    )


def _reopen_run(directory: Path, dataset: Dataset, overrides: Settings) -> Run:
    run = Run.open(directory)
    if (dataset.classes, _compute_digest(dataset)) != (run.classes, run.data_digest):
        raise ValueError(
            f"{directory} was trained on other annotations: start a new run from it with --init-from"
        )
    duration = get_duration_settings(overrides)
    for name, saved in asdict(run.config).items():
        if name not in duration and overrides.get(name, saved) != saved:
            raise ValueError(
                f"{directory} has {name} {saved}, which --resume cannot change to {overrides[name]}"
            )
    return replace(run, config=replace(run.config, **duration))


def _compute_digest(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for array in (dataset.sizes, dataset.starts, dataset.labels, dataset.polygons.boxes().round()):
        digest.update(np.asarray(array).astype("<i8").tobytes())
    return digest.hexdigest()


def _print_summary(run: Run, dataset: Dataset, validation: Dataset | None, device: torch.device) -> None:
    print(f"Training data: {dataset.format_summary()}")
    if validation:
        print(
            f"Validation data: {validation.format_summary()}",
            *check_classes(run.classes, validation),
            sep="\n  ",
        )
    advice = get_model_advice(dataset, run.config)
    print(f"Model: {run.config.format_summary()}, on {device}", *advice, sep="\n  ", flush=True)
