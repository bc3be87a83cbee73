"""The benchmarks' GPU baseline and their result comparison, against pycocotools."""

import pytest
import torch
from hypothesis import given

from benchmarks.baselines import count_differing_pixels
from benchmarks.nonzero_encoder import encode_with_sort, encode_with_transpose
from tests.generators import decode_counts, encode_with_coco, mask_batches


@pytest.mark.parametrize("encode", [encode_with_sort, encode_with_transpose])
@given(masks=mask_batches())
def test_encoder_matches_pycocotools(coco, encode, masks):
    assert encode(masks) == decode_counts(encode_with_coco(coco, masks))


def test_differing_pixel_count_matches_dense_masks(coco):
    first, second = torch.rand(2, 3, 9, 7) < 0.5
    counts = count_differing_pixels(encode_with_coco(coco, first), encode_with_coco(coco, second))
    assert counts == ((first ^ second).sum(), (first | second).sum())
