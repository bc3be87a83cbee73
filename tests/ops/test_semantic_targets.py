import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import Polygons, semantic_targets
from tests.assertions import assert_traceable, parametrize_kernel_backends
from tests.generators import (
    make_blobs,
    make_degenerate_segmentations,
    make_rectangle,
    make_stars,
    make_strided,
)


def test_instances_override_crowds_in_any_order(backend, device):
    polygons = Polygons.from_coco(
        [[make_rectangle(0, 0, 8, 4)], [make_rectangle(4, 0, 12, 4)], [make_rectangle(8, 0, 16, 4)]]
    )
    zeros, crowd = torch.zeros(3, dtype=torch.int64, device=device), torch.tensor([1, 0, 1], device=device)
    targets = semantic_targets(polygons.to(device), zeros + 1, zeros, 1, 2, (1, 5), crowd=crowd)
    assert targets.dtype == torch.int8 and targets.tolist() == [[[[0] * 5], [[-1, 1, 1, -1, 0]]]]


@given(st.integers(0, 1000), st.sampled_from([(9, 13), (70, 40)]), st.sampled_from([1, 2, 8]))
@settings(max_examples=8)
def test_matches_pycocotools(backend, device, coco, seed, size, stride):
    torch.manual_seed(seed)
    segmentations = make_degenerate_segmentations(9, size, seed)
    labels, image_index, crowd = torch.randint(3, (9,)), torch.randint(2, (9,)), torch.rand(9) < 0.3
    expected = torch.zeros(2, 3, *size, dtype=torch.int8)
    for n in crowd.argsort(descending=True):
        mask = torch.from_numpy(coco.decode(coco.merge(coco.frPyObjects(segmentations[n], *size)))).bool()
        expected[image_index[n], labels[n]][mask] = -1 if crowd[n] else 1

    polygons = Polygons.from_coco([[[stride * v for v in part] for part in parts] for parts in segmentations])
    labels, image_index, crowd = (
        make_strided(tensor.to(device)) for tensor in (labels.int(), image_index, crowd)
    )
    targets = semantic_targets(
        polygons.to(device), labels, image_index, 2, 3, size, stride=stride, crowd=crowd
    )
    assert torch.equal(targets.cpu(), expected)


def test_hole_does_not_erase_other_instances(backend, device):
    masks, zeros = make_blobs(4, (30, 30)), torch.zeros(4, dtype=torch.int64, device=device)
    targets = semantic_targets(Polygons.from_masks(masks).to(device), zeros, zeros, 1, 1, (30, 30), stride=1)
    assert torch.equal(targets[0, 0].bool().cpu(), masks.any(0))


@pytest.mark.parametrize(("count", "batch_size"), [(0, 2), (0, 0), (1, 2)])
def test_empty_inputs(backend, device, count, batch_size):
    contours, zeros = (
        torch.full((count, 3, 2), torch.nan, device=device),
        torch.zeros(count).long().to(device),
    )
    targets = semantic_targets(contours, zeros, zeros, batch_size, 3, (4, 5))
    assert targets.shape == (batch_size, 3, 4, 5) and not targets.any()


@parametrize_kernel_backends
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    polygons, zeros = (
        Polygons.from_contours(make_stars(3, (16, 16))).to(device),
        torch.zeros(3).long().to(device),
    )
    assert_traceable(
        lambda labels: semantic_targets(polygons, labels, zeros, 1, 2, (4, 4), crowd=zeros), zeros + 1
    )


@pytest.mark.parametrize(
    ("name", "value", "error_type"),
    [
        ("polygons", [[0, 0, 1, 1, 2, 0]], TypeError),
        ("labels", torch.tensor([2]), ValueError),
        ("labels", torch.tensor([0.0]), TypeError),
        ("image_index", torch.tensor([-1]), ValueError),
        ("crowd", torch.zeros(2).bool(), ValueError),
        ("size", 4, TypeError),
        ("stride", 0, ValueError),
    ],
)
def test_invalid_arguments_raise(name, value, error_type):
    zero = torch.zeros(1).long()
    arguments = {"polygons": make_stars(1, (9, 9)), "labels": zero, "image_index": zero, "size": (4, 4)}
    with pytest.raises(error_type, match=name):
        semantic_targets(batch_size=1, classes=2, **arguments | {name: value})
