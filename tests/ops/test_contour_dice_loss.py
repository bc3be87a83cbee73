import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import contour_dice_loss, rasterize, reference
from tests.assertions import assert_traceable, measure_peak_megabytes, parametrize_kernel_backends
from tests.generators import make_blobs, make_framed_stars, make_stars, make_strided, sizes


def compute_loss_and_grad(contours, *other_arguments, function=contour_dice_loss, **options):
    contours = contours.detach().requires_grad_()
    loss = function(contours, *other_arguments, **options)
    scale = torch.linspace(-1, 2, len(loss), device=loss.device)
    return loss.detach().cpu(), torch.autograd.grad((loss * scale).sum(), contours)[0].cpu()


def compute_expected_loss(contours, boxes, targets, weight=1, softness=1):
    p, t = reference.soft_rasterize(contours, boxes, targets.shape[1:], softness=softness), targets.double()
    return weight * (1 - 2 * (p * t).sum((1, 2)) / ((p * p + t * t).sum((1, 2)) + 1e-5))


def assert_matches_float64(contours, *other_arguments, **options):
    loss, grad = compute_loss_and_grad(contours, *other_arguments, **options)
    expected, expected_grad = compute_loss_and_grad(
        contours.double(), *other_arguments, function=compute_expected_loss, **options
    )
    assert loss.dtype == torch.float32 and grad.dtype == contours.dtype
    torch.testing.assert_close(loss, expected.float(), rtol=0, atol=1e-5)
    atol = max(torch.finfo(grad.dtype).eps, 2e-4) * expected_grad.abs().max().item()
    torch.testing.assert_close(grad.double(), expected_grad, rtol=0, atol=atol + 1e-8)


@given(st.integers(3, 20), sizes, st.sampled_from([torch.bool, torch.float16, torch.float32, torch.float64]))
@settings(max_examples=12)
def test_matches_definition(backend, device, points, size, dtype):
    torch.manual_seed(points)
    targets, weight = torch.rand(3, *size) * make_blobs(3, size), torch.rand(3, device=device)
    arguments = *make_framed_stars(3, points, device), targets.to(device, dtype)
    assert_matches_float64(*map(make_strided, arguments), weight=make_strided(weight), softness=1.5)


@pytest.mark.quick_interpreted_cases(0)
def test_large_mask_in_half_precision(backend, device):
    contours, boxes = make_framed_stars(1, 4, device)
    with torch.autocast(device.type, torch.float16):
        assert_matches_float64(contours.half(), boxes, make_blobs(1, (512, 300)).to(device))


def test_nonzero_uint8_targets_are_foreground(backend, device):
    arguments, targets = make_framed_stars(2, 5, device), make_blobs(2, (9, 9)).to(device)
    assert torch.equal(
        contour_dice_loss(*arguments, targets.byte() * 255), contour_dice_loss(*arguments, targets)
    )


def test_zero_weight_and_non_finite_rows_have_zero_gradient(backend, device):
    (contours, boxes), targets = make_framed_stars(3, 5, device), torch.ones(3, 6, 6, device=device)
    contours[0], targets[1], contours[2] = torch.nan, torch.nan, torch.inf
    loss, grad = compute_loss_and_grad(
        contours, boxes, targets, weight=torch.tensor([0, 0, 2], device=device)
    )
    assert loss.tolist() == [0, 0, 2] and not grad.any()


def test_empty_input(backend, device):
    loss, grad = compute_loss_and_grad(*make_framed_stars(0, 5, device), torch.ones(0, 6, 6, device=device))
    assert loss.shape == (0,) and grad.shape == (0, 5, 2)


def test_gradient_descent_fits_contour_to_target():
    angles = torch.arange(36) * torch.pi / 18
    contours = (32 + 12 * torch.stack([angles.sin(), angles.cos()], 1))[None].requires_grad_()
    shape = make_stars(1, (64, 64), points=7)
    shape = 32 + (shape - shape.mean(1)) * 28 / (shape - shape.mean(1)).abs().max()
    target, optimizer = rasterize(shape, (64, 64)), torch.optim.Adam([contours], lr=0.3)
    for _ in range(150):
        optimizer.zero_grad()
        contour_dice_loss(contours, torch.tensor([[0, 0, 64, 64]]), target, softness=0.5).backward()
        optimizer.step()
    mask = rasterize(contours, (64, 64))
    assert (mask & target).sum() / (mask | target).sum() > 0.95


@pytest.mark.deep
def test_peak_memory_excludes_dense_masks():
    setup = """
        from tests.generators import make_framed_stars
        contours, boxes = make_framed_stars(2000, 90)
        targets = torch.ones(2000, 64, 64, dtype=torch.bool)
        step = lambda n: cpseg_fast.contour_dice_loss(contours[:n].requires_grad_(), boxes[:n], targets[:n])
        step(9).sum().backward()
    """
    assert measure_peak_megabytes(setup, "step(2000).sum().backward()") < 16  # dense masks would take 33 MB


@parametrize_kernel_backends
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    contours, boxes = make_framed_stars(2, 5, device)
    targets, weight = make_blobs(2, (4, 6)).to(device), torch.rand(2, device=device)
    assert_traceable(lambda x: contour_dice_loss(x, boxes, targets, weight=weight), contours.requires_grad_())


@pytest.mark.parametrize(
    ("name", "value", "error_type"),
    [
        ("contours", torch.zeros(1, 4, 2).double(), TypeError),
        ("targets", torch.zeros(2, 4, 4), ValueError),
        ("targets", torch.zeros(1, 0, 4), ValueError),
        ("targets", torch.zeros(1, 4, 4).long(), TypeError),
        ("targets", torch.zeros(1, 4, 4, requires_grad=True), ValueError),
        ("weight", torch.zeros(1, requires_grad=True), ValueError),
        ("weight", torch.zeros(2), ValueError),
    ],
)
def test_invalid_arguments_raise(name, value, error_type):
    arguments = {
        "contours": torch.zeros(1, 4, 2),
        "boxes": torch.zeros(1, 4),
        "targets": torch.zeros(1, 4, 4),
    }
    with pytest.raises(error_type, match=name):
        contour_dice_loss(**arguments | {name: value})


def test_gradient_of_vectorized_call():
    """Inside `torch.vmap`, the forward pass cannot tell that a gradient will be needed."""
    (contours, boxes), targets = make_framed_stars(2, 7, "cpu"), make_blobs(2, (9, 20))
    batch = torch.stack([contours, contours + 1])

    def compute_loss(contours):
        return contour_dice_loss(contours, boxes, targets).sum()

    actual = torch.func.grad(lambda batch: torch.vmap(compute_loss)(batch).sum())(batch)
    expected = torch.stack([torch.func.grad(compute_loss)(contours) for contours in batch])
    assert expected.abs().sum() > 0
    torch.testing.assert_close(actual, expected)


def test_skipped_row_ignores_infinite_upstream_gradient():
    (contours, boxes), targets = make_framed_stars(2, 7, "cpu"), make_blobs(2, (9, 20))
    loss = contour_dice_loss(contours.requires_grad_(), boxes, targets, weight=torch.tensor([0.0, 1.0]))
    loss.sqrt().sum().backward()
    assert not contours.grad[0].any() and contours.grad[1].isfinite().all()
