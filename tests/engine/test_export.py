import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import cpseg_fast
from cpseg_fast import encode_rle, fuse_masks_rle, mask_iou, rasterize_rle
from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.images import decode_image
from cpseg_fast.engine.export import export_onnx
from cpseg_fast.engine.run import WEIGHTS_FILE, Run, write_tensors
from cpseg_fast.engine.training.encoder_recipe import DEFAULT_ENCODER
from cpseg_fast.models import build_model
from tests.models.variants import TINY

onnxruntime = pytest.importorskip("onnxruntime")
FORMAT_1 = Path(__file__).parent / "format_1"
LIMIT_NAMES = ("max_candidates", "max_detections")
pytestmark = pytest.mark.filterwarnings("ignore:max_.* dropped detections")


def export_and_load(run_directory, tmp_path, **settings):
    export_onnx(run_directory, tmp_path / "model.onnx", **settings)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    return session, cpseg_fast.load(run_directory, "cpu", **settings)


def assert_matches_predictor(session, predictor, image):
    """Return the graph's outputs by name. Objects are matched by mask, since rounding can reorder scores."""
    values = map(torch.as_tensor, session.run(None, {"image": image.float().numpy()}))
    outputs = dict(zip((output.name for output in session.get_outputs()), values, strict=True))
    expected, boxes = predictor.predict(image), outputs["boxes"]
    assert outputs["exceeded_limits"].tolist() == [name in expected.exceeded_limits for name in LIMIT_NAMES]
    torch.testing.assert_close(outputs["scores"], expected.scores, atol=1e-3, rtol=0)

    masks = torch.zeros(len(boxes), *image.shape[1:], dtype=torch.bool)
    crops = outputs["masks"].split((boxes[:, 2:] - boxes[:, :2]).prod(1).tolist())
    for mask, (x0, y0, x1, y1), crop in zip(masks, boxes.tolist(), crops, strict=False):
        mask[y0:y1, x0:x1] = crop.view(y1 - y0, x1 - x0)
    outputs["masks"] = encode_rle(masks)
    assert torch.equal(outputs["masks"].boxes().long(), boxes)
    if len(boxes):
        ious = mask_iou(outputs["masks"], expected.masks) * (outputs["labels"][:, None] == expected.labels)
        assert min(ious.amax(0).min(), ious.amax(1).min()) > 0.98
    return outputs


@pytest.mark.parametrize(
    "settings",
    [
        {"scale": 1.13},
        pytest.param({"scale": 0.9, "long_side": 900}, marks=pytest.mark.deep),
        pytest.param({"model": "polarmask", "offsets": False, "semantic": False}, marks=pytest.mark.deep),
    ],
    ids=["enlarged", "shrunk", "polarmask"],
)
def test_onnxruntime_matches_predictor_on_zero_one_and_many_objects(
    trained, shapes, tmp_path, monkeypatch, settings
):
    calibration = replace(trained.calibration, score_threshold=0.3, image_scales=[])
    run = replace(
        trained, directory=tmp_path, config=replace(trained.config, **settings), calibration=calibration
    )
    run.save()
    unused = () if run.config.semantic else ("map_branch", "offset_layer")
    write_tensors(
        tmp_path / WEIGHTS_FILE, {k: t for k, t in trained.read_weights().items() if not k.startswith(unused)}
    )
    session, predictor = export_and_load(tmp_path, tmp_path, max_detections=45)
    metadata = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata == {"classes": trained.classes, "score_threshold": 0.3, "channels": []}

    dataset = read_coco(shapes.images, shapes.val)
    blank, images = torch.full((3, 64, 64), 0.17), [decode_image(path) for path in dataset.paths]
    one = (images[0] / 255).where(dataset.rasterize_masks(0)[0].decode(), blank)
    many = torch.cat(images, 2)[:, :61, :-3]
    counts = []
    for image in (blank[:, :9, :37], one, many, many.int() * 16, torch.cat([many, many.flip(2)], 1)):
        outputs, size = assert_matches_predictor(session, predictor, image), tuple(image.shape[1:])
        contours, scores, labels, *fusion, _, masks, exceeded_limits = outputs.values()
        if fusion:  # the outputs of version 0.1.0 keep their order and meaning
            semantic, scale, min_size = fusion
            options = {"scale": scale.tolist(), "min_size": float(min_size)}
            expected = fuse_masks_rle(contours, labels, semantic, size, **options)
        else:
            expected = rasterize_rle(contours, size)
        assert masks.to_coco() == expected.to_coco()
        counts.append(len(scores))
    assert counts[:2] == [0, 1]
    assert counts[2] == counts[3] > 20
    assert exceeded_limits.tolist() == [False, True]

    monkeypatch.chdir(tmp_path)
    np.save("image.npy", many.numpy())
    page, namespace = (Path(__file__).parents[2] / "docs/export.md").read_text(), {}
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert re.findall(r"import (\w+)", example) == ["json", "numpy", "onnxruntime"]
    exec(example, namespace)
    expected_labels = predictor.predict(many).masks.to_label_image().numpy()
    assert (namespace["label_image"] == expected_labels).mean() > 0.999


@pytest.mark.deep
@pytest.mark.parametrize("mask_margin", [0.25, 0.0])
def test_stored_condinst_run_matches_predictor_and_reports_candidate_limit(tmp_path, mask_margin):
    session, predictor = export_and_load(
        FORMAT_1 / "condinst", tmp_path, mask_margin=mask_margin, max_candidates=60
    )
    image = decode_image(FORMAT_1 / "image.png") / 255
    mosaic = torch.cat([image, image.flip(1), image.flip(2), image.flip(1, 2), image.roll(9, 2)], 2)[
        :, 3:, :-11
    ]
    results = [assert_matches_predictor(session, predictor, x) for x in (0 * image[:, :5, :9], image, mosaic)]
    assert [len(outputs["scores"]) > 0 for outputs in results] == [False, True, True]
    assert [outputs["exceeded_limits"][0] for outputs in results] == [False, False, True]


@pytest.mark.deep
@pytest.mark.parametrize(
    "settings",
    [
        {"channel_count": 5, "pixel_mean": (0.5,) * 5, "pixel_std": (0.3,) * 5},
        {
            "encoder": DEFAULT_ENCODER,
            "model": "condinst",
            "stage_widths": (4, 8),
            "strides": (8, 16),
            "map_stride": 2,
            "instance_attention": True,
        },
    ],
    ids=["five_channels", "encoder"],
)
def test_random_network_matches_predictor_at_several_sizes(tmp_path, settings):
    torch.manual_seed(0)
    config = replace(TINY, scale=1.0, short_side=0, long_side=0, intensity_range=(0, 4095), **settings)
    Run(tmp_path, config, ["a", "b"], [1, 2], "").save()
    model = build_model(config, 2)
    torch.nn.init.normal_(model.class_layer.weight)  # separates the scores
    for name, parameter in model.named_parameters():
        if name.endswith(("gamma", "pos_embed")):  # timm initializes them too small to affect the result
            torch.nn.init.normal_(parameter, std=0.3)
        if name == "controller.weight":  # as initialized, every mask is either empty or full
            torch.nn.init.normal_(parameter, std=5.0)
    write_tensors(tmp_path / WEIGHTS_FILE, model.state_dict())
    session, predictor = export_and_load(tmp_path, tmp_path, score_threshold=0.0, max_candidates=20)
    torch.manual_seed(0)  # the images do not depend on the exporter's use of the generator
    for size in [(5, 9), (28, 42), (61, 45), (97, 130)]:
        image = torch.randint(4096, (config.channel_count, *size), dtype=torch.int32)
        assert len(assert_matches_predictor(session, predictor, image)["scores"])


def test_mask_nms_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"cannot export .* only box NMS"):
        export_onnx(FORMAT_1 / "contour", tmp_path / "model.onnx", nms="mask")
    assert not (tmp_path / "model.onnx").exists()
