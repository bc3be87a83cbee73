"""Small models, optimizers and batches for the tests of a training step."""

from dataclasses import replace
from typing import get_args, get_type_hints

import torch

from cpseg_fast.config import Config
from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.shapes import write_shapes
from cpseg_fast.engine.training.optimizer import Optimizer
from cpseg_fast.engine.training.recipes import resolve_config
from cpseg_fast.models import build_model

CPU = torch.device("cpu")
MODELS = get_args(get_type_hints(Config)["model"])
TINY_NETWORK = {
    "stage_widths": (4, 8, 8),
    "width": 8,
    "map_width": 8,
    "refiner_widths": (4, 8),
    "refiner_size": 16,
    "batch_size": 2,
    "crop": 32,
}


def create_dataset(directory):
    write_shapes(directory, directory / "train.json", 4, side=64, radii=(10, 13), kinds=["ring", "pair"])
    return read_coco(directory, directory / "train.json")


def create_config(dataset, **settings):
    """Return the small recipe without zoom, so that integer and float batches have the same pixels."""
    config = resolve_config(dataset, CPU, {"recipe": "small", "precision": "float32", **settings})
    return replace(config, zoom=1.0, scale=1.0, short_side=0, long_side=0)


def create_model_and_optimizer(config, device=CPU, *, capturable=True):
    torch.manual_seed(0)
    model = build_model(config, 2).move_to_device(device).train()
    return model, Optimizer(model, config, device, capturable=capturable)


def get_training_state(model, optimizer):
    scaler_state = {name: torch.tensor(value) for name, value in optimizer.scaler.state_dict().items()}
    return model.state_dict() | optimizer.get_state_tensors() | scaler_state
