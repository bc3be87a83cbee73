"""The C++ kernels of the contour model's fused losses against the composition of reference ops."""

import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import cpseg_fast
from tests.models.loss_inputs import make_dense_outputs, make_loss_batch, make_loss_model, run_loss_step

TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
OPTIONS = st.fixed_dictionaries(
    {
        "quality": st.sampled_from(["iou", "centerness"]),
        "width": st.sampled_from([5, 48, 72]),
        "rays": st.sampled_from([4, 7, 36]),
        "semantic_margin": st.sampled_from([0.0, 0.5]),
    }
    | dict.fromkeys(["offsets", "offset_tower", "semantic", "semantic_crop"], st.booleans())
)


def assert_matches_reference(model, outputs, batch):
    with cpseg_fast.use_backend("reference"):
        expected = run_loss_step(model, outputs, batch, "cpu")
    with cpseg_fast.use_backend("cpu"):
        actual = run_loss_step(model, outputs, batch, "cpu")
    assert list(actual) == list(expected)
    for name, value in expected.items():
        atol = 1e-7 + 2e-5 * value.abs().max().item()
        assert torch.allclose(actual[name], value, TOLERANCES[value.dtype], atol), name
    return actual


@settings(max_examples=15, deadline=None, derandomize=True)
@given(OPTIONS, st.sampled_from(list(TOLERANCES)), st.sampled_from([8, 3, 0]))
@example({}, torch.float32, 20)
@example({"rays": 4, "semantic_margin": 0.0}, torch.bfloat16, 3)
@example({"dice_weight": 2.0, "dice_size": 8}, torch.float32, 2)
def test_random_configurations_match_reference(options, dtype, instance_count):
    torch.manual_seed(0)
    model, batch = make_loss_model(options), make_loss_batch(instance_count, crowd_fraction=0.2)
    assert_matches_reference(model, make_dense_outputs(model, dtype), batch)


def test_clamped_exponents_have_no_gradient():
    model = make_loss_model({"semantic": False})
    with torch.no_grad():
        model.distance_layer.bias[:3] = 300
    results = assert_matches_reference(model, make_dense_outputs(model), make_loss_batch(2))
    assert (results["grad distance_layer.bias"] == 0).tolist() == [True] * 3 + [False] * 33


@pytest.mark.parametrize("term", ["distance", "offset"])
def test_nan_features_reach_losses(term):
    model = make_loss_model({})
    outputs = make_dense_outputs(model)
    outputs.features.fill_(math.nan)
    assert run_loss_step(model, outputs, make_loss_batch(1), "cpu")[term].isnan()
