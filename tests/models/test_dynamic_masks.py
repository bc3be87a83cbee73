import math
from unittest.mock import patch

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import dynamic_mask_head, logits_to_rle
from cpseg_fast.models import ResizeInfo, dynamic_masks

STRIDE = 4


def make_inputs(count, resize_info):
    """Small integers, so that a logit has the same bits wherever its window starts."""
    features = torch.randint(-3, 4, (1, 2, *(-(-side // STRIDE) for side in resize_info.input_size))).float()
    params, points = torch.randint(-2, 3, (count, 121)).float(), torch.randint(64, (count, 2)).float()
    corners = (1.4 * torch.rand(count, 2) - 0.2) * torch.tensor(resize_info.original_size[::-1])
    boxes = torch.cat([corners, corners + 30 * torch.rand(count, 2)], 1)
    return features, (params, points, torch.full((count,), 64.0), torch.zeros(count).long()), boxes


@given(
    st.integers(0, 20),
    *[st.tuples(st.integers(1, 150), st.integers(1, 150))] * 2,
    st.sampled_from([1, 300, 10**6]),
    st.sampled_from([0, math.nan, math.inf, -math.inf]),
)
@settings(max_examples=120)
def test_windowed_masks_equal_full_map_masks(count, size, input_size, cells, box_offset):
    torch.manual_seed(count)
    resize_info = ResizeInfo(size, input_size)
    features, heads, boxes = make_inputs(count, resize_info)
    boxes[:4].diagonal().add_(box_offset)
    logits = dynamic_mask_head(features, *heads, stride=STRIDE)
    expected = logits_to_rle(logits, size, scale=resize_info.get_map_scale(STRIDE), boxes=boxes)
    with patch.object(dynamic_masks, "CHUNK_CELLS", cells):
        assert (
            dynamic_masks.compute_dynamic_masks(features, heads, boxes, resize_info, STRIDE).to_coco()
            == expected.to_coco()
        )


def test_crowded_image_computes_small_fraction_of_logits():
    resize_info, count = ResizeInfo((2000, 2000), (2000, 2000)), 2000
    with patch.object(dynamic_masks, "dynamic_mask_head", wraps=dynamic_mask_head) as head:
        dynamic_masks.compute_dynamic_masks(*make_inputs(count, resize_info), resize_info, STRIDE)
    cells = sum(call.args[0][0, 0].numel() * len(call.args[1]) for call in head.call_args_list)
    assert 0 < cells < count * 500 * 500 / 10
