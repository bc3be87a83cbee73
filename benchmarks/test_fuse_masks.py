import pytest
import torch

from benchmarks.baselines import (
    have_similar_masks,
    make_library_baselines,
    upsample_and_encode,
    upsample_and_threshold,
)
from benchmarks.nonzero_encoder import make_nonzero_baselines
from benchmarks.workloads import IMAGE_SIZE
from cpseg_fast import fuse_masks, fuse_masks_rle, rasterize


def make_inputs(workloads, count, region_size=8):
    labels = torch.randint(80, (count,), device=workloads.device)
    return workloads.make_contours(count), labels, workloads.make_semantic_logits(80, (192, 320), region_size)


def fuse_dense(contours, labels, semantic):
    """Upsample each class that occurs once, and intersect it with the rasterized contours."""
    classes, index = labels.unique(return_inverse=True)
    regions = upsample_and_threshold(semantic[classes], IMAGE_SIZE)
    return rasterize(contours, IMAGE_SIZE).logical_and_(regions[index])


@pytest.mark.parametrize(
    ("count", "region_size", "goal"), [(1, 8, None), (100, 8, 100), (100, 1, None), (1000, 8, None)]
)
def test_fuse_masks_rle(run_benchmark, workloads, device, count, region_size, goal):
    contours, labels, semantic = make_inputs(workloads, count, region_size)
    coordinate_lists = contours.flatten(1).tolist()

    def run_baseline(library):
        classes, index = labels.unique(return_inverse=True)
        regions = upsample_and_encode(library, semantic[classes], IMAGE_SIZE)
        outlines = library.frPyObjects(coordinate_lists, *IMAGE_SIZE)
        return [
            library.merge([outline, regions[i]], True)
            for outline, i in zip(outlines, index.tolist(), strict=True)
        ]

    def run_candidate():
        return fuse_masks_rle(contours, labels, semantic, IMAGE_SIZE).to_coco()

    workload = f"{count:,} contours, 80 classes at stride 4" + (", white noise" if region_size == 1 else "")
    baselines = make_library_baselines(run_baseline, "PyTorch + ")
    baselines |= make_nonzero_baselines(
        lambda: fuse_dense(contours, labels, semantic), device, "rasterize + "
    )
    run_benchmark(
        "fuse_masks_rle",
        workload,
        run_candidate,
        baselines,
        matches=have_similar_masks,
        goal=goal,
        reference=count <= 100 and region_size > 1,
    )


@pytest.mark.parametrize("count", [1, 100])
def test_fuse_masks(run_benchmark, workloads, count):
    contours, labels, semantic = make_inputs(workloads, count)

    run_benchmark(
        "fuse_masks",
        f"{count} contours, 80 classes at stride 4",
        lambda: fuse_masks(contours, labels, semantic, IMAGE_SIZE),
        {"rasterize + PyTorch": lambda: fuse_dense(contours, labels, semantic)},
        matches=lambda actual, expected: (actual != expected).count_nonzero() <= count,
        min_bytes=count * 768 * 1280,
        compile=count == 100,
    )
