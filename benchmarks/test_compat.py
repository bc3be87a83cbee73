import numpy as np
import pytest

from benchmarks.baselines import MASK_LIBRARIES, to_column_major
from benchmarks.workloads import IMAGE_SIZE
from cpseg_fast import rasterize
from cpseg_fast.compat import pycocotools as compat

CALLS = [
    "frPyObjects",
    "frPyObjects of boxes",
    "encode",
    "decode",
    "merge",
    "area",
    "toBbox",
    "iou",
    "iou of boxes",
]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("count", "size"), [(1, (48, 64)), (100, IMAGE_SIZE)])
def test_pycocotools(run_benchmark, workloads, device, call, count, size):
    if device != "cpu" or "pycocotools" not in MASK_LIBRARIES:
        pytest.skip("requires pycocotools and --device cpu")
    contours = workloads.make_contours(count, size)
    polygons = contours.flatten(1).tolist()
    rles = compat.frPyObjects(polygons, *size)
    boxes = compat.toBbox(rles)
    name = call.split()[0]
    arguments = {
        "frPyObjects": lambda: (polygons, *size),
        "frPyObjects of boxes": lambda: (boxes, *size),
        "encode": lambda: (to_column_major(rasterize(contours, size)),),
        "iou": lambda: (rles, rles, [0] * count),
        "iou of boxes": lambda: (boxes, boxes, [0] * count),
    }.get(call, lambda: (rles,))()
    function, original = getattr(compat, name), getattr(MASK_LIBRARIES["pycocotools"], name)
    run_benchmark(
        "compat.pycocotools",
        f"{call}, {count} at {size[0]}x{size[1]}",
        lambda: function(*arguments),
        {"pycocotools": lambda: original(*arguments)},
        matches=np.array_equal,
        reference=False,
    )
