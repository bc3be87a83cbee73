import numpy as np
import pytest
import torch

import cpseg_fast
from cpseg_fast.compat import stardist as compat
from tests.cells import compute_agreement, make_cells, make_predictions

# Cell count, cell radius and image size. The goals apply to the usual case.
CASES = {
    "tiny": (1, 4, (16, 16)),
    "usual": (300, 10, (512, 512)),
    "tenfold": (3000, 10, (1620, 1620)),
    "huge": (3, 100, (512, 512)),
    "4K": (300, 10, (2160, 3840)),
}
GOALS = {"star_dist": 8, "non_maximum_suppression": 15}


@pytest.mark.parametrize(
    ("case", "name", "goal"),
    [(case, name, GOALS.get(name) if case == "usual" else None) for case in CASES for name in compat.__all__],
)
def test_drop_in(run_benchmark, pytestconfig, device, case, name, goal):
    original = pytest.importorskip("stardist")
    if device != "cpu":
        pytest.skip("requires --device cpu")
    count, radius, size = CASES[case]
    labels = make_cells(count, size, radius, pytestconfig.getoption("seed")).astype(np.uint16)
    grid = (2, 2) if case == "4K" else (1, 1)
    arguments, matches = {"star_dist": (labels, 32, grid), "edt_prob": (labels,)}.get(name), np.array_equal
    if name == "non_maximum_suppression":
        arguments = *make_predictions(compat, labels, grid=grid), grid
        min_agreement = 0.66 if count == 3 else 0.97  # Clipper's rounding can flip one suppression
        matches = lambda actual, expected: compute_agreement(actual[0], expected[0]) >= min_agreement  # noqa: E731
    elif name == "polygons_to_label":
        points, prob, dist = compat.non_maximum_suppression(
            *make_predictions(compat, labels, grid=grid), grid
        )
        arguments = dist, points, size, prob
    function, original_function = getattr(compat, name), getattr(original, name)
    run_benchmark(
        "compat.stardist",
        f"{name}, {count} of radius {radius} at {size[0]}x{size[1]}" + (", grid 2" if grid[0] > 1 else ""),
        lambda: function(*arguments),
        {"stardist": lambda: original_function(*arguments)},
        matches=matches,
        goal=goal,
        reference=False,
    )


def test_star_dist(run_benchmark, pytestconfig, device):
    """The size of a training batch."""
    images = np.stack([make_cells(75, (256, 256), seed=pytestconfig.getoption("seed") + n) for n in range(4)])
    labels, baselines = torch.from_numpy(images).to(device), {}
    if device == "cpu":
        original = pytest.importorskip("stardist")
        baselines["stardist"] = lambda: [original.star_dist(image, 32, (2, 2)) for image in images]
    run_benchmark(
        "star_dist",
        "4 x 256x256, 75 cells each, 32 rays, grid 2",
        lambda: cpseg_fast.star_dist(labels, grid=(2, 2)),
        baselines,
        matches=np.array_equal,
        min_bytes=labels.nbytes + 4 * 128 * 128 * 32 * 4,
    )
