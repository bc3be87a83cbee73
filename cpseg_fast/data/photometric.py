"""Converts the stored samples of a TIFF page to intensities: gray, RGB, or the channels as they are."""

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from cpseg_fast.data.arrays import composite_alpha, get_full_scale, join_strips

LAB_PHOTOMETRICS = (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB)
# The number of color samples in each photometric interpretation that is converted to RGB.
COLOR_SAMPLE_COUNTS: dict[int, int] = {
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.SEPARATED: 4,
    PHOTOMETRIC.YCBCR: 3,
    **dict.fromkeys(LAB_PHOTOMETRICS, 3),
}
UNSUPPORTED_PHOTOMETRICS = (PHOTOMETRIC.ITULAB, PHOTOMETRIC.LOGL, PHOTOMETRIC.LOGLUV)
# The decoders of these compression schemes convert YCbCr to RGB.
RGB_COMPRESSIONS = (
    COMPRESSION.OJPEG,
    COMPRESSION.JPEG,
    COMPRESSION.ALT_JPEG,
    COMPRESSION.JPEG_LOSSY,
    COMPRESSION.JPEG2000,
)


def count_converted_channels(page: TiffPage, sample_count: int) -> int:
    """Return the channel count of `convert_samples` for a frame with `sample_count` stored channels."""
    if _needs_color_conversion(page, sample_count):
        return 3
    return sample_count - _has_alpha(page, sample_count)


def convert_samples(array: np.ndarray, page: TiffPage) -> np.ndarray:
    """Apply the photometric interpretation and the alpha channel of `page` to its samples `[H,W,C]`."""
    if page.photometric in UNSUPPORTED_PHOTOMETRICS:
        raise ValueError(f"photometric interpretation {PHOTOMETRIC(page.photometric).name} is not supported")
    has_alpha = _has_alpha(page, array.shape[2])
    white = (1 << page.bitspersample) - 1 if array.dtype.kind in "bu" else get_full_scale(array.dtype)
    if page.photometric != PHOTOMETRIC.PALETTE and array.dtype.kind in "bu" and white < 255:
        array, white = array.astype(np.uint8) * np.uint8(255 // white), 255
    if array.dtype.kind == "f" and page.nodata:
        array[array == page.nodata] = np.nan

    if page.photometric == PHOTOMETRIC.MINISWHITE:
        color = array[..., :-1] if has_alpha else array
        if array.dtype.kind != "u":  # signed and floating-point samples have no fixed range
            white = max(1, np.nanmax(color))
        np.subtract(white, color, out=color)
    elif _needs_color_conversion(page, array.shape[2]):
        array = _convert_to_rgb(array, page, has_alpha)
    if has_alpha:
        return composite_alpha(array, is_premultiplied=page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA)
    return array


def _has_alpha(page: TiffPage, sample_count: int) -> bool:
    """Return whether the last of `sample_count` channels is certain to be alpha."""
    if sample_count != page.samplesperpixel or len(page.extrasamples) != 1:
        return False
    if page.extrasamples[0] == EXTRASAMPLE.UNASSALPHA and page.photometric == PHOTOMETRIC.RGB:
        # These writers declare any four channels to be RGBA, so the run decides what the fourth one is.
        return not (page.is_shaped or page.is_ome or page.is_imagej or "tifffile" in str(page.software))
    return page.extrasamples[0] in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


def _needs_color_conversion(page: TiffPage, sample_count: int) -> bool:
    if page.photometric == PHOTOMETRIC.YCBCR and page.compression in RGB_COMPRESSIONS:
        return page.planarconfig == 2 and sample_count == 3  # planes are decoded separately
    return sample_count - _has_alpha(page, sample_count) == COLOR_SAMPLE_COUNTS.get(page.photometric)


def _convert_to_rgb(array: np.ndarray, page: TiffPage, has_alpha: bool) -> np.ndarray:
    """Return RGB, followed by the alpha channel if there is one."""
    palette, white = page.colormap, get_full_scale(array.dtype)
    if palette is not None:  # some writers store 8-bit values in the 16-bit color map
        palette = (palette.T >> 8 if palette.max() > 255 else palette.T).astype(np.uint8)

    def convert_strip(rows: slice) -> np.ndarray:
        strip = array[rows]
        if page.photometric == PHOTOMETRIC.SEPARATED:
            rgb = (white - strip[..., :3]) * (1 - strip[..., 3:4] / white)
            rgb = (rgb if array.dtype.kind == "f" else rgb.round()).astype(array.dtype)
            return np.dstack([rgb, strip[..., 4:]])
        if page.photometric == PHOTOMETRIC.PALETTE:
            if palette is None:
                raise ValueError("the palette image has no color map")
            rgb = palette[strip[..., 0].astype(np.intp)]
        else:
            rgb = _convert_luminance_chrominance(_keep_high_byte(strip[..., :3]), page.photometric)
        return np.dstack([rgb, _keep_high_byte(strip[..., -1:])]) if has_alpha else rgb

    return join_strips(convert_strip, *array.shape[:2])


def _keep_high_byte(array: np.ndarray) -> np.ndarray:
    return (array >> 8 * (array.itemsize - 1)).astype(np.uint8)


def _convert_luminance_chrominance(array: np.ndarray, photometric: int) -> np.ndarray:
    if photometric == PHOTOMETRIC.ICCLAB:  # stores a* and b* with an offset, and CIELAB as signed bytes
        array = array ^ np.array([0, 128, 128], np.uint8)
    mode = "LAB" if photometric in LAB_PHOTOMETRICS else "YCbCr"
    return np.asarray(Image.frombytes(mode, array.shape[1::-1], array.tobytes()).convert("RGB"))
