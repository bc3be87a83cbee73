"""Random dense outputs and batches, with which a model's losses run without its network."""

from dataclasses import replace

import torch

from cpseg_fast import Polygons, locations
from cpseg_fast.config import Config
from cpseg_fast.models import Batch, build_model
from cpseg_fast.models.dense import DenseOutputs
from tests.generators import make_stars

IMAGE_SIZE = (45, 67)
BATCH_SIZE = 2
OUTPUT_NAMES = ("classes", "quality", "features", "map")
LOSS_PARAMETER_OWNERS = ("level_scales", "distance_layer", "offset_layer", "box_layer", "controller")
SMALL_NETWORK = {"backbone": "small", "pretrained": False, "stage_widths": (4, 4, 4, 4), "tower_depth": 1}
MODEL_SETTINGS = {
    "contour": {},
    "polarmask": {"model": "polarmask", "offsets": False, "semantic": False},
    "condinst": {"model": "condinst"},
}


def make_loss_model(settings, class_count=3, device="cpu"):
    """Return a model whose output layers are scaled so that predictions fall on both sides of the targets."""
    config = Config(**{"strides": (4, 8), "width": 8, "map_width": 4} | settings | SMALL_NETWORK)
    model = build_model(config, class_count)
    with torch.no_grad():
        for name, parameter in get_loss_parameters(model).items():
            if name == "level_scales":
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(std=(3 if name.startswith("offset") else 0.5) / config.width**0.5)
    return model.to(device)


def get_loss_parameters(model):
    return {name: value for name, value in model.named_parameters() if name.startswith(LOSS_PARAMETER_OWNERS)}


def make_loss_batch(instance_count, class_count=3, crowd_fraction=0.0, seed=0, size=IMAGE_SIZE):
    return Batch(
        torch.zeros(BATCH_SIZE, 3, *size),
        Polygons.from_contours(make_stars(instance_count, size, seed=seed)),
        torch.randint(class_count, (instance_count,)),
        torch.randint(BATCH_SIZE, (instance_count,)),
        torch.rand(instance_count) < crowd_fraction,
    )


def make_dense_outputs(model, dtype=torch.float32, size=IMAGE_SIZE):
    config, class_count = model.config, model.class_layer.out_features
    level_points = [locations(size, (stride,)) for stride in config.strides]
    points = torch.cat(level_points)
    map_size = [-(-extent // config.map_stride) for extent in size]
    map_channels = config.mask_channels if config.model == "condinst" else class_count
    return DenseOutputs(
        classes=torch.randn(BATCH_SIZE, len(points), class_count).to(dtype),
        quality=torch.randn(BATCH_SIZE, len(points)).to(dtype),
        features=torch.randn(BATCH_SIZE, len(points), config.width * len(model.shape_towers)).to(dtype),
        map=torch.randn(BATCH_SIZE, map_channels, *map_size).to(dtype) if model.map_branch else None,
        points=points,
        levels=torch.cat([torch.full((len(grid),), level) for level, grid in enumerate(level_points)]),
    )


def make_leaves(outputs, device):
    """Return a copy of `outputs` on `device`, in which the network's outputs are leaves that require grad."""
    tensors = {
        name: value.to(device, copy=True) for name, value in vars(outputs).items() if value is not None
    }
    return replace(
        outputs, **{name: value.requires_grad_(name in OUTPUT_NAMES) for name, value in tensors.items()}
    )


def run_loss_step(model, outputs, batch, device):
    """Return the loss terms and all gradients by name, on the CPU. Each term is weighted differently."""
    model, outputs = model.to(device), make_leaves(outputs, device)
    terms = model.loss(outputs, batch.to(torch.device(device)))
    leaves = {name: getattr(outputs, name) for name in OUTPUT_NAMES if getattr(outputs, name) is not None}
    leaves |= get_loss_parameters(model)
    loss = sum(weight * term for weight, term in enumerate(terms.values(), 2))
    gradients = zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True)
    results = terms | {f"grad {name}": gradient for name, gradient in gradients}
    return {name: value.detach().cpu() for name, value in results.items()}
