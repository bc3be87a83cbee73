import pytest
import torch
from hypothesis import given, settings

from cpseg_fast import RLE, mask_iou, reference, use_backend
from tests.generators import encode_with_coco, make_blobs, make_stars, make_strided, mask_batches


@pytest.mark.parametrize("backend_name", ["reference", "cpu"])
@given(mask_batches((9, 13)), mask_batches((9, 13)))
def test_matches_pycocotools(coco, backend_name, a, b):
    a, b, crowd = encode_with_coco(coco, a), encode_with_coco(coco, b), [n % 2 for n in range(len(b))]
    with use_backend(backend_name):
        assert mask_iou(RLE.from_coco(a), RLE.from_coco(b), crowd).tolist() == coco.iou(a, b, crowd).tolist()


@given(mask_batches((9, 13)), mask_batches((9, 13)))
@settings(max_examples=10)
def test_matches_reference_on_any_masks(backend, device, a, b):
    a, b = reference.encode_rle(a), reference.encode_rle(b)
    assert torch.equal(mask_iou(a.to(device), b.to(device)).cpu(), reference.mask_iou(a, b))


def test_matches_reference_with_crowds(backend, device):
    a, b = (
        reference.rasterize_rle(make_stars(9, (60, 200)), (60, 200)),
        reference.encode_rle(make_blobs(5, (60, 200))),
    )
    crowd = torch.arange(5) % 2
    actual = mask_iou(a.to(device), b.to(device), make_strided(crowd.to(device)))
    assert torch.equal(actual.cpu(), reference.mask_iou(a, b, crowd))


def test_areas_exceed_32_bits(backend, device):
    if backend == "reference":
        pytest.skip("the reference would allocate dense masks")
    side = 1 << 20
    full_and_half = RLE(
        torch.tensor([0, side**2, side**2 // 2, side**2]), torch.tensor([0, 2, 4]), (side, side)
    ).to(device)
    assert mask_iou(full_and_half, full_and_half).tolist() == [[1, 0.5], [0.5, 1]]


def test_no_masks(backend, device):
    masks, empty = reference.encode_rle(make_blobs(2, (5, 5))).to(device), RLE.from_coco([]).to(device)
    assert mask_iou(masks, empty, []).shape == (2, 0) and mask_iou(empty, masks).shape == (0, 2)


def test_result_is_independent_of_thread_count(two_threads):
    masks = reference.rasterize_rle(make_stars(150, (90, 120)), (90, 120))
    assert torch.equal(mask_iou(masks, masks), reference.mask_iou(masks, masks))


def test_invalid_arguments_raise():
    masks = reference.encode_rle(make_blobs(2, (5, 5)))
    with pytest.raises(TypeError, match="a must be an RLE"):
        mask_iou(masks.to_coco(), masks)
    with pytest.raises(ValueError, match="b must have the size of a"):
        mask_iou(masks, reference.encode_rle(make_blobs(2, (5, 6))))
    with pytest.raises(ValueError, match=r"crowd must have shape \[2\]"):
        mask_iou(masks, masks, [0])
