"""The patch of torchvision's Mask R-CNN."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from cpseg_fast.integrations.patch import Patch, PatchDefinition
from cpseg_fast.structures.allocation import allocate_zeros


def patch_torchvision() -> Patch:
    """Make torchvision's Mask R-CNN paste its masks into one tensor, and write only inside each box.

    The masks remain probabilities `[N,1,H,W]`, with the same values. Under tracing, compilation or scripting,
    and for masks that require a gradient, torchvision's own function runs.

    Returns:
        A `Patch`. Call its `remove()`, or use it as a context manager.

    Raises:
        ModuleNotFoundError: If torchvision is not installed.
        RuntimeError: If its pasting functions differ from those of the tested versions, which the message
            names. Nothing is patched then.

    Example:
        >>> from torchvision.models.detection import roi_heads
        >>> masks, boxes = torch.full((1, 1, 28, 28), 0.75), torch.tensor([[10.0, 10, 30, 30]])
        >>> with cpseg_fast.integrations.patch_torchvision():
        ...     roi_heads.paste_masks_in_image(masks, boxes, (48, 64))[0, 0, 20, [5, 20]].tolist()
        [0.0, 0.75]
    """
    return Patch(DEFINITION)


def _paste_probabilities(
    original: Callable[..., Tensor],
    masks: Tensor,
    boxes: Tensor,
    img_shape: tuple[int, int],
    padding: int = 1,
) -> Tensor:
    """Replace `paste_masks_in_image`, which fills a canvas for each mask and then stacks the canvases."""
    is_recorded = torch.jit.is_tracing() or torch.compiler.is_compiling()
    # Autograd would copy the gradient of the whole output once for each in-place write.
    if is_recorded or (masks.requires_grad and torch.is_grad_enabled()):
        return original(masks, boxes, img_shape, padding)
    from torchvision.models.detection.roi_heads import expand_boxes, expand_masks

    padded_masks, scale = expand_masks(masks, padding)
    corners = expand_boxes(boxes, scale).long().tolist()  # Both corners are inside the box.
    height, width = map(int, img_shape)
    shape = len(masks), 1, height, width
    output = allocate_zeros(shape, masks.dtype) if masks.is_cpu else masks.new_zeros(shape)
    for canvas, mask, (x0, y0, x1, y1) in zip(output, padded_masks, corners, strict=True):
        left, top, right, bottom = max(x0, 0), max(y0, 0), min(x1 + 1, width), min(y1 + 1, height)
        if left < right and top < bottom:
            resized = F.interpolate(mask[None], (y1 - y0 + 1, x1 - x0 + 1), mode="bilinear")
            canvas[0, top:bottom, left:right] = resized[0, 0, top - y0 : bottom - y0, left - x0 : right - x0]
    return output


_PACKAGE = "torchvision.models.detection"
# `transform` imports the function by name, so it has its own reference.
_PASTE_FUNCTIONS = [f"{_PACKAGE}.{module}:paste_masks_in_image" for module in ("roi_heads", "transform")]

DEFINITION = PatchDefinition(
    library="torchvision",
    tested_versions="0.26.0 and 0.29.2",
    fingerprints={
        **dict.fromkeys(_PASTE_FUNCTIONS, "1bf69c0901908d93"),
        f"{_PACKAGE}.roi_heads:paste_mask_in_image": "6670a0b6620368d4",
        f"{_PACKAGE}.roi_heads:expand_boxes": "3dc18efb96038d0e",
        f"{_PACKAGE}.roi_heads:expand_masks": "210627b57cbbd2ed",
    },
    replacements=dict.fromkeys(_PASTE_FUNCTIONS, _paste_probabilities),
)
