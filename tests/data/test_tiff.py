"""TIFF files give the arrays that were written, or the pixels that libtiff decodes through Pillow."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from cpseg_fast.config import Config
from cpseg_fast.data.images import count_frames, decode_image, read_header

STACK = np.random.default_rng(0).integers(120, size=(6, 5, 32, 48)).astype(np.uint8)  # [T,C,H,W]
RGB = np.ascontiguousarray(STACK[0, :3].transpose(1, 2, 0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def assert_decodes_to(path, expected, atol=0):
    np.testing.assert_allclose(decode_image(path).numpy(), expected, rtol=0, atol=atol)
    assert read_header(path)[::2] == (expected.shape[1:], len(expected))


@pytest.mark.filterwarnings("ignore:.*are stored as RGB")
@pytest.mark.parametrize("dtype", ["u1", "i1", ">u2", "i2", "u4", "i4", "u8", "f2", ">f4", "f8"])
@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_channels_and_sample_types_are_kept(path, dtype, count):
    planar = STACK[0, :count].astype(dtype)
    interleaved = planar.transpose(1, 2, 0)
    for array, options in [
        (planar, {}),
        (interleaved, {}),
        (interleaved, {"photometric": "minisblack", "planarconfig": "contig"}),
        (planar, {"photometric": "minisblack", "planarconfig": "separate", "bigtiff": True}),
        (planar, {"photometric": "minisblack", "ome": True, "metadata": {"axes": "CYX"}}),
    ]:
        if "ome" not in options or dtype not in ("u8", "f2"):
            tifffile.imwrite(path, array, **options)
            assert_decodes_to(path, planar)


@pytest.mark.parametrize(
    "compression", ["lzw", "zlib", "zstd", "packbits", "lzma", "png", "webp", "jpeg2000"]
)
@pytest.mark.parametrize("tile", [None, (16, 16)])
def test_lossless_compressions(path, compression, tile):
    tifffile.imwrite(path, RGB, compression=compression, tile=tile)
    assert_decodes_to(path, STACK[0, :3])


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {}) for mode in ("1", "P", "CMYK", "LAB")),
        ("1", {"compression": "group4"}),
        ("RGB", {"compression": "jpeg"}),
        ("YCbCr", {"compression": "jpeg"}),
        ("YCbCr", {"compression": "tiff_lzw"}),
    ],
    ids=str,
)
def test_color_spaces_match_pillow(path, mode, options):
    Image.fromarray(RGB).convert(mode).save(path, **options)
    with Image.open(path) as image:
        expected = np.atleast_3d(image.convert("L" if mode == "1" else "RGB"))
    assert_decodes_to(path, expected.transpose(2, 0, 1), atol=mode == "YCbCr")


@pytest.mark.parametrize(
    ("bits", "expected"), [(4, 255 - 17 * (STACK[0, :1] % 16)), (12, 4095 - STACK[0, :1].astype(int) % 16)]
)
def test_min_is_white_is_inverted(path, bits, expected):
    array = (STACK[0, 0] % 16).astype("u1" if bits <= 8 else "u2")
    tifffile.imwrite(path, array, photometric="miniswhite", bitspersample=bits)
    assert_decodes_to(path, expected)


def test_subsampled_ycbcr_without_jpeg_is_decoded(path):
    blocks = np.tile(np.uint8([90, 90, 90, 90, 128, 128]), (2, 2))  # four luma values for each chroma pair
    tifffile.imwrite(
        path, np.zeros((4, 4, 3), np.uint8), photometric="ycbcr", compression="zlib", metadata=None
    )
    data = zlib.compress(blocks.tobytes())
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name, value in [
            ("YCbCrSubSampling", (2, 2)),
            ("StripByteCounts", len(data)),
            ("StripOffsets", 4096),
        ]:
            tiff.pages[0].tags[name].overwrite(value)
    path.write_bytes(path.read_bytes().ljust(4096, b"\0") + data)
    assert_decodes_to(path, np.full((3, 4, 4), 90), atol=1)


def test_declared_alpha_is_composited(path):
    Image.new("RGBA", (1, 1), (255, 0, 0, 51)).save(path)
    assert decode_image(path).flatten().tolist() == [255, 204, 204]
    tifffile.imwrite(path, np.uint8([[[51, 0, 0, 51]]]), photometric="rgb", extrasamples=["assocalpha"])
    assert decode_image(path).flatten().tolist() == [255, 204, 204]


@pytest.mark.parametrize(
    "options",
    [{"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True}, {"compression": "zlib"}],
    ids=str,
)
def test_frames_and_slices_are_read_by_index(path, options):
    tifffile.imwrite(path, STACK.reshape(2, 3, 5, 32, 48), metadata={"axes": "TZCYX"}, **options)
    assert count_frames(path, Config(channel_count=5)) == 6
    for index, expected in enumerate(STACK):
        np.testing.assert_array_equal(decode_image(path, frame=index), expected)
    for read in (decode_image, read_header):
        with pytest.raises(ValueError, match=r"a\.tif: it has 6 frames"):
            read(path)


def test_run_decides_whether_unnamed_pages_are_channels(path):
    first, *others = map(Image.fromarray, STACK[0, :3])
    first.save(path, save_all=True, append_images=others)
    assert count_frames(path, Config()) == 3
    np.testing.assert_array_equal(decode_image(path, frame=2, config=Config())[0], STACK[0, 2])
    assert count_frames(path, Config(channels=(0, 1, 2))) == 1
    assert_decodes_to(path, STACK[0, :3])


def test_two_unnamed_axes_are_refused(path):
    tifffile.imwrite(path, STACK)
    with pytest.raises(ValueError, match=r"a\.tif: it does not say which axes"):
        decode_image(path, frame=0)


@pytest.mark.parametrize("options", [{"ome": True}, {}], ids=str)
def test_pyramid_gives_full_resolution(path, options):
    with tifffile.TiffWriter(path, **options) as writer:
        writer.write(RGB, subifds=1, tile=(16, 16))
        writer.write(RGB[::2, ::2], subfiletype=1, tile=(16, 16))
        writer.write(RGB[::5, ::5], subfiletype=1)  # a thumbnail
    assert_decodes_to(path, STACK[0, :3])


def test_each_series_is_one_frame(path):
    images = [STACK[0, 0], STACK[1, 0, :20]]
    with tifffile.TiffWriter(path, ome=True) as writer:
        for image in images:
            writer.write(image)
    assert count_frames(path, Config()) == 2
    np.testing.assert_array_equal(decode_image(path, frame=1)[0], images[1])


@pytest.mark.parametrize(
    "description", ["ImageJ=1.5\nimages=x\nchannels=y", '{"shape": "x"}', '{"shape": [7', "<?xml <OME></OME>"]
)
def test_malformed_description_is_ignored(path, description):
    tifffile.imwrite(path, RGB, description=description, metadata=None)
    assert_decodes_to(path, STACK[0, :3])


def test_size_limit_is_checked_from_header(path):
    tifffile.imwrite(path, RGB, compression="zlib", metadata=None)
    data = path.read_bytes()
    for tag, side in ((256, 48), (257, 32)):
        data = data.replace(struct.pack("<HHII", tag, 4, 1, side), struct.pack("<HHII", tag, 4, 1, 50_000))
    path.write_bytes(data)
    with pytest.raises(ValueError, match="50000x50000 is over the limit"):
        decode_image(path)
