"""DEXTR (Maninis et al., 2018): an object's mask from a crop around its four extreme points."""

from dataclasses import replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import roi_align

from cpseg_fast import RLE, Polygons, logits_to_rle, rasterize, rasterize_rle
from cpseg_fast.config import Config
from cpseg_fast.models.backbone import Residual
from cpseg_fast.models.base import ResizeInfo
from cpseg_fast.models.batch import Batch, exclude_from_batch_norm
from cpseg_fast.models.layers import make_conv_block, upsample_nearest

# A crop is the points' bounding box, expanded on each side by a fraction of its size plus a constant.
MARGIN_FRACTION, MARGIN_PIXELS = 0.125, 2.0
SIGMA = 1 / 24  # of the Gaussian at each point, as a fraction of the crop
# The most that training moves a point perpendicular and parallel to its side, as fractions of the box.
NORMAL_JITTER, TANGENTIAL_JITTER = 0.05, 0.15
TRACING_FACTOR = 4  # a mask's outline is traced at this multiple of the crop's resolution
CHUNK_PIXELS = 1 << 18  # the most crop pixels in one forward pass at inference


class Refiner(nn.Module):
    """A U-Net from an image's channels and a heatmap of the points to one class-agnostic mask."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, widths = config, config.refiner_widths
        self.down = nn.ModuleList(
            nn.Sequential(
                make_conv_block(narrow, wide, "batch", stride=2),
                Residual(make_conv_block(wide, wide, "batch")),
            )
            for narrow, wide in pairwise((config.channel_count + 1, *widths))
        )
        self.lateral = nn.ModuleList(nn.Conv2d(wide, narrow, 1) for narrow, wide in pairwise(widths))
        self.up = nn.ModuleList(make_conv_block(width, width, "batch") for width in widths[:-1])
        self.output = nn.Conv2d(widths[0], 4, 1)
        # [4,2] as (x, y), for the top, left, bottom and right points.
        max_jitter = [[TANGENTIAL_JITTER, NORMAL_JITTER], [NORMAL_JITTER, TANGENTIAL_JITTER]] * 2
        self.max_jitter: Tensor
        self.register_buffer("max_jitter", torch.tensor(max_jitter), persistent=False)

    def forward(self, images: Tensor, points: Tensor, image_index: Tensor) -> Tensor:
        """Return [N,S,S] logits over `compute_crop_boxes(points)`, for `points` [N,4,2] in any order."""
        side, boxes = self.config.refiner_size, compute_crop_boxes(points)
        crops = roi_align(images, torch.cat([image_index[:, None], boxes.flatten(1)], 1), side, aligned=True)
        relative_points = (points - boxes[:, :1]) / boxes.diff(dim=1)
        cells = (torch.arange(side, device=points.device) + 0.5) / side
        gaussian_x, gaussian_y = (
            (-0.5 * ((relative_points[..., None] - cells) / SIGMA) ** 2).clamp(min=-20).exp().unbind(2)
        )
        heatmap = (gaussian_y[..., None] * gaussian_x[..., None, :]).amax(1, keepdim=True)
        x = torch.cat([crops, 4 * heatmap], 1).contiguous(memory_format=torch.channels_last)

        dtype = getattr(torch, self.config.precision) if self.training else torch.float32
        with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
            levels = [x := stage(x) for stage in self.down]
            for i in reversed(range(len(self.up))):
                x = self.up[i](levels[i] + upsample_nearest(self.lateral[i](x), 2, levels[i]))
            return F.pixel_shuffle(self.output(x), 2)[:, 0, :side, :side].float()

    def compute_loss(self, batch: Batch, points: Tensor, valid: Tensor) -> Tensor:
        """Return the class-balanced cross-entropy on a sample of the objects, with jittered points."""
        if not len(points):
            return 0 * torch.stack([parameter.sum() for parameter in self.parameters()]).sum()
        noise = _hash_noise(batch.images, 9 * len(points)).view(-1, 9)
        sides = points.amax(1, keepdim=True) - points.amin(1, keepdim=True)
        points = points + noise[:, 1:].view(-1, 4, 2) * (self.max_jitter * sides + 0.5)
        sort_keys = noise[:, 0] - 2 * valid  # valid objects first, padding last
        if batch.padding is not None:
            sort_keys = sort_keys + 4 * batch.padding
        sample = sort_keys.argsort()[: self.config.refiner_samples]

        side, boxes = self.config.refiner_size, compute_crop_boxes(points)
        factors = side / (boxes[:, 1] - boxes[:, 0])
        polygons = _transform_instances(batch.polygons, factors, -boxes[:, 0] * factors)
        targets = rasterize(polygons, (side, side))[sample]
        with exclude_from_batch_norm(self, None if batch.padding is None else batch.padding[sample]):
            logits = self(batch.images, points[sample], batch.image_index[sample])
        errors = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
        class_masks = torch.stack([targets, ~targets]) & valid[sample, None, None]
        return ((errors * class_masks).sum((1, 2, 3)) / class_masks.sum((1, 2, 3)).clamp(min=1)).sum()

    def predict_masks(self, image: Tensor, points: Tensor, resize_info: ResizeInfo) -> tuple[RLE, Tensor]:
        """Return masks of `resize_info.original_size`, and the IoU [N] that their probabilities imply.

        `image` is [1,C,H,W], and `points` [N,4,2] are in its pixels.
        """
        if not len(points):
            return rasterize_rle(points, resize_info.original_size), points.new_zeros(0)
        side = self.config.refiner_size
        image = image.contiguous()  # or roi_align would copy it for every chunk
        masks, ious = [], []
        for chunk in points.split(max(1, CHUNK_PIXELS // side**2)):
            logits = self(image, chunk, chunk.new_zeros(len(chunk)))
            probabilities, is_inside = logits.sigmoid(), logits > 0
            unions = probabilities.maximum(is_inside).sum((1, 2)).clamp(min=1)
            ious.append((probabilities * is_inside).sum((1, 2)) / unions)
            # Polygons are mapped to the image without a dense canvas for each mask.
            outlines = Polygons.from_coco(logits_to_rle(logits, (TRACING_FACTOR * side,) * 2).to_coco())
            low, high = resize_info.to_original_pixels(compute_crop_boxes(chunk)).unbind(1)
            outlines = _transform_instances(
                outlines.to(image.device), (high - low) / (TRACING_FACTOR * side), low
            )
            masks.append(rasterize_rle(outlines, resize_info.original_size))
        return RLE.cat(masks), torch.cat(ious)


def compute_crop_boxes(points: Tensor) -> Tensor:
    """Return [N,2,2]: the top-left and bottom-right corners of the crop around `points` [N,4,2]."""
    low, high = points.amin(1), points.amax(1)
    margin = MARGIN_FRACTION * (high - low) + MARGIN_PIXELS
    return torch.stack([low - margin, high + margin], 1)


def _transform_instances(polygons: Polygons, factors: Tensor, shifts: Tensor) -> Polygons:
    """Scale and then translate each instance by its row of `factors` and `shifts` [N,2]."""
    vertices = torch.arange(len(polygons.points), device=polygons.device)
    instance = torch.searchsorted(polygons.get_point_starts(), vertices, right=True) - 1
    factors, shifts = (rows.to(polygons.device)[instance] for rows in (factors, shifts))
    return replace(polygons, points=polygons.points * factors + shifts)


def _hash_noise(images: Tensor, count: int) -> Tensor:
    """Return `count` values in [-1, 1], hashed from `images`. A generator's state would be lost on resume."""
    keys = torch.arange(count, device=images.device) + 1000 * images[..., ::8, ::8].mean().sin()
    return keys.sin() * 12345.678 % 2 - 1
