"""Packed batches hold the samples of the float batches, in a few static shapes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from cpseg_fast.config import Config
from cpseg_fast.data.batches import Batches, PackedBatches
from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.shapes import write_shapes

CONFIG = Config(scale=1, short_side=0, long_side=0, crop=64, flips="all", gain=1.7, batch_size=3)
# File suffix and conversion from 8-bit RGB, the packed dtype, and the size of one level in [0, 1].
FORMATS = {
    "rgb": (".png", lambda rgb: rgb, torch.uint8, 1 / 255),
    "gray": (".png", lambda rgb: rgb[..., 0], torch.uint8, 1 / 255),
    "rgba": (".png", lambda rgb: np.dstack([rgb, rgb[..., 0]]), torch.uint8, 1 / 255),
    "12-bit": (".png", lambda rgb: rgb[..., 0].astype(np.uint16) * 15 + 7, torch.uint16, 1 / 65535),
    "float": (".tif", lambda rgb: rgb[..., 0] / np.float32(1e4), torch.float32, 1e-6),
}


def create_dataset(directory, format_names):
    write_shapes(directory, directory / "train.json", len(format_names), side=50, radii=(6, 9))
    dataset = read_coco(directory, directory / "train.json")
    paths = []
    for path, format_name in zip(dataset.paths, format_names, strict=True):
        suffix, convert, _, _ = FORMATS[format_name]
        paths.append(path + suffix)
        Image.fromarray(convert(np.asarray(Image.open(path)))).save(paths[-1])
    return replace(dataset, paths=np.array(paths))


@pytest.mark.parametrize("zoom", [1.0, 1.25])
@pytest.mark.parametrize("format_name", FORMATS)
def test_unpacked_images_match_float_images(tmp_path, format_name, zoom):
    dataset, config = create_dataset(tmp_path, [format_name] * 2), replace(CONFIG, zoom=zoom)
    _, _, dtype, level = FORMATS[format_name]
    # Resizing rounds once for each axis, and compositing rounds once.
    rounding_count = 2 * (zoom > 1) + (format_name == "rgba")
    tolerance = 0.51 * rounding_count * level * config.gain / min(config.pixel_std) + 2e-6
    for step in range(4):
        packed, expected = PackedBatches(dataset, config)[step], Batches(dataset, config)[step].images
        assert packed.shape.pixel_dtype == dtype
        images = packed.unpack().images
        assert images.is_contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(images, expected, rtol=0, atol=tolerance)


def test_mixed_bit_depths_use_widest_dtype(tmp_path):
    dataset = create_dataset(tmp_path, ["rgb", "12-bit", "gray"])
    packed = PackedBatches(dataset, CONFIG)[0]
    assert packed.shape.pixel_dtype == torch.uint16
    torch.testing.assert_close(packed.unpack().images, Batches(dataset, CONFIG)[0].images)


@pytest.mark.parametrize("crop", [4, 64])
def test_padding_follows_real_objects_and_is_degenerate(tmp_path, crop):
    dataset, config = create_dataset(tmp_path, ["rgb"] * 2), replace(CONFIG, crop=crop)
    for step in range(5):
        batch, expected = PackedBatches(dataset, config)[step].unpack(), Batches(dataset, config)[step]
        count = len(expected.labels)
        assert batch.padding.tolist() == [False] * count + [True] * (len(batch.labels) - count)
        assert all(map(torch.equal, batch.polygons[:count].get_tensors(), expected.polygons.get_tensors()))
        for name in ("labels", "image_index", "crowd"):
            assert torch.equal(getattr(batch, name)[:count], getattr(expected, name))
        assert batch.crowd[count:].all() and not batch.polygons[count:].points.any()
        assert batch.polygons.get_point_starts()[-1] == len(batch.polygons.points)
        assert batch.polygons.part_starts.diff().min() >= 3


@pytest.mark.parametrize(("crop", "max_shape_count"), [(64, 4), pytest.param(0, 8, marks=pytest.mark.deep)])
def test_200_batches_have_few_shapes(tmp_path, crop, max_shape_count):
    write_shapes(tmp_path, tmp_path / "train.json", 6, side=96, radii=(6, 12))
    dataset = read_coco(tmp_path, tmp_path / "train.json")
    batches = PackedBatches(dataset, replace(CONFIG, crop=crop, zoom=1.4))
    shapes, vertex_counts = set(), set()
    for step in range(200):
        packed = batches[step]
        fields = packed.view_fields()
        shapes.add(packed.shape)
        vertex_counts.add(int(fields["part_starts"][fields["instance_starts"][(~fields["padding"]).sum()]]))
    assert len(vertex_counts) > 2 * max_shape_count
    assert len(shapes) <= max_shape_count
