import math
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import prototype_mask_loss, use_backend
from tests.assertions import assert_traceable, measure_peak_megabytes
from tests.generators import make_strided
from tests.gpu.launch_counter import count_launches, disable_range_checks
from tests.ops.mask_heads import assert_bitwise_equal

LEAF_NAMES = ("prototypes", "coefficients")
parametrize_target_dtypes = pytest.mark.parametrize("target_dtype", [torch.bool, torch.int64])


def make_inputs(count=3, size=(7, 19), channels=4, batch_size=2, device="cpu", target_dtype=torch.bool):
    """Boxes have corners on multiples of half a cell, so that many pass through cell centers."""
    limits = torch.tensor(size[::-1])
    corners = (torch.rand(count, 2, 2) * (limits + 2) * 2).round().sort(1).values / 2 - 1
    is_label_image = target_dtype != torch.bool
    tensors = {
        "prototypes": torch.randn(batch_size, channels, *size),
        "coefficients": torch.randn(count, channels),
        "boxes": corners.flatten(1) + torch.tensor([0, 0, 1, 1]),
        "image_index": torch.randint(max(batch_size, 1), (count,)),
        "targets": torch.randint(3, (batch_size if is_label_image else 3, *size)).to(target_dtype),
        "target_index": torch.randint(3, (count,)),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def compute_dense_loss(prototypes, coefficients, boxes, image_index, targets, target_index):
    """The oracle: torch's cross-entropy on whole maps, sliced to each box."""
    losses = []
    for row, box, image, index in zip(coefficients, boxes.tolist(), image_index, target_index, strict=True):
        target = targets[int(index)] if targets.dtype == torch.bool else targets[int(image)] == int(index)
        logits = torch.einsum("c,chw->hw", row, prototypes[int(image)])
        x0, y0, x1, y1 = (max(math.ceil(value - 0.5), 0) for value in box)
        loss = F.binary_cross_entropy_with_logits(logits, target.double(), reduction="none")
        losses.append(loss[y0:y1, x0:x1].sum())
    return torch.stack(losses)


def compute_loss_and_grads(arguments, function=prototype_mask_loss):
    leaves = {name: arguments[name].detach().requires_grad_() for name in LEAF_NAMES}
    loss = function(**arguments | leaves)
    upstream = (torch.arange(len(loss)) % 4 / 2 - 0.75).to(loss)
    return [
        tensor.detach().cpu() for tensor in (loss, *torch.autograd.grad(loss, [*leaves.values()], upstream))
    ]


def assert_matches_dense_loss(arguments):
    actual = compute_loss_and_grads(arguments)
    assert [tensor.dtype for tensor in actual] == [
        torch.float32,
        *(arguments[name].dtype for name in LEAF_NAMES),
    ]
    arguments = {
        name: tensor.cpu().double() if name in LEAF_NAMES else tensor.cpu()
        for name, tensor in arguments.items()
    }
    for result, expected in zip(actual, compute_loss_and_grads(arguments, compute_dense_loss), strict=True):
        tolerance = 1e-7 + 5e-6 * expected.abs().max().item()
        torch.testing.assert_close(
            result.double(), expected, rtol=torch.finfo(result.dtype).eps, atol=tolerance
        )


def test_known_values(backend, device):
    prototypes = torch.tensor([[[[1.0, 2, 3]], [[0, -1, 5]]]], device=device)
    coefficients = torch.tensor([[1.0, 3]], device=device)  # The logits are 1, -1 and 18.
    boxes, index = torch.tensor([[0.5, 0.5, 2.5, 0.6]], device=device), torch.tensor([0], device=device)
    targets = torch.tensor([[[True, True, False]]], device=device)
    loss = prototype_mask_loss(prototypes, coefficients, boxes, index, targets, index)
    assert loss.item() == pytest.approx(math.log1p(1 / math.e) + math.log1p(math.e))


@parametrize_target_dtypes
@pytest.mark.parametrize(("count", "size", "channels"), [(1, (1, 1), 1), (6, (35, 21), 32), (3, (2, 50), 70)])
def test_matches_dense_loss(backend, device, count, size, channels, target_dtype):
    assert_matches_dense_loss(make_inputs(count, size, channels, 2, device, target_dtype))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@given(
    st.integers(1, 12),
    st.tuples(st.integers(1, 40), st.integers(1, 70)),
    st.integers(1, 40),
    st.integers(1, 3),
    st.sampled_from([torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64]),
)
@settings(max_examples=30)
def test_matches_dense_loss_at_any_shape(backend, count, size, channels, batch_size, target_dtype):
    torch.manual_seed(count)
    assert_matches_dense_loss(make_inputs(count, size, channels, batch_size, target_dtype=target_dtype))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_gpu_block_sizes(backend, device, monkeypatch):
    from tests.gpu.triton_compiler import use_gpu_block_sizes  # requires Triton

    arguments = make_inputs(3, (20, 18), device=device)
    arguments["boxes"][0] = torch.tensor([0, 0, 18, 20])
    monkeypatch.setattr(import_module("cpseg_fast.kernels.prototype_mask_loss"), "_PROGRAMS_PER_BOX", 2)
    with use_gpu_block_sizes():
        assert_matches_dense_loss(arguments)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_more_instances_than_one_scan(backend, device, monkeypatch):
    monkeypatch.setattr(import_module("cpseg_fast.kernels.prototype_mask_loss"), "_SCAN_SIZE", 2)
    assert_matches_dense_loss(make_inputs(11, (2, 3), 2, device=device))


def test_reference_passes_gradcheck():
    prototypes, coefficients, *other_arguments = make_inputs(2, (3, 4), 2).values()
    leaves = prototypes.double().requires_grad_(), coefficients.double().requires_grad_()
    with use_backend("reference"):
        for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
            assert check(lambda *x: prototype_mask_loss(*x, *other_arguments), leaves, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(backend, device, dtype):
    arguments = make_inputs(2, (9, 19) if backend == "triton" else (200, 200), 32, device=device)
    arguments["boxes"][0] = torch.tensor([0, 0, 200, 200])  # This sum exceeds the range of float16.
    assert_matches_dense_loss(arguments | {"prototypes": arguments["prototypes"].to(dtype)})
    arguments |= {name: arguments[name].to(dtype) for name in (*LEAF_NAMES, "boxes")}
    assert_matches_dense_loss(arguments)
    with torch.autocast(device.type, dtype):
        loss = prototype_mask_loss(**arguments)
    assert torch.equal(loss, prototype_mask_loss(**arguments))


@parametrize_target_dtypes
def test_any_strides(backend, device, target_dtype):
    arguments = make_inputs(device=device, target_dtype=target_dtype)
    assert_matches_dense_loss({name: make_strided(tensor) for name, tensor in arguments.items()})
    prototypes = arguments.pop("prototypes").requires_grad_()
    loss = prototype_mask_loss(prototypes, **arguments)
    expected = torch.autograd.grad(loss, prototypes, torch.ones_like(loss), retain_graph=True)
    assert_bitwise_equal(torch.autograd.grad(loss.sum(), prototypes), expected)  # `grad` has stride 0.


@pytest.mark.parametrize("box_dtype", [torch.int16, torch.float64])
def test_other_box_and_index_dtypes(backend, device, box_dtype):
    arguments = make_inputs(device=device, target_dtype=torch.uint8)
    arguments["boxes"] = (arguments["boxes"].double() + 1e-12).to(box_dtype)
    assert_matches_dense_loss(
        arguments | {name: arguments[name].byte() for name in ("image_index", "target_index")}
    )


def test_labels_are_compared_as_int64(backend, device):
    arguments = make_inputs(device=device, target_dtype=torch.uint8)
    expected = prototype_mask_loss(**arguments | {"target_index": arguments["target_index"] * 0 + 9})
    for shift in (256, -256, 1 << 32):
        loss = prototype_mask_loss(**arguments | {"target_index": arguments["target_index"] + shift})
        assert torch.equal(loss, expected)


def test_degenerate_boxes_have_zero_loss_and_gradients(backend, device):
    boxes = [[2, 2, 2, 5], [2.6, 1, 3.4, 5], [9, 5, 2, 1], [1, 5, 9, 1], [19, 0, 30, 7], [-9, -9, 5, 0.5]]
    boxes += [
        [1e30, 0, math.inf, 7],
        *torch.tensor([1.0, 1, 9, 5]).repeat(4, 1).fill_diagonal_(math.nan).tolist(),
    ]
    arguments = make_inputs(len(boxes), device=device) | {"boxes": torch.tensor(boxes, device=device)}
    leaves = [arguments[name].fill_(math.nan).requires_grad_() for name in LEAF_NAMES]
    loss = prototype_mask_loss(**arguments)
    grads = torch.autograd.grad(
        loss, leaves, torch.full_like(loss, math.inf)
    )  # as after a division by the area
    assert not any(tensor.any() for tensor in (loss, *grads))


def test_infinite_box_covers_map(backend, device):
    arguments = make_inputs(1, device=device)
    unit_box = torch.tensor([[-1.0, -1, 1, 1]], device=device)
    expected = compute_loss_and_grads(arguments | {"boxes": 20 * unit_box})
    assert_bitwise_equal(compute_loss_and_grads(arguments | {"boxes": math.inf * unit_box}), expected)


def test_nan_affects_only_its_box(backend, device):
    arguments = make_inputs(2, batch_size=1, device=device)
    arguments["boxes"] = torch.tensor([[1, 1, 4, 3], [5, 1, 9, 3]], device=device)
    expected = compute_loss_and_grads(arguments)
    arguments["prototypes"][:, :, :, 4] = arguments["prototypes"][:, :, 3] = arguments["coefficients"][1] = (
        math.nan
    )
    expected[0][1] = expected[1][:, :, 1:3, 5:9] = expected[2][1] = math.nan
    torch.testing.assert_close(compute_loss_and_grads(arguments), expected, rtol=0, atol=0, equal_nan=True)


def test_saturated_logits_stay_accurate(backend, device):
    arguments = make_inputs(channels=1, device=device)
    assert_matches_dense_loss(arguments | {"coefficients": arguments["coefficients"] * 1e4})
    arguments["prototypes"][:], arguments["coefficients"][:], arguments["targets"][:] = 30, 1, True
    arguments["boxes"][:] = torch.tensor([0, 0, 5, 2])
    assert prototype_mask_loss(**arguments).tolist() == pytest.approx(
        [10 * math.exp(-30)] * 3, rel=1e-5, abs=0
    )


@pytest.mark.parametrize(
    ("count", "size", "channels", "batch_size", "cell_count"),
    [
        (0, (2, 3), 4, 2, 0),
        (0, (2, 3), 4, 0, 0),
        (2, (0, 3), 4, 1, 0),
        (2, (2, 0), 4, 1, 0),
        (2, (2, 3), 0, 1, 6),
    ],
)
def test_empty_inputs(backend, device, count, size, channels, batch_size, cell_count):
    arguments = make_inputs(count, size, channels, batch_size, device)
    arguments["boxes"][:] = torch.tensor([0, 0, 9, 9])
    grads = [torch.zeros(arguments[name].shape) for name in LEAF_NAMES]
    expected = [torch.full((count,), cell_count * math.log(2)), *grads]
    torch.testing.assert_close(compute_loss_and_grads(arguments), expected)


def test_result_is_independent_of_thread_count(two_threads):
    arguments = make_inputs(60, (50, 70), 32)
    expected = compute_loss_and_grads(arguments)
    torch.set_num_threads(1)
    assert_bitwise_equal(compute_loss_and_grads(arguments), expected)


@pytest.mark.deep
def test_peak_memory_excludes_dense_logits():
    setup = """
    prototypes, labels = torch.randn(1, 32, 160, 160, requires_grad=True), torch.randint(9, (1, 160, 160))
    def step(count):
        coefficients, index = torch.randn(count, 32, requires_grad=True), torch.zeros(count).long()
        boxes = torch.tensor([0, 0, 160, 160]).expand(count, 4)
        cpseg_fast.prototype_mask_loss(prototypes, coefficients, boxes, index, labels, index).sum().backward()
        assert coefficients.grad.all()
    step(1)
    """
    assert measure_peak_megabytes(setup, "step(2000)") < 20  # dense logits would take 205 MB


@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    prototypes, coefficients, *other_arguments = make_inputs(1, (2, 3), 2, 1, device).values()
    assert_traceable(
        prototype_mask_loss, prototypes.requires_grad_(), coefficients.requires_grad_(), *other_arguments
    )


@parametrize_target_dtypes
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_launch_budget(backend, device, target_dtype):
    arguments = make_inputs(device=device, target_dtype=target_dtype)
    leaves, grad = [arguments[name].requires_grad_() for name in LEAF_NAMES], torch.ones(3, device=device)
    prototype_mask_loss(**arguments)
    with count_launches() as counts:
        torch.autograd.grad(prototype_mask_loss(**arguments), leaves, grad)
    counts.assert_within(launches=5, syncs=0)


@pytest.mark.parametrize(
    ("name", "index"), [("image_index", -1), ("image_index", 2), ("target_index", -1), ("target_index", 3)]
)
def test_index_out_of_range(backend, device, name, index):
    arguments = make_inputs(device=device)
    expected_arguments = arguments | {
        "boxes": arguments["boxes"] * torch.tensor([[1], [0], [1]], device=device)
    }
    arguments[name] = arguments[name].index_fill(0, torch.tensor(1, device=device), index)
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"{name} must be in"):
            prototype_mask_loss(**arguments)
    if backend == "triton":
        with disable_range_checks():
            assert_bitwise_equal(
                compute_loss_and_grads(arguments), compute_loss_and_grads(expected_arguments)
            )


@pytest.mark.parametrize(
    ("name", "value", "error_type"),
    [
        ("prototypes", torch.zeros(4, 7, 19), ValueError),
        ("prototypes", torch.zeros(2, 4, 7, 19, dtype=torch.float64), TypeError),
        ("coefficients", torch.zeros(3, 5), ValueError),
        ("boxes", torch.zeros(2, 4), ValueError),
        ("boxes", torch.zeros(3, 4, requires_grad=True), ValueError),
        ("image_index", torch.zeros(3), TypeError),
        ("targets", torch.zeros(3, 7, 19), TypeError),
        ("targets", torch.zeros(3, 14, 38, dtype=torch.bool), ValueError),
        ("targets", torch.zeros(3, 7, 19, dtype=torch.uint8), ValueError),
        ("target_index", [0, 0, 0], TypeError),
    ],
)
def test_invalid_arguments_raise(name, value, error_type):
    with pytest.raises(error_type, match=name):
        prototype_mask_loss(**make_inputs() | {name: value})
