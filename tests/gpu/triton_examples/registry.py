"""The `example` decorator, and inputs that the examples share."""

from itertools import combinations, product

import torch

from cpseg_fast import Polygons
from tests.generators import make_rectangle

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
BOOLEANS = (True, False)
RAY_COUNTS = (36, 4, 128, 256, 360)  # one for each block size
EXAMPLES = {}  # name -> (function, list of keyword arguments)


def select_pairwise_cases(choices):
    """Return combinations of `choices` that contain every pair of values of two arguments."""
    cases = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    if len(choices) < 3:
        return cases
    pairs = [set(combinations(map(repr, case.items()), 2)) for case in cases]
    uncovered, selected = set().union(*pairs), []
    while uncovered:
        index = max(range(len(cases)), key=lambda index: len(pairs[index] & uncovered))
        selected.append(cases[index])
        uncovered -= pairs[index]
    return selected


def example(**choices):
    """Return a decorator that registers a function with the pairwise combinations of `choices`."""

    def register_function(function):
        EXAMPLES[function.__name__] = function, select_pairwise_cases(choices)
        return function

    return register_function


def make_ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def make_squares(parts=1):
    return Polygons.from_coco([[make_rectangle(1, 1, 9, 9)] * parts]).to(DEVICE)
