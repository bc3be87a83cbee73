"""Offline use of Ultralytics, with random weights. The benchmarks use this module too."""

import os
import tempfile
import warnings
from functools import cache
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import torch


@cache
def _make_config_directory():
    return tempfile.TemporaryDirectory(prefix="ultralytics-")  # removed when the process exits


def import_ultralytics():
    """Import Ultralytics offline, or skip the test, and undo the import's changes to other libraries.

    The import replaces `PIL.Image.open` and `torch.save`, and sets print options and `OMP_NUM_THREADS`.
    """
    os.environ.update(
        YOLO_OFFLINE="true",
        YOLO_AUTOINSTALL="false",
        YOLO_VERBOSE="false",
        YOLO_CONFIG_DIR=_make_config_directory().name,
        ULTRALYTICS_API_KEY="",
    )
    image_module = pytest.importorskip("PIL.Image")
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(image_module, "open", image_module.open),
        mock.patch.object(torch, "save", torch.save),
        np.printoptions(),
        warnings.catch_warnings(),
    ):
        ultralytics = pytest.importorskip("ultralytics")
        for name in ("utils.ops", "utils.loss", "utils.patches", "cfg"):
            import_module(f"ultralytics.{name}")
    torch.set_printoptions(profile="default")
    return ultralytics


def make_network(name, *, overlap_mask=True, class_count=80):
    """Return the network `name`, such as "yolo11n-seg", in training mode."""
    ultralytics = import_ultralytics()
    network = import_module("ultralytics.nn.tasks").SegmentationModel(
        f"{name}.yaml", nc=class_count, verbose=False
    )
    network.args = ultralytics.cfg.get_cfg(overrides={"overlap_mask": overlap_mask})
    return network


def make_label_images(masks, image_index, batch_size):
    """Return [batch_size,h,w], in which the n-th mask of each image has label n + 1."""
    label_images = masks.new_zeros(batch_size, *masks.shape[1:], dtype=torch.int32)
    for image, label_image in enumerate(label_images):
        for label, mask in enumerate(masks[image_index == image], 1):
            label_image[mask] = label
    return label_images


def make_batch(images, masks, boxes, image_index, *, overlap_mask=True):
    """Return a training batch for bool `masks` [N,h,w] and pixel `boxes` [N,4], sorted by `image_index`."""
    corners = boxes.view(-1, 2, 2) / boxes.new_tensor(images.shape[:1:-1])
    label_images = make_label_images(masks, image_index, len(images))
    return {
        "img": images,
        "batch_idx": image_index.float(),
        "cls": boxes.new_zeros(len(boxes), 1),
        "bboxes": torch.cat([corners.mean(1), corners[:, 1] - corners[:, 0]], 1),
        "masks": label_images if overlap_mask else masks.byte(),
        "sem_masks": torch.zeros_like(label_images),
    }


def compute_losses_and_grads(network, batch):
    """Run a forward and a backward pass, and return the loss terms followed by the parameters' gradients."""
    network.zero_grad()
    losses, _ = network(batch)
    losses.sum().backward()
    return [
        losses.detach(),
        *(parameter.grad for parameter in network.parameters() if parameter.grad is not None),
    ]


def make_predictor(name, images):
    """Return a `YOLO` of one class whose outputs vary over `images` [B,3,H,W].

    With the initial normalization statistics, the activations vanish and every mask is uniform.
    """
    model = import_ultralytics().YOLO(f"{name}.yaml")
    model.model = make_network(name, class_count=1)
    model.model.args, model.model.task = {"task": "segment"}, "segment"
    torch.optim.swa_utils.update_bn([images], model.model)
    return model
