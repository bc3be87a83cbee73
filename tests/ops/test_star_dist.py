import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cpseg_fast
from cpseg_fast import reference, star_dist
from cpseg_fast.ops.star_dist import LABEL_DTYPES
from tests.assertions import assert_traceable, parametrize_kernel_backends
from tests.cells import label_images, make_cells
from tests.generators import make_strided

grids = st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 3, 17]))


def make_label_batch(count=2, size=(21, 37)):
    return torch.from_numpy(np.stack([make_cells(6, size, 5, seed) for seed in range(count)]))


def assert_within_one_ulp(actual, expected):
    """torch's square root is not always correctly rounded."""
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=2e-7, atol=0)


@settings(max_examples=25)
@given(label_images(), st.sampled_from([3, 12, 32, 64]), grids)
def test_reference_matches_stardist(labels, rays, grid):
    expected = pytest.importorskip("stardist").star_dist(labels, rays, grid)
    assert_within_one_ulp(
        reference.star_dist(torch.from_numpy(labels), rays, grid=grid), torch.from_numpy(expected)
    )


def test_known_values(backend, device):
    labels = torch.zeros(5, 8, dtype=torch.int64, device=device)
    labels[1:, 2:7] = 9
    distances = star_dist(labels, 4)
    assert distances[2, 3].tolist() == pytest.approx([3.5, 2.5, 1.5, 1.5])  # right, down, left, up
    assert torch.equal(distances.amax(-1) > 0, labels > 0)


@parametrize_kernel_backends
@settings(max_examples=10)
@given(label_images(24), st.sampled_from([3, 12, 32, 37]), grids)
def test_matches_reference(backend, device, labels, rays, grid):
    """With 12 rays, every second step of some rays is a rounding tie between two pixels."""
    labels = torch.from_numpy(np.stack([labels, labels[::-1, ::-1]]))
    assert_within_one_ulp(
        star_dist(labels.to(device), rays, grid=grid), reference.star_dist(labels, rays, grid=grid)
    )


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_gpu_block_sizes(backend, device):
    from tests.gpu.triton_compiler import use_gpu_block_sizes

    labels = make_label_batch(size=(7, 11))
    with use_gpu_block_sizes():
        assert_within_one_ulp(star_dist(labels.to(device), 12), reference.star_dist(labels, 12))


@pytest.mark.parametrize("dtype", LABEL_DTYPES)
def test_any_label_dtype(backend, device, dtype):
    labels = make_label_batch(1, (9, 20)).to(dtype)
    assert_within_one_ulp(star_dist(labels.to(device), 8), reference.star_dist(labels.long(), 8))


def test_labels_are_compared_on_all_64_bits(backend, device):
    labels = torch.tensor([[1, 1 + (1 << 16), 1 + (1 << 32), 1 << 32, -1, 1 - (1 << 63), 1]], device=device)
    assert_within_one_ulp(star_dist(labels, 4), torch.full((1, 7, 4), 0.5))


def test_any_batch_dimensions_and_strides(backend, device):
    labels = make_label_batch(2, (8, 9)).to(device)
    expected = torch.stack([star_dist(image, 5) for image in labels])
    assert torch.equal(star_dist(make_strided(labels[:, None]), 5), expected[:, None])


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_inputs(backend, device, shape):
    distances = star_dist(torch.ones(shape, dtype=torch.int32, device=device), 6, grid=(2, 2))
    assert distances.shape == (shape[0], shape[1] // 2, shape[2] // 2, 6)
    assert distances.dtype == torch.float32


@parametrize_kernel_backends
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    assert_traceable(lambda labels: star_dist(labels, 4, grid=(2, 1)), make_label_batch(2, (5, 6)).to(device))


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"labels": torch.ones(4, 4)}, TypeError, "labels must be torch.int64"),
        ({"labels": np.ones((4, 4), int)}, TypeError, "labels must be a tensor"),
        ({"labels": torch.ones(4).long()}, ValueError, r"labels must have shape \[H, W\]"),
        ({"rays": 2}, ValueError, "rays must be from 3"),
        ({"grid": (0, 1)}, ValueError, "grid must be from 1"),
        ({"grid": 2}, TypeError, "grid must be"),
    ],
)
def test_invalid_arguments_raise(overrides, error_type, message):
    with pytest.raises(error_type, match=message):
        cpseg_fast.star_dist(**{"labels": torch.ones(4, 4).long()} | overrides)
