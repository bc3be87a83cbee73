"""Runs a timm backbone on small inputs, to find the sizes that it accepts and the parameters that it uses."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

UNALIGNED_SIZE = (65, 70)  # one of the sides is odd at each stride
ALIGNED_SIZES = ((1, 2), (5, 7))  # in multiples of the largest stride
# timm's layers with TensorFlow's padding, which shifts their output depending on the parity of the input size
SAME_PADDING_LAYERS = ("Conv2dSame", "AvgPool2dSame", "MaxPool2dSame", "ScaledStdConv2dSame", "StdConv2dSame")


class InputPadding(NamedTuple):
    """The input sizes at which a backbone works, and gives feature maps that are aligned as in training."""

    multiple: int = 1
    min_side: int = 1

    def compute_padding(self, side: int) -> int:
        """Return the pixels to append to `side`, which may be symbolic."""
        padded = (side + self.multiple - 1) // self.multiple * self.multiple
        return cast(int, padded if self.min_side == 1 else torch.sym_max(padded, self.min_side)) - side


def probe_backbone(
    backbone: nn.Module,
    name: str,
    channel_count: int,
    channels: dict[int, int],
    used_strides: Sequence[int],
    align: bool,
) -> InputPadding:
    """Freeze the parameters that no level at `used_strides` depends on, which DDP would wait for.

    Args:
        backbone: A module that outputs one feature map for each entry of `channels`.
        name: The backbone's name, for messages.
        channel_count: The channels of its input.
        channels: The channel count at each stride.
        used_strides: The strides whose feature maps the model reads.
        align: Whether to pad the input of a backbone that has `SAME_PADDING_LAYERS`.

    Returns:
        The padding that the backbone's input needs.

    Raises:
        ValueError: Padding does not make the backbone work at every size.
    """
    was_training, multiple, min_side = backbone.training, 1, 1
    backbone.eval()
    try:
        features = _compute_features(backbone, (channel_count, *UNALIGNED_SIZE), channels)
    except ValueError:
        multiple = max(channels)
        try:
            for rows, columns in ALIGNED_SIZES:
                shape = (channel_count, rows * multiple, columns * multiple)
                features = _compute_features(backbone, shape, channels)
        except ValueError as error:
            raise ValueError(
                f"backbone {name} does not work at every image size: {error}. Choose another one"
            ) from error
    else:
        try:
            _compute_features(backbone, (channel_count, 1, 1), channels)
        except ValueError:  # reflection padding needs two cells
            min_side = max(channels)
    backbone.train(was_training)
    if torch.is_grad_enabled():
        used_parameters = _find_graph_leaves([features[stride] for stride in used_strides])
        for parameter in backbone.parameters():
            if parameter not in used_parameters:
                parameter.requires_grad_(False)
    has_same_padding = any(type(module).__name__ in SAME_PADDING_LAYERS for module in backbone.modules())
    return InputPadding(max(channels) if align and has_same_padding else multiple, min_side)


def _compute_features(
    backbone: nn.Module, shape: tuple[int, int, int], channels: dict[int, int]
) -> dict[int, Tensor]:
    """Return the feature maps of a blank `[C,H,W]` image. Raises ValueError if one has another shape."""
    _, height, width = shape
    try:
        features = dict(zip(channels, backbone(torch.zeros(1, *shape)), strict=True))
    except Exception as error:  # timm's models reject a size with assertions or shape errors
        raise ValueError(f"it fails on {height}x{width} pixels ({error})") from error
    for stride, feature_map in features.items():
        expected = [1, channels[stride], math.ceil(height / stride), math.ceil(width / stride)]
        if list(feature_map.shape) != expected:
            raise ValueError(
                f"for {height}x{width} pixels, its map at stride {stride} has shape "
                f"{list(feature_map.shape)}, not {expected}"
            )
    return features


def _find_graph_leaves(outputs: Sequence[Tensor]) -> set[Tensor]:
    """Return the tensors that would get a gradient from `outputs`, without running the backward pass."""
    pending = [output.grad_fn for output in outputs]
    nodes = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [next_node for next_node, _ in node.next_functions]
    return {node.variable for node in nodes if hasattr(node, "variable")}
