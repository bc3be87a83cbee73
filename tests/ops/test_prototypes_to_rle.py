import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import prototypes_to_masks, prototypes_to_rle, reference
from tests.assertions import assert_same_rle, assert_traceable
from tests.generators import make_strided, sizes
from tests.ops.backend_marks import on_all_backends, on_kernels_with_deep_triton


def make_inputs(count, channel_count, map_size, size):
    """Return prototypes, coefficients and boxes. Some boxes extend past the canvas."""
    corners = (torch.rand(count, 2, 2) * 1.4 - 0.2) * torch.tensor(size[::-1])
    boxes = corners.sort(1).values.flatten(1)
    return torch.randn(channel_count, *map_size), torch.randn(count, channel_count), boxes


def assert_matches_reference(device, inputs, size, **options):
    expected = reference.prototypes_to_rle(*inputs, size, **options)
    inputs = [tensor.to(device) for tensor in inputs]
    assert_same_rle(prototypes_to_rle(*inputs, size, **options), expected)
    assert torch.equal(prototypes_to_masks(*inputs, size, **options).cpu(), expected.decode())


@on_all_backends
def test_matches_upsampled_matrix_product(backend, device):
    prototypes, coefficients, _ = make_inputs(2, 32, (24, 20), (76, 70))
    boxes = torch.tensor([[0, 0, 70, 76], [11, 40, 52, 69]])
    logits = torch.einsum("nc,chw->nhw", coefficients.double(), prototypes.double())
    upsampled = F.interpolate(logits[None], scale_factor=4, mode="bilinear")[0, :, 10:86, 5:75]
    expected = torch.zeros(2, 76, 70, dtype=torch.bool)
    for n, (x0, y0, x1, y1) in enumerate(boxes):
        expected[n, y0:y1, x0:x1] = upsampled[n, y0:y1, x0:x1] > 0.5

    inputs = [tensor.to(device) for tensor in (prototypes, coefficients, boxes)]
    masks = prototypes_to_rle(*inputs, (76, 70), scale=(0.25, 0.25), offset=(2.5, 1.25), threshold=0.5)
    assert not ((masks.decode().cpu() != expected) & ((upsampled - 0.5).abs() > 1e-4)).any()


@on_kernels_with_deep_triton
@given(sizes, sizes, st.integers(0, 6), st.tuples(st.floats(-5, 5), st.floats(-5, 5)))
@settings(max_examples=8)
def test_matches_reference_at_any_size(backend, device, size, map_size, channel_count, offset):
    inputs = make_inputs(2, channel_count, map_size, size)
    assert_matches_reference(device, inputs, size, offset=offset, threshold=-0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@on_kernels_with_deep_triton
def test_any_dtype_and_strides(backend, device, dtype):
    inputs = [make_strided(tensor.to(dtype)) for tensor in make_inputs(2, 3, (9, 21), (30, 70))]
    assert_matches_reference(device, inputs, (30, 70))


@on_all_backends
def test_degenerate_boxes_give_empty_masks(backend, device):
    boxes = [[1, 1, 5, 4], [3, 1, 3, 4], [5, 1, 1, 4], [1, math.nan, 5, 4], [9, 0, 20, 8], [0, -9, 8, 0]]
    inputs = [tensor.to(device) for tensor in (torch.ones(2, 3, 3), torch.ones(6, 2), torch.tensor(boxes))]
    assert prototypes_to_rle(*inputs, (8, 9)).areas().tolist() == [12, 0, 0, 0, 0, 0]
    assert prototypes_to_masks(*inputs, (8, 9)).sum((1, 2)).tolist() == [12, 0, 0, 0, 0, 0]


@on_kernels_with_deep_triton
def test_non_finite_inputs(backend, device):
    prototypes, coefficients, boxes = make_inputs(3, 2, (6, 6), (20, 20))
    prototypes[0, 2, 2], prototypes[1, 4, 1], coefficients[2, 0] = math.inf, math.nan, -math.inf
    assert_matches_reference(device, (prototypes, coefficients, boxes), (20, 20))


@pytest.mark.parametrize(("count", "size"), [(0, (8, 8)), (2, (0, 8)), (2, (8, 0))])
@on_all_backends
def test_empty_inputs(backend, device, count, size):
    inputs = [tensor.to(device) for tensor in make_inputs(count, 2, (3, 3), (8, 8))]
    assert prototypes_to_rle(*inputs, size).decode().shape == (count, *size)
    assert prototypes_to_masks(*inputs, size).shape == (count, *size)


def test_result_is_independent_of_thread_count_and_autocast(two_threads):
    with torch.autocast("cpu"):
        assert_matches_reference("cpu", make_inputs(20, 32, (40, 70), (150, 200)), (150, 200))


def test_only_cells_under_boxes_are_computed():
    """The product over the whole of these prototypes would have 2^36 cells."""
    prototypes, side = torch.ones(2, 1, 1 << 18).expand(-1, 1 << 18, -1), 1 << 20
    boxes = torch.tensor([[side - 30, side - 20, side, side]])
    assert prototypes_to_rle(prototypes, torch.ones(1, 2), boxes, (side, side)).areas().tolist() == [600]


@on_kernels_with_deep_triton
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    inputs = [tensor.to(device) for tensor in make_inputs(1, 2, (3, 4), (6, 8))]
    assert_traceable(lambda *args: prototypes_to_masks(*args, (6, 8), offset=(0.5, 0)), *inputs)


@pytest.mark.parametrize("op", [prototypes_to_rle, prototypes_to_masks])
@pytest.mark.parametrize(
    ("overrides", "error_type"),
    [
        ({"prototypes": torch.zeros(1, 3, 4, 4)}, ValueError),
        ({"prototypes": torch.zeros(3, 0, 4)}, ValueError),
        ({"coefficients": torch.zeros(3, 2)}, ValueError),
        ({"coefficients": torch.zeros(2, 3, dtype=torch.int64)}, TypeError),
        ({"boxes": torch.zeros(2, 6)}, ValueError),
        ({"boxes": None}, TypeError),
        ({"size": 8}, TypeError),
        ({"offset": (1, 2, 3)}, ValueError),
    ],
)
def test_invalid_arguments_raise(op, overrides, error_type):
    arguments = dict(
        zip(("prototypes", "coefficients", "boxes"), make_inputs(2, 3, (4, 4), (8, 8)), strict=True)
    )
    with pytest.raises(error_type, match=f"^{next(iter(overrides))}"):
        op(**arguments | {"size": (8, 8)} | overrides)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_bands_span_several_tiles_with_gpu_block_sizes(backend, device):
    from tests.gpu.triton_compiler import use_gpu_block_sizes

    prototypes, coefficients, _ = make_inputs(1, 2, (45, 50), (30, 40))
    with use_gpu_block_sizes():
        assert_matches_reference(device, (prototypes, coefficients, torch.tensor([[1, 0, 40, 30]])), (30, 40))
