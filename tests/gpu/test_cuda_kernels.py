"""Cases specific to the CUDA kernels: the boundaries of their tiles and chunks, and their launches.

The `cpu` backend, which tests/ops holds to the reference, is the oracle at these larger sizes.
"""

import pytest
import torch
from torch.utils._pytree import tree_map

from cpseg_fast import (
    Polygons,
    fuse_masks,
    fuse_masks_rle,
    polar_encode,
    polar_iou_loss,
    polar_targets,
    rasterize,
    rasterize_rle,
    use_backend,
)
from cpseg_fast._dispatch.backends import get_kernels
from tests.assertions import assert_same_rle
from tests.generators import make_blobs, make_degenerate_segmentations, make_rectangle, make_stars
from tests.gpu.launch_counter import count_launches, disable_range_checks

pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)


def run_on_both_backends(device, op, *arguments, **options):
    """The op's result on this backend, and on the CPU's."""
    with use_backend("cpu"):
        expected = op(*arguments, **options)
    arguments, options = tree_map(lambda x: x.to(device) if hasattr(x, "to") else x, (arguments, options))
    return op(*arguments, **options), expected


def assert_same_masks(device, shapes, size):
    fusion = (
        torch.arange(len(shapes)) % 2,
        make_blobs(2, (size[0] // 4 + 1, size[1] // 4 + 1)).float() - 0.4,
    )
    for dense_op, rle_op, fusion_arguments in (
        (rasterize, rasterize_rle, ()),
        (fuse_masks, fuse_masks_rle, fusion),
    ):
        actual, expected = run_on_both_backends(device, dense_op, shapes, *fusion_arguments, size)
        assert torch.equal(actual.view(torch.uint8).cpu(), expected.view(torch.uint8))
        assert_same_rle(*run_on_both_backends(device, rle_op, shapes, *fusion_arguments, size))


def assert_same_targets(device, contours, images, size, **options):
    index = torch.arange(len(contours))
    arguments = (Polygons.from_contours(contours), index, index * 7 % images, images, size)
    actual, expected = run_on_both_backends(device, polar_targets, *arguments, **options)
    assert expected.valid.any()
    torch.testing.assert_close(vars(actual), vars(expected), check_device=False)


@pytest.mark.parametrize(
    "size", [(31, 15), (32, 16), (33, 17), (64, 31), (65, 32), (97, 33), (3, 2047), (34, 2048), (35, 4133)]
)
def test_masks_at_band_strip_and_tile_boundaries(device, size):
    shapes = [
        *make_degenerate_segmentations(6, size),
        [make_rectangle(-1, -1, 5000, 5000)],
        [make_rectangle(3, 40, 9, 5000)],
    ]
    assert_same_masks(device, Polygons.from_coco(shapes), size)


@pytest.mark.parametrize("width", [5, 16, 83])
def test_dense_masks_write_only_output_bytes_at_every_alignment(device, width):
    shapes = Polygons.from_contours(make_stars(2, (9, width)) * 2).to(device)
    expected = rasterize(shapes, (9, width)).flatten()
    for offset in range(16, 32):
        memory = torch.full((len(expected) + 64,), 0x7B, dtype=torch.uint8, device=device)
        masks = memory[offset : offset + len(expected)]
        get_kernels("cuda").rasterize(shapes, masks.view(2, 9, width))
        assert torch.equal(masks, expected.byte()) and (memory == 0x7B).sum() == 64


def test_rle_with_several_columns_per_lane_and_instances_per_warp(device):
    """Over 8,192 instances leave one warp for each two of them."""
    shapes = [*make_degenerate_segmentations(12, (70, 200)), [make_rectangle(-1, -1, 300, 300)]]
    polygons = Polygons.from_coco(shapes + [[]] * 8200 + shapes[:3])
    assert_same_rle(*run_on_both_backends(device, rasterize_rle, polygons, (70, 200)))


def test_masks_of_many_edges_parts_and_holes(device):
    assert_same_masks(device, Polygons.from_masks(torch.rand(2, 40, 70) < 0.6), (40, 70))
    assert_same_masks(device, make_stars(2, (150, 150), points=300), (150, 150))


def test_parts_and_holes_nest_to_any_depth(device):
    parts = [make_rectangle(k / 20, k / 20, 40 - k / 30, 40) for k in range(300)]
    nested = Polygons.from_coco([parts + parts[::-1][:299]])
    nested = Polygons(nested.points, nested.part_starts, nested.instance_starts, torch.arange(599) >= 300)
    assert_same_masks(device, nested, (40, 40))


@pytest.mark.parametrize("rays", [4, 33, 160, 161, 360])
def test_encoding_of_outlines_longer_than_a_block(device, rays):
    polygons = Polygons.from_contours(make_stars(3, (90, 90), points=900))
    arguments = (polygons, polygons.centroids(), torch.arange(3))
    torch.testing.assert_close(
        *run_on_both_backends(device, polar_encode, *arguments, rays=rays), check_device=False
    )


def test_targets_over_many_chunks_and_levels(device):
    contours = torch.cat(
        [make_stars(20, (300, 520), points=200), make_stars(20, (300, 520), points=200, seed=1) / 5]
    )
    options = {"strides": (2, 4, 8, 16), "size_bounds": (8, 24, 48), "crowd": torch.arange(40) % 9 == 0}
    assert_same_targets(device, contours, 2, (300, 520), ensure_positive=True, **options)


def test_targets_of_more_instances_than_a_block_and_images_than_a_warp(device):
    options = {"strides": (4,), "size_bounds": (), "radius": 0.5, "rays": 160, "ensure_positive": True}
    assert_same_targets(device, make_stars(1100, (20, 20), points=3), 37, (20, 20), **options)


@pytest.mark.parametrize("size", [(64, 64), (40, 40)])
def test_contended_locations_are_assigned_in_index_order(device, size):
    small_contours = 17 + torch.rand(40, 3, 2) * 2
    assert_same_targets(device, small_contours, 1, size, strides=(8,), size_bounds=(), ensure_positive=True)


def test_loss_is_deterministic_with_more_rows_than_threads(device):
    pred, target = torch.rand(2, 33_000, 4) + 0.1
    actual, expected = run_on_both_backends(device, polar_iou_loss, pred, target)
    torch.testing.assert_close(actual.cpu(), expected)
    assert torch.equal(actual, polar_iou_loss(pred.to(device), target.to(device)))


@pytest.fixture
def without_range_checks():
    with disable_range_checks():
        yield


@pytest.mark.parametrize("invalid_index", [-1, 2, 1 << 40, -(1 << 62)])
def test_indices_out_of_range_are_skipped(device, without_range_checks, invalid_index):
    polygons = Polygons.from_coco([[make_rectangle(0, 0, 9, 9)]] * 2).to(device)
    index, semantic = torch.tensor([invalid_index, 0], device=device), torch.ones(2, 4, 4, device=device)
    assert fuse_masks(polygons, index, semantic, (16, 16)).sum((1, 2)).tolist() == [0, 81]
    assert fuse_masks_rle(polygons, index, semantic, (16, 16), min_size=99).areas().tolist() == [0, 81]
    distances, _ = polar_encode(polygons, torch.ones(2, 2, device=device), index)
    assert (distances > 1e-6).any(1).tolist() == [False, True]
    for labels, images in ((index * 0, index), (-index.abs(), index * 0)):
        targets = polar_targets(polygons, labels, images, 2, (16, 16), ensure_positive=True)
        assert targets.instance[targets.valid].tolist() == [1]


def test_corrupt_offsets_cause_no_out_of_bounds_access(device):
    class DeviceLikeTensor(torch.Tensor):
        is_cpu = False

    def corrupt_offsets(starts):
        errors = (
            torch.randint(-2, 3, starts.shape) * torch.tensor([1, 7, 1 << 50])[torch.randint(3, starts.shape)]
        )
        return (starts + errors * (torch.rand(starts.shape) < 0.3)).to(device)

    valid_polygons = Polygons.from_coco(make_degenerate_segmentations(40, (20, 20)))
    points = valid_polygons.points.to(device).as_subclass(DeviceLikeTensor)
    polygons = Polygons(
        points,
        corrupt_offsets(valid_polygons.part_starts),
        corrupt_offsets(valid_polygons.instance_starts),
        valid_polygons.holes.to(device),
    )
    kernels, zeros = get_kernels("cuda"), torch.zeros(40, dtype=torch.long, device=device)
    masks = torch.empty(40, 20, 20, dtype=torch.uint8, device=device)
    kernels.rasterize(polygons, masks)
    out = polar_targets(valid_polygons.to(device), zeros, zeros, 1, (8, 8), strides=(8,), size_bounds=())
    kernels.polar_targets(polygons, zeros, zeros, None, [(8, 1, 1, 0.0, 1e9)], 9.0, True, out)
    assert masks.max() == 1 and out.distances.isfinite().all()


def test_launch_counts(device):
    def count_cuda_launches(function):
        with count_launches() as counts:
            function()
        return counts.launches.count("CUDA kernel")

    polygons = Polygons.from_contours(make_stars(4, (64, 64))).to(device)
    index = torch.arange(4, device=device)
    pred, target = torch.rand(100, 36, device=device, requires_grad=True), torch.ones(100, 36, device=device)
    loss = polar_iou_loss(pred, target)
    assert count_cuda_launches(lambda: polar_targets(polygons, index, index, 4, (64, 64))) == 3
    assert count_cuda_launches(lambda: polar_iou_loss(pred, target)) == 2
    assert count_cuda_launches(loss.backward) == 1


def test_failed_launch_raises(device):
    with pytest.raises(RuntimeError, match="launch failed: invalid"):
        get_kernels("cuda").rasterize(Polygons.from_coco([]).to(device), torch.empty(0, 4, 4, device=device))


@pytest.mark.deep
def test_dense_offsets_exceed_32_bits(device):
    side = 1 << 15
    shapes = Polygons.from_coco([[]] * 4 + [[make_rectangle(side - 2, side - 2, side, side)]])
    masks = rasterize(shapes.to(device), (side, side))
    assert masks[4, -2:, -2:].all() and masks.view(torch.int64).count_nonzero() == 2
