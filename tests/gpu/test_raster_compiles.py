"""Properties of the mask kernels' PTX that the interpreter cannot show."""

import pytest

pytest.importorskip("triton")

from tests.gpu.triton_compiler import compile_examples, has_fusable_arithmetic


@pytest.mark.parametrize(
    "name",
    ["rasterize", "fuse_masks", "logits_to_rle", "prototypes_to_rle", "paste_masks", "semantic_targets"],
)
def test_fill_and_sampling_rules_round_every_product(name):
    for report in compile_examples([name]):
        assert not has_fusable_arithmetic(report.ptx), report.launch


def test_dense_masks_use_16_byte_stores():
    reports = compile_examples(
        ["rasterize", "fuse_masks", "logits_to_rle", "prototypes_to_rle", "paste_masks"]
    )
    dense_ptx = [report.ptx for report in reports if report.launch.name.endswith("_dense_kernel")]
    assert len(dense_ptx) == 5
    assert all("st.global.v4.b32" in ptx and "st.global.b8" not in ptx for ptx in dense_ptx)
