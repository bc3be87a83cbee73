"""The patched library against itself, unpatched."""

import os
from contextlib import nullcontext
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast.integrations import patch_ultralytics
from cpseg_fast.integrations import ultralytics as replacements
from tests.integrations import yolo

parametrize_models = pytest.mark.parametrize("name", ["yolo11n-seg", "yolo26n-seg"])
parametrize_overlap = pytest.mark.parametrize("overlap_mask", [True, False])


@pytest.fixture(autouse=True)
def ultralytics():
    """Running a model sets environment variables and torch's thread count."""
    library = yolo.import_ultralytics()
    with mock.patch.dict(os.environ), mock.patch.object(torch, "set_num_threads"):
        yield library


def run_patched_and_unpatched(function, op_name):
    """Return both results of `function()`, and assert that the patched call used the op `op_name`."""
    with (
        patch_ultralytics(),
        mock.patch.object(replacements, op_name, wraps=getattr(replacements, op_name)) as op,
    ):
        actual = function()
    assert op.called
    return actual, function()


def assert_same_masks(actual, expected):
    """Rounding may flip a pixel whose logit is nearly 0."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert (actual != expected).sum() <= 1 + 1e-5 * expected.sum()


def make_boxes(count, size):
    """Some boxes reach past each side of the canvas, and the first covers it."""
    corners = (torch.rand(count, 2, 2) * 1.4 - 0.2).sort(1).values
    corners[:1] = torch.tensor([[0.0], [1.0]])
    return (corners * torch.tensor(size[::-1])).flatten(1)


def make_training_batch(overlap_mask, mask_ratio=4, object_counts=(4, 0, 3), size=(64, 96)):
    """Box sides are even, so half of them pass through cell centers."""
    image_index = torch.arange(len(object_counts)).repeat_interleave(torch.tensor(object_counts))
    starts = torch.randint(16, (len(image_index), 2))
    boxes = 2.0 * torch.cat([starts, starts + torch.randint(6, 17, starts.shape)], 1)
    masks = torch.rand(len(boxes), size[0] // mask_ratio, size[1] // mask_ratio) < 0.3
    images = torch.rand(len(object_counts), 3, *size)
    return yolo.make_batch(images, masks, boxes, image_index, overlap_mask=overlap_mask)


def assert_same_training_pass(actual, expected):
    assert expected[0][1] > 0  # the mask loss
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-5, atol=0)
    actual_grad, expected_grad = (
        torch.cat([grad.flatten() for grad in grads[1:]]) for grads in (actual, expected)
    )
    assert (actual_grad - expected_grad).norm() < 1e-4 * expected_grad.norm()


@pytest.mark.parametrize(
    ("name", "overlap_mask", "mask_ratio"),
    [
        ("yolo11n-seg", True, 4),
        ("yolo26n-seg", False, 2),
        pytest.param("yolo11n-seg", False, 4, marks=pytest.mark.deep),
        pytest.param("yolo26n-seg", True, 4, marks=pytest.mark.deep),
    ],
)
def test_training_pass(name, overlap_mask, mask_ratio):
    network = yolo.make_network(name, overlap_mask=overlap_mask, class_count=2)
    batch = make_training_batch(overlap_mask, mask_ratio)
    results = run_patched_and_unpatched(
        lambda: yolo.compute_losses_and_grads(network, batch), "prototype_mask_loss"
    )
    assert_same_training_pass(*results)


def make_loss_call(ultralytics, *, overlap_mask=False, dtype=torch.float32, foreground_value=1.0):
    """Return a function that computes the mask loss and its gradients. Each image has 3 objects."""
    criterion = object.__new__(ultralytics.utils.loss.v8SegmentationLoss)
    criterion.overlap = overlap_mask
    masks = (
        torch.randint(4, (2, 10, 14)).float()
        if overlap_mask
        else (torch.rand(6, 10, 14) < 0.5) * foreground_value
    )
    leaves = [torch.randn(shape).to(dtype).requires_grad_() for shape in ((2, 32, 10, 14), (2, 20, 32))]
    starts = torch.randint(20, (2, 20, 2))
    boxes = torch.cat([starts, starts + torch.randint(1, 30, starts.shape)], 2).float()
    assignment = (
        torch.rand(2, 20) < 0.5,
        masks,
        torch.randint(3, (2, 20)),
        boxes,
        torch.arange(6.0)[:, None] // 3,
    )

    def compute_loss():
        loss = criterion.calculate_segmentation_loss(
            *assignment, *leaves, imgsz=torch.tensor([40, 56], dtype=dtype)
        )
        return loss, *torch.autograd.grad(loss, leaves)

    return compute_loss


@parametrize_overlap
def test_mask_loss_and_its_gradients(ultralytics, overlap_mask):
    compute_loss = make_loss_call(ultralytics, overlap_mask=overlap_mask)
    torch.testing.assert_close(*run_patched_and_unpatched(compute_loss, "prototype_mask_loss"))


def test_mask_loss_under_autocast(ultralytics):
    compute_loss = torch.autocast("cpu", torch.bfloat16)(make_loss_call(ultralytics, dtype=torch.bfloat16))
    torch.testing.assert_close(
        *run_patched_and_unpatched(compute_loss, "prototype_mask_loss"), rtol=0.02, atol=0.003
    )


@pytest.mark.parametrize("options", [{"foreground_value": 0.9}, {"dtype": torch.float64}])
def test_unsupported_loss_inputs_use_original(ultralytics, options):
    compute_loss = make_loss_call(ultralytics, **options)
    with patch_ultralytics():
        actual = compute_loss()
    torch.testing.assert_close(actual, compute_loss(), rtol=0, atol=0)


@given(
    st.integers(0, 7),
    st.tuples(st.integers(3, 200), st.integers(3, 200)),
    st.sampled_from([(8, 16), (16, 16)]),
)
@settings(max_examples=30)
def test_decoding_at_any_padding(count, size, map_size):
    """There are 4 prototypes, so `count` selects whether the logits or the prototypes are upsampled."""
    ops, masks_class = (
        import_module("ultralytics.utils.ops"),
        import_module("ultralytics.engine.results").Masks,
    )
    torch.manual_seed(0)
    inputs = torch.randn(4, *map_size), torch.randn(count, 4), make_boxes(count, size), size

    def decode():
        dense = [
            ops.process_mask(*inputs),
            ops.process_mask(*inputs, upsample=True),
            ops.process_mask_native(*inputs),
        ]
        locations, batches, is_nonempty = ops.process_mask_local(*inputs)
        dense += [masks_class((locations, batches, size), size).data] if count else []
        return dense, (locations[:, :4], locations.shape, is_nonempty)

    expected_masks, expected_windows = decode()
    with patch_ultralytics():
        actual_masks, actual_windows = decode()
    torch.testing.assert_close(actual_windows, expected_windows)
    for actual, expected in zip(actual_masks, expected_masks, strict=True):
        assert_same_masks(actual, expected)


def test_several_images_are_decoded_together(ultralytics):
    sizes, counts = [(45, 60), (64, 30), (100, 171)], [3, 0, 4]
    boxes = torch.cat([make_boxes(count, size) for count, size in zip(counts, sizes, strict=True)])
    inputs = list(torch.randn(3, 4, 16, 16)), torch.randn(7, 4), boxes, sizes, counts

    def decode():
        rois, batches, is_nonempty = ultralytics.utils.ops.process_mask_local(*inputs)
        masks = [batches[batch][row, : y1 - y0, : x1 - x0].flatten() for x0, y0, x1, y1, batch, row in rois]
        return torch.cat(masks), (rois[:, :4], is_nonempty)

    expected_pixels, expected_windows = decode()
    with patch_ultralytics():
        actual_pixels, actual_windows = decode()
    torch.testing.assert_close(actual_windows, expected_windows)
    assert expected_pixels.sum() > 100 and (actual_pixels != expected_pixels).sum() <= 1


def test_degenerate_boxes_give_empty_masks(ultralytics):
    boxes = torch.tensor([[3, 3, 3, 9], [20, 20, 5, 5], [70, 70, 90, 90], [torch.nan, 1, 9, 9]])
    inputs = torch.ones(2, 8, 8), torch.ones(4, 2), boxes, (45, 60)
    with patch_ultralytics():
        assert not ultralytics.utils.ops.process_mask_native(*inputs).any()
        assert not ultralytics.utils.ops.process_mask_local(*inputs)[2].any()


def make_image(size):
    noise = F.interpolate(torch.rand(1, 3, 9, 12), size, mode="bilinear")[0]
    return np.ascontiguousarray(noise.permute(1, 2, 0).mul(255).byte().numpy())


def make_model(name):
    images = [torch.from_numpy(make_image((96, 96))).permute(2, 0, 1) / 255 for _ in range(4)]
    return yolo.make_predictor(name, torch.stack(images))


@parametrize_models
def test_prediction(name):
    """The paddings are 7, 2 and 10 pixels. Only the largest image has box-local masks, if `retina_masks`."""
    model, images = make_model(name), [make_image(size) for size in ((82, 96), (48, 46), (405, 512))]
    for retina_masks in (False, True):
        options = {"imgsz": 96, "conf": 1e-5, "max_det": 40, "retina_masks": retina_masks, "device": "cpu"}
        results = run_patched_and_unpatched(
            lambda options=options: model.predict(images, **options), "prototypes_to_masks"
        )
        for actual, expected in zip(*results, strict=True):
            assert torch.equal(actual.boxes.data, expected.boxes.data)
            assert expected.masks.data.sum() > 100
            assert_same_masks(actual.masks.data, expected.masks.data)
            assert len(actual.masks.xy) == len(expected.masks.xy)
        assert hasattr(actual.masks, "local") == retina_masks


def write_dataset(directory):
    """Write four images of two overlapping triangles, and return the path of the dataset's description."""
    for name in ("images", "labels"):
        (directory / name).mkdir()
    for index, size in enumerate([(82, 96), (96, 74), (70, 96), (96, 96)]):
        import_module("PIL.Image").fromarray(make_image(size)).save(directory / f"images/{index}.png")
        (directory / f"labels/{index}.txt").write_text(
            "0 0.1 0.1 0.9 0.2 0.4 0.9\n0 0.4 0.3 0.95 0.5 0.6 0.95\n"
        )
    (directory / "data.yaml").write_text(f"path: {directory}\ntrain: images\nval: images\nnames: [object]\n")
    return directory / "data.yaml"


@parametrize_models
@pytest.mark.parametrize("full_resolution", [False, pytest.param(True, marks=pytest.mark.deep)])
def test_validation(tmp_path, name, full_resolution):
    model, data = make_model(name), write_dataset(tmp_path)

    def validate():
        masks = []

        class RecordingValidator(import_module("ultralytics.models.yolo.segment").SegmentationValidator):
            def postprocess(self, outputs):
                predictions = super().postprocess(outputs)
                masks.extend(prediction["masks"] for prediction in predictions)
                return predictions

        options = {"imgsz": 96, "conf": 1e-5, "max_det": 5, "plots": False, "workers": 0, "device": "cpu"}
        metrics = model.val(
            RecordingValidator, data=data, project=tmp_path, save_txt=full_resolution, **options
        )
        return torch.cat(masks), metrics.results_dict

    (actual, actual_metrics), (expected, expected_metrics) = run_patched_and_unpatched(
        validate, "prototypes_to_masks"
    )
    assert expected.any()
    assert_same_masks(actual, expected)
    assert actual_metrics == pytest.approx(expected_metrics)


@pytest.mark.deep
@parametrize_models
@parametrize_overlap
def test_trainer_logs_same_losses(ultralytics, tmp_path, name, overlap_mask):
    options = {
        "data": write_dataset(tmp_path),
        "project": tmp_path,
        "imgsz": 96,
        "epochs": 1,
        "batch": 4,
        "workers": 0,
    }
    options |= {
        "overlap_mask": overlap_mask,
        "amp": False,
        "plots": False,
        "device": "cpu",
        "deterministic": False,
    }
    logs = []
    for make_context in (patch_ultralytics, nullcontext):
        model = ultralytics.YOLO(f"{name}.yaml")
        with make_context():
            model.train(**options)
        logs.append(
            {key: values for key, values in model.trainer.read_results_csv().items() if "loss" in key}
        )
    assert logs[1]["train/seg_loss"][0] > 0 and logs[1]["val/seg_loss"][0] > 0
    torch.testing.assert_close(*logs, rtol=1e-3, atol=1e-5)
