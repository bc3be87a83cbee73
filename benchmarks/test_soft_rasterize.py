import pytest
import torch

from cpseg_fast import contour_dice_loss, soft_rasterize

CHUNK_SIZE = 16  # contours per chunk; keeps the baseline's tensors in the CPU cache


def compute_eager_masks(contours, boxes, side):
    """Compute the distances to all edges at once. x and y are separate tensors, broadcast late."""
    cells = (contours - boxes[:, None, :2]) * (side / (boxes[:, None, 2:] - boxes[:, None, :2]))
    ax, ay = cells[:, None, None].unbind(-1)  # [N,1,1,K]
    ex, ey = ax.roll(-1, -1) - ax, ay.roll(-1, -1) - ay
    centers = torch.arange(side, device=contours.device) + 0.5
    x, y = centers[:, None] - ax, centers[:, None, None] - ay  # [N,1,w,K] and [N,h,1,K]
    inverse = 1 / (ex * ex + ey * ey)
    t = (x * (ex * inverse) + y * (ey * inverse)).clamp(0, 1)
    distance = ((x - t * ex).square() + (y - t * ey).square()).min(-1).values.clamp(min=1e-12).sqrt()
    with torch.no_grad():
        inside = (((y < 0) != (y < ey)) & (x < y * (ex / ey))).sum(-1) % 2 == 1
    return distance.where(inside, -distance).sigmoid()


def compute_eager_dice_loss(contours, boxes, targets):
    p, t = compute_eager_masks(contours, boxes, targets.shape[1]).flatten(1), targets.flatten(1).float()
    return 1 - 2 * (p * t).sum(1) / (p.square().sum(1) + t.sum(1) + 1e-5)


def make_contours_and_boxes(workloads, count, points):
    contours = workloads.make_contours(count, points=points)
    return contours, torch.cat([contours.amin(1) - 5, contours.amax(1) + 5], 1)


def make_dice_inputs(workloads, count, side):
    contours, boxes = make_contours_and_boxes(workloads, count, 36)
    return (
        contours,
        boxes,
        soft_rasterize(contours + 6 * torch.randn_like(contours), boxes, (side, side)) > 0.5,
    )


def make_eager_baselines(function, *tensors):
    def run_in_chunks():
        return torch.cat(
            [
                function(*chunk)
                for chunk in zip(*(tensor.split(CHUNK_SIZE) for tensor in tensors), strict=True)
            ]
        )

    count, chunked = len(tensors[0]), tensors[0].is_cpu and len(tensors[0]) > CHUNK_SIZE
    unchunked = {"eager PyTorch": lambda: function(*tensors)} if count <= 128 or not chunked else {}
    return unchunked | ({"eager PyTorch, in chunks": run_in_chunks} if chunked else {})


def is_close(actual, expected):
    """A cell that is equidistant from two edges may send its gradient to either."""
    return (actual - expected).norm() <= 5e-3 * expected.norm()


@pytest.mark.parametrize(("count", "points", "side"), [(1, 36, 28), (128, 36, 64), (16, 360, 64)])
def test_soft_rasterize(run_benchmark, workloads, count, points, side):
    contours, boxes = make_contours_and_boxes(workloads, count, points)
    run_benchmark(
        "soft_rasterize",
        f"{count} x {points} points, {side}x{side}",
        lambda: soft_rasterize(contours, boxes, (side, side)),
        make_eager_baselines(lambda *chunk: compute_eager_masks(*chunk, side), contours, boxes),
        matches=is_close,
        compile=count == 128,
    )


@pytest.mark.parametrize(("count", "side", "goal"), [(1, 28, None), (128, 64, 100), (1280, 64, None)])
def test_contour_dice_loss(run_benchmark, workloads, count, side, goal):
    contours, boxes, targets = make_dice_inputs(workloads, count, side)

    def make_gradient_function(loss):
        def function(contours, *other_arguments):
            contours = contours.detach().requires_grad_()
            return torch.autograd.grad(loss(contours, *other_arguments).sum(), contours)[0]

        return function

    run_benchmark(
        "contour_dice_loss",
        f"{count:,} x 36 points, {side}x{side}, with backward",
        lambda: make_gradient_function(contour_dice_loss)(contours, boxes, targets),
        make_eager_baselines(make_gradient_function(compute_eager_dice_loss), contours, boxes, targets),
        matches=is_close,
        goal=goal,
        reference=count <= 128,
    )
