"""Training and prediction on multi-channel TIFF files."""

import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import cpseg_fast
from cpseg_fast.data.batches import Batches, PackedBatches
from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.shapes import write_shapes
from cpseg_fast.engine.train import train


@pytest.fixture
def arguments(tiny, tmp_path):
    """Arguments of `train` for four 12-bit ImageJ files with five channels."""
    write_shapes(tmp_path, tmp_path / "train.json", 4, side=48, radii=(6, 9))
    document = json.loads((tmp_path / "train.json").read_text())
    for index, record in enumerate(document["images"]):
        rgb = 16 * np.asarray(Image.open(tmp_path / record["file_name"]), np.uint16)
        record["file_name"] = f"{index}.tif"
        stack = rgb.transpose(2, 0, 1)[[0, 1, 2, 0, 1]]
        tifffile.imwrite(tmp_path / record["file_name"], stack, imagej=True, metadata={"axes": "CYX"})
    (tmp_path / "train.json").write_text(json.dumps(document))
    return tiny | {"images": tmp_path, "annotations": tmp_path / "train.json", "out": tmp_path / "run"}


@pytest.mark.parametrize(("channels", "count"), [((), 5), ((4, 2), 2)])
def test_run_stores_and_applies_channels(arguments, channels, count):
    run = train(**arguments, steps=2, channels=channels)
    assert (run.config.channel_count, run.config.intensity_range) == (count, (0, 4095))
    dataset = read_coco(arguments["images"], arguments["annotations"])
    images = Batches(dataset, run.config)[0].images
    assert images.shape[1] == count
    torch.testing.assert_close(
        PackedBatches(dataset, run.config)[0].unpack().images, images, atol=2e-3, rtol=0
    )

    predictor = cpseg_fast.load(run.directory, "cpu", score_threshold=0.0)
    stack = tifffile.imread(dataset.paths[0])
    expected = predictor.predict(dataset.paths[0]).scores
    assert len(expected)
    for source in (stack.transpose(1, 2, 0), torch.from_numpy(stack).float()):
        torch.testing.assert_close(predictor.predict(source).scores, expected)
    with pytest.raises(ValueError, match="the image has 3 channels"):
        predictor.predict(np.zeros((48, 48, 3), np.uint8))


def test_image_that_stops_decoding_is_named_and_training_finishes(arguments, capsys, monkeypatch):
    monkeypatch.setattr("cpseg_fast.data.probing.MAX_DECODED_BYTES", 0)  # as for a large data set
    path = arguments["images"] / "0.tif"
    tifffile.imwrite(path, tifffile.imread(path), imagej=True, compression="zlib", metadata={"axes": "CYX"})
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[0])
        file.write(bytes(16))
    run = train(**arguments, steps=4)
    assert run.read_log()[-1]["step"] == 4
    assert capsys.readouterr().err.count(f"Skipping a training image: cannot read the image {path}") == 1
