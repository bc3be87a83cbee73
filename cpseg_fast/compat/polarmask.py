"""Drop-in replacements for the loss and the decoder of PolarMask (Xie et al., CVPR 2020)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cpseg_fast.ops.polar_iou_loss import polar_iou_loss


class MaskIOULoss(nn.Module):
    """PolarMask's Polar IoU loss module. It has no parameters or state.

    Example:
        >>> from cpseg_fast.compat.polarmask import MaskIOULoss
        >>> loss = MaskIOULoss()(torch.ones(2, 36), torch.full((2, 36), 2.0), None)
        >>> round(loss.item(), 4)
        0.6931
    """

    def forward(
        self, pred: Tensor, target: Tensor, weight: Tensor | None, avg_factor: float | Tensor | None = None
    ) -> Tensor:
        """Compute the weighted sum of the rows' Polar IoU losses, divided by `avg_factor`.

        Args:
            pred: Predicted ray lengths of shape `[M, rays]`.
            target: Target ray lengths of shape `[M, rays]`.
            weight: Row weights of shape `[M]`, or None for a weight of 1.
            avg_factor: Divisor, as a number or a scalar tensor. Defaults to `M`.

        Returns:
            The scalar loss, differentiable with respect to `pred`.

        Raises:
            TypeError: If an argument has an unsupported type or dtype.
            ValueError: If the shapes or devices of the arguments do not match.

        Example:
            >>> from cpseg_fast.compat.polarmask import MaskIOULoss
            >>> pred, target = torch.ones(2, 36), torch.full((2, 36), 2.0)
            >>> round(MaskIOULoss()(pred, target, torch.ones(2), avg_factor=4.0).item(), 4)
            0.3466
        """
        return polar_iou_loss(pred, target, weight, avg_factor=avg_factor)


def distance2mask(
    points: Tensor, distances: Tensor, angles: Tensor, max_shape: Sequence[int] | None = None
) -> Tensor:
    """Convert ray lengths to contour vertices.

    Args:
        points: Ray origins of shape `[N, 2]`, as (x, y).
        distances: Ray lengths of shape `[N, rays]`.
        angles: Ray angles of shape `[rays]`, in radians. Angle 0 points along +y, and pi / 2 along +x.
        max_shape: Optional image shape `(H, W, ...)`. Clamps x to `[0, W - 1]` and y to `[0, H - 1]`.

    Returns:
        Contours of shape `[N, 2, rays]`, with x before y.

    Raises:
        RuntimeError: If the shapes of the arguments do not broadcast.

    Example:
        >>> from cpseg_fast.compat.polarmask import distance2mask
        >>> distance2mask(torch.tensor([[5.0, 5.0]]), torch.tensor([[3.0]]), torch.zeros(1)).tolist()
        [[[5.0], [8.0]]]
    """
    contours = torch.addcmul(
        points[:, :, None], distances[:, None], torch.stack([angles.sin(), angles.cos()])
    )
    if max_shape is not None:
        contours[:, 0].clamp_(0, max_shape[1] - 1)
        contours[:, 1].clamp_(0, max_shape[0] - 1)
    return contours
