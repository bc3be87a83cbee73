"""Images with malformed metadata give the same pixels as those without."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from cpseg_fast.data.images import decode_image, read_header

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (24, 32, 3), np.uint8))
ROTATION, TEXT_RESOLUTION = (274, 3, 1, b"\6"), (282, 2, 3, b"72")


def encode_image(image_format, **options):
    buffer = io.BytesIO()
    IMAGE.save(buffer, image_format, **options)
    return buffer.getvalue()


def make_exif(*entries):
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


@pytest.fixture
def assert_same_pixels(tmp_path):
    def assert_same_pixels(malformed, valid):
        assert malformed != valid
        (tmp_path / "malformed").write_bytes(malformed)
        (tmp_path / "valid").write_bytes(valid)
        assert torch.equal(decode_image(tmp_path / "malformed"), decode_image(tmp_path / "valid"))
        assert read_header(tmp_path / "malformed", decode=True) == read_header(tmp_path / "valid")

    return assert_same_pixels


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_tag_of_wrong_type_keeps_rotation(assert_same_pixels, image_format):
    malformed = encode_image(image_format, exif=make_exif(ROTATION, TEXT_RESOLUTION))
    assert_same_pixels(malformed, encode_image(image_format, exif=make_exif(ROTATION)))
    assert decode_image(Image.open(io.BytesIO(malformed))).shape == (3, 32, 24)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_invalid_exif_header_is_ignored(assert_same_pixels, image_format):
    valid = encode_image(image_format, exif=make_exif(TEXT_RESOLUTION))
    malformed = valid.replace(b"II*\0", b"XXXX")
    assert_same_pixels(malformed, encode_image(image_format))


def test_avif_tag_of_wrong_type_keeps_rotation(assert_same_pixels):
    valid = encode_image("AVIF", exif=make_exif(ROTATION, (282, 3, 1, b"7")))
    malformed = valid
    for byte_order in "<>":
        entry = struct.Struct(f"{byte_order}HHI")
        malformed = malformed.replace(entry.pack(282, 5, 1), entry.pack(282, 2, 3))
    assert_same_pixels(malformed, valid)


@pytest.mark.parametrize(
    ("marker", "payload"), [(0xE0, b"JFIF\0"), (0xE2, b"ICC_PROFILE\0"), (0xEE, b"Adobe")], ids=repr
)
def test_truncated_jpeg_segment_is_ignored(assert_same_pixels, marker, payload):
    valid = encode_image("JPEG", exif=make_exif(ROTATION))
    segment = struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload
    assert_same_pixels(valid[:2] + segment + valid[2:], valid)


@pytest.mark.parametrize("offset", [33, -12], ids=["before pixels", "after pixels"])
@pytest.mark.parametrize(
    "chunk",
    [b"pHYs1", b"iCCPa\0\1x", b"zTXta\0\0" + zlib.compress(bytes(2 << 20))],
    ids=lambda chunk: chunk[:4].decode(),
)
def test_malformed_png_chunk_is_ignored(assert_same_pixels, chunk, offset):
    valid = encode_image("PNG", exif=make_exif(ROTATION), transparency=IMAGE.getpixel((0, 0)))
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    assert_same_pixels(valid[:offset] + chunk + valid[offset:], valid)


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}], ids=str)
def test_tiff_resolution_of_wrong_type_is_ignored(assert_same_pixels, options):
    valid = encode_image("TIFF", tiffinfo={274: 6, 282: 72, 283: 72, 296: 3}, **options)
    assert_same_pixels(valid.replace(struct.pack("<HH", 282, 5), struct.pack("<HH", 282, 2)), valid)
