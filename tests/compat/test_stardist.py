import inspect
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast.compat import stardist as compat
from tests.cells import compute_agreement, label_images, make_cells, make_predictions

stardist = pytest.importorskip("stardist")

INTEGER_DTYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]
seeds = st.integers(0, 1 << 30)


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_matches_stardist(name, *arguments, **options):
    actual, expected = (getattr(library, name)(*arguments, **options) for library in (compat, stardist))
    assert type(actual) is type(expected)
    for pair in zip(actual, expected, strict=True) if type(actual) is tuple else [(actual, expected)]:
        assert_identical(*pair)


def compute_nms_agreement(*arguments, **options):
    return compute_agreement(
        *(library.non_maximum_suppression(*arguments, **options)[0] for library in (compat, stardist))
    )


@pytest.mark.parametrize("name", compat.__all__)
def test_signatures_match_stardist(name):
    def get_parameters(library):
        return [(p.name, p.default) for p in inspect.signature(getattr(library, name)).parameters.values()]

    assert get_parameters(compat) == get_parameters(stardist)


@given(
    label_images(70),
    st.sampled_from([*INTEGER_DTYPES, "f4", "?", ">u2"]),
    st.integers(3, 100),
    st.tuples(st.integers(1, 5), st.sampled_from([1, 1, 2, 3, 8, 20])),
)
def test_star_dist(labels, dtype, rays, grid):
    assert_matches_stardist("star_dist", labels.astype(dtype), rays, grid)


@pytest.mark.parametrize("rays", [12, 32, 96])
@pytest.mark.parametrize(("size", "radius"), [((200, 200), 70), ((40, 9000), 15), ((9000, 40), 15)])
def test_star_dist_with_long_rays_and_large_coordinates(two_threads, rays, size, radius):
    """At large coordinates, float32 rounds the same ray step differently for adjacent pixels."""
    assert_matches_stardist("star_dist", make_cells(4 if radius > 50 else 20, size, radius), rays, (2, 1))


def test_star_dist_accepts_batched_tensors():
    images = np.stack([make_cells(9, (40, 50), seed=seed) for seed in range(3)])
    distances = compat.star_dist(torch.from_numpy(images), n_rays=16, grid=(2, 4))
    assert_identical(distances.numpy(), np.stack([stardist.star_dist(image, 16, (2, 4)) for image in images]))


@pytest.mark.filterwarnings("ignore:.*background")
@given(label_images(), st.sampled_from(INTEGER_DTYPES), st.sampled_from([None, 3, (2, 1), (0.3, 1.7)]))
def test_edt_prob(labels, dtype, anisotropy):
    actual, expected = (library.edt_prob(labels.astype(dtype), anisotropy) for library in (compat, stardist))
    np.testing.assert_allclose(actual, expected, rtol=0 if anisotropy is None else 3e-7, strict=True)


def test_edt_prob_with_wide_image(two_threads):
    assert_matches_stardist("edt_prob", make_cells(40, (150, 1100), 30))


def test_edt_prob_warns_for_constant_labels():
    with pytest.warns(UserWarning, match="no boundary"):
        assert compat.edt_prob(np.full((3, 3), 7)).tolist() == [[0.5] * 3, [0.5, 1, 0.5], [0.5] * 3]


@pytest.mark.parametrize("name", ["star_dist", "edt_prob"])
def test_negative_labels_and_memory_layouts(name):
    labels = make_cells(12, (40, 50), 6) - 2
    unaligned = np.frombuffer(b"\0" + labels.tobytes(), labels.dtype, offset=1).reshape(labels.shape)
    for image in (labels, labels.astype("i1"), labels.T, labels[::-1, ::2], unaligned):
        assert_matches_stardist(name, image)


def test_70000_labels_stay_distinct():
    labels = np.random.default_rng(0).permutation(70_000).reshape(250, 280) + 1
    labels[0, :2] = 5, 5 + 65_536  # equal when truncated to 16 bits
    assert (compat.star_dist(labels, 4) == 0.5).all()
    assert (compat.edt_prob(labels) == 1).all()
    points = np.argwhere(labels)
    drawn = compat.polygons_to_label(np.full((70_000, 8), 0.4), points, labels.shape)
    assert_identical(drawn.ravel(), np.arange(1, 70_001, dtype=np.int32))


def test_64_bit_labels():
    labels = make_cells(12, (40, 50), 6)
    for name in ("star_dist", "edt_prob"):
        assert_identical(
            getattr(compat, name)(labels.astype(np.int64) << 40), getattr(stardist, name)(labels)
        )


@pytest.mark.parametrize("threshold", [0.1, 0.3, 0.5, 0.7])
@pytest.mark.parametrize(("rays", "grid"), [(32, (1, 1)), (8, (2, 2)), (67, (4, 2))])
def test_nms_agrees_with_stardist(two_threads, threshold, rays, grid):
    """One differing decision can change several later ones, so agreement is averaged over images."""
    predictions = (
        make_predictions(compat, make_cells(120, (256, 256), 7, seed), rays, grid, seed=seed)
        for seed in range(4)
    )
    assert (
        np.mean(
            [compute_nms_agreement(*prediction, grid, nms_thresh=threshold) for prediction in predictions]
        )
        >= 0.97
    )


@pytest.mark.parametrize("threshold", [0, 0.3, 0.6])
@pytest.mark.parametrize("use_kdtree", [True, False])
@pytest.mark.parametrize(("low", "high"), [(5, 5), (6, 9)])
def test_nms_with_dense_candidates(threshold, use_kdtree, low, high):
    """Every pixel is a candidate, so many overlaps are near the threshold and differences propagate."""
    rng = np.random.default_rng(0)
    dist, prob = rng.uniform(low, high, (48, 48, 16)), rng.random((48, 48))
    assert (
        compute_nms_agreement(dist, prob, nms_thresh=threshold, prob_thresh=0, use_kdtree=use_kdtree) >= 0.97
    )


@given(
    seeds,
    st.sampled_from(["f4", "f8", "f2"]),
    st.sampled_from([(1, 1), (2, 4), [8.0, 1]]),
    st.sampled_from([None, 0, 2, -1, 50, ((0, 3), (1, 0))]),
    st.sampled_from([0, 0.5, 1]),
)
def test_nms_outputs_match_stardist(seed, dtype, grid, b, prob_thresh):
    """Axis-aligned rectangles have integer crossings, so results are exact. Scores include ties and NaN."""
    rng = np.random.default_rng(seed)
    dist, prob = np.zeros((17, 13, 8), dtype), rng.integers(0, 9, (17, 13)).astype(dtype) / 8
    half_side = rng.integers(1, 5, (17, 13, 1)) + 0.5
    dist[..., ::2], dist[..., 1::2], prob[::5, ::3] = half_side, half_side * math.sqrt(2), math.nan
    arguments = dist.transpose(1, 0, 2), prob.T, grid, b
    assert_matches_stardist("non_maximum_suppression", *arguments, prob_thresh=prob_thresh)


def test_nms_with_zero_and_huge_radii():
    prob = np.linspace(1, 0.6, 400).reshape(20, 20)
    for radius, count in ((0, 400), (1e30, 1)):
        assert len(compat.non_maximum_suppression(np.full((20, 20, 8), radius), prob, b=0)[0]) == count


def test_nms_is_independent_of_thread_count(two_threads):
    arguments = make_predictions(compat, make_cells(120, (256, 256)), noise=0.3)
    points = compat.non_maximum_suppression(*arguments, nms_thresh=0.7)[0]
    torch.set_num_threads(1)
    assert_identical(compat.non_maximum_suppression(*arguments, nms_thresh=0.7)[0], points)


@pytest.mark.deep
def test_nms_with_one_million_candidates():
    """No kept polygon covers the center of another, and every pixel is near a kept polygon."""
    prob = np.random.default_rng(0).uniform(0.6, 1, (1024, 1024))
    points, _, dist = compat.non_maximum_suppression(np.full((1024, 1024, 32), 10, "f4"), prob, b=0)
    assert_identical(
        compat.polygons_to_label(dist / 2, points, prob.shape)[tuple(points.T)] - 1,
        np.arange(len(points), dtype="i4"),
    )
    assert compat.polygons_to_label(dist * 1.2, points, prob.shape).all()


@settings(max_examples=200)
@given(
    seeds,
    st.integers(0, 8),
    st.sampled_from([1, 3, 4, 8, 12, 32]),
    st.sampled_from(["i8", "f4", "f8"]),
    st.sampled_from([(1, 1), (2, 0.5), (-1.3, 0.7)]),
    st.sampled_from([None, -math.inf, 1]),
)
def test_polygons_to_label(seed, count, rays, dtype, scale, thr):
    """Integer inputs put vertices and edges on pixel centers. Negative distances cause self-intersections."""
    rng = np.random.default_rng(seed)
    dist = rng.uniform(rng.choice([-4, 0, 9]), 10, (count, rays)).astype(dtype)
    points = rng.uniform(-5, 45, (count, 2)).astype(rng.choice(["i8", dtype]))
    options = {} if thr is None else {"prob": rng.integers(0, 4, count), "thr": thr}
    assert_matches_stardist("polygons_to_label", dist, points, (40, 23), scale_dist=scale, **options)


def test_polygons_to_label_with_predictions_and_huge_polygon(two_threads):
    points, prob, dist = compat.non_maximum_suppression(*make_predictions(compat, make_cells(60, (150, 200))))
    dist[-1] = 1e9
    assert_matches_stardist("polygons_to_label", dist, points, (150, 200), prob)


def test_empty_images():
    assert_matches_stardist("star_dist", np.zeros((0, 5), int))
    assert compat.edt_prob(np.zeros((0, 5), int)).shape == (0, 5)
    assert_matches_stardist("non_maximum_suppression", np.zeros((0, 5, 8)), np.zeros((0, 5)))
    assert_matches_stardist("polygons_to_label", np.ones((1, 8)), np.ones((1, 2)), (0, 5))


def test_nms_verbose_prints_summary(capsys):
    compat.non_maximum_suppression(np.full((2, 2, 8), 9), np.ones((2, 2)), b=0, verbose=True)
    assert capsys.readouterr().out.startswith("Kept 1 of 4 polygons")


VALID_ARGUMENTS = {
    "star_dist": {"a": np.eye(6, dtype=int)},
    "edt_prob": {"lbl_img": np.eye(6, dtype=int)},
    "non_maximum_suppression": {"dist": np.ones((6, 6, 8)), "prob": np.ones((6, 6))},
    "polygons_to_label": {"dist": np.ones((1, 8)), "points": np.ones((1, 2)), "shape": (6, 6)},
}


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("star_dist", {"a": np.ones((2, 6, 6), int)}, "a must be 2-dimensional"),
        ("star_dist", {"a": np.full((6, 6), math.nan)}, "NaN"),
        ("star_dist", {"a": np.ones((6, 6), complex)}, "a must contain real numbers"),
        ("star_dist", {"n_rays": 2}, "n_rays must be from 3"),
        ("star_dist", {"grid": (0, 1)}, "grid must be from 1"),
        ("star_dist", {"grid": (1.5, 1)}, "grid must be an integer"),
        ("star_dist", {"grid": 2}, "grid must be two"),
        ("star_dist", {"mode": "gpu"}, "mode must be one of"),
        ("edt_prob", {"lbl_img": np.ones((2, 6, 6), int)}, "2D only"),
        ("edt_prob", {"lbl_img": np.full((6, 6), math.inf)}, "infinity"),
        ("edt_prob", {"anisotropy": (0, 1)}, "anisotropy must be from"),
        ("edt_prob", {"anisotropy": (1, 1, 1)}, "anisotropy must be two"),
        ("non_maximum_suppression", {"dist": np.ones((6, 5, 8))}, r"dist must be \[h, w, rays\]"),
        ("non_maximum_suppression", {"dist": np.ones((6, 6, 0))}, r"dist must be \[h, w, rays\]"),
        ("non_maximum_suppression", {"dist": np.full((6, 6, 8), math.nan)}, "dist must be finite"),
        ("non_maximum_suppression", {"prob": np.ones((6, 6, 1))}, "prob must be 2-dimensional"),
        ("non_maximum_suppression", {"grid": (3, 1)}, "powers of 2"),
        ("non_maximum_suppression", {"b": (1, 1)}, "b must be"),
        ("non_maximum_suppression", {"b": 1.5}, "b must be an integer"),
        ("non_maximum_suppression", {"nms_thresh": -1}, "nms_thresh must be from 0"),
        ("polygons_to_label", {"dist": np.full((1, 8), math.nan)}, "must be finite"),
        ("polygons_to_label", {"dist": np.ones((1, 0))}, "at least one ray"),
        ("polygons_to_label", {"points": np.ones((1, 3))}, r"\[N, 2\]"),
        ("polygons_to_label", {"prob": np.ones(2)}, r"\[N\]"),
        ("polygons_to_label", {"shape": (6, 6, 6)}, "shape must be"),
    ],
)
def test_invalid_arguments_raise(name, overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(compat, name)(**VALID_ARGUMENTS[name] | overrides)
