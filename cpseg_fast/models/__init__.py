"""The models. Each value of `Config.model` names a module here, whose `MODEL_CLASS` implements it."""

from importlib import import_module
from typing import get_args, get_type_hints

from cpseg_fast.checks import check_option
from cpseg_fast.config import Config
from cpseg_fast.models.base import Detections, Model, ResizeInfo
from cpseg_fast.models.batch import Batch

__all__ = ["Batch", "Detections", "Model", "ResizeInfo", "build_model", "get_model_class"]

MODEL_NAMES = get_args(get_type_hints(Config)["model"])


def get_model_class(name: str) -> type[Model]:
    """Return the class that implements a value of `Config.model`."""
    check_option("model", name, MODEL_NAMES)
    model_class: type[Model] = import_module(f"{__name__}.{name}").MODEL_CLASS
    return model_class


def build_model(config: Config, class_count: int) -> Model:
    """Return a model of type `config.model` with random weights."""
    return get_model_class(config.model)(config, class_count)
