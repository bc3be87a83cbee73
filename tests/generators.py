"""Generated inputs that several test files share."""

import math

import numpy as np
import torch
from hypothesis import strategies as st


def make_rectangle(x0, y0, x1, y1):
    return [x0, y0, x0, y1, x1, y1, x1, y0]


def make_stars(count, size, points=12, seed=0):
    """Return [count,points,2] float32 non-convex contours, some of which extend past the canvas."""
    generator = torch.Generator().manual_seed(seed)
    centers = torch.rand(count, 1, 2, generator=generator) * torch.tensor(size[::-1])
    radii = (0.2 + torch.rand(count, points, 1, generator=generator)) * min(size) / 3
    radii *= 0.1 + torch.rand(count, 1, 1, generator=generator)
    angles = torch.arange(points) * (2 * math.pi / points)
    return centers + radii * torch.stack([angles.sin(), angles.cos()], 1)


def make_framed_stars(count, points, device="cpu"):
    """Return contours, and for each one a box that clips part of it."""
    contours = make_stars(count, (60, 80), points)
    boxes = torch.cat([contours.amin(1) + 0.3, contours.amax(1) + 4], 1)
    return contours.to(device), boxes.to(device)


def make_degenerate_segmentations(count, size, seed=0):
    """Return self-intersecting, multi-part, thin and clipped polygons, on grids that cause rounding ties."""
    rng = np.random.default_rng(seed)

    def make_part():
        points = rng.uniform(-0.3, 1.3, (rng.integers(3, 10), 2)) * size[::-1]
        kind = rng.integers(5)
        if kind == 0:  # a few pixels wide
            points = points[0] + points / max(size) * 3
        elif kind == 1:  # a sliver
            points[:, rng.integers(2)] *= 0.03
        elif kind == 2:  # a repeated vertex, and a diagonal edge
            points[1], points[2] = points[0], points[0] + rng.integers(-9, 9)
        grid = rng.choice([1, 2, 5, 10, 100, 1e9])
        return (np.round(points * grid) / grid).ravel().tolist()

    return [[make_part() for _ in range(rng.choice([1, 1, 2, 4]))] for _ in range(count)]


def make_blobs(count, size, seed=0):
    """Return [count,H,W] bool masks of smooth regions with holes and islands."""
    coarse = torch.randn(count, 1, 6, 6, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.interpolate(coarse, size, mode="bicubic")[:, 0] > 0.3


sizes = st.tuples(st.integers(1, 40), st.integers(1, 40))
_coordinate = st.integers(-100, 500).map(lambda tenths: tenths / 10) | st.floats(-20, 60)
_part = st.lists(st.tuples(_coordinate, _coordinate), min_size=3, max_size=8).map(lambda p: list(sum(p, ())))
segmentations = st.lists(st.lists(_part, min_size=1, max_size=3), min_size=1, max_size=3)


@st.composite
def mask_batches(draw, size=None):
    """A strategy for [N,H,W] bool masks, with foreground fractions from 0 to 1."""
    shape = (draw(st.integers(1, 4)), *(size or draw(sizes)))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1 << 30)))
    return torch.rand(shape, generator=generator) < draw(st.sampled_from([0, 0.03, 0.5, 0.97, 1]))


def decode_counts(rles):
    """Convert the bytes counts of pycocotools' RLE dicts to str."""
    return [{"size": list(rle["size"]), "counts": rle["counts"].decode()} for rle in rles]


def encode_with_coco(coco, masks):
    """Encode [N,H,W] masks with pycocotools."""
    return coco.encode(np.asfortranarray(masks.permute(1, 2, 0).numpy().astype(np.uint8)))


def make_strided(tensor):
    """Return a copy of `tensor` with its stride order reversed and its strides doubled."""
    order = list(reversed(range(tensor.dim())))
    return torch.stack([tensor.permute(order)] * 2, -1)[..., 0].permute(order)
