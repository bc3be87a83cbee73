"""Conversions between label images, RLEs and polygons, against NumPy, pycocotools and shapely."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import RLE, Polygons, encode_rle, rasterize_rle
from tests.assertions import assert_same_rle

INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
SEEDS = st.integers(0, 2**32 - 1)


def make_blocky_array(rng, values, max_side=80):
    """Return [H,W] random `values` in blocks, so that both noise and long runs occur."""
    height, width = rng.integers(1, max_side, 2)
    block_height, block_width = rng.choice([1, 1, 3, 70], 2)
    coarse = rng.choice(values, (height // block_height + 1, width // block_width + 1))
    return coarse.repeat(block_height, 0).repeat(block_width, 1)[:height, :width]


def make_noise_masks(seed, max_side=14):
    rng = np.random.default_rng(seed)
    return rng.random((3, *rng.integers(1, max_side, 2))) < rng.random((3, 1, 1))


def get_rings(polygons, instance):
    """Return `(points, is_hole)` for each part of one instance."""
    selected = polygons[instance]
    points = np.split(selected.points.numpy(), selected.part_starts[1:-1].numpy())
    return list(zip(points, selected.holes.tolist(), strict=False))


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
@settings(max_examples=15)
@given(seed=SEEDS)
def test_from_label_image_matches_pycocotools(coco, dtype, seed):
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    values = np.array([0, 0, 1, limits.min, limits.max, limits.max - 1, 1 << limits.bits - 2], dtype)
    labels = make_blocky_array(rng, np.append(values, rng.integers(limits.min, limits.max, 3, dtype)))
    expected_ids = np.unique(labels[labels != 0])
    expected = [
        coco.encode(np.asfortranarray(labels == value).view(np.uint8))["counts"] for value in expected_ids
    ]
    tensor = torch.from_numpy(labels)
    layouts = [
        tensor,
        torch.from_numpy(np.asfortranarray(labels)),
        torch.from_numpy(labels.repeat(2, 1))[:, ::2],
        labels[::-1].copy()[::-1],
        labels.astype(labels.dtype.newbyteorder(">")),
    ]
    for label_image in layouts:
        masks, ids = RLE.from_label_image(label_image)
        assert ids.dtype == (torch.uint64 if dtype == "uint64" else torch.int64)
        assert (masks.size, ids.tolist()) == (labels.shape, expected_ids.tolist())
        assert [entry["counts"].encode() for entry in masks.to_coco()] == expected


def test_label_image_round_trip_with_many_scattered_ids(two_threads):
    """The image has several bands of rows, and every object's box is about as large as the image."""
    rng = np.random.default_rng(0)
    values = np.append(0, rng.integers(1, 2**62, 30_000))
    labels = rng.choice(values, (700, 300)).repeat(3, 0).repeat(4, 1)
    masks, ids = RLE.from_label_image(labels)
    assert ids.tolist() == np.unique(labels[labels != 0]).tolist()
    assert np.array_equal(np.append(0, ids)[masks.to_label_image()], labels)


@given(seed=SEEDS)
def test_to_label_image_gives_overlap_to_first_mask(seed):
    rng = np.random.default_rng(seed)
    bits = make_blocky_array(rng, np.arange(32), max_side=150)
    masks = np.stack([bits >> index & 1 == 1 for index in range(6)])[rng.permutation(6)]
    label_image = encode_rle(torch.from_numpy(masks)).to_label_image()
    assert label_image.dtype == torch.int32
    assert np.array_equal(label_image, np.where(masks.any(0), masks.argmax(0) + 1, 0))


@pytest.mark.parametrize("size", [(0, 0), (0, 5), (5, 0), (3, 4)])
def test_empty_inputs(size):
    masks, ids = RLE.from_label_image(torch.zeros(size, dtype=torch.int32))
    assert (len(masks), masks.size, ids.shape) == (0, size, (0,))
    assert torch.equal(masks.to_label_image(), torch.zeros(size, dtype=torch.int32))
    assert masks.to_polygons(1.0).transform(torch.eye(3)[:2]).to_coco() == []
    assert encode_rle(torch.zeros(2, *size, dtype=torch.bool)).to_polygons().to_coco() == [[], []]


@given(seed=SEEDS)
def test_exact_polygons_are_valid_and_cover_mask(seed):
    shapely = pytest.importorskip("shapely")
    dense = make_noise_masks(seed)
    masks = encode_rle(torch.from_numpy(dense))
    polygons = masks.to_polygons()
    assert_same_rle(rasterize_rle(polygons, masks.size), masks)
    for instance, mask in enumerate(dense):
        components = []
        for points, is_hole in get_rings(polygons, instance):
            if is_hole:
                components[-1][1].append(points)
            else:
                components.append((points, []))
        actual = shapely.MultiPolygon(components)
        assert actual.is_valid, shapely.is_valid_reason(actual)
        rows, columns = mask.nonzero()
        expected = shapely.union_all(shapely.box(columns, rows, columns + 1, rows + 1))
        assert actual.symmetric_difference(expected).is_empty


@settings(max_examples=40)
@given(seed=SEEDS, tolerance=st.sampled_from([0.3, 0.75, 1.0, 2.5, 100.0]))
def test_simplified_parts_stay_within_tolerance(seed, tolerance):
    shapely = pytest.importorskip("shapely")
    masks = encode_rle(torch.from_numpy(make_noise_masks(seed)))
    exact, simplified = masks.to_polygons(), masks.to_polygons(tolerance)
    assert torch.equal(simplified.holes, exact.holes)
    for instance in range(len(masks)):
        for (a, _), (b, _) in zip(get_rings(exact, instance), get_rings(simplified, instance), strict=True):
            assert shapely.MultiPoint(b).convex_hull.area > 0
            distance = shapely.hausdorff_distance(shapely.LinearRing(a), shapely.LinearRing(b), densify=0.1)
            assert distance <= tolerance + 1e-9


@pytest.mark.parametrize("shape", ["disk", "comb"])
def test_simplification_of_long_outlines(shape):
    """A comb whose teeth grow steadily exceeds the depth at which the simplifier starts to bisect."""
    shapely = pytest.importorskip("shapely")
    rows, columns = torch.arange(400)[:, None], torch.arange(400)
    disk = torch.hypot(rows - 200.0, columns - 200.0) < 190
    mask = disk if shape == "disk" else (rows == 0) | ((columns % 2 == 0) & (rows < columns))
    exact, simplified = (encode_rle(mask[None]).to_polygons(tolerance).points for tolerance in (0, 1.5))
    assert len(simplified) < len(exact) * (0.1 if shape == "disk" else 0.8)
    assert shapely.hausdorff_distance(shapely.LinearRing(exact), shapely.LinearRing(simplified)) <= 1.5


@given(seed=SEEDS)
def test_to_coco_matches_pycocotools_or_names_hole(coco, seed):
    ndimage = pytest.importorskip("scipy.ndimage")
    dense = make_noise_masks(seed, max_side=8)
    polygons = encode_rle(torch.from_numpy(dense)).to_polygons()
    for instance, mask in enumerate(dense):
        components, count = ndimage.label(mask)
        regions = [components == value for value in range(1, count + 1)]
        if any((ndimage.binary_fill_holes(region) != region).any() for region in regions):
            with pytest.raises(ValueError, match="instance 1 has a hole"):
                Polygons.cat([Polygons.from_coco([[]]), polygons[instance]]).to_coco()
        elif count:
            (parts,) = json.loads(json.dumps(polygons[instance].to_coco()))
            assert np.array_equal(coco.decode(coco.merge(coco.frPyObjects(parts, *mask.shape))), mask)


def test_to_coco_inverts_from_coco_and_omits_degenerate_parts():
    segmentations = [[[0.25, 0, 0, 4, 6, 4], [7, 7, 8, 7, 8, 1e-3]], [], [[1, 1, 2, 1, 2, 2]]]
    assert Polygons.from_coco(segmentations).to_coco() == segmentations
    assert Polygons.from_coco([[[0, 0, 0, 4, float("nan"), 4]]]).to_coco() == [[]]
    assert Polygons.from_contours(torch.rand(1, 2, 2)).to_coco() == [[]]


@settings(max_examples=25)
@given(seed=SEEDS)
def test_transform_matches_shapely(seed):
    shapely = pytest.importorskip("shapely")
    polygons = encode_rle(torch.from_numpy(make_noise_masks(seed))).to_polygons()
    matrices = np.random.default_rng(seed).normal(size=(3, 3, 2)).transpose(0, 2, 1)
    actual = polygons.transform(torch.from_numpy(matrices))
    for instance, matrix in enumerate(matrices):
        points = shapely.multipoints(polygons[instance].points.numpy())
        expected = shapely.affinity.affine_transform(points, [*matrix[:, :2].ravel(), *matrix[:, 2]])
        np.testing.assert_allclose(actual[instance].points, shapely.get_coordinates(expected), atol=1e-12)
        assert torch.equal(polygons.transform(matrix.tolist())[instance].points, actual[instance].points)
    # A matrix that requires a gradient selects the PyTorch path, which a GPU uses too.
    differentiable = polygons.transform(torch.from_numpy(matrices).requires_grad_())
    assert differentiable.points.requires_grad and torch.equal(differentiable.points, actual.points)
    assert torch.equal(actual.holes, polygons.holes)


def test_results_stay_on_input_device(backend, device):
    labels = torch.tensor([[0, 9, 9], [4, 0, 9]], device=device)
    masks, ids = RLE.from_label_image(labels)
    assert_same_rle(masks, encode_rle(labels == ids[:, None, None]))
    flipped = masks.to_polygons().transform(np.array([[-1, 0, 3], [0, 1, 0]]))
    assert flipped.to_coco()[0] == [[2, 1, 2, 2, 3, 2, 3, 1]]
    label_image = rasterize_rle(flipped, (2, 3)).to_label_image()
    assert label_image.tolist() == [[2, 2, 0], [2, 0, 1]]
    assert masks.device == ids.device == flipped.device == label_image.device == labels.device


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: RLE.from_label_image(torch.zeros(2, 2)), TypeError, "label_image must be torch.int64"),
        (lambda: RLE.from_label_image(np.zeros((2, 2), bool)), TypeError, "integer dtype, not bool"),
        (lambda: RLE.from_label_image([[1]]), TypeError, "label_image must be a tensor"),
        (lambda: RLE.from_label_image(np.zeros((2, 2, 3), int)), ValueError, r"shape \[H, W\]"),
        (lambda: RLE.from_label_image(np.zeros((0, 2**20 + 1), int)), ValueError, "height and width"),
        (lambda: RLE.from_coco([]).to_polygons(-1), ValueError, "tolerance"),
        (lambda: RLE.from_coco([]).to_polygons(float("nan")), ValueError, "tolerance"),
        (
            lambda: RLE(torch.tensor([0, 9]), torch.tensor([0, 2]), (2, 2)).to_label_image(),
            ValueError,
            "mask 0",
        ),
        (
            lambda: Polygons.from_coco([[]]).transform(np.eye(3)),
            ValueError,
            r"matrix must have shape \[2, 3\]",
        ),
        (lambda: Polygons.from_coco([[]]).transform(np.ones((2, 2, 3))), ValueError, r"\[1, 2, 3\]"),
        (lambda: Polygons.from_coco([[]]).transform("flip"), TypeError, "matrix must be numeric"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
