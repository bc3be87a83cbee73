"""A synthetic dataset of non-convex shapes, for the demo and the tests."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from cpseg_fast import RLE, encode_rle

# Each shape is an indicator function of complex coordinates, in units of the shape's radius.
SHAPES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "star": lambda z: abs(z) < 0.45 + 0.55 * abs((np.angle(z) * 5 / np.pi) % 2 - 1) ** 1.5,
    "cross": lambda z: (
        (np.minimum(abs(z.real), abs(z.imag)) < 0.3) & (np.maximum(abs(z.real), abs(z.imag)) < 0.95)
    ),
    "ring": lambda z: (abs(z) < 1) & (abs(z) > 0.55),
    "crescent": lambda z: (abs(z) < 1) & (abs(z - 0.5) > 0.8),
    "pair": lambda z: (abs(abs(z.real) - 0.45) < 0.28) & (abs(z.imag) < 0.68),
}


def generate_scene(
    rng: np.random.Generator,
    side: int,
    radii: tuple[float, float],
    kinds: Sequence[str],
    max_object_count: int | None = None,
) -> tuple[np.ndarray, RLE, list[int]]:
    """Return a uint8 `[side,side,3]` image, its masks and their labels. Color is independent of class."""
    coarse = torch.from_numpy(rng.uniform(0, 0.35, (1, 3, 4, 4)))
    image = F.interpolate(coarse, (side, side), mode="bicubic")[0].permute(1, 2, 0).numpy()
    y, x = np.mgrid[:side, :side] + 0.5
    circles: list[tuple[complex, float]] = []
    masks, labels = [], []
    for _ in range(max_object_count or max(4, round(2 * (side / sum(radii)) ** 2))):
        radius = rng.uniform(*radii)
        center = complex(*rng.uniform(radius, side - radius, 2))
        if any(abs(center - other_center) < radius + other_radius for other_center, other_radius in circles):
            continue
        circles.append((center, radius))
        labels.append(int(rng.integers(len(kinds))))
        rotation = np.exp(2j * np.pi * rng.random())
        # Every shape lies in the unit disk, so only the circle's bounding box is evaluated.
        box = tuple(
            slice(int(value - radius), int(value + radius) + 1) for value in (center.imag, center.real)
        )
        masks.append(np.zeros((side, side), bool))
        masks[-1][box] = SHAPES[kinds[labels[-1]]]((x[box] + 1j * y[box] - center) * rotation / radius)
        image[box][masks[-1][box]] = rng.permutation([rng.uniform(0.75, 1), *rng.uniform(0.25, 1, 2)])
    image += rng.normal(0, 0.04, image.shape)
    return (image.clip(0, 1) * 255).astype(np.uint8), encode_rle(torch.from_numpy(np.stack(masks))), labels


def write_shapes(
    images: Path,
    annotations: Path,
    count: int,
    *,
    seed: int = 0,
    side: int = 160,
    radii: tuple[float, float] = (12, 24),
    kinds: Sequence[str] = tuple(SHAPES),
    max_object_count: int | None = None,
) -> None:
    """Write `count` images to the directory `images`, and their COCO file to `annotations`."""
    images.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    image_records: list[dict] = []
    annotation_records: list[dict] = []
    for image_id in range(1, count + 1):
        image, masks, labels = generate_scene(rng, side, radii, kinds, max_object_count)
        name = f"{annotations.stem}-{image_id:03}.png"
        Image.fromarray(image).save(images / name, compress_level=1)
        image_records.append({"id": image_id, "file_name": name, "height": side, "width": side})
        for mask, area, label in zip(masks.to_coco(), masks.areas().tolist(), labels, strict=True):
            ids = {"id": len(annotation_records) + 1, "image_id": image_id, "category_id": label + 1}
            annotation_records.append({**ids, "segmentation": mask, "area": area, "iscrowd": 0})
    categories = [{"id": label + 1, "name": kind} for label, kind in enumerate(kinds)]
    annotations.write_text(
        json.dumps({"images": image_records, "annotations": annotation_records, "categories": categories})
    )
