"""The mask ops on the GPU backends: launch budgets, the output buffer's capacity and the host copy."""

import pickle
from collections import defaultdict, deque

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cpseg_fast
from cpseg_fast import Polygons, reference
from cpseg_fast._dispatch import run_buffer
from tests.assertions import assert_same_rle
from tests.generators import make_stars, make_strided
from tests.gpu.launch_counter import count_launches

pytestmark = pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)

SIZE = (20, 24)
RLE_LAUNCH_BUDGETS = {"triton": 4, "cuda": 3}
RLE_OPS = (
    "rasterize_rle",
    "fuse_masks_rle",
    "logits_to_rle",
    "prototypes_to_rle",
    "paste_masks_rle",
    "encode_rle",
)


@pytest.fixture(autouse=True)
def clear_capacity_history(monkeypatch):
    monkeypatch.setattr(run_buffer, "_history", defaultdict(deque))


def make_arguments(op_name, device, count=3, shape_kind=torch.float32):
    """Returns the op's positional and keyword arguments. `shape_kind` is `Polygons` or a dtype."""
    contours, maps = make_stars(count, SIZE), make_strided(torch.randn(count, 5, 6)).to(device)
    shapes = (
        Polygons.from_contours(contours) if shape_kind is Polygons else make_strided(contours.to(shape_kind))
    )
    if op_name.startswith("rasterize"):
        return (shapes.to(device), SIZE), {}
    if op_name.startswith("fuse_masks"):
        return (shapes.to(device), torch.arange(count, device=device), maps, SIZE), {}
    boxes = make_strided(torch.cat([contours.amin(1), contours.amax(1) + 5], 1)).to(device)
    if op_name.startswith("logits"):
        return (maps, SIZE), {"boxes": boxes, "offset": (0.5, 0.25)}
    if op_name.startswith("prototypes"):
        return (maps, torch.randn(count, count, device=device).half(), boxes, SIZE), {}
    if op_name.startswith("paste_masks"):
        return (maps.sigmoid()[:, :, :5], boxes.long(), SIZE), {"convention": "torchvision"}
    return (maps > 0,), {}


def make_masks(device, count=3):
    arguments, _ = make_arguments("rasterize_rle", device, count)
    return cpseg_fast.rasterize_rle(*arguments), reference.rasterize_rle(arguments[0].cpu(), SIZE)


@pytest.mark.parametrize("shape_kind", [torch.float32, torch.float16, torch.float64, Polygons])
@pytest.mark.parametrize("op_name", ["rasterize", "fuse_masks"])
def test_dense_ops_take_one_launch(device, op_name, shape_kind):
    op, (arguments, _) = getattr(cpseg_fast, op_name), make_arguments(op_name, device, 2, shape_kind)
    op(*arguments)
    with count_launches() as counts:
        op(*arguments)
    counts.assert_within(launches=1, syncs=0)


@pytest.mark.parametrize("op_name", ["logits_to_masks", "prototypes_to_masks", "paste_masks"])
def test_dense_map_ops_take_one_launch(device, op_name):
    arguments, options = make_arguments(op_name, device, 2)
    with count_launches() as counts:
        getattr(cpseg_fast, op_name)(*arguments, **options)
    counts.assert_within(launches=1, syncs=0)


@pytest.mark.parametrize("shape_kind", [torch.float32, Polygons])
@pytest.mark.parametrize("op_name", RLE_OPS)
def test_rle_ops_meet_launch_budget_with_to_coco(backend, device, op_name, shape_kind):
    op, (arguments, options) = getattr(cpseg_fast, op_name), make_arguments(op_name, device, 2, shape_kind)
    op(*arguments, **options)
    with count_launches() as counts:
        op(*arguments, **options).to_coco()
    is_core_op = op_name in ("rasterize_rle", "fuse_masks_rle")
    counts.assert_within(launches=RLE_LAUNCH_BUDGETS[backend if is_core_op else "triton"], syncs=1)
    assert counts.syncs == ["synchronize"]


@pytest.mark.parametrize("op_name", RLE_OPS)
def test_capacity_of_one_loses_no_run(device, monkeypatch, op_name):
    op, (arguments, options) = getattr(cpseg_fast, op_name), make_arguments(op_name, device)
    expected = getattr(reference, op_name)(*arguments, **options).to("cpu")
    monkeypatch.setattr(run_buffer, "estimate_capacity", lambda *_: 1)
    with count_launches() as counts:
        masks = op(*arguments, **options)
    assert len(counts.syncs) == 2 and len(expected.bounds) > 10
    assert_same_rle(masks, expected)
    assert masks.to_coco() == expected.to_coco()


def test_capacity_adapts_after_overflow(device, monkeypatch):
    monkeypatch.setattr(run_buffer, "_INITIAL_BOUNDS_PER_MASK", 1)
    monkeypatch.setattr(run_buffer, "_MIN_CAPACITY", 0)
    arguments, _ = make_arguments("rasterize_rle", device)
    for expected_sync_count in (2, 1):
        with count_launches() as counts:
            cpseg_fast.rasterize_rle(*arguments)
        assert len(counts.syncs) == expected_sync_count


def test_measurements_do_not_synchronize(device):
    masks, expected = make_masks(device)
    with count_launches() as counts:
        areas, boxes, host_masks = masks.areas(), masks.boxes(), masks.to(torch.device("cpu"))
    assert counts.syncs == []
    assert areas.device == boxes.device == masks.device
    assert torch.equal(areas.cpu(), expected.areas()) and torch.equal(boxes.cpu(), expected.boxes())
    assert_same_rle(host_masks, expected)


def test_indexing_by_mask_meets_launch_budget(device):
    (masks, expected), keep = make_masks(device), torch.tensor([True, False, True], device=device)
    with count_launches() as counts:
        strings = masks[keep].to_coco()
    counts.assert_within(launches=4, syncs=1)
    assert strings == expected[keep.cpu()].to_coco()


def test_indexing_matches_cpu(device):
    masks, expected = make_masks(device, count=4)
    position = st.integers(-4, 3)
    flags = st.lists(st.booleans(), min_size=4, max_size=4)
    indices = position | st.slices(4).filter(lambda index: (index.step or 1) > 0) | st.lists(position) | flags

    @given(indices, st.booleans())
    @settings(max_examples=60)
    def check_index(index, as_tensor):
        device_index = (
            torch.tensor(index, device=device) if as_tensor and index and type(index) is list else index
        )
        assert_same_rle(masks[device_index], expected[index])
        assert masks[device_index].to_coco() == expected[index].to_coco()

    check_index()
    assert_same_rle(masks[::-1], expected[::-1])
    with pytest.raises(IndexError):
        masks[4]


def test_in_place_changes_invalidate_host_copy(device):
    masks, expected = make_masks(device)
    masks.to("cpu").bounds.zero_()
    assert masks.to_coco() == expected.to_coco()
    for rle in (masks, expected):
        rle.bounds.sub_(rle.bounds.min())
    assert masks.to_coco() == expected.to_coco()


def test_pickle_omits_unused_capacity(device):
    masks, expected = make_masks(device)
    restored = pickle.loads(pickle.dumps(masks))
    assert restored.bounds.untyped_storage().nbytes() == expected.bounds.nbytes
    assert restored.to_coco() == expected.to_coco()
