import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import reference, soft_rasterize, use_backend
from tests.assertions import assert_traceable, parametrize_kernel_backends
from tests.generators import make_framed_stars, make_strided, sizes

SQUARE = [[1.5, 1.5], [6.5, 1.5], [6.5, 6.5], [1.5, 6.5]]  # passes through cell centers of BOX
BOX = [0, 0, 8, 8]


def compute_masks_and_grad(contours, boxes, size, function=soft_rasterize, **options):
    contours = contours.detach().requires_grad_()
    masks = function(contours, boxes, size, **options)
    upstream = torch.arange(masks.numel(), device=masks.device).view(masks.shape).cos()
    return masks.detach().cpu(), torch.autograd.grad(masks, contours, upstream.to(masks.dtype))[0].cpu()


def assert_matches_float64(contours, boxes, size, **options):
    masks, grad = compute_masks_and_grad(contours, boxes, size, **options)
    expected, expected_grad = compute_masks_and_grad(
        contours.double(), boxes, size, reference.soft_rasterize, **options
    )
    assert masks.dtype == torch.float32 and grad.dtype == contours.dtype
    torch.testing.assert_close(masks, expected.float(), rtol=0, atol=2e-5)
    atol = max(torch.finfo(grad.dtype).eps, 2e-4) * expected_grad.abs().max().item()
    torch.testing.assert_close(grad.double(), expected_grad, rtol=0, atol=atol + 1e-9)


@given(st.integers(0, 1000), st.integers(3, 9), sizes, st.sampled_from([0.3, 1, 4]))
@settings(max_examples=12)
def test_matches_shapely_on_self_intersecting_contours(backend, device, seed, points, size, softness):
    shapely = pytest.importorskip("shapely")
    cells = np.random.default_rng(seed).uniform(-0.2, 1.2, (points, 2)) * size[::-1]
    y, x = np.mgrid[: size[0], : size[1]] + 0.5
    distance = shapely.distance(shapely.LinearRing(cells), shapely.points(x, y))
    inside = shapely.contains_xy(shapely.Polygon(cells), x, y)  # GEOS counts crossings
    expected = torch.from_numpy(np.where(inside, distance, -distance) / softness).sigmoid().float()

    contours = torch.from_numpy(cells * (3, 0.5) + (10, -7)).float()[None].to(device)
    boxes = torch.tensor([[10, -7, 10 + 3 * size[1], -7 + 0.5 * size[0]]], device=device)
    masks = soft_rasterize(contours, boxes, size, softness=softness)
    torch.testing.assert_close(masks[0].cpu(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("self_intersecting", [False, True])
@pytest.mark.parametrize("points", [3, 16, 17, 64, 65, 128, 200])
def test_edge_culling_keeps_nearest_edge(points, self_intersecting):
    """The CPU kernel culls distant edges per tile. With softness=20, any wrong distance changes the mask."""
    contours, boxes = make_framed_stars(16, points)
    contours = contours[:, torch.randperm(points)] if self_intersecting else contours
    masks = soft_rasterize(contours, boxes, (61, 75), softness=20)
    expected = reference.soft_rasterize(contours.double(), boxes, (61, 75), softness=20)
    torch.testing.assert_close(masks, expected.float(), rtol=0, atol=2e-6)


def test_reference_passes_gradcheck():
    contours, boxes = make_framed_stars(2, points=7)
    with use_backend("reference"):
        assert torch.autograd.gradcheck(
            lambda x: soft_rasterize(x, boxes, (5, 6)), contours.double().requires_grad_()
        )


@pytest.mark.parametrize(
    ("points", "size"), [(1, (3, 4)), (3, (1, 1)), (12, (17, 33)), (70, (9, 20)), (5, (90, 70))]
)
def test_gradients_match_float64(backend, device, points, size):
    assert_matches_float64(*make_framed_stars(3, points, device), size, softness=0.7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_any_strides(backend, device, dtype):
    contours, boxes = make_framed_stars(2, 8, device)
    with torch.autocast(device.type, dtype):
        assert_matches_float64(make_strided(contours.to(dtype)), make_strided(boxes.double()), (12, 12))


@pytest.mark.parametrize("winding", [1, -1])
def test_gradient_is_exact_at_cell_center_on_edge(backend, device, winding):
    contours = torch.tensor([SQUARE[::winding]], device=device, requires_grad=True)
    masks = soft_rasterize(contours, torch.tensor([BOX], device=device), (8, 8))[0]
    for row, column, normal in [(1, 3, [0, -1]), (6, 3, [0, 1]), (3, 1, [-1, 0]), (3, 6, [1, 0])]:
        (grad,) = torch.autograd.grad(masks[row, column], contours, retain_graph=True)
        assert masks[row, column] == 0.5
        assert grad[0].sum(0).tolist() == pytest.approx([0.25 * component for component in normal])


def test_repeated_vertex_gradients_sum_to_single_vertex_gradient(backend, device):
    contours, boxes = make_framed_stars(2, 6, device)
    masks, grad = compute_masks_and_grad(contours, boxes, (16, 16))
    repeated, repeated_grad = compute_masks_and_grad(contours.repeat_interleave(3, 1), boxes, (16, 16))
    torch.testing.assert_close(repeated, masks)
    torch.testing.assert_close(repeated_grad.view(2, 6, 3, 2).sum(2), grad, rtol=1e-3, atol=1e-4)


def test_degenerate_contours_have_finite_gradients(backend, device):
    far = [[-1e30, -1e30], [1e30, -1e30], [1e30, 1e30], [-1e30, 1e30]]
    contours = torch.tensor([SQUARE, [SQUARE[0]] * 4, SQUARE[:2] * 2, far, far], device=device)
    boxes = torch.tensor([BOX] * 4 + [[0, 0, 2e-6, 2e-6]], device=device)
    masks, grad = compute_masks_and_grad(contours, boxes, (8, 8))
    assert masks.isfinite().all() and grad.isfinite().all()
    assert masks[1:3].max() == 0.5 and masks[3:].min() == 1 and not grad[3:].any()


def test_nearly_horizontal_edge_does_not_affect_distant_cells(backend, device):
    contours = torch.tensor([[[20, 10.5], [30, 10.500001], [30, 20], [20, 20]]], device=device)
    masks = soft_rasterize(contours, torch.tensor([[0, 0, 64, 64]], device=device))
    assert masks[0, 10, :15].max() < 0.01 and masks[0, 10, 35:].max() < 0.01


def test_non_finite_contour_or_degenerate_box_is_empty(backend, device):
    contours = torch.tensor([SQUARE] * 6, device=device)
    contours[0, 1, 0], contours[1, 2, 1] = torch.nan, torch.inf
    boxes = [BOX, BOX, [2, 0, 2, 8], [8, 8, 0, 0], [0, torch.nan, 8, 8], [0, 0, torch.inf, 8]]
    masks, grad = compute_masks_and_grad(contours, torch.tensor(boxes, device=device), (4, 4))
    assert not masks.any() and not grad.any()


@pytest.mark.parametrize(("count", "size"), [(0, (4, 4)), (2, (0, 4))])
def test_empty_inputs(backend, device, count, size):
    masks, grad = compute_masks_and_grad(*make_framed_stars(count, 5, device), size)
    assert masks.shape == (count, *size) and grad.shape == (count, 5, 2) and not grad.any()


@parametrize_kernel_backends
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    contours, boxes = make_framed_stars(2, 5, device)
    assert_traceable(lambda *tensors: soft_rasterize(*tensors, (4, 6)), contours.requires_grad_(), boxes)


@pytest.mark.parametrize(
    ("name", "value", "error_type"),
    [
        ("contours", torch.zeros(1, 4, 3), ValueError),
        ("contours", torch.zeros(1, 0, 2), ValueError),
        ("contours", torch.zeros(1, 4, 2).double(), TypeError),
        ("boxes", torch.zeros(2, 4), ValueError),
        ("boxes", torch.zeros(1, 4, requires_grad=True), ValueError),
        ("size", (4, -1), ValueError),
        ("softness", 0, ValueError),
    ],
)
def test_invalid_arguments_raise(name, value, error_type):
    with pytest.raises(error_type, match=name):
        soft_rasterize(**{"contours": torch.zeros(1, 4, 2), "boxes": torch.zeros(1, 4)} | {name: value})
