import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import dynamic_mask_head, reference, use_backend
from tests.assertions import assert_traceable, parametrize_kernel_backends
from tests.generators import make_strided
from tests.ops.mask_heads import (
    assert_bitwise_equal,
    assert_matches_oracle,
    compute_logits_with_conv2d,
    compute_value_and_grads,
    convert_to_float64,
    make_head_inputs,
)


def test_known_values(backend, device):
    w1, w2, w3 = torch.zeros(8, 4), torch.zeros(8, 8), torch.zeros(8)
    w1[0, 0], w1[1, 1], w1[2, 3] = 1, -1, 1  # relu(dx), relu(-dy), and the second feature
    w2[5, :3], w3[5] = torch.tensor([1, 10, 100]), 2
    params = torch.cat([w1.flatten(), w2.flatten(), w3, torch.zeros(16), torch.tensor([-1])])
    features = torch.tensor([[[[9.0, 9], [9, 9]], [[1, 2], [-3, 4]]]])
    arguments = features, params[None], torch.tensor([[6, 3]]), torch.tensor([2]), torch.tensor([0])
    logits = dynamic_mask_head(*(tensor.to(device) for tensor in arguments), stride=5)  # cells at 2 and 7
    assert logits.tolist() == [[[203, 399], [43, 839]]]


@pytest.mark.parametrize(
    ("count", "size", "channels", "stride"),
    [(1, (1, 1), 1, 1), (5, (27, 21), 8, 8), (2, (3, 70), 16, 4), (2, (40, 1), 2, 7), (2, (6, 6), 13, 8)],
)
def test_matches_convolutions(backend, device, count, size, channels, stride):
    assert_matches_oracle(
        dynamic_mask_head,
        compute_logits_with_conv2d,
        make_head_inputs(count, size, channels, 3, device) | {"stride": stride},
    )


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@given(st.integers(1, 6), st.integers(1, 60), st.integers(1, 130), st.integers(1, 16), st.integers(1, 3))
@settings(max_examples=60)
def test_matches_float64_at_any_shape(backend, count, height, width, channels, batch_size):
    torch.manual_seed(0)
    assert_matches_oracle(
        dynamic_mask_head,
        reference.dynamic_mask_head,
        make_head_inputs(count, (height, width), channels, batch_size),
    )


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_many_instances_per_image(backend):
    assert_matches_oracle(dynamic_mask_head, reference.dynamic_mask_head, make_head_inputs(300, (14, 9)))


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_relu_gradient_is_zero_at_zero(backend, device, zero):
    arguments = make_head_inputs(device=device)
    arguments["features"].abs_(), arguments["locations"].fill_(1000)  # the sums keep the sign of `zero`
    arguments["params"][:, :80] = arguments["params"][:, 152:160] = zero
    _, _, grad_params = compute_value_and_grads(dynamic_mask_head, arguments)
    assert not grad_params[:, :80].any() and grad_params[:, 160:].any()


def test_reference_passes_gradcheck():
    features, params, *other_arguments = convert_to_float64(make_head_inputs(2, (2, 3), 2)).values()
    with use_backend("reference"):
        leaves = features.requires_grad_(), params.requires_grad_()
        assert torch.autograd.gradcheck(
            lambda *x: dynamic_mask_head(*x, *other_arguments), leaves, fast_mode=True
        )


@pytest.mark.parametrize(
    "dtypes",
    [(torch.float16, torch.float16), (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32)],
)
def test_half_precision_rounds_only_results(backend, device, dtypes):
    arguments = make_head_inputs(device=device)
    arguments |= {
        "features": arguments["features"].to(dtypes[0]),
        "params": arguments["params"].to(dtypes[1]),
    }
    assert dynamic_mask_head(**arguments).dtype == dtypes[1]
    assert_matches_oracle(dynamic_mask_head, compute_logits_with_conv2d, arguments)


def test_result_is_independent_of_autocast(backend, device):
    arguments = make_head_inputs(device=device)
    with torch.autocast(device.type, torch.bfloat16):
        logits = dynamic_mask_head(**arguments)
    assert torch.equal(logits, dynamic_mask_head(**arguments))


def test_any_strides(backend, device):
    arguments = make_head_inputs(device=device)
    assert_matches_oracle(
        dynamic_mask_head,
        compute_logits_with_conv2d,
        {name: make_strided(tensor) for name, tensor in arguments.items()},
    )
    arguments["features"] = arguments["features"].contiguous(memory_format=torch.channels_last)
    arguments["image_index"] = arguments["image_index"].int()
    assert_matches_oracle(
        lambda **x: dynamic_mask_head(**x).sum(), lambda **x: compute_logits_with_conv2d(**x).sum(), arguments
    )


@pytest.mark.parametrize("batch_size", [0, 2])
def test_no_instances(backend, device, batch_size):
    logits, grad_features, grad_params = compute_value_and_grads(
        dynamic_mask_head, make_head_inputs(0, batch_size=batch_size, device=device)
    )
    assert logits.shape == (0, 5, 7) and grad_params.shape == (0, 169)
    assert torch.equal(grad_features, torch.zeros(batch_size, 8, 5, 7))


def test_nan_affects_only_its_cell(backend, device):
    arguments = make_head_inputs(batch_size=1, device=device)
    arguments["features"][0, 3, 2, 4] = torch.nan
    assert dynamic_mask_head(**arguments).isnan().nonzero().tolist() == [[n, 2, 4] for n in range(3)]


def test_result_is_independent_of_thread_count(two_threads):
    arguments = make_head_inputs(20, (50, 33))
    expected = compute_value_and_grads(dynamic_mask_head, arguments)
    torch.set_num_threads(1)
    assert_bitwise_equal(compute_value_and_grads(dynamic_mask_head, arguments), expected)


@parametrize_kernel_backends
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    features, params, *other_arguments = make_head_inputs(2, (2, 3), 2, 1, device).values()
    assert_traceable(dynamic_mask_head, features.requires_grad_(), params.requires_grad_(), *other_arguments)


@pytest.mark.parametrize("image", [-1, 2])
def test_image_index_out_of_range(backend, device, monkeypatch, image):
    arguments = make_head_inputs(device=device)
    arguments["image_index"][1] = image
    if device.type == "cpu":
        with pytest.raises(ValueError, match=r"image_index must be in \[0, 2\)"):
            dynamic_mask_head(**arguments)
    if backend in ("triton", "cuda"):  # ranges are not validated on a GPU
        monkeypatch.setattr("cpseg_fast.ops.common.mask_heads.check_range", lambda *_: None)
        logits, _, grad_params = compute_value_and_grads(dynamic_mask_head, arguments)
        assert not logits[1].any() and not grad_params[1].any()


@pytest.mark.parametrize(
    ("name", "value", "error_type"),
    [
        ("features", torch.zeros(8, 5, 7), ValueError),
        ("features", torch.zeros(2, 17, 5, 7), ValueError),
        ("features", torch.zeros(2, 8, 0, 7), ValueError),
        ("features", torch.zeros(2, 8, 5, 7, dtype=torch.float64), TypeError),
        ("params", torch.zeros(3, 168), ValueError),
        ("params", torch.zeros(3, 169, device="meta"), ValueError),
        ("locations", torch.zeros(2, 2), ValueError),
        ("locations", torch.zeros(3, 2, requires_grad=True), ValueError),
        ("scales", 64.0, TypeError),
        ("scales", torch.ones(3, requires_grad=True), ValueError),
        ("image_index", torch.zeros(3), TypeError),
        ("stride", 0, ValueError),
        ("stride", 8.0, TypeError),
    ],
)
def test_invalid_arguments_raise(name, value, error_type):
    with pytest.raises(error_type, match=name):
        dynamic_mask_head(**make_head_inputs() | {name: value})
