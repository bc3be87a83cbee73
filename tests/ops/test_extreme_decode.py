from itertools import product, takewhile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import extreme_decode, reference
from tests.assertions import assert_traceable, measure_peak_megabytes, parametrize_kernel_backends
from tests.generators import make_strided


def sum_monotonic_neighbors(line, i):
    """Sum the values on both sides of index `i` while they are non-increasing away from it."""
    steps = [(j, j - 1) for j in range(i + 1, len(line))], [(j, j + 1) for j in reversed(range(i))]
    return sum(
        line[j] for side in steps for j, _ in takewhile(lambda pair: line[pair[0]] <= line[pair[1]], side)
    )


def decode_by_brute_force(maps, k, peak_threshold, center_threshold, aggregation, center_weight):
    """Return all detections of one image as (score, label, cells), by descending score."""
    peaks = []
    for kind, heat in enumerate(maps[:4]):
        aggregated = np.zeros_like(heat)
        for c, y, x in np.ndindex(heat.shape):
            edge = (
                sum_monotonic_neighbors(heat[c, :, x], y)
                if kind % 2
                else sum_monotonic_neighbors(heat[c, y], x)
            )
            aggregated[c, y, x] = heat[c, y, x] + aggregation * edge
        maxima = [
            (min(aggregated[c, y, x], 1), c, y, x)
            for c, y, x in np.ndindex(heat.shape)
            if aggregated[c, y, x] == aggregated[c, max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2].max()
        ]
        peaks.append(
            [peak for peak in sorted(maxima, key=lambda peak: -peak[0])[:k] if peak[0] >= peak_threshold]
        )
    detections = []
    for group in product(*peaks):
        scores, labels, ys, xs = zip(*group, strict=True)
        if len(set(labels)) == 1 and (ys[0], xs[1], ys[2], xs[3]) == (min(ys), min(xs), max(ys), max(xs)):
            center = maps[4, labels[0], (ys[0] + ys[2]) // 2, (xs[1] + xs[3]) // 2]
            if center >= center_threshold:
                score = (sum(scores) + center_weight * center) / (4 + center_weight)
                detections.append((score, labels[0], list(zip(xs, ys, strict=True))))
    return sorted(detections, key=lambda detection: -detection[0])


def make_heatmaps(kind, *shape):
    batch, classes, height, width = shape
    noise = torch.rand(batch, 5, classes, height, width)
    if kind == "smooth":
        coarse = torch.rand(batch, 5 * classes, 2 + height // 3, 2 + width // 3)
        return F.interpolate(coarse, (height, width), mode="bilinear").view_as(noise) * 0.7
    return {
        "noise": noise * 0.7,
        "ties": (noise * 4).floor() / 4,
        "sparse": noise * (noise > 0.9),
        "high": noise * 0 + 0.9,
    }[kind]


HEATMAP_KINDS = ["noise", "smooth", "ties", "sparse", "high"]


def assert_matches_reference(heatmaps, offsets=None, **options):
    """Compare bitwise, and return the number of detections."""
    expected = reference.extreme_decode(heatmaps.cpu(), None if offsets is None else offsets.cpu(), **options)
    actual = [tensor.cpu() for tensor in extreme_decode(heatmaps, offsets, **options)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return int((expected[2] >= 0).sum())


def test_known_values(backend, device):
    heatmaps, offsets = torch.zeros(1, 5, 2, 8, 9), torch.zeros(1, 4, 2, 8, 9)
    heatmaps[0, 0, 1, 1, 2:7] = torch.tensor([0.3, 0.2, 0.5, 0.4, 0.1])  # 0.5 + 0.1 * (0.2 + 0.4 + 0.1)
    heatmaps[0, 1, 1, 3, 0], heatmaps[0, 2, 1, 6, 5], heatmaps[0, 3, 1, 4, 7] = 0.6, 0.7, 0.8
    heatmaps[0, 4, 1, 3, 3], offsets[0, 3, :, 4, 7] = 0.9, torch.tensor([0.25, 0.75])
    points, scores, labels = extreme_decode(heatmaps.to(device), offsets.to(device), k=1, max_detections=2)
    assert points[0].tolist() == [[[4, 1], [0, 3], [5, 6], [7.25, 4.75]], [[0, 0]] * 4]
    assert scores[0].tolist() == pytest.approx([(0.57 + 0.6 + 0.7 + 0.8 + 2 * 0.9) / 6, 0])
    assert labels.tolist() == [[1, -1]]


@pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)
@pytest.mark.parametrize("kind", HEATMAP_KINDS)
@pytest.mark.parametrize(("aggregation", "center_weight"), [(0.125, 2), (0, 1)])
def test_matches_brute_force(backend, kind, aggregation, center_weight):
    heatmaps = (make_heatmaps(kind, 1, 2, 9, 11) * 256).round() / 256  # sums are exact in any order
    options = {
        "k": 12,
        "peak_threshold": 0.25,
        "center_threshold": 0.25,
        "aggregation": aggregation,
        "center_weight": center_weight,
    }
    expected = decode_by_brute_force(heatmaps[0].double().numpy(), **options)[:200]
    points, scores, labels = (tensor[0] for tensor in extreme_decode(heatmaps, max_detections=200, **options))
    assert expected
    assert labels.tolist() == [label for _, label, _ in expected] + [-1] * (200 - len(expected))
    assert torch.equal(points[: len(expected)], torch.tensor([cells for _, _, cells in expected]) + 0.5)
    assert scores[: len(expected)].tolist() == pytest.approx([score for score, _, _ in expected])


@parametrize_kernel_backends
@pytest.mark.parametrize(
    ("kind", "shape", "k", "count"),
    [
        ("noise", (2, 2, 9, 12), 7, 1000),
        ("smooth", (1, 1, 70, 35), 14, 3),
        ("ties", (1, 1, 7, 6), 6, 4),
        ("high", (1, 2, 2, 5), 5, 9),
    ],
)
def test_matches_reference(backend, device, monkeypatch, kind, shape, k, count):
    if backend == "triton":
        monkeypatch.setattr("cpseg_fast.kernels.common.launch.use_interpreter_block_sizes", False)
    offsets = torch.rand(shape[0], 4, 2, *shape[2:], device=device)
    assert assert_matches_reference(
        make_heatmaps(kind, *shape).to(device), offsets, k=k, max_detections=count
    )


@parametrize_kernel_backends
def test_many_left_and_right_peaks(backend, device):
    heatmaps = torch.zeros(1, 5, 1, 16, 24)
    heatmaps[0, 0, 0, 0, 11], heatmaps[0, 2, 0, 15, 12], heatmaps[0, 2, 0, 13, 10] = 0.9, 0.8, 0.7
    heatmaps[0, 1, 0, ::2, :12:2], heatmaps[0, 3, 0, ::2, 12::2] = torch.rand(2, 8, 6)
    heatmaps[0, 4] = torch.rand(16, 24)
    assert assert_matches_reference(heatmaps.to(device), k=70, max_detections=600) == 600


@given(
    st.sampled_from(HEATMAP_KINDS),
    st.tuples(st.integers(1, 2), st.integers(1, 5), st.integers(1, 50), st.integers(1, 50)),
    st.fixed_dictionaries(
        {
            "k": st.integers(1, 30),
            "peak_threshold": st.sampled_from([0, 0.1, 0.75, 1]),
            "center_threshold": st.sampled_from([0, 0.1, 0.5]),
            "aggregation": st.sampled_from([0, 0.1, 1.3]),
            "center_weight": st.sampled_from([0, 0.3, 2]),
            "max_detections": st.sampled_from([1, 20, 1000]),
        }
    ),
)
@settings(max_examples=80)
def test_cpu_kernel_matches_reference_with_any_options(kind, shape, options):
    torch.manual_seed(0)
    assert_matches_reference(make_heatmaps(kind, *shape), **options)


@pytest.mark.deep
@pytest.mark.parametrize("kind", HEATMAP_KINDS)
def test_hundreds_of_peaks_of_one_class(kind, two_threads):
    assert assert_matches_reference(make_heatmaps(kind, 1, 1, 128, 128), k=130) == 1000


@parametrize_kernel_backends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_dtype_and_strides(backend, device, dtype):
    heatmaps, offsets = (
        make_heatmaps("noise", 1, 2, 6, 9).to(device, dtype),
        torch.rand(1, 4, 2, 6, 7).to(device, dtype),
    )
    heatmaps = heatmaps[..., 1:8] if dtype == torch.float16 else make_strided(heatmaps[..., 1:8])
    assert assert_matches_reference(heatmaps.requires_grad_(), make_strided(offsets), k=11, max_detections=50)


def test_nan_and_negative_values_count_as_zero(backend, device):
    heatmaps = make_heatmaps("noise", 1, 1, 8, 8).to(device)
    heatmaps[0, 0, 0, 0, 4] = torch.inf
    low = heatmaps < 0.2
    expected = reference.extreme_decode(heatmaps.masked_fill(low, 0), k=6)
    invalid = heatmaps.masked_fill(low, torch.nan).masked_fill(heatmaps < 0.1, -3)
    torch.testing.assert_close(extreme_decode(invalid, k=6), expected, rtol=0, atol=0)
    assert expected[1].isfinite().all() and expected[1].any()


@pytest.mark.parametrize(
    ("shape", "k"),
    [((0, 2, 4, 4), 40), ((2, 0, 4, 4), 40), ((2, 1, 0, 4), 40), ((1, 1, 2, 2), 0), ((1, 1, 2, 2), 5000)],
)
def test_no_detections(backend, device, shape, k):
    points, scores, labels = extreme_decode(
        torch.zeros(shape[0], 5, *shape[1:], device=device), k=k, max_detections=3
    )
    assert points.shape == (shape[0], 3, 4, 2) and not points.any() and not scores.any()
    assert labels.tolist() == [[-1] * 3] * shape[0]


def test_memory_is_bounded_when_every_group_is_a_detection():
    setup = "heatmaps = 0.5 + torch.rand(1, 5, 1, 128, 128) / 2; cpseg_fast.extreme_decode(heatmaps)"
    work = "assert (cpseg_fast.extreme_decode(heatmaps, k=300)[2] == 0).all()"
    assert measure_peak_megabytes(setup, work) < 5


@parametrize_kernel_backends
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    assert_traceable(
        lambda maps: extreme_decode(maps, k=1, max_detections=2), torch.ones(1, 5, 1, 2, 2, device=device)
    )


@pytest.mark.parametrize(
    ("name", "value", "error_type"),
    [
        ("heatmaps", torch.zeros(1, 4, 2, 30, 30), ValueError),
        ("heatmaps", torch.zeros(1, 5, 2, 30, 30, dtype=torch.uint8), TypeError),
        ("offsets", torch.zeros(1, 8, 30, 30), ValueError),
        ("k", -1, ValueError),
        ("k", 1025, ValueError),
        ("k", 4.0, TypeError),
        ("peak_threshold", float("nan"), ValueError),
        ("aggregation", -0.1, ValueError),
        ("center_weight", -1, ValueError),
        ("max_detections", -1, ValueError),
    ],
)
def test_invalid_arguments_raise(name, value, error_type):
    with pytest.raises(error_type, match=f"^{name}"):
        extreme_decode(**{"heatmaps": torch.zeros(1, 5, 2, 30, 30)} | {name: value})
