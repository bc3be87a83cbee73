from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import dynamic_mask_dice_loss, reference, use_backend
from tests.assertions import assert_traceable, measure_peak_megabytes, parametrize_kernel_backends
from tests.generators import make_strided
from tests.ops.mask_heads import (
    assert_bitwise_equal,
    assert_matches_oracle,
    compute_logits_with_conv2d,
    compute_value_and_grads,
    convert_to_float64,
    make_head_inputs,
)


def make_inputs(count=3, size=(5, 7), channels=8, batch_size=2, device="cpu", upsample=2):
    return make_head_inputs(count, size, channels, batch_size, device) | {
        "targets": (torch.rand(4, upsample * size[0], upsample * size[1]) < 0.4).to(device),
        "target_index": torch.randint(4, (count,)).to(device),
        "weight": (torch.rand(count) + 0.5).to(device),
        "upsample": upsample,
    }


def compute_unfused_loss(targets, target_index, weight, upsample, **arguments):
    logits = compute_logits_with_conv2d(**arguments)[:, None]
    p = F.interpolate(logits, scale_factor=upsample, mode="bilinear", align_corners=False)[:, 0].sigmoid()
    t = targets[target_index].double()
    return weight * (1 - 2 * (p * t).sum((1, 2)) / ((p * p + t * t).sum((1, 2)) + 1e-5))


def test_known_values(backend, device):
    arguments = make_inputs(1, (2, 3), device=device) | {"weight": None}
    arguments["params"].zero_()  # p = 1/2 at all 24 pixels
    arguments["targets"][:] = torch.arange(24).view(4, 6) < 10
    assert dynamic_mask_dice_loss(**arguments).item() == pytest.approx(1 - 10 / (6 + 10 + 1e-5))


@pytest.mark.parametrize("upsample", [1, 2, 4])
@pytest.mark.parametrize(
    ("count", "size", "channels"), [(1, (1, 1), 2), (3, (27, 33), 8), (2, (2, 70), 16), (2, (30, 1), 5)]
)
def test_matches_unfused_loss(backend, device, count, size, channels, upsample):
    arguments = make_inputs(count, size, channels, 2, device, upsample) | {"stride": 2 * upsample}
    assert_matches_oracle(dynamic_mask_dice_loss, compute_unfused_loss, arguments)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@given(
    st.integers(1, 6), st.integers(1, 60), st.integers(1, 130), st.integers(1, 16), st.sampled_from([1, 2, 4])
)
@settings(max_examples=80)
def test_matches_float64_at_any_shape(backend, count, height, width, channels, upsample):
    torch.manual_seed(0)
    arguments = make_inputs(count, (height, width), channels, upsample=upsample)
    assert_matches_oracle(dynamic_mask_dice_loss, reference.dynamic_mask_dice_loss, arguments)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_programs_loop_over_tiles_and_instances(backend, device, monkeypatch):
    backward, forward = (
        import_module(f"cpseg_fast.kernels.{name}")
        for name in ("mask_head.backward", "dynamic_mask_dice_loss")
    )
    for name, value in {
        "_MIN_PROGRAM_COUNT": 8,
        "_PARTIALS_PER_INSTANCE": 2,
        "_PARTIALS_IN_TOTAL": 0,
        "_GROUPING_BLOCK_SIZE": 2,
    }.items():
        monkeypatch.setattr(backward, name, value)
    monkeypatch.setattr(forward, "MAX_PARTIAL_SUMS", 2)
    assert_matches_oracle(
        dynamic_mask_dice_loss, compute_unfused_loss, make_inputs(5, (30, 3), 2, device=device)
    )


def test_reference_passes_gradcheck():
    arguments = convert_to_float64(make_inputs(2, (2, 3), 2))
    leaves = arguments.pop("features").requires_grad_(), arguments.pop("params").requires_grad_()
    with use_backend("reference"):
        assert torch.autograd.gradcheck(
            lambda *x: dynamic_mask_dice_loss(*x, **arguments), leaves, fast_mode=True
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(backend, device, dtype):
    interpreted = backend == "triton" and device.type == "cpu"
    arguments = make_inputs(1, (9, 9) if interpreted else (128, 128), device=device, upsample=4)
    arguments |= {name: arguments[name].to(dtype) for name in ("features", "params")}
    assert_matches_oracle(dynamic_mask_dice_loss, compute_unfused_loss, arguments)
    with torch.autocast(device.type, dtype):
        loss = dynamic_mask_dice_loss(**arguments)
    assert loss.dtype == torch.float32 and torch.equal(loss, dynamic_mask_dice_loss(**arguments))


@pytest.mark.quick_interpreted_cases(0)
def test_any_strides(backend, device):
    arguments = make_inputs(size=(3, 20), device=device)
    strided = {name: make_strided(tensor) for name, tensor in arguments.items() if name != "upsample"}
    assert_matches_oracle(dynamic_mask_dice_loss, compute_unfused_loss, arguments | strided)
    arguments["targets"] = arguments["targets"][:1, :1].expand(4, 6, 40)
    assert_matches_oracle(
        lambda **x: dynamic_mask_dice_loss(**x).sum(), lambda **x: compute_unfused_loss(**x).sum(), arguments
    )


def test_nonzero_uint8_targets_are_foreground(backend, device):
    arguments = make_inputs(device=device)
    as_bytes = arguments | {"targets": arguments["targets"].byte() * 128}
    assert torch.equal(dynamic_mask_dice_loss(**as_bytes), dynamic_mask_dice_loss(**arguments))


def test_zero_weight_row_ignores_invalid_values(backend, device):
    arguments = make_inputs(device=device)
    arguments["weight"][1] = 0
    expected = compute_value_and_grads(dynamic_mask_dice_loss, arguments)
    invalid_values = {
        "params": torch.nan,
        "locations": torch.inf,
        "scales": 0,
        "image_index": -5,
        "target_index": 99,
    }
    for name, value in invalid_values.items():
        arguments[name][1] = value
    loss, _, grad_params = actual = compute_value_and_grads(dynamic_mask_dice_loss, arguments)
    assert_bitwise_equal(actual, expected)
    assert loss[1] == 0 and not grad_params[1].any() and grad_params[0].any()


@pytest.mark.parametrize(("count", "batch_size"), [(0, 0), (0, 2), (3, 2)])
def test_zero_loss_without_valid_instances(backend, device, count, batch_size):
    arguments = make_inputs(count, batch_size=batch_size, device=device)
    arguments |= {"targets": arguments["targets"][:0], "weight": arguments["weight"] < 0}
    zeros = torch.zeros(count), torch.zeros(batch_size, 8, 5, 7), torch.zeros(count, 169)
    assert_bitwise_equal(compute_value_and_grads(dynamic_mask_dice_loss, arguments), zeros)


@pytest.mark.parametrize("bias", [-1e4, -60, 60, 1e4])
def test_saturated_masks_and_empty_targets_stay_finite(backend, device, bias):
    arguments = make_inputs(2, device=device)
    arguments["params"][:, -1], arguments["targets"][0] = bias, False
    arguments["target_index"] = torch.arange(2, device=device)
    actual = compute_value_and_grads(dynamic_mask_dice_loss, arguments)
    torch.testing.assert_close(
        actual,
        [
            tensor.float()
            for tensor in compute_value_and_grads(compute_unfused_loss, convert_to_float64(arguments))
        ],
    )
    assert torch.tensor(1e-40) * 2 > 0  # the kernel restored the flush-to-zero mode


@pytest.mark.parametrize("upsample", [1, 2, 4])
@pytest.mark.parametrize("magnitude", [18, 84, 342, 351, 1023])
def test_large_logit_gradients_are_interpolated_accurately(backend, device, magnitude, upsample):
    """Logits of `-magnitude` are adjacent to `magnitude / 3`, so some interpolated logits are near 0."""
    arguments = make_inputs(1, (8, 11), 1, 1, device, upsample)
    logits = torch.tensor([magnitude / 3, -magnitude])[torch.randint(2, (8, 11))] + torch.randint(3, (8, 11))
    logits[3:6] /= 4
    logits[:, 6:] *= -1
    params = torch.zeros(113)
    w1, w2, w3, _ = params.split([24, 64, 8, 17])
    w1[2], w1[5], w2[0], w2[9], w3[0], w3[1] = 1, -1, 1, 1, 1, -1  # the identity on the single feature
    arguments |= {"features": logits[None, None].to(device), "params": params[None].to(device)}
    loss, grad, _ = compute_value_and_grads(dynamic_mask_dice_loss, arguments)
    expected_loss, expected_grad, _ = compute_value_and_grads(
        compute_unfused_loss, convert_to_float64(arguments)
    )
    torch.testing.assert_close(loss, expected_loss.float(), rtol=0, atol=2e-6)
    torch.testing.assert_close(grad, expected_grad.float(), rtol=0, atol=1e-6)


def test_nan_affects_only_its_row(backend, device):
    arguments = make_inputs(device=device)
    arguments["params"][1, 0] = torch.nan
    loss, _, grad_params = compute_value_and_grads(dynamic_mask_dice_loss, arguments)
    assert loss.isnan().tolist() == grad_params.isnan().any(1).tolist() == [False, True, False]


def test_result_is_independent_of_thread_count(two_threads):
    arguments = make_inputs(20, (50, 33))
    expected = compute_value_and_grads(dynamic_mask_dice_loss, arguments)
    torch.set_num_threads(1)
    assert_bitwise_equal(compute_value_and_grads(dynamic_mask_dice_loss, arguments), expected)


@pytest.mark.deep
def test_peak_memory_excludes_dense_logits():
    setup = """
    from tests.ops.mask_heads import make_head_inputs
    def step(count):
        arguments = make_head_inputs(count, (96, 160))
        arguments["features"].requires_grad_(), arguments["params"].requires_grad_()
        index = torch.arange(count) % 20
        cpseg_fast.dynamic_mask_dice_loss(*arguments.values(), targets, index).sum().backward()
        assert arguments["params"].grad.any(1).all()
    targets = torch.rand(20, 192, 320) < 0.3
    step(1)
    """
    assert measure_peak_megabytes(setup, "step(1000)") < 20  # dense logits would take 61 MB


@parametrize_kernel_backends
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    features, params, *other_arguments, weight, _ = make_inputs(2, (2, 3), 2, 1, device).values()
    leaves = features.requires_grad_(), params.requires_grad_()
    assert_traceable(lambda *x: dynamic_mask_dice_loss(*x, weight=weight), *leaves, *other_arguments)


@pytest.mark.parametrize(
    ("name", "index"), [("image_index", -1), ("image_index", 2), ("target_index", -1), ("target_index", 4)]
)
def test_index_out_of_range(backend, device, monkeypatch, name, index):
    arguments = make_inputs(device=device)
    arguments[name][1] = index
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"{name} must be in"):
            dynamic_mask_dice_loss(**arguments)
    if backend in ("triton", "cuda"):  # ranges are not validated on a GPU
        monkeypatch.setattr("cpseg_fast.ops.common.mask_heads.check_range", lambda *_: None)
        loss, _, grad_params = compute_value_and_grads(dynamic_mask_dice_loss, arguments)
        assert loss[1] == 0 and not grad_params[1].any()


@pytest.mark.parametrize(
    ("name", "value", "error_type"),
    [
        ("params", torch.zeros(3, 169, dtype=torch.float64), TypeError),
        ("targets", torch.zeros(4, 5, 7, dtype=torch.bool), ValueError),
        ("targets", torch.zeros(4, 10, 14), TypeError),
        ("target_index", torch.zeros(2, dtype=torch.int64), ValueError),
        ("weight", torch.ones(3, requires_grad=True), ValueError),
        ("weight", torch.ones(3, 1), ValueError),
        ("upsample", 3, ValueError),
        ("upsample", 8, ValueError),
        ("upsample", 2.0, TypeError),
    ],
)
def test_invalid_arguments_raise(name, value, error_type):
    with pytest.raises(error_type, match=name):
        dynamic_mask_dice_loss(**make_inputs() | {name: value})
