"""Trains variants of the contour model for equal steps, and prints their mask AP over several seeds.

python -m benchmarks.ablations                                   # on the demo's shapes
python -m benchmarks.ablations --images DIR --annotations FILE   # every fourth image is held out
"""

import contextlib
import hashlib
import json
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import tyro

import cpseg_fast
from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.shapes import write_shapes
from cpseg_fast.engine.evaluate import evaluate_dataset
from cpseg_fast.engine.train import train
from cpseg_fast.models.encoder import FrozenEncoder

VARIANTS = {
    "rays": {"offsets": False, "semantic": False},
    "semantic": {"offsets": False},
    "offsets": {"semantic": False},
    "both": {},
}
# A model with a semantic map is evaluated with each of these overrides.
FUSIONS = {"": {}, ", unfused": {"fuse_min_cells": 1e9}}


def share_encoder_features() -> contextlib.AbstractContextManager:
    """Within the block, the frozen encoder runs once for each distinct image, whichever variant needs it."""
    encode_images, cache = FrozenEncoder.forward, {}

    def get_features(encoder: FrozenEncoder, images: torch.Tensor) -> torch.Tensor:
        keys = [hashlib.sha256(image.contiguous().numpy()).digest() for image in images]
        if not cache.keys() >= set(keys):
            cache.update(zip(keys, encode_images(encoder, images), strict=True))
        return torch.stack([cache[key] for key in keys]).contiguous(memory_format=torch.channels_last)

    return mock.patch.object(FrozenEncoder, "forward", get_features)


def split_annotations(annotations: Path, train_path: Path, validation_path: Path) -> None:
    data = json.loads(annotations.read_bytes())
    for path, is_validation in ((train_path, False), (validation_path, True)):
        images = [image for n, image in enumerate(data["images"]) if (n % 4 == 0) == is_validation]
        ids = {image["id"] for image in images}
        objects = [item for item in data["annotations"] if item["image_id"] in ids]
        path.write_text(json.dumps(data | {"images": images, "annotations": objects}))


def compare_variants(
    images: Path | None = None,
    annotations: Path | None = None,
    variants: tuple[str, ...] = tuple(VARIANTS),
    seeds: tuple[int, ...] = (0, 1, 2),
    steps: int = 600,
) -> None:
    scores_by_variant: dict[str, list[float]] = {}
    with (
        tempfile.TemporaryDirectory() as name,
        contextlib.redirect_stdout(sys.stderr),
        share_encoder_features(),
    ):
        directory = Path(name)
        train_path, validation_path = directory / "train.json", directory / "val.json"
        if images and annotations:
            split_annotations(annotations, train_path, validation_path)
        else:
            images = directory / "images"
            write_shapes(images, train_path, 200, seed=0)
            write_shapes(images, validation_path, 100, seed=1)
        validation_set = read_coco(images, validation_path)
        for seed in seeds:
            for variant in variants:
                run_directory = directory / f"{variant}-{seed}"
                run = train(
                    images,
                    train_path,
                    run_directory,
                    device="cpu",
                    seed=seed,
                    steps=steps,
                    **VARIANTS[variant],
                )
                for fusion in FUSIONS if run.config.semantic else [""]:
                    metrics = evaluate_dataset(
                        cpseg_fast.load(run_directory, "cpu", **FUSIONS[fusion]),
                        validation_set,
                        directory / "scores",
                    )
                    scores_by_variant.setdefault(variant + fusion, []).append(metrics["mask_ap"])

    print("| variant | mask AP | by seed |\n| --- | --- | --- |")
    for variant, scores in scores_by_variant.items():
        print(f"| {variant} | {statistics.mean(scores):.1f} | {', '.join(f'{ap:.1f}' for ap in scores)} |")


if __name__ == "__main__":
    tyro.cli(compare_variants)
