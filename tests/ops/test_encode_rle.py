import pytest
import torch
from hypothesis import given, settings

from cpseg_fast import encode_rle, reference, use_backend
from tests.assertions import assert_same_rle
from tests.generators import decode_counts, encode_with_coco, make_blobs, make_strided, mask_batches

LAYOUTS = {
    "row-major": lambda masks: masks,
    "column-major": lambda masks: masks.mT.contiguous().mT,
    "cropped row-major": lambda masks: masks[:, 1:-2, 3:-1],
    "cropped column-major": lambda masks: masks.mT.contiguous().mT[:, 1:-2, 3:-1],
    "HWN": lambda masks: masks.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "sliced HWN": lambda masks: LAYOUTS["HWN"](masks)[:2],
    "subsampled": lambda masks: masks[:, ::2, ::2],
    "strided": make_strided,
    "expanded": lambda masks: masks[:, :1].expand_as(masks),
}


@pytest.mark.parametrize("backend_name", ["reference", "cpu"])
@given(mask_batches())
def test_matches_pycocotools(coco, backend_name, masks):
    with use_backend(backend_name):
        assert encode_rle(masks).to_coco() == decode_counts(encode_with_coco(coco, masks))


@given(mask_batches())
@settings(max_examples=15)
def test_matches_reference(backend, device, masks):
    assert_same_rle(encode_rle(masks.to(device)), reference.encode_rle(masks))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(backend, device, layout):
    masks = LAYOUTS[layout](torch.cat([make_blobs(2, (70, 333)), torch.rand(1, 70, 333) < 0.5]).to(device))
    assert_same_rle(encode_rle(masks), reference.encode_rle(masks.cpu()))


@given(mask_batches())
def test_hwn_layout(masks):
    assert_same_rle(encode_rle(LAYOUTS["HWN"](masks)), reference.encode_rle(masks))


def test_nonzero_uint8_values_are_foreground(backend, device):
    masks = make_blobs(2, (20, 300))
    values = masks * torch.randint(1, 256, masks.shape, dtype=torch.uint8)
    assert_same_rle(encode_rle(values.to(device)), reference.encode_rle(masks))


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0)])
def test_empty_inputs(backend, device, shape):
    rle = encode_rle(torch.ones(shape, dtype=torch.bool, device=device))
    assert rle.decode().shape == shape and not len(rle.bounds)


def test_positions_exceed_32_bits():
    column = torch.zeros(1, 1 << 16, 1, dtype=torch.bool)
    column[0, -1] = True
    assert encode_rle(column.expand(1, -1, (1 << 15) + 1)).bounds[-1] == (1 << 31) + (1 << 16)


def test_result_is_independent_of_thread_count(two_threads):
    masks = make_blobs(20, (300, 400))
    assert_same_rle(encode_rle(masks), reference.encode_rle(masks))


@pytest.mark.parametrize(
    ("masks", "error_type"), [(torch.zeros(1, 4, 4), TypeError), (torch.zeros(4, 4).bool(), ValueError)]
)
def test_invalid_arguments_raise(masks, error_type):
    with pytest.raises(error_type, match="masks must"):
        encode_rle(masks)
