import numpy as np
import pytest
import torch

from cpseg_fast import Polygons, encode_rle, rasterize_rle
from cpseg_fast.engine.reporting import overlays
from cpseg_fast.engine.reporting.overlays import draw_overlay


def make_squares(size, boxes):
    masks = torch.zeros(len(boxes), *size, dtype=torch.bool)
    for mask, (x0, y0, x1, y1) in zip(masks, boxes, strict=True):
        mask[y0:y1, x0:x1] = True
    return encode_rle(masks)


def test_overlay_colors_only_mask_pixels():
    masks = rasterize_rle(
        Polygons.from_coco([[[0, 0, 50, 9, 20, 70]], [[90, 200, 128, 256, 60, 256]]]), (256, 128)
    )
    is_colored = np.array(draw_overlay(torch.zeros(3, 256, 128), masks)).any(2)
    assert np.array_equal(is_colored, masks.decode().any(0).numpy().repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize("background", [0, 60, 128, 200, 255])
def test_every_outline_contrasts_with_background(background):
    image = torch.full((1, 16, 512), background, dtype=torch.uint8)
    image[0, 0, 0] = 255  # prevents brightening
    lefts = range(4, 500, 12)
    overlay = draw_overlay(image, make_squares((16, 512), [(left, 4, left + 8, 12) for left in lefts]))
    luma = np.array(overlay.convert("L"), int)[8]
    assert min(abs(luma[left - 1 : left + 1] - background).max() for left in lefts) >= 60


def test_small_mask_inside_earlier_mask_is_drawn():
    image, boxes = torch.zeros(1, 64, 512), [(0, 0, 60, 60), (20, 20, 30, 30)]
    outer, both = (np.array(draw_overlay(image, make_squares((64, 512), boxes[:count]))) for count in (1, 2))
    assert (outer != both).any(2)[20:30, 20:30].all()


def test_large_image_is_subsampled_with_its_masks(monkeypatch):
    monkeypatch.setattr(overlays, "MAX_PIXELS", 10_000)
    image = torch.zeros(2, 51, 601, dtype=torch.uint16)
    overlay = draw_overlay(image, make_squares((51, 601), [(400, 10, 440, 30)]))
    assert (overlay.size, overlay.getbbox()) == ((301, 26), (200, 5, 220, 15))


def test_overlapping_caption_is_omitted():
    boxes = [(20, 30, 30, 40), (32, 30, 42, 40), (500, 30, 512, 40)]
    image, masks = torch.zeros(1, 64, 512), make_squares((64, 512), boxes)

    def render(*captions):
        return draw_overlay(image, masks, captions).tobytes()

    assert render("cell 0.9", "cell 0.8", "cell 0.7") == render("cell 0.9", "hidden", "cell 0.7")
    assert render("cell 0.9", "cell 0.8", "cell 0.7") != render("cell 0.9", "cell 0.8", "cell 0.1")
