import numpy as np
import pytest

from benchmarks.baselines import MASK_LIBRARIES, have_equal_strings, make_library_baselines, to_column_major
from benchmarks.nonzero_encoder import make_nonzero_baselines
from benchmarks.workloads import IMAGE_SIZE
from cpseg_fast import encode_rle, rasterize, rasterize_rle


@pytest.mark.parametrize(("count", "goal"), [(1, None), (100, 10), (1000, None)])
def test_encode_rle(run_benchmark, workloads, device, count, goal):
    masks = rasterize(workloads.make_contours(count), IMAGE_SIZE).clone()  # commits the lazily zeroed pages
    baselines = make_library_baselines(lambda library: library.encode(to_column_major(masks)), "transpose + ")
    baselines |= make_nonzero_baselines(lambda: masks, device)
    if hotcoco := MASK_LIBRARIES.get("hotcoco"):  # accepts any memory layout
        baselines["hotcoco"] = lambda: hotcoco.encode(masks.cpu().numpy().transpose(1, 2, 0))
    run_benchmark(
        "encode_rle",
        f"{count:,} row-major masks, 768x1280",
        lambda: encode_rle(masks).to_coco(),
        baselines,
        matches=have_equal_strings,
        goal=goal,
        min_bytes=masks.nbytes,
        reference=count <= 100,
    )


@pytest.mark.parametrize("count", [1, 100])
def test_decode(run_benchmark, workloads, device, count):
    masks = rasterize_rle(workloads.make_contours(count), IMAGE_SIZE)
    dicts = masks.to_coco()
    run_benchmark(
        "RLE.decode",
        f"{count} masks, 768x1280",
        masks.decode,
        make_library_baselines(lambda library: library.decode(dicts)),
        matches=lambda actual, expected: np.array_equal(to_column_major(actual), expected),
        min_bytes=count * 768 * 1280,
        reference=False,
    )
