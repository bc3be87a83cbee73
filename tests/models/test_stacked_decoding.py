import pytest
import torch

from cpseg_fast.models import Model
from tests.models.test_padded_decoding import CASES, RESIZE_INFO, assert_same_detections, make_case


@torch.no_grad()
@pytest.mark.parametrize(
    "settings",
    [
        CASES["contour"],
        CASES["polarmask"],
        {"class_agnostic_map": True},
        {"offset_tower": True, "max_candidates": 5, "max_detections": 3, "rays": 7},
    ],
)
def test_batch_equals_separately_decoded_images(settings):
    model, outputs, actual = make_case(settings, torch.device("cpu"))
    assert_same_detections(actual, Model.decode_batch(model, outputs, RESIZE_INFO))
