"""The `inspect` command: the highest score that each mask representation can reach on a data set."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from cpseg_fast import RLE, rasterize_rle
from cpseg_fast.config import Config
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.display import convert_to_display
from cpseg_fast.data.images import compute_input_size
from cpseg_fast.engine.inference.prediction import CocoResult
from cpseg_fast.engine.outputs.atomic import open_atomic, write_json
from cpseg_fast.engine.outputs.directory import open_outputs
from cpseg_fast.engine.reporting.captions import prepare_plot_text
from cpseg_fast.engine.reporting.metrics import compute_mask_ap
from cpseg_fast.engine.reporting.upper_bounds import (
    DENSE_MASKS,
    FUSED_SECTORS,
    compute_paired_ious,
    fit_representations,
    get_model_advice,
)
from cpseg_fast.engine.training.distributed import select_device
from cpseg_fast.engine.training.recipes import resolve_config
from cpseg_fast.models import ResizeInfo

MAX_IMAGES = 1000  # on which the upper bounds are measured; the reader validates every image
MIN_CLASS_IMAGES = 10  # of each class are added to those
MIN_INPUT_LENGTH = 6  # pixels of a class's median object after resizing, below which the report warns
MAX_PRINTED_CLASSES = 30
WORST_FIT_COUNT = 8
MASK_OPACITY = 0.4
PANEL_SIDE = 400  # pixels of one object's panel; matplotlib is slow to downsample larger images
REPORT_FILE, WORST_FITS_FILE = "report.json", "worst.png"

type ResultsByRepresentation = dict[str, list[CocoResult]]


def inspect_dataset(dataset: Dataset, output_directory: Path, **settings: Any) -> dict[str, Any]:
    """Write `report.json` and `worst.png`. Masks are fitted at the scale that `train` would choose.

    No output may replace an image or an annotation file of `dataset`.
    """
    print(f"Data: {dataset.format_summary()}", flush=True)
    if dataset.crowd.all():
        raise ValueError("the annotations have no objects to inspect")
    config = resolve_config(dataset, select_device(None), settings)
    with open_outputs(
        output_directory, [REPORT_FILE, WORST_FITS_FILE], [*dataset.paths, *dataset.annotation_paths]
    ) as outputs:
        report, fits = _measure_upper_bounds(dataset, config)
        write_json(outputs.get_staged_path(REPORT_FILE), report)
        _draw_worst_fits(dataset, fits, config.channels, outputs.get_staged_path(WORST_FITS_FILE))
    _print_report(report)
    print(f"Wrote {REPORT_FILE} and {WORST_FITS_FILE} to {output_directory}")
    return report


def _measure_upper_bounds(dataset: Dataset, config: Config) -> tuple[dict[str, Any], ResultsByRepresentation]:
    report = {
        "images": len(dataset),
        "notes": dataset.notes,
        **_compute_statistics(dataset, config),
        "model": config.format_summary(),
    }

    images = _sample_images(dataset)
    fits: ResultsByRepresentation = defaultdict(list)
    for image in tqdm(images, "Fitting outlines", unit="image", leave=False):
        for representation, results in _fit_representations(dataset, image, config).items():
            fits[representation] += results
    report["ceilings_from_images"] = len(images)
    report["ceilings"] = {}
    for representation, results in fits.items():
        metrics = compute_mask_ap(dataset, results, images)
        report["ceilings"][representation] = {
            "mean_iou": float(np.mean([result["score"] for result in results])),
            "mask_ap": metrics.get("mask_ap_uncapped", metrics["mask_ap"]),
            "mask_ap_by_class": metrics.get("mask_ap_by_class_uncapped", metrics["mask_ap_by_class"]),
        }
    report["warnings"] = get_model_advice(dataset, config) + [
        f"The median object of class {name} has {size['input_p50']:.1f} px after resizing, too few to learn: "
        "pass a larger --scale"
        for name, size in report["size_by_class"].items()
        if size["input_p50"] < MIN_INPUT_LENGTH
    ]
    return report, fits


def _sample_images(dataset: Dataset) -> list[int]:
    """Return images that have objects, evenly spaced over the dataset and over each class."""
    image_index, labels = dataset.image_index[~dataset.crowd], dataset.labels[~dataset.crowd]
    images = set(dataset.sample_image_indices(MAX_IMAGES, among=image_index))
    for label in labels.unique():
        images.update(dataset.sample_image_indices(MIN_CLASS_IMAGES, among=image_index[labels == label]))
    return sorted(images)


def _print_report(report: dict[str, Any]) -> None:
    print(
        "Longer side of an object: {p5:.0f} px at 5%, {p50:.0f} at the median, {p95:.0f} at 95%".format(
            **report["size"]
        )
    )
    print(f"train would use: {report['model']}")
    image_count, bounds = report["ceilings_from_images"], report["ceilings"]
    print(
        f"At that scale, perfect predictions on {image_count:,} images would reach:",
        f"  {'':<16}mean IoU  mask AP",
        sep="\n",
    )
    for representation, bound in bounds.items():
        print(f"  {representation:<16}{bound['mean_iou']:8.3f} {bound['mask_ap']:8.1f}")

    fused_ap, dense_ap = (bounds[name]["mask_ap_by_class"] for name in (FUSED_SECTORS, DENSE_MASKS))
    names = sorted(report["size_by_class"], key=fused_ap.__getitem__)
    print("By class, worst first:\n   objects  median px  resized  AP fused  AP dense")
    for name in names[:MAX_PRINTED_CLASSES]:
        size = report["size_by_class"][name]
        print(
            f"  {report['objects_by_class'][name]:8,} {size['p50']:10.0f} {size['input_p50']:8.1f} "
            f"{fused_ap[name]:9.1f} {dense_ap[name]:9.1f}  {name}"
        )
    if len(names) > MAX_PRINTED_CLASSES:
        print(f"  and {len(names) - MAX_PRINTED_CLASSES:,} more in {REPORT_FILE}")
    for warning in report["warnings"]:
        print(warning)


def _compute_statistics(dataset: Dataset, config: Config) -> dict[str, Any]:
    is_object = ~dataset.crowd
    boxes, labels = dataset.polygons.boxes()[is_object], dataset.labels[is_object].numpy()
    lengths = (boxes[:, 2:] - boxes[:, :2]).amax(1).numpy()
    factors = dataset.compute_input_sizes(config).max(1) / dataset.sizes.max(1)
    input_lengths = lengths * factors[dataset.image_index[is_object].numpy()]
    counts = np.bincount(labels, minlength=len(dataset.classes))
    return {
        "objects_by_class": dict(zip(dataset.classes, counts.tolist(), strict=True)),
        "most_objects_in_an_image": int(np.diff(dataset.starts).max()),
        "size": {f"p{rank}": float(np.percentile(lengths, rank)) for rank in (0, 5, 25, 50, 75, 95, 100)},
        "size_by_class": {
            dataset.classes[label]: {
                f"{prefix}p{rank}": float(np.percentile(values[labels == label], rank))
                for prefix, values in (("", lengths), ("input_", input_lengths))
                for rank in (5, 50)
            }
            for label in np.flatnonzero(counts)
        },
    }


def _fit_representations(dataset: Dataset, image: int, config: Config) -> ResultsByRepresentation:
    """Return each representation's masks for one image's objects, scored by IoU with the ground truth."""
    objects, size = dataset.get_object_range(image), dataset.get_image_size(image)
    index = objects.start + (~dataset.crowd[objects]).nonzero()[:, 0]
    polygons, labels = dataset.polygons[index], dataset.labels[index]
    resize_info = ResizeInfo(size, compute_input_size(size, config))
    ground_truth = rasterize_rle(polygons, size)
    category_ids = [dataset.category_ids[label] for label in labels.tolist()]
    return {
        representation: [
            {"image_id": dataset.image_ids[image], "category_id": category_id, "segmentation": mask}
            | {"score": iou, "object": object_index}
            for category_id, mask, iou, object_index in zip(
                category_ids,
                masks.to_coco(),
                compute_paired_ious(masks, ground_truth),
                index.tolist(),
                strict=True,
            )
        ]
        for representation, masks in fit_representations(polygons, labels, resize_info, config).items()
    }


def _draw_worst_fits(
    dataset: Dataset, fits: ResultsByRepresentation, channels: tuple[int, ...], path: Path
) -> None:
    """Plot a column for each object that fused sectors fit worst, and a row for each representation."""
    worst = np.argsort([result["score"] for result in fits[FUSED_SECTORS]], kind="stable")[:WORST_FIT_COUNT]
    figure = Figure(figsize=(max(2 * len(worst), 7), 2.2 * len(fits)))
    figure.suptitle("The worst fits: the annotation in green, the best possible mask in red")
    # An automatic layout would draw the figure twice.
    margins = {"left": 0.01, "right": 0.99, "bottom": 0.03, "top": 0.92, "wspace": 0.08, "hspace": 0.2}
    grid = figure.subplots(
        len(fits), len(worst), squeeze=False, subplot_kw={"xticks": [], "yticks": []}, gridspec_kw=margins
    )
    for column, result_index in zip(grid.T, worst, strict=True):
        object_index = fits[FUSED_SECTORS][result_index]["object"]
        image = int(dataset.image_index[object_index])
        ground_truth = rasterize_rle(dataset.polygons[object_index], dataset.get_image_size(image))
        x0, y0, x1, y1 = ground_truth.boxes()[0].long().tolist()
        margin = 2 + max(x1 - x0, y1 - y0) // 10
        step = 1 + max(x1 - x0, y1 - y0) // PANEL_SIDE
        window = np.s_[max(0, y0 - margin) : y1 + margin : step, max(0, x0 - margin) : x1 + margin : step]
        pixels = convert_to_display(dataset.decode_image(image)[:, *window], channels)
        background = _tint_mask(pixels.permute(1, 2, 0).numpy(), ground_truth, window, (0, 255, 0))
        for axes, (representation, results) in zip(column, fits.items(), strict=True):
            result = results[result_index]
            axes.imshow(_tint_mask(background, RLE.from_coco([result["segmentation"]]), window, (255, 0, 0)))
            axes.set_xlabel(f"{representation}: {result['score']:.2f}")
        name = dataset.classes[dataset.labels[object_index]]
        title, font = prepare_plot_text(f"{name}\n{Path(dataset.paths[image]).name[-22:]}", 8)
        column[0].set_title(title, fontproperties=font, parse_math=False)
    with open_atomic(path) as file:
        figure.savefig(file, format="png")


def _tint_mask(
    pixels: np.ndarray, mask: RLE, window: tuple[slice, slice], color: tuple[int, ...]
) -> np.ndarray:
    """Return uint8 `pixels` [h,w,3], which show `window`, blended with `color` inside one `mask`."""
    opacity = MASK_OPACITY * mask.decode()[0][window].numpy()[..., None]
    return (pixels * (1 - opacity) + opacity * color).astype(np.uint8)
