import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import Polygons, extreme_decode, extreme_points, extreme_targets, reference
from tests.assertions import assert_traceable, parametrize_kernel_backends
from tests.generators import make_rectangle, make_stars, make_strided


def make_box_inputs(*boxes, device="cpu"):
    """Return the points, labels and image_index of rectangular instances."""
    points = extreme_points(Polygons.from_coco([[make_rectangle(*box)] for box in boxes])).to(device)
    return points, *torch.zeros(2, len(boxes), dtype=torch.int64, device=device)


def test_known_values(backend, device):
    points, labels, image_index = make_box_inputs((9, 14, 129, 134), device=device)  # 30x30 cells
    targets = extreme_targets(points, labels + 2, image_index + 1, 2, 3, (40, 36))
    assert targets.cells.tolist() == [[[17, 3], [2, 18], [17, 33], [32, 18]]]
    assert targets.offsets.tolist() == [[[0.25, 0.5]] * 4] and targets.valid.tolist() == [True]
    assert (targets.heatmaps == 1).nonzero().tolist() == [
        [1, kind, 2, y, x] for kind, (x, y) in enumerate([*targets.cells[0].tolist(), (17, 18)])
    ]
    # 26^2 / 30^2 is 0.75 and 24^2 / 30^2 is 0.64, so the radius is 2 and sigma 5/6.
    assert targets.heatmaps.count_nonzero() == 5 * 25
    assert targets.heatmaps[1, 4, 2, 19, 15].item() == pytest.approx(math.exp(-5 / (2 * (5 / 6) ** 2)))


@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from([0.29, 0.71]))
def test_radius_is_largest_that_satisfies_min_overlap(width, height, overlap):
    ops = pytest.importorskip("torchvision.ops")
    box = torch.tensor([50, 50, 50 + width, 50 + height])
    targets = extreme_targets(*make_box_inputs(box.tolist()), 1, 1, (200, 200), stride=1, min_overlap=overlap)
    radius = (math.isqrt(targets.heatmaps[0, 4].count_nonzero()) - 1) // 2
    shifts = torch.cartesian_prod(*[torch.tensor([-1.0, 1])] * 4)
    min_ious = [ops.box_iou(box[None], box + r * shifts).nan_to_num().min() for r in (radius, radius + 1)]
    assert min_ious[0] >= overlap - 1e-6 and min_ious[1] < overlap


def test_cornernet_radius_matches_released_sampler(backend, device):
    # By the formula of `gaussian_radius` in xingyizhou/ExtremeNet, for boxes in pixels at stride 4.
    expected = {(48, 48): 3, (96, 96): 6, (200, 200): 13, (400, 40): 5, (8, 8): 0}
    for (width, height), radius in expected.items():
        inputs = make_box_inputs((0, 60, width, 60 + height), device=device)
        heatmap = extreme_targets(*inputs, 1, 1, (70, 100), radius_rule="cornernet").heatmaps[0, 4]
        assert heatmap.count_nonzero() == (2 * radius + 1) ** 2


@parametrize_kernel_backends
@given(st.integers(1, 6), st.tuples(st.integers(1, 50), st.integers(1, 50)), st.sampled_from([0, 1, 20]))
@settings(max_examples=8)
def test_matches_reference(backend, device, count, size, min_radius):
    torch.manual_seed(count)
    points = make_strided(
        extreme_points(make_stars(count, (4 * size[0], 4 * size[1]), seed=count)).to(device)
    )
    labels, image_index = torch.randint(2, (count, 2), device=device).int().T
    arguments = points, labels, image_index, 2, 2, size
    options = {"min_overlap": 0.2, "min_radius": min_radius, "crowd": torch.rand(count, device=device) < 0.3}
    torch.testing.assert_close(
        extreme_targets(*arguments, **options), reference.extreme_targets(*arguments, **options)
    )


def test_targets_round_trip_through_extreme_decode():
    corners = torch.cartesian_prod(torch.arange(20), torch.arange(15))[:, None] * 40
    points = extreme_points(make_stars(300, (20, 20)) * 2 + corners + 40)
    targets = extreme_targets(points, torch.arange(300), torch.zeros(300).long(), 1, 300, (90, 115), stride=8)
    offsets = torch.zeros(1, 4, 2, 90, 115)
    offsets[0, torch.arange(4), :, targets.cells[..., 1], targets.cells[..., 0]] = targets.offsets
    decoded, scores, labels = extreme_decode(targets.heatmaps, offsets, k=300, max_detections=301)
    assert labels[0].tolist() == [*range(300), -1] and scores[0, :300].eq(1).all()
    assert torch.equal(decoded[0, :300].floor().long(), targets.cells)
    assert (decoded[0, :300] * 8 - points).abs().amax((1, 2)).lt(
        1e-3
    ).sum() > 280  # some points collide in a cell


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_crowd_region_is_ignored_except_at_positives(backend, device, order):
    points, labels, image_index = make_box_inputs((4, 4, 30, 22), (9, 9, 18, 18), device=device)
    crowd = torch.tensor([1, 0], device=device)
    targets = extreme_targets(points[order], labels, image_index, 1, 2, (9, 9), crowd=crowd[order])
    expected = torch.zeros(9, 9)
    expected[1:6, 1:8], expected[3, 3] = -1, 1
    assert torch.equal(targets.heatmaps[0, 4, 0].cpu(), expected) and not targets.heatmaps[:, :, 1].any()
    assert torch.equal(targets.valid, crowd[order] == 0)


def test_points_are_clipped_and_degenerate_boxes_are_invalid(backend, device):
    boxes = (-50, 4, 1e6, 16), (20, 0, 30, 9), (3, 3, 3, 3), (1, 1, 9, 9)
    points, labels, image_index = make_box_inputs(*boxes, device=device)
    points[3, 0, 0] = torch.nan
    targets = extreme_targets(points, labels, image_index, 1, 1, (4, 4))
    assert targets.valid.tolist() == [True, False, False, False] and targets.heatmaps.sum() == 5
    assert targets.cells[0, 3].tolist() == [3, 2] and targets.offsets[0, 3].tolist() == [1, 0.5]
    assert targets.offsets.isfinite().all() and targets.cells.min() == 0 and targets.cells.max() == 3


@pytest.mark.parametrize("batch_size", [0, 2])
def test_no_instances(backend, device, batch_size):
    targets = extreme_targets(*make_box_inputs(device=device), batch_size, 3, (4, 6))
    assert torch.equal(
        targets.heatmaps.cpu(), torch.zeros(batch_size, 5, 3, 4, 6)
    ) and targets.cells.shape == (
        0,
        4,
        2,
    )


@parametrize_kernel_backends
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    assert_traceable(
        lambda *x: tuple(extreme_targets(*x, 1, 2, (5, 6))), *make_box_inputs((1, 1, 9, 9), device=device)
    )


@pytest.mark.parametrize(
    ("label", "image", "name"), [(2, 0, "labels"), (-1, 0, "labels"), (0, 1, "image_index")]
)
def test_index_out_of_range(backend, device, monkeypatch, label, image, name):
    points, labels, image_index = make_box_inputs((1, 1, 9, 9), device=device)
    arguments = points, labels + label, image_index + image, 1, 2, (4, 4)
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"{name} must be in"):
            extreme_targets(*arguments)
    if backend in ("triton", "cuda"):  # ranges are not validated on a GPU
        monkeypatch.setattr("cpseg_fast.ops.extreme_targets.check_planes", lambda *_: None)
        assert not extreme_targets(*arguments).heatmaps.any()


@pytest.mark.parametrize(
    ("name", "value", "error_type"),
    [
        ("points", torch.zeros(1, 4), ValueError),
        ("labels", torch.zeros(1), TypeError),
        ("crowd", torch.zeros(2, dtype=torch.bool), ValueError),
        ("classes", 0, ValueError),
        ("size", (0, 4), ValueError),
        ("stride", 0, ValueError),
        ("min_overlap", 1.5, ValueError),
        ("min_radius", -1, ValueError),
    ],
)
def test_invalid_arguments_raise(name, value, error_type):
    arguments = dict(zip(("points", "labels", "image_index"), make_box_inputs((1, 1, 9, 9)), strict=True))
    with pytest.raises(error_type, match=f"^{name}"):
        extreme_targets(**arguments | {"batch_size": 1, "classes": 1, "size": (4, 4)} | {name: value})
