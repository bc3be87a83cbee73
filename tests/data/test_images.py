import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from cpseg_fast.config import Config
from cpseg_fast.data import arrays
from cpseg_fast.data.images import count_frames, decode_image, read_header, read_label_image
from tests.data.pixels import convert_to_rgb

GRAY = (np.arange(48).reshape(6, 8) * 5).astype(np.uint8)
EXPECTED = torch.from_numpy(GRAY / 255).float().expand(3, -1, -1)
GRAY_16_BIT = GRAY.astype(np.uint16) * 257


def read_image(source):
    return convert_to_rgb(decode_image(source))


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *((f"{mode}.png", Image.fromarray(GRAY).convert(mode)) for mode in ("L", "LA", "P", "RGB", "RGBA")),
        ("cmyk.tif", Image.fromarray(GRAY).convert("CMYK")),
        ("8.TIFF", Image.fromarray(GRAY)),
        ("16.png", Image.fromarray(GRAY_16_BIT)),
        ("16.tif", Image.fromarray(GRAY_16_BIT)),
        ("16-big-endian.tif", Image.fromarray(GRAY_16_BIT.astype(">u2"))),
        ("float.tif", Image.fromarray(GRAY / np.float32(255))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_formats_give_same_pixels(tmp_path, name, image):
    image.save(tmp_path / name)
    torch.testing.assert_close(read_image(tmp_path / name), EXPECTED)
    assert read_header(tmp_path / name)[:3] == ((6, 8), (6, 8), len(decode_image(tmp_path / name)))


@pytest.mark.parametrize(
    "source",
    [GRAY, GRAY_16_BIT, GRAY / 255, np.dstack([GRAY] * 3)[..., ::-1], torch.from_numpy(GRAY)[None], EXPECTED],
    ids=["uint8", "uint16", "float64", "reversed channels", "uint8 tensor", "float tensor"],
)
def test_arrays_and_tensors(source):
    torch.testing.assert_close(read_image(source), EXPECTED)


def test_16_bit_image_keeps_every_level(tmp_path):
    levels = np.array([[0, 1, 255, 256, 4095, 65535]], np.uint16)
    Image.fromarray(levels).save(tmp_path / "a.png")
    assert (read_image(tmp_path / "a.png")[0] * 65535).round().tolist() == levels.tolist()


def test_alpha_is_composited_over_white():
    assert read_image(Image.new("RGBA", (1, 1), (255, 0, 0, 51))).flatten().tolist() == pytest.approx(
        [1, 0.8, 0.8]
    )


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.webp", "a.avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(GRAY).convert("RGB").save(tmp_path / name, exif=exif)
    with (tmp_path / name).open("rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    np.testing.assert_array_equal(decode_image(tmp_path / name).permute(1, 2, 0), expected)
    assert read_header(tmp_path / name)[:2] == (expected.shape[:2], (6, 8))


def test_16_bit_color_png_keeps_every_level(tmp_path):
    levels = np.random.default_rng(0).integers(4096, size=(6, 8, 3), dtype=np.uint16)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(levels))
    np.testing.assert_array_equal(decode_image(tmp_path / "a.png").permute(1, 2, 0), levels)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
def test_strips_give_same_pixels(monkeypatch, mode):
    image = Image.fromarray(np.dstack([GRAY, GRAY[::-1], GRAY, GRAY[:, ::-1]])).convert(mode)
    expected = decode_image(image)
    monkeypatch.setattr(arrays, "STRIP_PIXELS", 32)
    assert torch.equal(decode_image(image), expected)


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_animation_frames_are_read_by_index(tmp_path, name):
    first, *others = frames = [Image.fromarray(GRAY + i) for i in range(3)]
    first.save(tmp_path / name, save_all=True, append_images=others, lossless=True)
    assert count_frames(tmp_path / name, Config()) == 3
    for index in (0, 1, 2, 1):
        np.testing.assert_array_equal(decode_image(tmp_path / name, frame=index)[0], frames[index])
    with pytest.raises(ValueError, match=f"{name}: it has 3 frames"):
        decode_image(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_label_image_keeps_palette_indices(tmp_path, name):
    image = Image.fromarray(GRAY)
    image.putpalette([255 - i // 3 for i in range(768)])
    image.save(tmp_path / name)
    np.testing.assert_array_equal(read_label_image(tmp_path / name), GRAY)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_header_of_truncated_file_raises(tmp_path, name):
    Image.effect_noise((64, 64), 50).save(tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-500])
    with pytest.raises(ValueError, match=f"{name}: .*truncated"):
        read_header(tmp_path / name)


def test_size_limit_is_checked_from_header(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 20000 20000 255\n")  # above Pillow's own limit
    assert read_header(tmp_path / "a.pgm").size == (20000, 20000)
    (tmp_path / "a.pgm").write_bytes(b"P5 30000 20000 255\n")
    with pytest.raises(ValueError, match=r"a\.pgm: 30000x20000 is over the limit of 500,000,000"):
        read_image(tmp_path / "a.pgm")


@pytest.mark.parametrize("source", [np.zeros((3, 20, 20)), torch.zeros(20, 20, 3), np.zeros((0, 4)), [[0]]])
def test_invalid_layout_raises(source):
    with pytest.raises((ValueError, TypeError), match="image must be"):
        read_image(source)
