import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from cpseg_fast import (
    Polygons,
    extreme_points,
    extreme_targets,
    mask_iou,
    rasterize,
    rasterize_rle,
    use_backend,
)
from cpseg_fast.config import Config
from cpseg_fast.models import Batch, ResizeInfo, build_model
from cpseg_fast.models.extremenet import ExtremeOutputs
from cpseg_fast.models.grouping import ExtremeMaps, SlidingWindows, apply_soft_nms, find_objects
from cpseg_fast.models.hourglass import StackedHourglass
from cpseg_fast.models.refiner import Refiner, compute_crop_boxes
from tests.models.variants import EXTREME, SQUARE, make_batch, make_model

CROWD_CONFIG = Config(
    model="extremenet", map_stride=2, ghosts="size", soft_nms=False, group_window=96, max_candidates=0
)


@use_backend("cpu")
def make_ideal_maps(polygons, size):
    """Maps of stride 2 that equal their training targets."""
    points, zeros = extreme_points(polygons).float(), torch.zeros(len(polygons), dtype=torch.int64)
    targets = extreme_targets(points, zeros, zeros, 1, 1, size, stride=2)
    offsets, sizes = torch.zeros(1, 4, 2, *size), torch.zeros(1, 2, *size)
    offsets[0, torch.arange(4), :, targets.cells[..., 1], targets.cells[..., 0]] = targets.offsets
    for x0, y0, x1, y1 in (polygons.boxes() / 2).tolist():
        sizes[0, :, int(y0) : int(y1), int(x0) : int(x1)] = torch.tensor([[[x1 - x0]], [[y1 - y0]]]).log()
    return ExtremeMaps(targets.heatmaps.logit(1e-6), offsets, sizes)


def make_lattice(rows, columns):
    """Identical diamonds on a regular grid: the worst case for ghosts."""
    centers = torch.cartesian_prod(torch.arange(columns), torch.arange(rows)) * 20 + torch.tensor(
        [12.5, 12.7]
    )
    return Polygons.from_contours(centers[:, None] + torch.tensor([[0, -6], [-8, 0], [0, 6], [8, 0]]))


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (4, 4), (13, 24)])
def test_grid_is_decoded_completely_and_without_ghosts(rows, columns):
    polygons = make_lattice(rows, columns)
    groups, _ = find_objects(make_ideal_maps(polygons, (10 * rows + 3, 10 * columns + 3)), CROWD_CONFIG)
    assert len(groups.scores) == rows * columns
    nearest = box_iou(polygons.boxes().float(), 2 * groups.compute_boxes()).argmax(1)
    torch.testing.assert_close(2 * groups.points[nearest], extreme_points(polygons).float())


@pytest.mark.parametrize(("max_candidates", "expected"), [(2, True), (10_000, False)])
def test_candidate_limit_in_one_window_is_reported(max_candidates, expected):
    config = replace(CROWD_CONFIG, max_candidates=max_candidates)
    groups, is_truncated = find_objects(make_ideal_maps(make_lattice(1, 3), (13, 200)), config)
    assert (is_truncated, len(groups.scores) < 3) == (expected, expected)


@pytest.mark.parametrize(
    ("peaks", "group_window", "spurious_score", "expected"),
    [(5, 0, 0, ("peaks",)), (6, 0, 0, ()), (5, 64, 0, ()), (2, 64, 0, ("peaks",)), (6, 0, 0.2, ())],
)
def test_peak_limit_is_reported_only_if_it_drops_objects(peaks, group_window, spurious_score, expected):
    settings = {"model": "extremenet", "map_stride": 2, "ghosts": "size", "soft_nms": False}
    model = make_model(settings | {"masks": "octagon", "peaks": peaks, "group_window": group_window}, 1)
    maps = make_ideal_maps(make_lattice(1, 6), (30, 63))
    maps.heatmaps[0, 0, 0, 25, ::4] = torch.tensor(spurious_score).logit()  # top points below every object
    outputs = ExtremeOutputs([maps], torch.zeros(1, 3, 60, 126))
    detections = model.decode(outputs, ResizeInfo((60, 126), (60, 126)))
    assert (detections.exceeded_limits, len(detections.scores) < 6) == (expected, bool(expected))


@pytest.mark.quick_interpreted_cases(0)
def test_window_row_is_decoded_by_every_backend(backend, device):
    polygons = make_lattice(2, 6)
    groups, _ = find_objects(
        ExtremeMaps(*(tensor.to(device) for tensor in make_ideal_maps(polygons, (23, 63)))), CROWD_CONFIG
    )
    assert sorted((2 * groups.compute_boxes()).round().tolist()) == sorted(polygons.boxes().round().tolist())


@pytest.mark.parametrize(("ghosts", "score"), [("keep", 1), ("contained", 0.5), ("size", 0)])
def test_ghost_rules_score_box_around_row(ghosts, score):
    config = replace(CROWD_CONFIG, ghosts=ghosts, group_window=0, nms_threshold=1.0)
    groups, _ = find_objects(make_ideal_maps(make_lattice(1, 5), (13, 53)), config)
    widths = groups.compute_boxes()[:, 2] - groups.compute_boxes()[:, 0]
    assert groups.scores[widths < 10].tolist() == pytest.approx([1] * 5, abs=1e-4)
    assert max(groups.scores[widths > 40].tolist(), default=0) == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize(("ghosts_after_nms", "expected"), [(False, 0), (True, 1)])
def test_duplicates_displace_their_object_only_before_nms(ghosts_after_nms, expected):
    maps = make_ideal_maps(Polygons.from_coco([[[10, 10, 90, 10, 90, 90, 10, 90]]]), (50, 50))
    maps.heatmaps[0, 0, 0, 6, [15, 20, 30, 35]] = 2  # weaker top points, one cell inside the box
    config = replace(CROWD_CONFIG, ghosts="contained", soft_nms=True, group_window=0)
    groups, _ = find_objects(maps, replace(config, ghosts_after_nms=ghosts_after_nms))
    is_object = groups.compute_boxes()[:, 1] < 5.5
    assert max(groups.scores[is_object].tolist(), default=0) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("ghost_score", "expected"), [(0.3, 0.15), (0.18, 0.18)])
def test_ghost_is_halved_after_nms_only_above_min_score(monkeypatch, ghost_score, expected):
    boxes = torch.tensor([[0.0, 0, 4, 4], [10, 0, 14, 4], [20, 0, 24, 4], [0, 0, 24, 4]])
    points, labels = boxes.view(4, 2, 2).repeat(1, 2, 1), torch.zeros(4, dtype=torch.int64)
    decoded = points[None], torch.tensor([[0.9, 0.8, 0.7, ghost_score]]), labels[None]
    monkeypatch.setattr("cpseg_fast.models.grouping.extreme_decode", lambda *_, **__: decoded)
    config = replace(CROWD_CONFIG, ghosts="contained", ghosts_after_nms=True, group_window=0)
    groups, _ = find_objects(make_ideal_maps(make_lattice(1, 1), (30, 30)), config)
    assert groups.scores.tolist() == pytest.approx([0.9, 0.8, 0.7, expected])


def test_summed_losses_count_every_map():
    batch, settings = make_batch([SQUARE]), {"model": "extremenet", **EXTREME}
    mean, total = (make_model(settings | {"keypoint_reduction": name})(batch) for name in ("mean", "sum"))
    ratios = {name: (total[name] / mean[name]).item() for name in mean}
    assert ratios == pytest.approx({"heatmap": 5, "offset": 4, "size": 1, "mask": 1})


def test_radius_rule_changes_only_heatmap_loss():
    batch, settings = make_batch([SQUARE]), {"model": "extremenet", **EXTREME}
    exact, wide = (make_model(settings | {"radius_rule": name})(batch) for name in ("exact", "cornernet"))
    assert [name for name in exact if exact[name] != wide[name]] == ["heatmap"]


def test_detector_and_refiner_take_any_channel_count():
    settings = {"channel_count": 5, "pixel_mean": (0.0,) * 5, "pixel_std": (1.0,) * 5}
    model = make_model({"model": "extremenet", **EXTREME, **settings})
    images = torch.randn(2, 5, 45, 67, requires_grad=True)
    losses = model(make_batch([SQUARE])._replace(images=images))
    for name in ("heatmap", "mask"):
        assert torch.autograd.grad(losses[name], images, retain_graph=True)[0].any((0, 2, 3)).all()


def test_soft_nms_lowers_scores_by_overlap_within_a_class():
    boxes = torch.tensor([[0.0, 0, 4, 2], [0, 0, 4, 4], [0, 0, 4, 4], [0, 0, 4, 4]])
    scores = apply_soft_nms(boxes, torch.tensor([0.8, 0.9, 0.7, 0.3]), torch.tensor([0, 0, 1, 0]), 0.05)
    assert scores.tolist() == pytest.approx([0.8 * math.exp(-(0.5**2) / 0.5), 0.9, 0.7, 0])


@pytest.mark.parametrize("input_size", [(120, 170), (83, 119), (207, 292)])
def test_crop_mask_is_mapped_to_original_coordinates(input_size):
    # The network is replaced by the identity. A shift of half a pixel would lower the IoU by 4% or more.
    angles = torch.linspace(0, 2 * math.pi, 90)[:, None]
    circle = torch.cat([angles.cos(), angles.sin()], 1)
    ellipses = torch.tensor([[[30.3, 40.6], [22, 15]], [[150.2, 93.1], [19, 26]]])
    contours, resize_info = ellipses[:, :1] + ellipses[:, 1:] * circle, ResizeInfo((120, 170), input_size)
    resized = contours / resize_info.to_original_pixels(torch.ones(2))
    supersampled = rasterize(4 * resized, (4 * input_size[0], 4 * input_size[1])).sum(0, keepdim=True).float()
    image = torch.nn.functional.avg_pool2d(supersampled, 4).expand(1, 3, -1, -1) - 0.5

    refiner = Refiner(Config(refiner_size=48, refiner_widths=(4,))).eval()
    refiner.down[0] = torch.nn.Identity()
    refiner.output = torch.nn.PixelUnshuffle(2)
    masks, _ = refiner.predict_masks(image, extreme_points(resized).float(), resize_info)
    assert mask_iou(masks, rasterize_rle(contours, resize_info.original_size)).diagonal().min() > 0.975


def test_crop_box_is_independent_of_point_order():
    points = torch.tensor([[[20.0, 10], [10, 20], [30, 26], [50, 15]]])
    assert (
        compute_crop_boxes(points).tolist()
        == compute_crop_boxes(points.flip(1)).tolist()
        == [[[3, 6], [57, 30]]]
    )


def test_hourglass_has_104_convolutions():
    with torch.device("meta"):
        layers = dict(StackedHourglass(256).named_modules())
    convolutions = [name for name, layer in layers.items() if isinstance(layer, torch.nn.Conv2d)]
    shortcuts = ("across", "skip", "inputs")
    assert sum(not any(part in name for part in shortcuts) for name in convolutions) == 104


def test_both_hourglasses_receive_gradients(monkeypatch):
    monkeypatch.setattr(
        "cpseg_fast.models.extremenet.StackedHourglass", partial(StackedHourglass, widths=(4, 6, 8))
    )
    sizes = {"width": 8, "map_width": 8, "refiner_size": 16, "refiner_widths": (4,)}
    config = Config(model="extremenet", backbone="hourglass104", strides=(4,), map_levels=1, **sizes)
    with pytest.raises(ValueError, match="--no-pretrained"):
        build_model(config, 2)
    model, zeros = build_model(replace(config, pretrained=False), 2), torch.zeros(2, dtype=torch.int64)
    batch = Batch(torch.randn(2, 3, 45, 67), make_lattice(1, 2), zeros, zeros, zeros.bool())
    assert [maps.heatmaps.shape for maps in model.outputs(batch.images).stages] == [(2, 5, 2, 12, 17)] * 2
    sum(model(batch).values()).backward()
    assert all(p.grad.any() for p in model.parameters())


@given(st.integers(1, 300), st.integers(0, 100))
def test_nearest_window_contains_cell_neighborhood(side, size):
    windows, cells = SlidingWindows.from_length(side, size), torch.arange(side)
    window_cells = windows.unfold_maps(cells + 1)[windows.find_nearest_window(cells + 0.5).long()] - 1
    radius = (size or side) // 4
    assert (window_cells[:, 0] <= (cells - radius).clamp(min=0)).all()
    assert (window_cells.amax(1) >= (cells + radius).clamp(max=side - 1)).all()
