"""The `predict` command: image files in; results, measurements, label images, outlines and overlays out."""

import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from tqdm import tqdm

from cpseg_fast.checks import check_option
from cpseg_fast.config import Config
from cpseg_fast.data.files import normalize_name
from cpseg_fast.data.formats import list_images
from cpseg_fast.data.images import count_frames
from cpseg_fast.data.label_pairs import IMAGE_AFFIX, LABEL_AFFIX
from cpseg_fast.data.messages import format_truncated_list
from cpseg_fast.engine.inference.loading import ImageFile, get_pixel_count
from cpseg_fast.engine.inference.prediction import Prediction
from cpseg_fast.engine.inference.predictor import Predictor
from cpseg_fast.engine.outputs.interrupts import raise_on_interrupt
from cpseg_fast.engine.outputs.pipeline import WritePipeline
from cpseg_fast.engine.reporting.limits import format_limit_report, make_limit_report
from cpseg_fast.engine.reporting.prediction_files import PredictionWriter, open_prediction_files
from cpseg_fast.engine.reporting.writers import LABELS_SUFFIX, OVERLAY_SUFFIX, PredictionEncoder
from cpseg_fast.engine.training.distributed import DistributedContext, init_distributed

__all__ = ["Prediction", "Predictor", "predict_files"]

FORMATS = ("coco", "labels", "csv", "geojson", "yolo")


def predict_files(
    predictor: Predictor,
    inputs: Sequence[Path],
    output_directory: Path,
    *,
    formats: Collection[str] = ("coco", "csv"),
    overlays: bool = True,
    batch_size: int | None = None,
) -> None:
    """Write `formats` and an overlay for each image in the files and directories `inputs`.

    An image that cannot be predicted is reported and skipped. ValueError is raised after the rest finish.
    Under torchrun each process predicts a shard of the images, and the main process writes all files.
    """
    for name in formats:
        check_option("formats", name, FORMATS)
    formats, config = {*formats, *(["overlay"] if overlays else [])}, predictor.model.config
    if not formats:
        raise ValueError(f"formats is empty and overlays are off: select any of {', '.join(FORMATS)}")
    predictor.seconds.clear()
    with init_distributed(predictor.device) as context, ExitStack() as stack:
        files = context.broadcast_object(context.call_on_main_process(lambda: _list_files(inputs, config)))
        start = time.perf_counter()
        writer = context.call_on_main_process(
            lambda: stack.enter_context(
                open_prediction_files(
                    output_directory, files, formats, predictor.classes, predictor.get_run_paths()
                )
            )
        )
        encoder = PredictionEncoder(
            files, formats, predictor.classes, predictor.category_ids, config.channels
        )
        _predict_shard(predictor, encoder, writer, context, batch_size)
        if not writer:
            return
        for message in format_limit_report(make_limit_report(writer.limit_counts, config)):
            print(message)

    ms_per_image = 1000 / len(files)
    stages = ", ".join(
        f"{stage} {seconds * ms_per_image:.1f}" for stage, seconds in predictor.seconds.items()
    )
    print(f"Wrote {writer.detection_count:,} detections in {len(files):,} images to {output_directory}")
    print(f"{(time.perf_counter() - start) * ms_per_image:.1f} ms an image, end to end: {stages}")


def _predict_shard(
    predictor: Predictor,
    encoder: PredictionEncoder,
    writer: PredictionWriter | None,
    context: DistributedContext,
    batch_size: int | None,
) -> None:
    """Predict this process's images. Only the main process has a `writer`, which receives all results."""
    indices = range(context.rank, len(encoder.files), context.world_size)
    write = writer.write_image if writer else None
    with (
        raise_on_interrupt(),
        closing(WritePipeline(write, predictor.get_io_thread_count(), context)) as pipeline,
        closing(predictor.stream_predictions([encoder.files[i] for i in indices], batch_size)) as results,
    ):
        for index in tqdm(indices, "Predicting", unit="image", disable=not writer):
            result = next(results)
            pixel_count = 0 if isinstance(result, Exception) else get_pixel_count(result[0])
            with predictor.measure_stage("write"):
                pipeline.submit_item(partial(encoder.encode_image, index, result), pixel_count)
            del result  # frees the image before the next is predicted
        with predictor.measure_stage("write"):
            pipeline.wait_for_all()


def _list_files(inputs: Sequence[Path], config: Config) -> list[ImageFile]:
    """Return each frame of the files in `inputs` and of the images below its directories, once."""
    paths = []
    for path in inputs:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        paths += _list_directory(path) if path.is_dir() else [path]
    if not paths:
        raise ValueError(f"no images in {', '.join(map(str, inputs)) or 'the input'}")
    frame_counts = {path: count_frames(path, config) for path in dict.fromkeys(paths)}
    return [
        ImageFile(path, frame=frame if frame_count > 1 else None)
        for path, frame_count in frame_counts.items()
        for frame in range(max(frame_count, 1))
    ]


def _list_directory(directory: Path) -> list[Path]:
    """Return the images below `directory` that are not label images, and print what is skipped."""
    listing = list_images(directory, output_suffix=OVERLAY_SUFFIX)
    label_paths = _find_label_images(listing.images)
    for note in listing.notes:
        print(note)
    if label_paths:
        names = format_truncated_list(map(str, sorted(label_paths)))
        print(f"Skipped {len(label_paths):,} label images: {names}")
    return [path for path in listing.images if path not in label_paths]


def _find_label_images(paths: Sequence[Path]) -> set[Path]:
    """Return the label images of an earlier prediction, and files such as `a_masks.tif` beside `a.tif`."""
    stems = {path: normalize_name(path.stem).removesuffix(".ome") for path in paths}
    image_keys = {(path.parent, IMAGE_AFFIX.sub("", stem)) for path, stem in stems.items()}
    return {
        path
        for path, stem in stems.items()
        if path.name.endswith(LABELS_SUFFIX)
        or (
            path.suffix.lower() in (".png", ".tif", ".tiff")
            and LABEL_AFFIX.search(stem)
            and (path.parent, LABEL_AFFIX.sub("", stem, count=1)) in image_keys
        )
    }
