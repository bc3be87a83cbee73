"""Benchmark inputs, generated from a seed or sampled from a COCO annotation file."""

import json
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

IMAGE_SIZE = (768, 1280)


class Workloads:
    def __init__(self, seed: int, annotations: Path | None, device: str) -> None:
        self.rng = np.random.default_rng(seed)
        self.annotations, self.device = annotations, device
        torch.manual_seed(seed)

    def make_segmentations(self, count: int, size: tuple[int, int] = IMAGE_SIZE) -> list[list[list[float]]]:
        """Return COCO polygon segmentations. Generated sizes and vertex counts approximate COCO's."""
        if self.annotations:
            return self._sample_segmentations(count, size)
        radii = np.exp(self.rng.normal(math.log(55), 1.0, count)).clip(4, 400) * size[0] / IMAGE_SIZE[0]
        vertex_counts = np.exp(self.rng.normal(math.log(17), 0.7, count)).clip(4, 300).astype(int)
        return [
            [self._make_outline(r, k, size).round(2).ravel().tolist()]
            for r, k in zip(radii, vertex_counts, strict=True)
        ]

    def make_contours(self, count: int, size: tuple[int, int] = IMAGE_SIZE, points: int = 36) -> torch.Tensor:
        """Return [count,points,2] float32 contours like the output of a polar model."""
        radii = self.rng.uniform(20, 150, count) * size[0] / IMAGE_SIZE[0]
        outlines = np.stack([self._make_outline(radius, points, size) for radius in radii])
        return torch.from_numpy(outlines).float().to(self.device)

    def make_semantic_logits(self, classes: int, size: tuple[int, int], region_size: int = 8) -> torch.Tensor:
        """Return [classes,h,w] logits, half of them positive, in regions about `region_size` cells wide."""
        coarse = torch.randn(1, classes, max(size[0] // region_size, 1), max(size[1] // region_size, 1))
        return F.interpolate(coarse, size, mode="bilinear")[0].to(self.device)

    def make_instance_logits(self, count: int, size: tuple[int, int]) -> torch.Tensor:
        """Return [count,h,w] logits with one noisy disk on each map."""
        x, y, radius = torch.rand(3, count, 1, 1) * torch.tensor([size[1], size[0], size[0] / 6]).view(
            3, 1, 1, 1
        )
        distance = torch.hypot(torch.arange(size[1]) - x, torch.arange(size[0])[:, None] - y)
        return (8 - 8 * distance / (radius + size[0] / 40)).to(self.device) + self.make_semantic_logits(
            count, size, region_size=4
        )

    def _make_outline(self, radius: float, points: int, size: tuple[int, int]) -> np.ndarray:
        angles = np.arange(points) * (2 * math.pi / points)
        harmonics = sum(
            self.rng.uniform(0, 0.2) * np.sin(k * angles + self.rng.uniform(0, 7)) for k in (2, 3, 5)
        )
        radii = radius * (1 + harmonics + self.rng.normal(0, 0.04, points))
        center = self.rng.uniform(0.1, 0.9, 2) * size[::-1]
        return center + radii[:, None] * np.stack([np.sin(angles), np.cos(angles)], 1)

    def _sample_segmentations(self, count: int, size: tuple[int, int]) -> list[list[list[float]]]:
        data = json.loads(self.annotations.read_bytes())
        scales = {i["id"]: min(size[0] / i["height"], size[1] / i["width"]) for i in data["images"]}
        annotations = [
            a for a in data["annotations"] if a["segmentation"] and isinstance(a["segmentation"], list)
        ]
        sampled = [annotations[n] for n in self.rng.integers(len(annotations), size=count)]
        return [[[scales[a["image_id"]] * v for v in part] for part in a["segmentation"]] for a in sampled]
