"""Batch norm on a 1x1 feature map of a single sample, for which torch raises an error in training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn


@contextmanager
def allow_single_value_norm(model: nn.Module) -> Iterator[None]:
    """Within the block, a `BatchNorm2d` with one value per channel uses its running statistics."""
    switched_layers: list[nn.Module] = []

    def select_mode(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and inputs[0].numel() == inputs[0].shape[1]:
            switched_layers.append(layer.eval())

    def restore_mode(*_: object) -> None:
        if switched_layers:
            switched_layers.pop().train()

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_pre_hook(select_mode))
                hooks.enter_context(layer.register_forward_hook(restore_mode))
        yield
