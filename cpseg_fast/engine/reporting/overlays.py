"""Masks drawn over their image."""

import colorsys
import math
import unicodedata
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from cpseg_fast import RLE, rasterize_rle
from cpseg_fast.data.display import convert_to_display
from cpseg_fast.engine.reporting.captions import draw_caption

MIN_SIDE = 512  # smaller images are magnified, so that outlines do not hide small objects
MAX_PIXELS = 1 << 25  # larger images are subsampled
MAX_CAPTIONS = 100  # more would hide the image
MASK_ALPHA = 48  # the opacity of a mask's color, out of 255
COLOR_COUNT = 233  # a Fibonacci number, after which steps of the golden ratio nearly repeat
COLORS = np.array(
    [(*colorsys.hsv_to_rgb(0.618 * index % 1, 0.7, 255), MASK_ALPHA) for index in range(COLOR_COUNT)],
    np.uint8,
)


def draw_overlay(
    image: Tensor, masks: RLE, captions: Sequence[str] | None = None, channels: Sequence[int] = ()
) -> Image.Image:
    """Return `channels` of `image [C,H,W]` with each mask tinted and outlined in a distinct color.

    Outlines have a black outer edge, which is visible on bright images. Small masks are drawn over large
    ones. The first `MAX_CAPTIONS` captions are drawn, except those that would cover an earlier one.
    """
    zoom, step = max(1, MIN_SIDE // max(masks.size)), math.ceil(math.sqrt(math.prod(masks.size) / MAX_PIXELS))
    pixels = convert_to_display(image[:, ::step, ::step], channels)
    overlay = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    del pixels
    if zoom > 1:
        overlay = overlay.resize((zoom * overlay.width, zoom * overlay.height), Image.Resampling.NEAREST)
    if zoom != step:
        polygons = masks.to_polygons().transform(zoom / step * np.eye(2, 3))
        masks = rasterize_rle(polygons, (overlay.height, overlay.width))
        del polygons
    if len(masks):
        layer = _draw_mask_layer(masks)
        overlay.paste(layer, mask=layer)
    if captions:
        _draw_captions(overlay, captions, masks.boxes())
    return overlay


def _draw_mask_layer(masks: RLE) -> Image.Image:
    """Return an RGBA image, in time proportional to the pixels plus the runs."""
    areas, order = masks.areas().sort(stable=True)
    labels = masks[order].to_label_image().numpy()
    line_width = max(1, min(max(masks.size) // 1000, math.isqrt(int(areas.median())) // 20))
    is_outline = np.zeros(masks.size, bool)
    for label_view, outline_view in ((labels, is_outline), (labels.T, is_outline.T)):
        differs = label_view[line_width:] != label_view[:-line_width]
        outline_view[line_width:] |= differs
        outline_view[:-line_width] |= differs

    # The background is transparent black, so making the outlines opaque also draws their black edge.
    palette = np.concatenate([np.zeros((1, 4), np.uint8), COLORS[order.numpy() % COLOR_COUNT]])
    layer = palette.view(np.uint32)[:, 0][labels].view(np.uint8).reshape(*masks.size, 4)
    np.copyto(layer[..., 3], 255, where=is_outline)
    return Image.fromarray(layer)


def _draw_captions(overlay: Image.Image, captions: Sequence[str], boxes: Tensor) -> None:
    """Center each caption above its box, unless an earlier caption occupies those cells of a coarse grid."""
    draw, font_size = ImageDraw.Draw(overlay), max(11, max(overlay.size) // 80)
    cell_size = font_size / 2  # about the width of a character; a line is two cells high
    occupied_cells: set[tuple[int, int]] = set()
    for caption, (x0, y0, x1, _) in zip(captions, boxes[:MAX_CAPTIONS].long().tolist(), strict=False):
        character_count = len(unicodedata.normalize("NFC", caption))
        width = math.ceil(cell_size * character_count)
        left = max(0, min((x0 + x1 - width) // 2, overlay.width - width))
        row, column = int(max(y0, font_size) / cell_size), int(left / cell_size)
        cells = {(row - i, column + j) for i in range(2) for j in range(character_count)}
        if cells.isdisjoint(occupied_cells):
            occupied_cells |= cells
            draw_caption(draw, caption, left, y0, font_size)
