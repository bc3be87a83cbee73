import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op, register_backward
from cpseg_fast.checks import (
    FLOAT_DTYPES,
    MAX_COORDINATE,
    NUMERIC_DTYPES,
    check_instances,
    check_no_grad,
    check_planes,
    check_precision,
    check_tensor,
    validate_float,
    validate_size,
)
from cpseg_fast.ops.common.buffers import allocate_canvas, allocate_sum


def semantic_loss(
    logits: Tensor,
    targets: Tensor,
    boxes: Tensor | None = None,
    labels: Tensor | None = None,
    image_index: Tensor | None = None,
    *,
    stride: float = 4,
) -> tuple[Tensor, Tensor]:
    """Compute the binary cross-entropy of each class's map, restricted to that class's boxes.

    Args:
        logits: Floating-point tensor `[B,C,h,w]`. Contiguous and channels-last tensors are not copied.
        targets: Int8 tensor `[B,C,h,w]`, as `semantic_targets` returns it. Negative cells are ignored.
        boxes: Optional tensor `[M,4]` of `(x0, y0, x1, y1)` in pixels. None includes the whole maps.
        labels: Integer tensor `[M]` with each box's class. Required with `boxes`.
        image_index: Integer tensor `[M]` with each box's image. Required with `boxes`.
        stride: Cell size in pixels.

    Returns:
        A tuple of two float32 scalars: the summed loss and the number of cells included in it.

    Raises:
        TypeError: If an argument has an unsupported type or dtype, or if only some of `boxes`, `labels` and
            `image_index` are given.
        ValueError: If a shape, device or `stride` is invalid, if an index on the CPU is out of range, or if
            `boxes` requires a gradient.

    Example:
        >>> logits, targets = torch.zeros(1, 3, 16, 16), torch.zeros(1, 3, 16, 16, dtype=torch.int8)
        >>> boxes, labels, image_index = torch.tensor([[8, 8, 40, 40]]), torch.tensor([2]), torch.tensor([0])
        >>> loss, cell_count = cpseg_fast.semantic_loss(logits, targets, boxes, labels, image_index)
        >>> loss / cell_count.clamp(min=1), cell_count
        (tensor(0.6931), tensor(64.))
    """
    check_tensor("logits", logits, ("B", "C", "h", "w"), FLOAT_DTYPES)
    validate_size("logits' height and width", logits.shape[2:])
    check_tensor("targets", targets, logits.shape, (torch.int8,), logits)
    stride = validate_float("stride", stride, 1 / MAX_COORDINATE, MAX_COORDINATE)
    if boxes is not None or labels is not None or image_index is not None:
        check_tensor("boxes", boxes, ("M", 4), NUMERIC_DTYPES, logits)
        assert boxes is not None
        check_no_grad("boxes", boxes)
        check_instances(boxes.shape[0], labels, image_index, None, logits)
    backend = select_backend(logits)
    if backend == "reference":
        if labels is not None and image_index is not None:
            check_planes(labels, image_index, logits.shape[0], logits.shape[1])
        return reference.semantic_loss(logits, targets, boxes, labels, image_index, stride=stride)
    check_precision(logits=logits)
    boxes = None if boxes is None else boxes.float() / stride
    loss, cell_count, _ = _semantic_loss(logits, targets, boxes, labels, image_index, backend)
    return loss, cell_count


_INPUTS = "Tensor logits, Tensor targets, Tensor? boxes, Tensor? labels, Tensor? image_index, str backend"


def _flatten_like(maps: Tensor, like: Tensor) -> Tensor:
    """Flatten `maps` in the memory order of `like`, which is contiguous or channels-last."""
    return (maps if like.is_contiguous() else maps.permute(0, 2, 3, 1)).contiguous().view(-1)


def _allocate_outputs(logits: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate the loss, the cell count, and the cropped targets (-1 outside boxes) in the logits' layout."""
    is_channels_last = logits.is_contiguous(memory_format=torch.channels_last)
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    return (
        allocate_sum(logits),
        allocate_sum(logits),
        torch.empty_like(logits, dtype=torch.int8, memory_format=layout),
    )


@define_op(f"semantic_loss({_INPUTS}) -> (Tensor, Tensor, Tensor)", fake=_allocate_outputs)
def _semantic_loss(
    logits: Tensor,
    targets: Tensor,
    boxes: Tensor | None,
    labels: Tensor | None,
    image_index: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    loss, cell_count, cropped = _allocate_outputs(logits)
    if boxes is None or labels is None or image_index is None:
        cropped.copy_(targets)
    else:
        check_planes(labels, image_index, logits.shape[0], logits.shape[1])
        labels, image_index = labels.long().contiguous(), image_index.long().contiguous()
        get_kernels(backend).crop_targets(targets, boxes.contiguous(), labels, image_index, cropped.fill_(-1))
    get_kernels(backend).semantic_loss(
        _flatten_like(logits, cropped), _flatten_like(cropped, cropped), loss, cell_count
    )
    return loss, cell_count, cropped


@define_op(
    f"semantic_loss_backward(Tensor grad, Tensor cells, Tensor cropped, {_INPUTS}) -> Tensor",
    fake=lambda grad, cell_count, cropped, logits, *_: torch.empty_like(cropped, dtype=logits.dtype),
)
def _semantic_loss_backward(
    grad: Tensor,
    cell_count: Tensor,
    cropped: Tensor,
    logits: Tensor,
    targets: Tensor,
    boxes: Tensor | None,
    labels: Tensor | None,
    image_index: Tensor | None,
    backend: str,
) -> Tensor:
    grad_logits = allocate_canvas(logits, [logits.numel()], logits.dtype, backend)
    get_kernels(backend).semantic_loss_backward(
        grad, _flatten_like(logits, cropped), _flatten_like(cropped, cropped), grad_logits
    )
    return grad_logits.as_strided(cropped.shape, cropped.stride())


register_backward(_semantic_loss, _semantic_loss_backward)
