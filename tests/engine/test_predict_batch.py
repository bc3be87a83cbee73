import json
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import cpseg_fast
from cpseg_fast.engine.inference import batching, loading
from cpseg_fast.engine.predict import predict_files
from tests.gpu.launch_counter import count_launches

STORED_RUNS = Path(__file__).parent / "format_1"
IMAGE_PATH = STORED_RUNS / "image.png"


def load_predictor(model="contour", device="cpu", **settings):
    return cpseg_fast.load(STORED_RUNS / model, device, score_threshold=0.3, **settings)


def read_array():
    return np.array(Image.open(IMAGE_PATH).convert("RGB"))


def assert_same_objects(actual, expected):
    for prediction, reference in zip(actual, expected, strict=True):
        assert prediction.masks.size == reference.masks.size
        assert torch.equal(prediction.labels, reference.labels)
        torch.testing.assert_close(prediction.scores, reference.scores, atol=2e-3, rtol=0)
        assert (cpseg_fast.mask_iou(prediction.masks, reference.masks).diagonal() > 0.97).all()


def record_batch_sizes(predictor):
    sizes = []
    predictor.model.pyramid.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


@pytest.mark.parametrize(
    ("model", "settings"),
    [("contour", {"scale": 1.1}), ("contour", {"nms": "mask"}), ("condinst", {}), ("extremenet", {})],
)
def test_batch_matches_single_images(model, settings):
    predictor, array = load_predictor(model, **settings), read_array()
    tensor = torch.from_numpy(array).permute(2, 0, 1).contiguous()
    images = [
        IMAGE_PATH,
        array[:-3],
        array[::-1],
        tensor / 255,
        0 * array,
        Image.open(IMAGE_PATH).convert("RGBA"),
    ]
    images += [array[3:], tensor.flip(2) / 255, 257 * array[..., 0].astype(np.uint16), tensor]
    expected = [predictor.predict(image) for image in images]
    assert sum(map(len, expected)) >= len(images)

    batch_sizes = record_batch_sizes(predictor)
    assert_same_objects(predictor.predict_batch(iter(images), batch_size=len(images)), expected)
    assert batch_sizes == [5, 2, 2, 1]


@pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)
@pytest.mark.parametrize("model", ["contour", "condinst"])
def test_gpu_backends_match_cpu_with_one_synchronization(backend, device, model):
    images = [read_array(), read_array()[::-1]]
    with cpseg_fast.use_backend("cpu"):
        expected = load_predictor(model).predict_batch(images)
    predictor = load_predictor(model, device)
    # The interpreter runs one program for each padding row.
    predictor.model.capacities = predictor.model.capacities._replace(detections=max(map(len, expected)) + 1)
    with count_launches() as counts:
        predictions = predictor.predict_batch(images, batch_size=2)
    assert len(counts.syncs) == 1, counts.syncs
    with cpseg_fast.use_backend("cpu"):
        assert_same_objects(predictions, expected)


def test_iterator_may_reuse_its_buffer():
    predictor, tensor = load_predictor(), torch.from_numpy(read_array()).permute(2, 0, 1)
    frames, buffer = [tensor, tensor.flip(1)], torch.empty_like(tensor)
    predictions = predictor.predict_batch((buffer.copy_(frame) for frame in frames), batch_size=2)
    assert_same_objects(predictions, map(predictor.predict, frames))


@pytest.mark.parametrize(("scale", "expected"), [(1.0, [5, 1, 1]), (2.0, [1] * 7), (0.5, [5, 1, 1])])
def test_automatic_batch_size_is_bounded_by_pixels(monkeypatch, scale, expected):
    monkeypatch.setattr(batching, "MAX_BATCH_PIXELS", 550)
    images = [torch.zeros(1, 10, 10)] * 6 + [torch.zeros(1, 30, 30)]
    config = load_predictor(scale=scale, short_side=0, long_side=0).model.config
    assert [len(chunk) for chunk in batching.split_into_chunks(images, config, None)] == expected


def test_prefetching_is_bounded_by_pixels_and_stops_on_close(monkeypatch):
    monkeypatch.setattr(loading, "MAX_PREFETCHED_PIXELS", 1)
    thread_count = threading.active_count()
    with mock.patch.object(loading, "decode_image", wraps=loading.decode_image) as decode:
        images = loading.load_images([IMAGE_PATH] * 1000, thread_count=2)
        for _ in range(20):
            next(images)
        assert decode.call_count <= 20 + 3
        images.close()
    assert decode.call_count <= 20 + 5
    assert threading.active_count() == thread_count


def test_invalid_arguments_raise(tmp_path):
    predictor = load_predictor()
    assert predictor.predict_batch([]) == []
    with pytest.raises(ValueError, match=r"images\[1\]: cannot read the image .*missing\.png"):
        predictor.predict_batch([IMAGE_PATH, tmp_path / "missing.png"])
    with pytest.raises(ValueError, match=r"images\[2\]: .*channels"):
        predictor.predict_batch([IMAGE_PATH, read_array(), np.zeros((4, 4, 2))], batch_size=3)
    with pytest.raises(TypeError, match="not one str"):
        predictor.predict_batch(str(IMAGE_PATH))
    with pytest.raises(TypeError, match="not int"):
        predictor.predict_batch([IMAGE_PATH, 3])
    with pytest.raises(ValueError, match="batch_size"):
        predictor.predict_batch([IMAGE_PATH], batch_size=0)


def test_rejected_images_do_not_affect_their_batch(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(batching, "MAX_RESIZED_PIXELS", 200 * 200)
    for name in ("a.png", "e.png"):
        Image.open(IMAGE_PATH).save(tmp_path / name)
    (tmp_path / "b.png").write_text("not an image")
    for name in ("c.png", "d.png"):
        Image.new("L", (900, 900)).save(tmp_path / name)
    predictor = load_predictor(scale=1.0, short_side=0, long_side=0)
    with pytest.raises(ValueError, match=r"3 of 5 images were skipped.*b\.png"):
        predict_files(predictor, [tmp_path], tmp_path / "out", batch_size=5)
    assert "d.png: resized image size 900x900" in capsys.readouterr().err
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "a.overlay.png",
        "counts.csv",
        "e.overlay.png",
        "objects.csv",
        "results.failures.json",
        "results.json",
    ]
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert [result["image_id"] for result in results] == sorted([1, 5] * len(predictor.predict(IMAGE_PATH)))


def test_write_error_in_thread_is_raised(tmp_path):
    (tmp_path / "image.overlay.png").mkdir()
    with pytest.raises(ValueError, match=r"image\.png: .* not a regular file: .*image\.overlay\.png"):
        predict_files(load_predictor(), [IMAGE_PATH], tmp_path)


def test_prediction_and_scoring_need_no_pycocotools():
    script = f"""
import sys
sys.modules["pycocotools"] = sys.modules["tyro"] = None
import cpseg_fast, cpseg_fast.engine.train, cpseg_fast.engine.evaluate
print(len(cpseg_fast.load({str(STORED_RUNS / "contour")!r}, "cpu").predict({str(IMAGE_PATH)!r})))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout == f"{len(load_predictor().predict(IMAGE_PATH))}\n"


def test_cpu_batches_small_images_only_in_predict_batch():
    predictor = load_predictor()
    batch_sizes = record_batch_sizes(predictor)
    predictor.predict_batch([IMAGE_PATH] * 3)
    list(predictor.stream_predictions([IMAGE_PATH] * 2))
    assert batch_sizes == [3, 1, 1]
