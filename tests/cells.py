"""Synthetic cell images for the tests and benchmarks of the StarDist API."""

import numpy as np
from hypothesis import strategies as st


def make_cells(count, size, radius=10.0, seed=0):
    """Return int32 labels [H,W] of perturbed ellipses, some of which touch each other or the border."""
    rng = np.random.default_rng(seed)
    labels = np.zeros(size, np.int32)
    for label in range(1, count + 1):
        center, mean_radius = rng.uniform(0, size), radius * rng.uniform(0.7, 1.3)
        box = tuple(
            slice(
                max(int(coordinate - 1.4 * mean_radius), 0),
                min(int(coordinate + 1.4 * mean_radius) + 1, side),
            )
            for coordinate, side in zip(center, size, strict=True)
        )
        y, x = (axis - coordinate for axis, coordinate in zip(np.ogrid[box], center, strict=True))
        angle = np.arctan2(y, x)
        perturbation = sum(rng.uniform(0, 0.4 / k) * np.sin(k * angle + rng.uniform(0, 7)) for k in (2, 3))
        window = labels[box]
        window[(np.hypot(y, x) < mean_radius * (1 + perturbation)) & (window == 0)] = label
    return labels


def make_predictions(library, labels, rays=32, grid=(1, 1), noise=0.1, seed=0):
    """Return dist [h,w,rays] and prob [h,w]: the targets of `library` with noise, to simulate a network."""
    rng = np.random.default_rng(seed)
    dist, prob = library.star_dist(labels, rays, grid), library.edt_prob(labels)[:: grid[0], :: grid[1]]
    dist *= 1 + noise * rng.standard_normal(dist.shape, np.float32)
    return dist.clip(1e-3), (prob + noise / 2 * rng.standard_normal(prob.shape, np.float32)).clip(0, 1)


def compute_agreement(points, other_points):
    """Return the number of points in both arrays, divided by the size of the larger set."""
    a, b = ({tuple(point) for point in point_array.tolist()} for point_array in (points, other_points))
    return len(a & b) / max(len(a), len(b)) if a | b else 1.0


@st.composite
def label_images(draw, max_side=40):
    """Draw int32 labels [H,W] made of square patches. A label may be disconnected and have holes."""
    height, width, patch_size = (
        draw(st.integers(1, upper_bound)) for upper_bound in (max_side, max_side, 12)
    )
    rng = np.random.default_rng(draw(st.integers(0, 1 << 30)))
    coarse = rng.integers(0, draw(st.integers(2, 6)), (height, width), np.int32)
    labels = coarse[np.arange(height)[:, None] // patch_size, np.arange(width) // patch_size]
    return np.where(rng.random(labels.shape) < draw(st.sampled_from([0, 0.02])), coarse, labels)
