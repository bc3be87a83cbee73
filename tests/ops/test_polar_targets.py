import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import Polygons, locations, polar_decode, polar_iou_loss, polar_targets, reference
from tests.assertions import assert_traceable, parametrize_kernel_backends
from tests.generators import make_degenerate_segmentations, make_rectangle, make_stars, make_strided

ONE_LEVEL = {"strides": (8,), "size_bounds": ()}
FINE_LEVELS = {"strides": (4, 8, 16), "size_bounds": (12, 24)}


def compute_targets(device, shapes, size=(64, 64), batch_size=1, **options):
    """Instance n has label n and image index `n % batch_size`."""
    polygons = (shapes if isinstance(shapes, Polygons) else Polygons.from_coco(shapes)).to(device)
    index = torch.arange(len(polygons), device=device)
    if "crowd" in options:
        options["crowd"] = torch.as_tensor(options["crowd"], device=device)
    return polar_targets(polygons, index, index % batch_size, batch_size, size, **options)


def get_origins(targets, instance):
    return [tuple(xy) for xy in targets.origins[targets.valid & (targets.instance == instance)].tolist()]


def assert_matches_reference(device, polygons, size, batch_size, **options):
    actual = compute_targets(device, polygons, size, batch_size, **options)
    index = torch.arange(len(polygons))
    expected = reference.polar_targets(polygons, index, index % batch_size, batch_size, size, **options)
    for name, value in vars(expected).items():
        if name != "offsets":
            torch.testing.assert_close(
                getattr(actual, name).cpu(), value, msg=lambda text, n=name: f"{n}: {text}"
            )
    if expected.offsets is None:
        assert actual.offsets is None
    else:  # ties between equidistant points may resolve differently
        assert (
            (actual.offsets.cpu() - expected.offsets).abs() > 1e-3
        ).sum() <= 0.02 * expected.offsets.numel()


def test_locations():
    assert locations((5, 9), (4, 7)).tolist() == [
        [2, 2],
        [6, 2],
        [10, 2],
        [2, 6],
        [6, 6],
        [10, 6],
        [3, 3],
        [10, 3],
    ]


def test_known_values(backend, device):
    # The centroid is (24, 24). Locations 12 and 36 are exactly 1.5 strides away, so they are negative.
    targets = compute_targets(device, [[make_rectangle(8, 8, 40, 40)]], rays=4, mode="ray")
    assert targets.labels.shape == (1, 64 + 16 + 4 + 1 + 1)
    assert targets.index[targets.valid].tolist() == (targets.labels[0] == 0).nonzero()[:, 0].tolist()
    assert get_origins(targets, 0) == [(20, 20), (28, 20), (20, 28), (28, 28)]
    assert targets.distances[0].tolist() == [20, 20, 12, 12]
    assert targets.centerness[0].item() == pytest.approx(0.6**0.5)


def test_padding_rows_have_neutral_values(backend, device):
    targets = compute_targets(device, [[make_rectangle(8, 8, 40, 40)]])
    padding = ~targets.valid
    assert padding.any() and (targets.distances[padding] == 1).all()
    for name in ("index", "instance", "origins", "offsets", "centerness"):
        assert not getattr(targets, name)[padding].any()


def test_bounds_are_inclusive_on_both_levels(backend, device):
    # The only location, (4, 4), is at distance 4 from every side.
    targets = compute_targets(
        device, [[make_rectangle(0, 0, 8, 8)]], (8, 8), strides=(8, 9), size_bounds=(4,)
    )
    assert targets.labels.tolist() == [[0, 0]]


def test_location_on_box_edge_is_negative(backend, device):
    assert not compute_targets(device, [[make_rectangle(4, 4, 12, 12)]]).valid.any()


def test_assignment_prefers_smallest_box_then_lowest_index(backend, device):
    large, small = [make_rectangle(8, 8, 32, 32)], [make_rectangle(17, 17, 23, 23)]
    targets = compute_targets(device, [large, small, small], **ONE_LEVEL)
    assert [len(get_origins(targets, n)) for n in range(3)] == [8, 1, 0]


def test_crowds_are_ignored_except_where_positive(backend, device):
    shapes = [[make_rectangle(0, 0, 24, 16)], [make_rectangle(10, 10, 14, 14)]]
    targets = compute_targets(
        device, shapes, (24, 32), crowd=[True, False], ensure_positive=True, **ONE_LEVEL
    )
    assert targets.labels.view(3, 4).tolist() == [[-2, -2, -2, -1], [-2, 1, -2, -1], [-1] * 4]


def test_ensure_positive_assigns_nearest_free_locations_in_order(backend, device):
    tiny, outside = [make_rectangle(13, 13, 14, 15)], [make_rectangle(500, -90, 510, -80)]
    targets = compute_targets(device, [tiny, tiny, tiny, outside, []], ensure_positive=True)
    assert [get_origins(targets, n) for n in range(5)] == [[(12, 12)], [(12, 20)], [(20, 12)], [(60, 4)], []]


def test_ensure_positive_with_more_instances_than_locations(backend, device):
    targets = compute_targets(
        device, [[make_rectangle(1, 1, 2, 2)]] * 3, (8, 16), ensure_positive=True, **ONE_LEVEL
    )
    assert targets.labels.tolist() == [[0, 1]]


@pytest.mark.parametrize("mode", ["ray", "sector"])
@pytest.mark.parametrize("ensure_positive", [False, True])
def test_matches_reference(backend, device, mode, ensure_positive):
    polygons = Polygons.from_coco(make_degenerate_segmentations(20, (61, 83)))
    options = {
        "mode": mode,
        "ensure_positive": ensure_positive,
        "crowd": torch.arange(20) % 7 == 0,
        **FINE_LEVELS,
    }
    assert_matches_reference(device, polygons, (61, 83), 3, **options)


def test_matches_reference_with_default_options(backend, device):
    assert_matches_reference(
        device, Polygons.from_contours(make_stars(6, (700, 500)) * 2 - 200), (700, 500), 2
    )


@given(
    st.sampled_from([0.3, 1, 1.5, 2.2, math.inf]),
    st.sampled_from([(5, 10), (8, 9), (3, 30), (10, 10)]),
    st.integers(0, 99),
)
@settings(max_examples=8)
@pytest.mark.quick_interpreted_cases(0)
def test_every_positive_has_row_with_any_options(backend, device, radius, bounds, seed):
    polygons = Polygons.from_contours(make_stars(3, (30, 40), points=5, seed=seed))
    options = {"strides": (3, 4, 8), "size_bounds": bounds, "radius": min(radius, 1e6), "rays": 6}
    assert_matches_reference(device, polygons, (30, 40), 2, **options)
    targets = compute_targets(device, polygons, (30, 40), 2, **options | {"radius": radius})
    assert targets.valid.sum() == (targets.labels >= 0).sum()


def test_instance_count_is_unlimited(backend, device):
    tiny_squares = [
        [make_rectangle(x + 3, y + 3, x + 5, y + 5)] for y in range(0, 120, 8) for x in range(0, 160, 8)
    ]
    targets = compute_targets(device, tiny_squares, (120, 160), rays=4, radius=0.5, **ONE_LEVEL)
    assert targets.labels.tolist() == [list(range(300))]


@pytest.mark.parametrize("mode", ["ray", "sector"])
def test_degenerate_shapes_have_finite_labels_loss_and_gradients(backend, device, mode):
    pixel, line, collinear = make_rectangle(4, 4, 5, 5), make_rectangle(0, 12, 40, 13), [0, 0, 20, 20, 40, 40]
    shapes = [[pixel], [line], [collinear], [[50, 9] * 3], [[0, 0, 9, math.nan, 9, 9]]]
    targets = compute_targets(device, shapes, mode=mode, ensure_positive=True)
    assert targets.instance[targets.valid].unique().tolist() == [0, 1, 2, 3]
    pred = torch.ones_like(targets.distances, requires_grad=True)
    loss = polar_iou_loss(pred, targets.distances, targets.centerness)
    loss.backward()
    contours = polar_decode(targets.origins, targets.distances, targets.offsets)
    assert loss.isfinite() and pred.grad.isfinite().all() and contours.isfinite().all()


def test_empty_images_and_batches(backend, device):
    targets = compute_targets(device, [[make_rectangle(8, 8, 40, 40)]], batch_size=2)
    assert (targets.labels[1] == -1).all() and targets.valid.any()
    targets = compute_targets(device, [], batch_size=2, ensure_positive=True)
    assert (targets.labels == -1).all() and targets.distances.shape == (0, 36)
    assert not compute_targets(device, [[]], ensure_positive=True).valid.any()


def test_any_strides_and_integer_dtypes(backend, device):
    polygons, index = (
        Polygons.from_contours(make_stars(4, (64, 64))).to(device),
        torch.arange(4, device=device),
    )
    actual = polar_targets(
        polygons, index.int(), make_strided(index % 2), 2, (64, 64), crowd=make_strided(index == 3)
    )
    torch.testing.assert_close(
        vars(actual), vars(compute_targets(device, polygons, batch_size=2, crowd=index == 3))
    )


def test_result_is_independent_of_thread_count(two_threads):
    polygons = Polygons.from_contours(make_stars(200, (200, 300)))
    assert_matches_reference("cpu", polygons, (200, 300), 4, ensure_positive=True, **FINE_LEVELS)


@parametrize_kernel_backends
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    polygons, index = (
        Polygons.from_contours(make_stars(2, (40, 40))).to(device),
        torch.arange(2, device=device),
    )

    def compute_both_modes(labels):
        rays = polar_targets(polygons, labels, labels, 2, (40, 40), rays=4, mode="ray")
        sectors = polar_targets(polygons, labels, labels, 2, (40, 40), rays=4, crowd=labels > 0, **ONE_LEVEL)
        return rays.labels, rays.distances, sectors.labels, sectors.offsets

    assert_traceable(compute_both_modes, index)


@pytest.mark.parametrize(
    ("overrides", "error_type"),
    [
        ({"labels": torch.tensor([0, 1])}, ValueError),
        ({"labels": torch.tensor([0.0])}, TypeError),
        ({"labels": torch.tensor([-1])}, ValueError),
        ({"image_index": torch.tensor([2])}, ValueError),
        ({"image_index": torch.tensor([-1])}, ValueError),
        ({"batch_size": -1}, ValueError),
        ({"image_size": (0, 8)}, ValueError),
        ({"image_size": 64}, TypeError),
        ({"strides": ()}, ValueError),
        ({"strides": (8, 16, 0, 64, 128)}, ValueError),
        ({"strides": (128, 64, 32, 16, 8)}, ValueError),
        ({"size_bounds": (64,)}, ValueError),
        ({"size_bounds": (64, 32, 256, 512)}, ValueError),
        ({"radius": 0}, ValueError),
        ({"radius": math.nan}, ValueError),
        ({"rays": 2}, ValueError),
        ({"mode": "rays"}, ValueError),
        ({"crowd": torch.tensor([True, False])}, ValueError),
    ],
)
def test_invalid_arguments_raise(overrides, error_type):
    polygons, zero = Polygons.from_coco([[make_rectangle(0, 0, 4, 4)]]), torch.tensor([0])
    arguments = {"labels": zero, "image_index": zero, "batch_size": 2, "image_size": (8, 8)}
    with pytest.raises(error_type, match=next(iter(overrides))):
        polar_targets(polygons, **arguments | overrides)
