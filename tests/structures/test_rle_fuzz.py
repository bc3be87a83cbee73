"""Fuzzes the RLE parser against a Python decoder. `make test-deep` runs this file under sanitizers."""

import random
from itertools import accumulate

import pytest
import torch

from cpseg_fast import RLE, Polygons, encode_rle, mask_iou, rasterize_rle
from tests.assertions import assert_same_rle


def decode_area(text, area):
    """Return the number of foreground pixels, or None if `text` is not a valid encoding of `area` pixels."""
    counts, digits = [], []
    for code in text:
        digits.append(code - 48)
        if not 0 <= digits[-1] < 64 or len(digits) > 12:
            return None
        if digits[-1] < 32:
            value = sum((digit & 31) << 5 * i for i, digit in enumerate(digits))
            value -= (digits[-1] >= 16) << 5 * len(digits)
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            digits = []
    valid = not digits and all(count >= 0 for count in counts) and sum(counts) == area
    return sum(counts[1::2]) if valid else None


def mutate_string(text, rng):
    text = bytearray(text)
    for _ in range(rng.randrange(4)):
        position = rng.randrange(len(text) + 1)
        alphabet = rng.choice([range(256), range(48, 112), range(80, 112), b"0"])
        text[position : position + rng.choice([0, 1, 2, 999])] = rng.choices(
            alphabet, k=rng.choice([0, 1, 2, 14])
        )
    return bytes(text)


@pytest.mark.parametrize("iterations", [3000, pytest.param(200_000, marks=pytest.mark.deep)])
def test_mutated_strings_are_rejected_or_decoded_correctly(iterations):
    rng, accepted_count = random.Random(0), 0
    masks = [torch.rand(1, 1 + n % 9, 1 + n % 31) < rng.random() for n in range(100)]
    samples = [encode_rle(mask).to_coco()[0] for mask in masks]
    for _ in range(iterations):
        sample = rng.choice(samples)
        size = sample["size"] if rng.random() < 0.9 else rng.choices([0, 1, 7, 1 << 20], k=2)
        entry = {"size": size, "counts": mutate_string(sample["counts"].encode(), rng)}
        expected = decode_area(entry["counts"], size[0] * size[1])
        if expected is None:
            with pytest.raises(ValueError, match="entry 0: counts"):
                RLE.from_coco([entry])
            continue
        rle = RLE.from_coco([entry])
        assert rle.areas().item() == rle.decode().sum() == expected
        assert mask_iou(rle, rle).item() == (expected > 0)
        assert_same_rle(rasterize_rle(Polygons.from_coco([entry]), size), rle)
        accepted_count += 1
    assert iterations / 10 < accepted_count < iterations * 0.9


def test_counts_with_zero_length_runs():
    rng = random.Random(0)
    for _ in range(2000):
        counts = rng.choices([0, 0, 1, 2], k=rng.randrange(9))
        pixels = [sum(end <= i for end in accumulate(counts)) % 2 for i in range(sum(counts))]
        rle = RLE.from_coco([{"size": [len(pixels), 1], "counts": counts}])
        assert rle.decode().flatten().tolist() == pixels
