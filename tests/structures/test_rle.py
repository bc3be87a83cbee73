import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given

from cpseg_fast import RLE, Polygons, encode_rle
from cpseg_fast.structures.rle import expand_runs
from tests.assertions import assert_same_rle
from tests.generators import decode_counts, encode_with_coco, make_blobs, mask_batches


@given(mask_batches())
def test_matches_pycocotools(coco, masks):
    dicts = encode_with_coco(coco, masks)
    rle = RLE.from_coco(dicts)
    assert torch.equal(rle.decode(), masks) and torch.equal(expand_runs(rle), masks)
    assert json.loads(json.dumps(rle.to_coco())) == decode_counts(dicts)
    assert rle.areas().tolist() == coco.area(dicts).tolist()
    assert rle.boxes().tolist() == [[x, y, x + w, y + h] for x, y, w, h in coco.toBbox(dicts)]


def test_long_runs_match_pycocotools(coco):
    counts = np.random.default_rng(0).integers(1, 1 << np.arange(200) % 27 + 1).tolist()
    entry = {"size": [60_000, 60_000], "counts": [*counts, 60_000**2 - sum(counts)]}
    expected = decode_counts([coco.frPyObjects(entry, 60_000, 60_000)])
    assert RLE.from_coco([entry]).to_coco() == expected
    assert_same_rle(RLE.from_coco(expected), RLE.from_coco([entry]))


@pytest.mark.parametrize(
    "counts", ["132", b"132", [1, 3, 2], (1.0, 3.0, 2.0), np.array([1, 3, 2]), [0, 0, 1, 1, 0, 2, 1, 0, 1, 0]]
)
def test_all_counts_formats(counts):
    assert RLE.from_coco([{"size": [2, 3], "counts": counts}]).bounds.tolist() == [1, 4]


@pytest.mark.parametrize("parse", [RLE.from_coco, Polygons.from_coco])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"counts": [1, 3]}, "add up to 4, not to height x width = 6"),
        ({"counts": ""}, "add up to 0"),
        ({"counts": [1, 3, 3]}, "add up to more than"),
        ({"counts": [1 << 70]}, "add up to more than"),
        ({"counts": [7, -1]}, "more than"),
        ({"counts": [-1, 7]}, "negative"),
        ({"counts": [1.5, 4.5]}, "integers, not 1.5"),
        ({"counts": ["6"]}, "integers, not str"),
        ({"counts": None}, "a string or a list, not None"),
        ({"counts": "13P"}, "truncated"),
        ({"counts": "1 3"}, "character outside"),
        ({"counts": "13é"}, "character outside"),
        ({"counts": "o" * 40}, "too large"),
        ({"size": [2]}, r"size must be \[height, width\]"),
        ({"size": [-2, -3]}, "sides from 0 to 1048576"),
        ({"size": [1 << 40, 1 << 40]}, "sides from 0 to 1048576"),
        ({"size": [float("nan"), 3]}, "integers"),
    ],
)
def test_malformed_entry_raises_with_index(parse, overrides, message):
    valid = {"size": [2, 3], "counts": "132"}
    with pytest.raises(ValueError, match=f"entry 1: .*{message}"):
        parse([valid, valid | overrides])


def test_invalid_entry_structure_raises():
    valid = {"size": [2, 3], "counts": "132"}
    for entries, message in [
        ([valid, {"size": [3, 2], "counts": "132"}], r"entry 1: size \[3, 2\] differs"),
        ([{"size": [2, 3]}], "entry 0: the RLE has no 'counts'"),
        ([[0, 0, 1, 1, 2, 0]], "entry 0: an RLE must be a dict"),
        (valid, "expected a list of RLE dicts, not dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            RLE.from_coco(entries)


def test_parallel_parsing_reports_first_invalid_entry(two_threads):
    dicts = encode_rle(make_blobs(200, (60, 60))).to_coco()
    for n in (150, 70, 71):
        dicts[n]["counts"] += "1"
    with pytest.raises(ValueError, match="entry 70:"):
        RLE.from_coco(dicts)


@pytest.mark.parametrize(
    ("bounds", "starts"), [([1, 9], [0, 2]), ([3, 1], [0, 2]), ([1], [0, 1]), ([1, 2], [0, 4])]
)
def test_directly_constructed_tensors_are_validated(bounds, starts):
    with pytest.raises(ValueError, match="must"):
        RLE(torch.tensor(bounds), torch.tensor(starts), (2, 3)).decode()


@pytest.mark.parametrize(
    "index", [2, -1, slice(1, 4), slice(0, 0), [3, 3, 0], [], torch.tensor([4, 1]), torch.arange(5) % 2 == 0]
)
def test_indexing(index):
    masks = make_blobs(5, (9, 11))
    assert torch.equal(encode_rle(masks)[index].decode(), masks[index].view(-1, 9, 11))


def test_iteration_concatenation_and_pickling():
    rle = encode_rle(make_blobs(5, (9, 11)))
    assert_same_rle(RLE.cat([RLE.from_coco([]), *rle]), rle)
    assert_same_rle(rle[::-1], rle[[4, 3, 2, 1, 0]])
    assert_same_rle(pickle.loads(pickle.dumps(rle)), rle)
    with pytest.raises(ValueError, match="one size"):
        RLE.cat([rle, encode_rle(make_blobs(1, (9, 9)))])
