"""How many kernels the ops launch, and how many compiled variants they need."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import cpseg_fast
from cpseg_fast import Polygons
from tests.generators import (
    make_stars,
    make_strided,
)

pytest.importorskip("triton")

from tests.gpu.triton_compiler import deduplicate_launches, record_launches

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


def make_batch(count, device):
    """Sizes, strides and alignments all change with `count`."""
    size, is_odd = (count + 7, 2 * count + 14), count % 2
    logits = torch.ones(count, count % 17 + 1, count % 19 + 1, device=device)
    return SimpleNamespace(
        size=size,
        polygons=Polygons.from_contours(make_stars(count, size, points=count % 30 + 3).to(device)),
        zeros=torch.zeros(count + is_odd, dtype=torch.int64, device=device)[is_odd:],
        rays=torch.ones(count, 36, device=device),
        logits=make_strided(logits) if is_odd else logits,
    )


def call_core_ops(batch):
    polygons, zeros, size = batch.polygons, batch.zeros, batch.size
    cpseg_fast.polar_targets(polygons, zeros, zeros, len(zeros), size, ensure_positive=True)
    cpseg_fast.polar_encode(polygons, batch.rays[:, :2], zeros)
    cpseg_fast.polar_iou_loss(batch.rays.clone().requires_grad_(), batch.rays, zeros).backward()
    cpseg_fast.rasterize(polygons, size)
    cpseg_fast.fuse_masks(polygons, zeros, batch.logits, size)
    cpseg_fast.rasterize_rle(polygons, size)
    cpseg_fast.fuse_masks_rle(polygons, zeros, batch.logits, size)
    cpseg_fast.logits_to_rle(batch.logits, size)
    runs = cpseg_fast.encode_rle(batch.logits > 0)
    cpseg_fast.mask_iou(runs, runs)
    cpseg_fast.mask_nms(runs, zeros)


def test_200_batch_sizes_need_fixed_variant_count(device):
    """After two batches, only `encode_rle` needs new variants: for loads of 2, 4 and 8 bytes."""
    with record_launches() as first_launches:
        for count in (1, 2):
            call_core_ops(make_batch(count, device))
    # The host reads lengths that the skipped kernels would have written.
    zero_initialization = mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    with zero_initialization, record_launches(run=False) as later_launches:
        for count in range(1, 201):
            call_core_ops(make_batch(count, device))
    known_keys = {launch.get_variant_key() for launch in first_launches}
    new_launches = [
        launch
        for launch in deduplicate_launches(later_launches)
        if launch.get_variant_key() not in known_keys
    ]
    assert [launch.name for launch in new_launches] == ["encode_rle_kernel"] * 3
    # Launches that depend on another kernel's result are missing from `later_launches`.
    assert known_keys == {
        launch.replace_integers(value).get_variant_key()
        for launch in first_launches
        for value in (1, 16, 1 << 30)
    }


def test_training_op_launch_counts(device):
    batch = make_batch(40, device)
    with record_launches(run=False) as launches:
        cpseg_fast.polar_targets(batch.polygons, batch.zeros, batch.zeros, 16, (768, 1280))
        assert len(launches) == 3
        loss = cpseg_fast.polar_iou_loss(batch.rays.clone().requires_grad_(), batch.rays)
        assert len(launches) == 3 + 2
        loss.backward()
        assert len(launches) == 3 + 2 + 1
