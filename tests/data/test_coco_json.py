import json

import numpy as np
import pytest
import torch

from cpseg_fast import Polygons
from cpseg_fast.data.coco_json import read_plain_polygons

TRIANGLE = [0, 0, 0, 4, 6, 4]
OTHER_TEXTS = [
    *map(json.dumps, [None, [], [[]], TRIANGLE, [TRIANGLE[:4]], [TRIANGLE, [1, 2]], [[*TRIANGLE, 1]]]),
    *map(json.dumps, [[[TRIANGLE]], [[*TRIANGLE[:5], "4"]], [[*TRIANGLE[:5], None]], [TRIANGLE, {}]]),
    '{"size": [2, 2], "counts": [1, 1, 2]}',
    "[[0, 0, 0, 4, 6, 1e999]]",
]


@pytest.mark.parametrize("indent", [None, "\t", 2])
def test_plain_polygons_equal_those_of_json_module(indent):
    rng = np.random.default_rng(0)

    def make_part():
        values = rng.normal(size=2 * rng.integers(3, 9)) * 10.0 ** rng.integers(-7, 7)
        return [value if rng.random() < 0.7 else round(value) for value in values.tolist()]

    plain = [[make_part() for _ in range(rng.integers(1, 4))] for _ in OTHER_TEXTS]
    texts = [
        text
        for pair in zip(OTHER_TEXTS, plain, strict=True)
        for text in (pair[0], json.dumps(pair[1], indent=indent))
    ]
    records = [{"segmentation": text.encode()} for text in texts] + [{}, {"segmentation": [TRIANGLE]}]

    polygons, is_plain = read_plain_polygons(records)
    assert is_plain.tolist() == [False, True] * len(plain) + [False, False]
    assert all(map(torch.equal, polygons.get_tensors(), Polygons.from_coco(plain).get_tensors()))
