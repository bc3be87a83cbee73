import torch

import cpseg_fast
from tests.gpu.triton_examples.registry import (
    BOOLEANS,
    DEVICE,
    FLOAT_DTYPES,
    example,
    make_ones,
    make_squares,
)


def make_shapes(contour_dtype):
    """Polygons if `contour_dtype` is None."""
    return make_squares() if contour_dtype is None else make_ones(1, 3, 2, dtype=contour_dtype)


@example(contour_dtype=(torch.float32, None, torch.float64, torch.bfloat16), width=(16, 15))
def rasterize(contour_dtype, width):
    cpseg_fast.rasterize(make_shapes(contour_dtype), (12, width))
    cpseg_fast.rasterize_rle(make_shapes(contour_dtype), (12, width))


@example(contour_dtype=(None, torch.float32), dtype=FLOAT_DTYPES, width=(16, 15))
def fuse_masks(contour_dtype, dtype, width):
    arguments = make_shapes(contour_dtype), make_ones(1).long(), make_ones(2, 3, 3, dtype=dtype), (12, width)
    cpseg_fast.fuse_masks(*arguments)
    cpseg_fast.fuse_masks_rle(*arguments)


@example(width=(8, 4, 2, 1))
def encode_rle(width):
    cpseg_fast.encode_rle(make_ones(1, 3, width, dtype=torch.bool))


@example(dtype=FLOAT_DTYPES, box_dtype=(torch.float32, torch.int64, None))
def logits_to_rle(dtype, box_dtype):
    boxes = None if box_dtype is None else torch.tensor([[0, 0, 5, 5]], dtype=box_dtype, device=DEVICE)
    cpseg_fast.logits_to_rle(make_ones(1, 3, 3, dtype=dtype), (6, 6), boxes=boxes)
    cpseg_fast.logits_to_masks(make_ones(1, 3, 3, dtype=dtype), (6, 16), boxes=boxes)


@example(dtype=(torch.float32, torch.bfloat16))
def prototypes_to_rle(dtype):
    arguments = make_ones(2, 3, 3, dtype=dtype), make_ones(1, 2, dtype=dtype), make_ones(1, 4), (6, 16)
    cpseg_fast.prototypes_to_rle(*arguments)
    cpseg_fast.prototypes_to_masks(*arguments)


@example(dtype=(torch.float32, torch.float16, torch.float64))
def paste_masks(dtype):
    arguments = make_ones(1, 3, 3, dtype=dtype), make_ones(1, 4, dtype=dtype)
    cpseg_fast.paste_masks_rle(*arguments, (6, 16))
    cpseg_fast.paste_masks(*arguments, (6, 15 if dtype == torch.float16 else 16))


@example(crowd=BOOLEANS)
def semantic_targets(crowd):
    zero = make_ones(1).long() - 1
    cpseg_fast.semantic_targets(make_squares(), zero, zero, 1, 1, (4, 4), crowd=zero if crowd else None)
