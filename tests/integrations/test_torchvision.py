import pytest
import torch
from torch.jit._script import script  # Only older releases export these from torch.jit.
from torch.jit._trace import trace

from cpseg_fast.integrations import patch_torchvision

detection = pytest.importorskip("torchvision.models.detection")


def make_inputs(count, size=(37, 53), dtype=torch.float32):
    """Boxes touch the canvas, and some are thinner than a pixel."""
    corners = (torch.rand(count, 2, 2) * 1.4 - 0.2).clamp(0, 1).sort(1).values * torch.tensor(size[::-1])
    return torch.rand(count, 1, 28, 28).to(dtype), corners.flatten(1), size


def paste_masks(*arguments, **options):
    return detection.transform.paste_masks_in_image(*arguments, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("count", "padding"), [(0, 1), (1, 1), (60, 1), (20, 0), (20, 3)])
def test_pasting_is_bitwise_equal(count, padding, dtype):
    inputs = make_inputs(count, dtype=dtype)
    with patch_torchvision():
        actual = paste_masks(*inputs, padding=padding)
    torch.testing.assert_close(actual, paste_masks(*inputs, padding=padding), rtol=0, atol=0)


def test_degenerate_boxes_give_empty_masks():
    boxes = torch.tensor([[30, 20, 5, 5], [90, 90, 99, 99], [-50, -50, -20, -20], [torch.nan, 1, 9, 9]])
    with patch_torchvision():
        assert not paste_masks(torch.ones(4, 1, 28, 28), boxes, (37, 53)).any()


def test_mask_rcnn_predictions_are_equal(monkeypatch):
    backbone = torch.nn.Conv2d(3, 8, 8, stride=8)
    backbone.out_channels = 8
    model = detection.MaskRCNN(
        backbone,
        num_classes=2,
        min_size=64,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16, 32),), ((0.5, 1, 2),)),
        box_detections_per_img=4,
    ).eval()
    images = [torch.rand(3, 75, 101), torch.rand(3, 90, 50)]
    with torch.inference_mode():
        expected = model(images)
        with patch_torchvision():
            monkeypatch.delattr(detection.roi_heads, "paste_mask_in_image")  # The original would call this.
            torch.testing.assert_close(model(images), expected, rtol=0, atol=0)
    assert all(len(prediction["masks"]) == 4 and prediction["masks"].any() for prediction in expected)


def test_gradients_are_equal():
    masks, boxes, size = make_inputs(3)
    expected = torch.autograd.grad(paste_masks(masks.requires_grad_(), boxes, size).square().sum(), masks)
    with patch_torchvision():
        torch.testing.assert_close(
            torch.autograd.grad(paste_masks(masks, boxes, size).square().sum(), masks), expected
        )


def paste_at_fixed_size(masks, boxes):
    return detection.transform.paste_masks_in_image(masks, boxes, (37, 53))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
def test_scripted_and_traced_functions_generalize():
    masks, boxes, size = make_inputs(3)
    expected = paste_masks(masks, boxes, size)
    with patch_torchvision():
        scripted = script(paste_at_fixed_size)
        traced = trace(paste_at_fixed_size, make_inputs(3)[:2], check_trace=False)
    torch.testing.assert_close(scripted(masks, boxes), expected)
    torch.testing.assert_close(traced(masks, boxes), expected)
