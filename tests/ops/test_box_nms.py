import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import nms

from cpseg_fast import box_nms, use_backend


def run_torchvision_nms(boxes, scores, labels, threshold):
    is_kept = torch.zeros(len(boxes), dtype=torch.bool)
    for label in labels.unique():
        index = (labels == label).nonzero()[:, 0]
        is_kept[index[nms(boxes[index], scores[index], threshold)]] = True
    order = scores.argsort(descending=True, stable=True)
    return order[is_kept[order]]


def make_detections(count, extent, has_integer_corners):
    """Sides range from zero to thousands, scores tie, and integer corners put IoUs on the threshold."""
    corners = extent * (1.2 * torch.rand(count, 2) - 0.2)
    boxes = torch.cat([corners, corners + (1.5 + 2 * torch.randn(count, 2)).exp()], 1)
    boxes = boxes.round() if has_integer_corners else boxes
    return boxes, torch.randint(9, (count,)) / 9, torch.randint(3, (count,))


def assert_matches_torchvision(detections, threshold, device):
    kept = box_nms(*(tensor.to(device) for tensor in detections), iou_threshold=threshold)
    assert kept.device.type == device.type
    assert torch.equal(kept.cpu(), run_torchvision_nms(*detections, threshold))


@given(
    st.sampled_from([0, 1, 40, 3000]),
    st.sampled_from([1, 30, 1000]),
    st.sampled_from([0, 0.5, 0.6, 1]),
    st.booleans(),
    st.integers(0, 999),
)
@settings(max_examples=100)
def test_cpu_kernel_matches_torchvision(two_threads, count, extent, threshold, has_integer_corners, seed):
    torch.manual_seed(seed)
    assert_matches_torchvision(
        make_detections(count, extent, has_integer_corners), threshold, torch.device("cpu")
    )


@pytest.mark.parametrize(
    ("count", "threshold"), [(0, 0.5), (1, 0.5), (64, 0), (65, 1), (500, 0.5), (500, 0.6)]
)
def test_every_backend_matches_torchvision(backend, device, count, threshold):
    assert_matches_torchvision(make_detections(count, 10, True), threshold, device)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_triton_kernel_with_many_blocks(backend, device):
    """On a GPU there are more programs than fit on the device at once."""
    from tests.gpu.triton_compiler import use_gpu_block_sizes  # requires Triton

    with use_gpu_block_sizes():
        count, extent = (60_000, 30) if device.type == "cuda" else (400, 30)
        detections = make_detections(count, extent, False)
        kept = box_nms(*(tensor.to(device) for tensor in detections))
    with use_backend("cpu"):
        assert torch.equal(kept.cpu(), box_nms(*detections))


def test_suppressed_box_suppresses_nothing(backend, device):
    """Each box overlaps only its neighbors, so each decision depends on the previous one."""
    left = torch.arange(150.0, device=device)
    boxes = torch.stack([left, 0 * left, left + 4, 0 * left + 1], 1)
    assert box_nms(boxes, -left).tolist() == list(range(0, 150, 2))


def test_iou_is_compared_with_threshold_in_float64(backend, device):
    boxes, scores = torch.tensor([[0, 0, 5, 1], [0, 0, 3, 1]], device=device), torch.ones(2, device=device)
    float32_iou = float(torch.tensor(0.6))
    assert float32_iou > 0.6
    assert box_nms(boxes, scores, iou_threshold=0.6).tolist() == [0]
    assert box_nms(boxes, scores, iou_threshold=float32_iou).tolist() == [0, 1]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30, -1e30])
def test_out_of_range_box_is_not_suppressed(backend, device, value):
    for coordinate in range(4):
        boxes = torch.tensor([[1.0, 1, 9, 9]], device=device).repeat(3, 1)
        boxes[0, coordinate] = value
        assert box_nms(boxes, torch.ones(3, device=device)).tolist() == [0, 1]


def test_strided_half_precision_inputs(backend, device):
    boxes, scores, labels = make_detections(40, 10, True)
    boxes = boxes.clamp(max=1000)
    strided_boxes = boxes.to(device).half().T.contiguous().T
    kept = box_nms(strided_boxes, scores.to(device).half(), labels.to(device, torch.uint8))
    assert torch.equal(kept.cpu(), run_torchvision_nms(boxes, scores, labels, 0.5))


def test_invalid_arguments_raise():
    boxes, scores = torch.ones(2, 4), torch.ones(2)
    with pytest.raises(ValueError, match="boxes"):
        box_nms(boxes[:, :3], scores)
    with pytest.raises(ValueError, match="scores"):
        box_nms(boxes, scores[:1])
    with pytest.raises(TypeError, match="labels"):
        box_nms(boxes, scores, scores)
    with pytest.raises(ValueError, match="iou_threshold"):
        box_nms(boxes, scores, iou_threshold=1.5)
