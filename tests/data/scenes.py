"""One small set of images and objects, written in each annotation format."""

import json

import numpy as np
import pycocotools.mask
from PIL import Image

HEIGHT, WIDTH = 48, 64


def make_scene(seed):
    """Return uint8 pixels, int32 labels and the corners (x0, y0, x1, y1) of six separate rectangles."""
    rng = np.random.default_rng(seed)
    labels, boxes = np.zeros((HEIGHT, WIDTH), np.int32), []
    for index in range(6):
        x, y = (np.array([index % 3 * 21, index // 3 * 24]) + rng.integers(1, 6, 2)).tolist()
        width, height = rng.integers(9, 15, 2).tolist()
        labels[y : y + height, x : x + width] = index + 1
        boxes.append((x, y, x + width, y + height))
    return (rng.integers(5, 25, labels.shape) + 150 * (labels > 0)).astype(np.uint8), labels, boxes


def get_outline(box):
    x0, y0, x1, y1 = box
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def write_yolo_image(image_path, label_path, seed):
    pixels, _, boxes = make_scene(seed)
    save_image(image_path, pixels)
    rows = np.array([get_outline(box) for box in boxes]) / np.tile([WIDTH, HEIGHT], 4)
    label_path.parent.mkdir(parents=True, exist_ok=True)
    label_path.write_text("".join(f"0 {' '.join(f'{value:.6f}' for value in row)}\n" for row in rows))


def write_all_formats(directory, seeds_by_split):
    """Write `data.yaml`, and for each split `images/`, `labels/`, `masks/` and `coco.json`."""
    for split, seeds in seeds_by_split.items():
        root, images, annotations = directory / split, [], []
        for image_id, seed in enumerate(seeds, 1):
            _, labels, boxes = make_scene(seed)
            write_yolo_image(root / f"images/{seed}.png", root / f"labels/{seed}.txt", seed)
            save_image(root / f"masks/{seed}_masks.png", labels.astype(np.uint16))
            images.append({"id": image_id, "file_name": f"{seed}.png", "height": HEIGHT, "width": WIDTH})
            annotations += [
                {"image_id": image_id, "category_id": 1, "segmentation": [get_outline(box)]} for box in boxes
            ]
        document = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "cell"}]}
        (root / "coco.json").write_text(json.dumps(document))
    splits = "".join(f"{split}: {split}/images\n" for split in seeds_by_split)
    (directory / "data.yaml").write_text(f"{splits}names: [cell]\n")


def encode_labels(labels):
    """Return pycocotools' RLE string of each nonzero value of `labels`, sorted."""
    masks = [np.asfortranarray(labels == value, np.uint8) for value in np.unique(labels[labels != 0])]
    return sorted(pycocotools.mask.encode(mask)["counts"].decode() for mask in masks)


def list_masks(dataset):
    """Return the sorted RLE strings of each image of `dataset`."""
    return [
        sorted(mask["counts"] for mask in dataset.rasterize_masks(image).to_coco())
        for image in range(len(dataset))
    ]


def list_expected_masks(seeds):
    return [encode_labels(make_scene(seed)[1]) for seed in seeds]
