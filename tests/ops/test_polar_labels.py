"""polar_encode and polar_decode. Assignment is in test_polar_targets.py."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import Polygons, polar_decode, polar_encode, reference, use_backend
from tests.assertions import assert_traceable, parametrize_kernel_backends
from tests.generators import (
    make_blobs,
    make_degenerate_segmentations,
    make_rectangle,
    make_stars,
    make_strided,
    segmentations,
)

MODES = ["ray", "sector"]


def encode_on_device(device, polygons, origins, instance=None, **options):
    origins = torch.as_tensor(origins, dtype=torch.float64)
    instance = torch.arange(len(origins)) % len(polygons) if instance is None else instance
    distances, offsets = polar_encode(polygons.to(device), origins.to(device), instance.to(device), **options)
    return distances.cpu(), None if offsets is None else offsets.cpu()


def compute_distance_to_outline(polygons, instance, points):
    """Return the [M,rays] distances from `points` [M,rays,2] to the outline of their instance."""
    rows = []
    for n, row in zip(instance.tolist(), points, strict=True):
        a = polygons[n].points
        edges, relative = a[polygons[n].compute_next_point_indices()] - a, row[:, None] - a
        t = ((relative * edges).sum(2) / edges.square().sum(1)).nan_to_num().clamp(0, 1)
        rows.append((relative - t[..., None] * edges).norm(dim=2).amin(1))
    return torch.stack(rows)


def assert_matches_reference(device, polygons, origins, **options):
    instance = torch.arange(len(origins)) % len(polygons)
    distances, offsets = encode_on_device(device, polygons, origins, **options)
    torch.testing.assert_close(distances, reference.polar_encode(polygons, origins, instance, **options)[0])
    if offsets is not None:  # ties may resolve differently, so check that the point is on the outline
        assert offsets.abs().max() <= 180 / offsets.shape[1] + 1e-5
        points = polar_decode(origins.double(), distances.double(), offsets.double())
        assert compute_distance_to_outline(polygons, instance, points).where(distances > 1e-6, 0).max() < 1e-3


@pytest.mark.parametrize("backend_name", ["reference", "cpu"])
@pytest.mark.parametrize("rays", [4, 7, 36])
def test_matches_shapely(backend_name, rays):
    shapely = pytest.importorskip("shapely")
    shapes, origins = make_degenerate_segmentations(25, (60, 80)), torch.rand(25, 2, dtype=torch.float64) * 70
    with use_backend(backend_name):
        ray_distances, _ = encode_on_device("cpu", Polygons.from_coco(shapes), origins, rays=rays, mode="ray")
        sector_distances, offsets = encode_on_device("cpu", Polygons.from_coco(shapes), origins, rays=rays)
    points = polar_decode(origins, sector_distances.double(), offsets.double())
    angles = np.arange(rays + 1) * 2 * np.pi / rays
    for m, (parts, origin) in enumerate(zip(shapes, origins.numpy(), strict=True)):
        outline = shapely.MultiLineString([np.reshape(part + part[:2], (-1, 2)) for part in parts])
        far = origin + 1e3 * np.stack([np.sin(angles), np.cos(angles)], 1)
        for k in range(rays):
            ray, wedge = shapely.LineString([origin, far[k]]), shapely.Polygon([origin, far[k], far[k + 1]])
            for actual, region in ((ray_distances, ray), (sector_distances, wedge)):
                intersections = shapely.get_coordinates(outline.intersection(region)) - origin
                assert actual[m, k].item() == pytest.approx(
                    np.hypot(*intersections.T).max(initial=1e-6), rel=1e-5
                )
            if sector_distances[m, k] > 1e-6:
                assert outline.distance(shapely.Point(points[m, k].tolist())) < 1e-4


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rays", [4, 17, 36, 360])
def test_matches_reference(backend, device, mode, rays):
    polygons = Polygons.from_coco(make_degenerate_segmentations(6, (60, 80)))
    assert_matches_reference(device, polygons, torch.rand(12, 2) * 70, rays=rays, mode=mode)


@pytest.mark.parametrize("mode", MODES)
def test_vertices_on_rays(backend, device, mode):
    polygons = Polygons.from_masks(make_blobs(4, (24, 24)))
    assert_matches_reference(device, polygons, torch.randint(0, 25, (16, 2)), rays=8, mode=mode)


@given(segmentations, st.integers(4, 40), st.tuples(st.integers(0, 400), st.integers(0, 400)))
@settings(max_examples=15)
def test_sector_distance_is_at_least_its_ray_distances(backend, device, shapes, rays, origin):
    polygons, origins = Polygons.from_coco(shapes), torch.tensor([origin]) / 10
    ray_distances, _ = encode_on_device(device, polygons, origins, rays=rays, mode="ray")
    sector_distances, _ = encode_on_device(device, polygons, origins, rays=rays)
    assert (sector_distances >= torch.maximum(ray_distances, ray_distances.roll(-1, 1))).all()
    farthest = (polygons[0].points - origins).norm(dim=1).max()
    assert sector_distances.max().item() == pytest.approx(farthest.item(), rel=1e-5, abs=2e-6)


def test_known_values(backend, device):
    polygons = Polygons.from_coco([[make_rectangle(-1, -2, 3, 4)]])
    distances, offsets = encode_on_device(device, polygons, [[0, 0]], rays=4, mode="ray")
    assert distances.tolist() == [[4, 3, 2, 1]] and offsets is None
    distances, offsets = encode_on_device(device, polygons, [[0, 0]], rays=4)
    assert distances[0].tolist() == pytest.approx([5, 13**0.5, 5**0.5, 17**0.5])
    corners = polar_decode(torch.zeros(1, 2), distances, offsets)[0]
    torch.testing.assert_close(corners, torch.tensor([[3.0, 4], [3, -2], [-1, -2], [-1, 4]]))


def test_result_is_independent_of_part_order(backend, device):
    near, far = make_rectangle(-1, -1, 1, 1), make_rectangle(5, -1, 7, 1)
    distances, _ = encode_on_device(
        device, Polygons.from_coco([[near, far], [far, near]]), [[0, 0]] * 2, rays=4, mode="ray"
    )
    assert distances.tolist() == [[1, 7, 1, 1]] * 2


def test_origin_on_outline_intersects_collinear_edges(backend, device):
    polygons = Polygons.from_coco([[make_rectangle(0, 0, 4, 4)], [[0, 0, 2, 0, 5, 0]]])
    distances, _ = encode_on_device(device, polygons, [[0, 0], [1, 0]], rays=8, mode="ray")
    expected = [[4, 32**0.5, 4, 0, 0, 0, 0, 0], [0, 0, 4, 0, 0, 0, 1, 0]]
    torch.testing.assert_close(distances, torch.tensor(expected).clamp(min=1e-6), rtol=1e-6, atol=0)


@pytest.mark.parametrize("mode", MODES)
def test_no_intersection_returns_min_distance(backend, device, mode):
    square = [make_rectangle(0, 0, 4, 4)]
    polygons = Polygons.from_coco([[], [[0, 0, 4, math.nan, 4, 4, 0, 4]], [[2, 2] * 3], square, square])
    origins = [[2, 2], [2, 2], [2, 2], [math.nan, 2], [2, math.inf]]
    distances, offsets = encode_on_device(device, polygons, origins, mode=mode)
    assert (distances == 1e-6).all() and (offsets is None or not offsets.any())


@pytest.mark.quick_interpreted_cases(0)
def test_vertex_count_is_unlimited(backend, device):
    polygons = Polygons.from_contours(make_stars(1, (500, 500), points=10_000))
    assert_matches_reference(device, polygons, polygons.centroids())


def test_no_origins(backend, device):
    distances, offsets = encode_on_device(
        device, Polygons.from_coco([]), torch.zeros(0, 2), torch.zeros(0, dtype=torch.long)
    )
    assert distances.shape == offsets.shape == (0, 36)


def test_any_strides(backend, device):
    polygons = Polygons.from_contours(make_stars(3, (40, 40))).to(device)
    origins, instance = polygons.centroids(), torch.arange(3, device=device)
    expected = polar_encode(polygons, origins, instance)
    torch.testing.assert_close(
        polar_encode(polygons, make_strided(origins), make_strided(instance)), expected
    )


@parametrize_kernel_backends
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device, mode):
    polygons = Polygons.from_contours(make_stars(2, (40, 40))).to(device)

    def round_trip(origins, instance):
        return polar_decode(origins, *polar_encode(polygons, origins, instance, rays=8, mode=mode))

    assert_traceable(round_trip, polygons.centroids().float(), torch.arange(2, device=device))


def test_decode_passes_gradcheck():
    arguments = [torch.rand(2, n, dtype=torch.float64, requires_grad=True) for n in (2, 5, 5)]
    assert torch.autograd.gradcheck(polar_decode, arguments)


def test_decode_computes_half_precision_in_float32():
    contours = polar_decode(
        torch.zeros(1, 2).half(), torch.full((1, 36), 2000.0).half(), torch.ones(1, 36).half()
    )
    torch.testing.assert_close(contours.norm(dim=2), torch.full((1, 36), 2000.0))


@pytest.mark.parametrize(
    ("overrides", "error_type"),
    [
        ({"polygons": [[0, 0, 1, 1, 2, 0]]}, TypeError),
        ({"origins": torch.zeros(1, 3)}, ValueError),
        ({"origins": torch.zeros(1, 2, requires_grad=True)}, ValueError),
        ({"instance": torch.tensor([0.0])}, TypeError),
        ({"instance": torch.tensor([1])}, ValueError),
        ({"instance": torch.tensor([-1])}, ValueError),
        ({"rays": 3}, ValueError),
        ({"rays": 361}, ValueError),
        ({"mode": "wedge"}, ValueError),
    ],
)
def test_invalid_arguments_raise(overrides, error_type):
    polygons = Polygons.from_coco([[make_rectangle(0, 0, 4, 4)]])
    arguments = {"polygons": polygons, "origins": torch.zeros(1, 2), "instance": torch.tensor([0])}
    with pytest.raises(error_type, match=next(iter(overrides))):
        polar_encode(**arguments | overrides)
