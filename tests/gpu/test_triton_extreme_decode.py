"""The radix selection of `extreme_decode` on Triton: each of its passes, and its memory."""

from importlib import import_module

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cpseg_fast
from cpseg_fast import reference

pytest.importorskip("triton")

from tests.gpu.triton_compiler import record_launches

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


class AllocationRecorder(TorchDispatchMode):
    """Keeps every storage that an ATen op returns, so their total size bounds the peak from above."""

    def __init__(self):
        super().__init__()
        self.storages = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.storages.update(tensor.untyped_storage() for tensor in tree_leaves(result))
        return result


@pytest.mark.parametrize(("window_count", "side"), [(9, 224), (4, 448)], ids=["200px", "400px"])
def test_memory_for_2048px_image_is_under_256_mb(backend, window_count, side):
    """One row of the grouping windows that the recipe fits to such an object, with the largest `k`."""
    heatmaps = torch.empty(window_count, 5, 1, side, side, device="meta")
    with record_launches(run=False), AllocationRecorder() as recorder:
        points = heatmaps.new_empty(window_count, side * side, 4, 2)
        scores = heatmaps.new_empty(window_count, side * side)
        labels = torch.empty_like(scores, dtype=torch.int64)
        import_module("cpseg_fast.kernels.backend").extreme_decode(
            heatmaps, None, 1024, 0.05, 0.05, 0.1, 2.0, points, scores, labels
        )
    assert points.nbytes < sum(storage.nbytes() for storage in recorder.storages) < 256e6


@pytest.mark.parametrize(
    ("center_spread", "max_detections"),
    [(0.4, 5), (1e-3, 5), (1e-6, 5), (0, 5), (0, 300), (0.4, 600)],
    ids=["first digit", "second digit", "third digit", "equal scores", "many equal scores", "all groups"],
)
def test_selection_matches_reference(device, monkeypatch, center_spread, max_detections):
    """All 2 * 12 * 2 * 12 groups are detections, and only their centers differ. The slack is one key."""
    monkeypatch.setattr("cpseg_fast.kernels.common.radix_select.SLACK_BITS", 0)
    heatmaps = torch.zeros(1, 5, 1, 9, 52)
    heatmaps[0, 0, 0, 0:3:2, 25] = heatmaps[0, 2, 0, 6::2, 25] = 0.5
    heatmaps[0, 1, 0, 4, 0:24:2] = heatmaps[0, 3, 0, 4, 28::2] = 0.5
    heatmaps[0, 4] = 0.5 + center_spread * torch.rand(9, 52)
    expected = reference.extreme_decode(heatmaps, k=12, max_detections=max_detections)
    actual = cpseg_fast.extreme_decode(heatmaps.to(device), k=12, max_detections=max_detections)
    assert (expected[2] == 0).sum() == min(max_detections, 576)
    torch.testing.assert_close([tensor.cpu() for tensor in actual], expected, rtol=0, atol=0)
