"""The losses of every model on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import generalized_box_iou_loss

from cpseg_fast import polar_decode, rasterize
from cpseg_fast.models.losses.condinst import giou_loss
from cpseg_fast.models.losses.contour import compute_dice_loss, compute_semantic_loss
from cpseg_fast.models.losses.dense import assign_locations
from tests.gpu.launch_counter import is_synchronizing
from tests.models.variants import LINE, PIXEL, SQUARE, make_batch, make_model, variants


class HostReadChecker(TorchDispatchMode):
    """Fails on each op that would synchronize the host with a GPU."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not is_synchronizing(op.overloadpacket.__name__, args, kwargs or {}), op
        return op(*args, **(kwargs or {}))


@variants
@pytest.mark.parametrize("objects", [[], [SQUARE, PIXEL, LINE]], ids=["empty", "degenerate"])
def test_loss_and_all_parameter_gradients_are_finite(settings, objects):
    model = make_model(settings)
    loss = sum(model(make_batch(objects)).values())
    loss.backward()
    assert loss.isfinite()
    assert [
        name
        for name, value in model.named_parameters()
        if value.grad is None or not value.grad.isfinite().all()
    ] == []


@variants
def test_loss_does_not_synchronize(settings):
    model, batch = make_model(settings), make_batch([SQUARE, LINE])
    with HostReadChecker():
        sum(model(batch).values()).backward()


def test_crowd_regions_get_zero_gradient():
    model = make_model({"semantic_crop": False, "map_stride": 1})
    batch = make_batch([LINE, SQUARE], crowd=[1])
    outputs = model.outputs(batch.images)
    terms = model.loss(outputs, batch)
    grad_classes, grad_map = torch.autograd.grad(
        terms["class"] + terms["semantic"], [outputs.classes, outputs.map]
    )
    inside = ((outputs.points > 4) & (outputs.points < 30)).all(1)
    outside = (outputs.points > 30).any(1)
    assert not grad_classes[0, inside].any()
    assert grad_classes[0, outside].all()
    assert torch.equal(grad_map[0, 0] == 0, rasterize(batch.polygons, tuple(grad_map.shape[2:]))[1])


def test_semantic_loss_is_cropped_to_expanded_contour_boxes():
    model, batch = make_model({"map_stride": 1, "semantic_margin": 0.5}), make_batch([SQUARE])
    logits, targets = torch.randn(2, 2, 45, 67), assign_locations(model, batch, 36, "sector")
    contours = torch.tensor([[25.0, 10], [35, 20]]).expand(len(targets.valid), 2, 2)
    target_mask = rasterize(batch.polygons, (45, 67))[0].float()
    expected = F.binary_cross_entropy_with_logits(logits[0, 0, 5:25, 20:40], target_mask[5:25, 20:40])
    torch.testing.assert_close(
        compute_semantic_loss(model.config, logits, batch, targets, contours), expected
    )


def test_dice_loss_is_small_only_for_target_contours():
    model, batch = make_model({"dice_weight": 1.0}), make_batch([SQUARE, [[40, 4, 64, 4, 64, 30]]])
    targets = assign_locations(model, batch, 36, "sector")
    contours = polar_decode(targets.origins, targets.distances, targets.offsets)
    weight = targets.valid / targets.valid.sum()
    assert compute_dice_loss(model.config, contours, batch, targets, weight) < 0.06
    assert compute_dice_loss(model.config, contours + 6, batch, targets, weight) > 0.3


def test_giou_loss_matches_torchvision():
    boxes, target_boxes = (torch.rand(200, 2, 2) * 30).cumsum(1).view(2, 100, 4)
    torch.testing.assert_close(giou_loss(boxes, target_boxes), generalized_box_iou_loss(boxes, target_boxes))
