"""The fused Triton losses against the composition of ops."""

import math
from importlib import import_module
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import cpseg_fast
from cpseg_fast import Polygons
from cpseg_fast._dispatch import backends
from cpseg_fast.engine.training.recipes import RECIPES
from cpseg_fast.models import Batch
from cpseg_fast.models.losses import contour, ops
from cpseg_fast.structures.model_losses import OutputLayerInputs
from tests.gpu.launch_counter import count_launches
from tests.gpu.sync_checks import OpCallRecorder
from tests.models.loss_inputs import (
    MODEL_SETTINGS,
    get_loss_parameters,
    make_dense_outputs,
    make_leaves,
    make_loss_batch,
    make_loss_model,
    run_loss_step,
)

pytest.importorskip("triton")

from tests.gpu.triton_compiler import use_gpu_block_sizes

on_triton = pytest.mark.parametrize("backend", ["triton"], indirect=True)
parametrize_models = pytest.mark.parametrize("model_name", MODEL_SETTINGS)

LAUNCH_BUDGETS = {"contour": 30, "polarmask": 30, "condinst": 40}
RECIPE_SETTINGS = {
    "small": RECIPES["small"] | {"map_stride": 2, "mask_upsample": 1},
    "large": RECIPES["large"],
    "paper": {"width": 256, "strides": (8, 16, 32, 64, 128), "map_stride": 8},
}
# The interpreter runs the dice kernels row by row. A radius of 0.5 gives one row per instance and level.
FEW_ROWS = {"radius": 0.5, "map_stride": 4, "mask_upsample": 1}
DICE_SETTINGS = FEW_ROWS | {"dice_weight": 2.0, "dice_size": 8}
# The composition rounds the gradients of half-precision outputs at the same step, so they differ by one ulp.
RELATIVE_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def assert_matches_composition(model, outputs, batch, device):
    with (
        cpseg_fast.use_backend("cpu"),
        mock.patch.object(contour, "has_fused_contour_losses", lambda _: False),
    ):
        expected = run_loss_step(model, outputs, batch, "cpu")
    actual = run_loss_step(model, outputs, batch, device)
    assert list(actual) == list(expected)
    for name, value in expected.items():
        torch.testing.assert_close(
            actual[name],
            value,
            rtol=RELATIVE_TOLERANCES[value.dtype],
            atol=1e-7 + 2e-5 * value.abs().max().item(),
            msg=lambda message, name=name: f"{name}: {message}",
        )
    return expected


CONFIGURATIONS = st.fixed_dictionaries(
    {
        "quality": st.sampled_from(["iou", "centerness"]),
        "width": st.sampled_from([5, 8, 48]),
        "strides": st.sampled_from([(4,), (4, 8, 16), (8, 16)]),
        "map_stride": st.sampled_from([2, 4]),
        "rays": st.sampled_from([4, 7, 36, 72]),
        "offsets": st.booleans(),
        "offset_tower": st.booleans(),
        "semantic": st.booleans(),
        "semantic_crop": st.booleans(),
        "semantic_margin": st.sampled_from([0.0, 0.1, 0.5]),
        "mask_channels": st.sampled_from([2, 8]),
        "mask_upsample": st.sampled_from([1, 2]),
    }
)


@on_triton
@pytest.mark.parametrize(
    ("model_name", "instance_count", "example_count"),
    [
        ("contour", 8, 6),
        ("condinst", 2, 2),
        pytest.param("contour", 8, 30, marks=pytest.mark.deep),
        pytest.param("condinst", 2, 8, marks=pytest.mark.deep),
    ],
)
@pytest.mark.quick_interpreted_cases(1)
def test_random_configurations_match_composition(device, model_name, instance_count, example_count):
    @settings(max_examples=example_count)
    @given(CONFIGURATIONS, st.sampled_from(list(RELATIVE_TOLERANCES)), st.integers(0, 1 << 16))
    def check_configuration(options, dtype, seed):
        torch.manual_seed(seed)
        class_count, size = 1 + seed % 3, (24 + seed % 7, 32 + seed % 5)
        model = make_loss_model(options | {"model": model_name}, class_count)
        batch = make_loss_batch(instance_count, class_count, crowd_fraction=0.2, seed=seed, size=size)
        assert_matches_composition(model, make_dense_outputs(model, dtype, size), batch, device)

    check_configuration()


@on_triton
@pytest.mark.parametrize("model_name", ["contour", "condinst"])
@pytest.mark.deep
def test_gpu_block_sizes_match_composition(device, model_name):
    """The sizes give several blocks of rows, columns and features."""
    model = make_loss_model({"model": model_name, "width": 72, "quality": "iou", "offset_tower": True})
    size = (24, 24) if model_name == "condinst" else (45, 67)
    outputs, batch = make_dense_outputs(model, size=size), make_loss_batch(6, size=size)
    with use_gpu_block_sizes():
        assert_matches_composition(model, outputs, batch, device)


@on_triton
@parametrize_models
@pytest.mark.parametrize("instance_count", [0, 2], ids=["empty", "crowds"])
@pytest.mark.quick_interpreted_cases(2)
def test_batches_without_positives_match_composition(device, model_name, instance_count):
    model = make_loss_model(FEW_ROWS | MODEL_SETTINGS[model_name])
    batch = make_loss_batch(instance_count, crowd_fraction=1.0)
    expected = assert_matches_composition(model, make_dense_outputs(model), batch, device)
    assert expected["class"] > 0 and not expected["grad features"].any()


@on_triton
@pytest.mark.parametrize("offsets", [True, False])
@pytest.mark.quick_interpreted_cases(1)
def test_dice_term_matches_composition(device, offsets):
    model = make_loss_model(DICE_SETTINGS | {"offsets": offsets})
    expected = assert_matches_composition(model, make_dense_outputs(model), make_loss_batch(2), device)
    assert expected["dice"] > 0


@on_triton
def test_clamped_exponents_match_composition(device):
    model = make_loss_model(MODEL_SETTINGS["polarmask"])
    with torch.no_grad():
        model.distance_layer.bias[:3] = 300
    expected = assert_matches_composition(model, make_dense_outputs(model), make_loss_batch(2), device)
    assert (expected["grad distance_layer.bias"] == 0).tolist() == [True] * 3 + [False] * 33


@on_triton
@parametrize_models
@pytest.mark.quick_interpreted_cases(1)
def test_nan_features_reach_gradients(device, model_name):
    """The float16 gradient scaler detects an overflow by the non-finite gradients."""
    model = make_loss_model(FEW_ROWS | MODEL_SETTINGS[model_name])
    outputs = make_dense_outputs(model)
    outputs.features.fill_(math.nan)
    results = run_loss_step(model, outputs, make_loss_batch(1), device)
    assert results["grad level_scales"].isnan().any()
    assert results["mask" if model_name == "condinst" else "distance"].isnan()


@on_triton
@pytest.mark.deep
def test_output_layers_with_several_row_blocks_per_split(device):
    """With GPU block sizes, 2,100 valid rows exceed one block for each of the 64 splits."""
    positive_count, row_count, location_count = 2100, 2150, 2200
    positives = torch.randperm(location_count)[:positive_count].sort().values
    levels, strides = torch.randint(3, (location_count,)), torch.tensor([4.0, 8.0, 16.0])
    shapes = (1, location_count, 10), (4, 5), (4,), (3, 5), (3,), (3,)
    leaves = [(torch.randn(shape) / 2).requires_grad_() for shape in shapes]
    features, length_weight, length_bias, linear_weight, linear_bias, scales = leaves
    rows, row_levels = features[0, positives], levels[positives, None]
    lengths = (F.linear(rows[:, :5], length_weight, length_bias) * scales[row_levels]).exp()
    expected = torch.cat(
        [lengths * 2 * strides[row_levels], F.linear(rows[:, 5:], linear_weight, linear_bias)], 1
    )
    inputs = OutputLayerInputs(
        *leaves,
        level_strides=strides,
        location_levels=levels,
        valid=torch.arange(row_count) < positive_count,
        location_index=F.pad(positives, (0, row_count - positive_count)),
    )
    grad = torch.randn_like(expected)
    with use_gpu_block_sizes():
        predictions, _, _ = ops.output_layers(*(value.to(device) for value in inputs))
        actual = predictions[:positive_count].cpu()
        gradients = torch.autograd.grad(actual, leaves, grad)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, leaves, grad), rtol=1e-4, atol=2e-3)


def pad_batch(batch):
    """Append instances without parts, with non-finite vertices, and a crowd whose vertices are all 0."""
    contours = torch.tensor([math.nan, math.inf, 0.0])[:, None, None].expand(3, 4, 2)
    polygons = Polygons.cat([batch.polygons, Polygons.from_coco([[]] * 4), Polygons.from_contours(contours)])
    zeros = torch.zeros(7, dtype=torch.int64)
    labels, image_index = torch.cat([batch.labels, zeros]), torch.cat([batch.image_index, zeros])
    return Batch(batch.images, polygons, labels, image_index, torch.cat([batch.crowd, torch.arange(7) == 6]))


@on_triton
@pytest.mark.parametrize("instance_count", [pytest.param(0, marks=pytest.mark.deep), 2])
@pytest.mark.parametrize(
    "options",
    [{}, DICE_SETTINGS, FEW_ROWS | {"model": "condinst"}],
    ids=["contour", "dice", "condinst"],
)
@pytest.mark.quick_interpreted_cases(0)
def test_padding_instances_do_not_change_results(device, options, instance_count):
    model, batch = make_loss_model(options), make_loss_batch(instance_count)
    outputs = make_dense_outputs(model)
    # The mask head's backward pass and the dice term partition their sums by the number of rows.
    tolerances = {} if options else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(
        run_loss_step(model, outputs, pad_batch(batch), device),
        run_loss_step(model, outputs, batch, device),
        **tolerances,
    )


@on_triton
@pytest.mark.parametrize("model_name", ["contour", "condinst"])
@pytest.mark.quick_interpreted_cases(1)
def test_normalizers_are_averaged_over_ranks(device, model_name):
    """The simulated second rank has weight sums of `2 * local + 6`."""
    model = make_loss_model(FEW_ROWS | MODEL_SETTINGS[model_name])
    outputs, batch = make_dense_outputs(model), make_loss_batch(2)
    with mock.patch.multiple(
        torch.distributed,
        is_initialized=lambda: True,
        get_world_size=lambda: 2,
        all_reduce=lambda value: value.mul_(3).add_(3),
    ):
        distributed = assert_matches_composition(model, outputs, batch, device)
    with cpseg_fast.use_backend("cpu"):
        assert distributed["class"] < run_loss_step(model, outputs, batch, "cpu")["class"] / 1.5


def count_step_launches(model, dtype, device):
    size = (16, 24)
    outputs = make_leaves(make_dense_outputs(model, dtype, size), device)
    batch = make_loss_batch(1, size=size).to(device)
    model.to(device)
    # Index ranges are validated, and polygons measured in C++, only for CPU tensors.
    with mock.patch.object(torch.Tensor, "is_cpu", False), count_launches() as counts:
        sum(model.loss(outputs, batch).values()).backward()
    assert all(parameter.grad is not None for parameter in get_loss_parameters(model).values())
    return counts


@on_triton
@parametrize_models
@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [("small", torch.float32), ("large", torch.bfloat16), ("paper", torch.float16)],
    ids=str,
)
@pytest.mark.quick_interpreted_cases(3)
def test_launch_budget(device, model_name, recipe, dtype):
    model = make_loss_model(RECIPE_SETTINGS[recipe] | MODEL_SETTINGS[model_name] | {"radius": 0.5})
    count_step_launches(model, dtype, device).assert_within(launches=LAUNCH_BUDGETS[model_name], syncs=0)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@parametrize_models
def test_launch_budget_on_cuda_backend(device, model_name, monkeypatch):
    # Under emulation, the `backend` fixture would skip the test at its first Triton op.
    monkeypatch.setitem(backends._kernels, "triton", import_module("cpseg_fast.kernels.backend"))
    counts = count_step_launches(
        make_loss_model(FEW_ROWS | MODEL_SETTINGS[model_name]), torch.float16, device
    )
    counts.assert_within(launches=LAUNCH_BUDGETS[model_name], syncs=0)


@on_triton
def test_dice_term_does_not_synchronize(device):
    counts = count_step_launches(make_loss_model(DICE_SETTINGS), torch.float32, device)
    assert "contour_losses_forward_kernel" in counts.launches
    assert not counts.syncs


@on_triton
@parametrize_models
@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter runs programs in a fixed order")
def test_repeated_runs_are_bit_identical(device, model_name):
    size = (512, 512)
    model, batch = (
        make_loss_model(MODEL_SETTINGS[model_name] | {"width": 128}),
        make_loss_batch(900, size=size),
    )
    outputs = make_dense_outputs(model, size=size)
    first, second = (run_loss_step(model, outputs, batch, device) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@on_triton
@parametrize_models
@pytest.mark.deep
def test_opcheck(device, model_name):
    size = (16, 24)
    model = make_loss_model(MODEL_SETTINGS[model_name], device=device)
    outputs = make_leaves(make_dense_outputs(model, size=size), device)
    with OpCallRecorder() as recorder:
        model.loss(outputs, make_loss_batch(1, size=size).to(device))
    calls = [
        (op, arguments) for op, arguments in recorder.calls if "_losses" in str(op) or "_layers" in str(op)
    ]
    assert len(calls) == 2
    for op, arguments in calls:
        torch.library.opcheck(op, arguments)
