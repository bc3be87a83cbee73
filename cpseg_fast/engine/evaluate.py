"""The `eval` command, and the scoring that validation shares with it."""

import sys
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from cpseg_fast.data.dataset import Dataset
from cpseg_fast.engine.inference.prediction import CocoResult
from cpseg_fast.engine.inference.predictor import Predictor
from cpseg_fast.engine.outputs.atomic import write_json
from cpseg_fast.engine.outputs.directory import OutputDirectory, open_outputs
from cpseg_fast.engine.outputs.interrupts import ignore_interrupts, raise_on_interrupt
from cpseg_fast.engine.reporting.comparison import ImageComparer, ImageComparison
from cpseg_fast.engine.reporting.limits import make_limit_report
from cpseg_fast.engine.reporting.metrics import Metrics, compute_metrics, format_metrics
from cpseg_fast.engine.reporting.results import (
    FAILURES_FILE,
    RESULTS_FILE,
    ResultsWriter,
    format_image_error,
    open_results,
)
from cpseg_fast.engine.training.distributed import DistributedContext, init_distributed

METRICS_FILE = "metrics.json"


class ImageResults(NamedTuple):
    results: list[CocoResult]  # empty in validation
    comparison: ImageComparison
    exceeded_limits: tuple[str, ...]


type ImageOutcome = ImageResults | ValueError


def evaluate_dataset(
    predictor: Predictor,
    dataset: Dataset,
    output_directory: Path,
    *,
    input_paths: Sequence[Path] = (),
    batch_size: int | None = None,
) -> Metrics:
    """Score a model on a data set, and write `results.json` and `metrics.json`.

    A test set, which has no objects, gets only `results.json`.

    If an image fails, the results of the others are written without metrics, and ValueError is raised. No
    output may replace an image, a file of the run or one of `input_paths`, such as the annotation file.
    """
    if not dataset.classes:
        dataset = replace(dataset, classes=predictor.classes, category_ids=predictor.category_ids)
    notes = check_classes(predictor.classes, dataset, allow_test_set=True)
    names = [RESULTS_FILE, FAILURES_FILE, METRICS_FILE]
    protected_paths = [*input_paths, *dataset.paths, *dataset.annotation_paths, *predictor.get_run_paths()]
    with init_distributed(predictor.device) as context, ExitStack() as stack:
        outputs = context.call_on_main_process(
            lambda: stack.enter_context(open_outputs(output_directory, names, protected_paths))
        )
        if outputs:
            print("\n  ".join([f"Data: {dataset.format_summary()}", *notes]), flush=True)
        results_by_image = _predict_and_write(predictor, dataset, context, outputs, batch_size)
        if not outputs:
            return {}
        metrics = _compute_metrics(predictor, dataset, results_by_image, predictor.score_threshold)
        if "mask_ap" in metrics:
            write_json(outputs.get_staged_path(METRICS_FILE), metrics)
    print(format_metrics(metrics))
    return metrics


def check_classes(classes: list[str], dataset: Dataset, *, allow_test_set: bool = False) -> list[str]:
    """Raise unless a model of `classes` can be scored on `dataset`. Return the notes on its metrics."""
    annotated = [dataset.classes[label] for label in dataset.labels.unique().tolist()]
    if not annotated and not allow_test_set:
        raise ValueError("the annotations have no objects to score against")
    if not set(annotated or dataset.classes) & set(classes):
        raise ValueError(
            f"classes are matched by name, but the model has {classes} "
            f"and the annotations {annotated or dataset.classes}"
        )
    unmatched = {
        "classes that the model does not know, which score 0": [
            name for name in annotated if name not in classes
        ],
        "classes that the file does not list, left out of the results": [
            name for name in classes if name not in dataset.classes
        ],
    }
    notes = [f"{description}: {', '.join(names)}" for description, names in unmatched.items() if names]
    return notes + dataset.scoring.notes


def score_dataset(
    predictor: Predictor,
    dataset: Dataset,
    context: DistributedContext,
    images: Sequence[int] | None = None,
    *,
    select_threshold: bool = False,
) -> Metrics:
    """Return the metrics of `images`, by default all, on rank 0. An unreadable image is reported and skipped.

    With `select_threshold`, F1 is taken at the best threshold instead of the predictor's.
    """
    outcomes: dict[int, ImageOutcome] = {}
    with closing(_predict_images(predictor, dataset, context, images, is_validation=True)) as stream:
        outcomes.update(stream)
    for rank_outcomes in context.gather(outcomes):
        outcomes |= rank_outcomes
    results_by_image = {image: entry for image, entry in outcomes.items() if isinstance(entry, ImageResults)}
    errors = [entry for entry in outcomes.values() if isinstance(entry, ValueError)]
    if not context.is_main_process:
        return {}
    if errors and not results_by_image and images is None:
        raise ValueError(f"every validation image failed; the first: {errors[0]}")
    for error in errors:
        tqdm.write(f"Validation skips an image: {error}", sys.stderr)
    score_threshold = None if select_threshold else predictor.score_threshold
    return _compute_metrics(predictor, dataset, results_by_image, score_threshold)


def _predict_and_write(
    predictor: Predictor,
    dataset: Dataset,
    context: DistributedContext,
    outputs: OutputDirectory | None,
    batch_size: int | None,
) -> dict[int, ImageResults]:
    """Return the results of each image, which the process that has `outputs` writes even if interrupted."""
    outcomes: dict[int, ImageOutcome] = {}
    with raise_on_interrupt(), ExitStack() as stack:
        writer = outputs and stack.enter_context(
            open_results(outputs, dataset.paths.tolist(), dataset.image_ids)
        )
        try:
            with closing(_predict_images(predictor, dataset, context, batch_size=batch_size)) as stream:
                outcomes.update(stream)
        finally:
            with ignore_interrupts():
                try:
                    for rank_outcomes in context.gather(outcomes):
                        outcomes |= rank_outcomes
                finally:  # `gather` raises if another process was killed
                    if writer:
                        _write_outcomes(writer, outcomes)
    return {image: outcome for image, outcome in outcomes.items() if isinstance(outcome, ImageResults)}


def _write_outcomes(writer: ResultsWriter, outcomes: dict[int, ImageOutcome]) -> None:
    for image, outcome in sorted(outcomes.items()):
        if isinstance(outcome, ValueError):
            writer.record_error(image, outcome)
        else:
            writer.append_results(image, outcome.results)


def _predict_images(
    predictor: Predictor,
    dataset: Dataset,
    context: DistributedContext,
    images: Sequence[int] | None = None,
    *,
    batch_size: int | None = None,
    is_validation: bool = False,
) -> Generator[tuple[int, ImageOutcome]]:
    """Yield each of this rank's images with its error, or its results with the ids of `dataset`."""
    ids_by_name = dict(zip(dataset.classes, dataset.category_ids, strict=True))
    category_ids = [ids_by_name.get(name) for name in predictor.classes]
    has_file_ids = [path.suffix.lower() for path in dataset.annotation_paths] == [".json"]
    min_f1_score = 0 if is_validation else predictor.score_threshold
    comparer = ImageComparer(dataset, predictor.classes, predictor.model.REPORTS_BOX_AP, min_f1_score)
    local_images = (images or range(len(dataset)))[context.rank :: context.world_size]
    sources = (partial(dataset.decode_image, image) for image in local_images)
    progress = tqdm(
        local_images, "Evaluating", unit="image", leave=False, disable=not context.is_main_process
    )
    with closing(
        predictor.stream_predictions(sources, batch_size, for_ap=True, fills_batches=is_validation)
    ) as stream:
        for image, result in zip(progress, stream, strict=True):
            if isinstance(result, Exception):  # of any type, and so not always picklable
                yield image, ValueError(format_image_error(dataset.paths[image], result))
                continue
            prediction = result[1]
            results = [] if is_validation else prediction.to_coco(dataset.image_ids[image], category_ids)
            if not has_file_ids:
                results = [{"file_name": str(dataset.paths[image]), **entry} for entry in results]
            comparison = comparer.compare_image(image, prediction)
            yield image, ImageResults(results, comparison, prediction.exceeded_limits)


def _compute_metrics(
    predictor: Predictor,
    dataset: Dataset,
    results_by_image: dict[int, ImageResults],
    score_threshold: float | None,
) -> Metrics:
    metrics: Metrics = {}
    if len(dataset.labels) and results_by_image:
        comparisons = {image: entry.comparison for image, entry in results_by_image.items()}
        metrics |= compute_metrics(dataset, comparisons, score_threshold)
    if image_counts := Counter(name for entry in results_by_image.values() for name in entry.exceeded_limits):
        metrics["exceeded_limits"] = make_limit_report(image_counts, predictor.model.config)
    return metrics
