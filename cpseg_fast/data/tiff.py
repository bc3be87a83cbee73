"""Reads TIFF files through tifffile, and decides which of their axes are channels and which are frames."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile

from cpseg_fast.data.arrays import ImageHeader, apply_orientation, check_image_size
from cpseg_fast.data.frames import check_frame, reuse_reader
from cpseg_fast.data.photometric import convert_samples, count_converted_channels

CHANNEL_AXES = "CSEH"  # tifffile's codes for channel, sample, wavelength and lifetime
UNNAMED_AXES = "QI"
# Further series of other kinds are a slide's label, overview or thumbnail.
MULTI_IMAGE_KINDS = ("generic", "ome", "shaped")
MAX_UNNAMED_LAST_AXIS = 64


class _Layout(NamedTuple):
    """A series, with `axes` reduced to Y, X, C for channels and F for frames."""

    series: tifffile.TiffPageSeries
    axes: str
    has_unnamed_pages: bool

    def get_length(self, code: str) -> int:
        return math.prod(n for axis, n in zip(self.axes, self.series.shape, strict=True) if axis == code)

    def get_orientation(self) -> int:
        orientation = self.series.keyframe.tags.valueof("Orientation")
        return int(orientation) if orientation in range(1, 9) else 1


class _FrameIndex:
    """A parsed file, whose handle is closed between reads. Its frames are numbered across all series."""

    def __init__(self, path: Path, pages_are_channels: bool) -> None:
        # Each file of a multi-file OME data set would otherwise yield the frames of all its files.
        with tifffile.TiffFile(path, _multifile=False) as self.tiff:
            self.layouts = _list_layouts(self.tiff, pages_are_channels)
        self.starts = list(accumulate((layout.get_length("F") for layout in self.layouts), initial=0))

    @contextmanager
    def open_frame(self, frame: int | None) -> Iterator[tuple[_Layout, int]]:
        """Check the size limits, and yield the series that contains `frame` and the frame's index in it."""
        index = check_frame(frame, self.starts[-1])
        series_index = bisect_right(self.starts, index) - 1
        layout = self.layouts[series_index]
        pixel_bytes = layout.get_length("C") * layout.series.dtype.itemsize
        check_image_size(layout.get_length("Y"), layout.get_length("X"), pixel_bytes)
        self.tiff.filehandle.open()
        with closing(self.tiff.filehandle):
            yield layout, index - self.starts[series_index]


def count_tiff_frames(path: Path, pages_are_channels: bool) -> int:
    return _FrameIndex(path, pages_are_channels).starts[-1]


def read_tiff_header(path: Path) -> ImageHeader:
    """Return the header of a file with one frame, after checking that its data lies within the file."""
    with _FrameIndex(path, pages_are_channels=True).open_frame(None) as (layout, _):
        page = layout.series.keyframe
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))) > path.stat().st_size:
            raise ValueError("the file is truncated")
        return ImageHeader.from_stored_size(
            (layout.get_length("Y"), layout.get_length("X")),
            layout.get_orientation(),
            count_converted_channels(page, layout.get_length("C")),
            layout.has_unnamed_pages,
        )


def decode_tiff(
    path: Path, *, upright: bool, frame: int | None, pages_are_channels: bool, raw: bool = False
) -> np.ndarray:
    """Return `[H,W,C]` of one frame at full resolution. With `raw`, the stored samples are not converted."""
    reader = (
        nullcontext(_FrameIndex(path, pages_are_channels))
        if frame is None
        else reuse_reader(_FrameIndex, path, pages_are_channels)
    )
    with reader as index, index.open_frame(frame) as (layout, series_frame):
        array = _read_frame(index.tiff, layout, series_frame)
        array = array if raw else convert_samples(array, layout.series.keyframe)
        return apply_orientation(array, layout.get_orientation()) if upright else array


def _list_layouts(tiff: tifffile.TiffFile, pages_are_channels: bool) -> list[_Layout]:
    try:
        all_series = list(tiff.series)
    except (TypeError, ValueError, LookupError):  # the description is malformed, which leaves the pages
        all_series = list(tiff.series(kind="generic"))
    # Thumbnails are reduced, and photometric interpretation 4 is the transparency mask of another page.
    all_series = [
        series for series in all_series if not series.keyframe.is_reduced and series.keyframe.photometric != 4
    ] or all_series
    if not all_series:
        raise ValueError("the file contains no image")
    if all_series[0].kind not in MULTI_IMAGE_KINDS:
        all_series = all_series[:1]
    return [_get_layout(series, pages_are_channels) for series in all_series]


def _get_layout(series: tifffile.TiffPageSeries, pages_are_channels: bool) -> _Layout:
    axes, shape = series.axes, series.shape
    # tifffile stores an [H,W,C] array without `planarconfig` as H pages of W by C pixels.
    if len(axes) > 2 and axes[-3:] == "QYX" and shape[-1] < min(*shape[-3:-1], MAX_UNNAMED_LAST_AXIS + 1):
        is_narrow_stack = shape[-2] < 2 * shape[-1]
        axes = axes if is_narrow_stack else axes[:-3] + "YXC"
    if axes.count("Y") != 1 or axes.count("X") != 1:
        raise ValueError(f"its axes {axes} of shape {shape} do not include Y and X")
    long_axes = [axis for axis, length in zip(axes, shape, strict=True) if length > 1]
    unnamed_count = sum(axis in UNNAMED_AXES for axis in long_axes)
    has_channels = any(axis in CHANNEL_AXES for axis in long_axes)
    if unnamed_count > 1 and not has_channels:
        raise ValueError(
            f"it does not say which axes of its shape {shape} are channels and which are frames: "
            "save it with axis names, as an ImageJ or OME-TIFF file"
        )
    has_unnamed_pages = pages_are_channels and unnamed_count == 1 and not has_channels
    channel_axes = CHANNEL_AXES + UNNAMED_AXES * has_unnamed_pages
    roles = "".join(axis if axis in "YX" else "C" if axis in channel_axes else "F" for axis in axes)
    return _Layout(series, roles, has_unnamed_pages)


def _read_frame(tiff: tifffile.TiffFile, layout: _Layout, frame_index: int) -> np.ndarray:
    """Return the stored samples of one frame as `[H,W,C]`, reading as little else as the file allows."""
    series, axes, shape = layout.series, layout.axes, layout.series.shape
    frame_shape = [length for axis, length in zip(axes, shape, strict=True) if axis == "F"]
    position = iter(np.unravel_index(frame_index, frame_shape) if frame_shape else ())
    key = tuple(next(position) if axis == "F" else slice(None) for axis in axes)
    # The first `split` axes enumerate the pages.
    split = max(i for i in range(len(shape)) if math.prod(shape[i:]) >= series.keyframe.size or not i)

    if layout.get_length("F") == 1:
        _check_pages(list(series) if series.kind == "ome" else [])
        array = series.asarray().reshape(shape)[key]
    elif series.dataoffset is not None:
        dtype = series.dtype.newbyteorder(tiff.byteorder)
        array = tiff.filehandle.memmap_array(dtype, shape, series.dataoffset)[key].astype(series.dtype)
    else:
        page_indices = np.arange(math.prod(shape[:split])).reshape(shape[:split])[key[:split]]
        pages = _check_pages([series[int(index)] for index in page_indices.flat])
        array = np.stack([page.asarray() for page in pages]).reshape(page_indices.shape + shape[split:])
        array = array[(..., *key[split:])]
    axes = axes.replace("F", "")
    array = np.moveaxis(array, (axes.index("Y"), axes.index("X")), (0, 1))
    return array.reshape(*array.shape[:2], -1)


def _check_pages[T](pages: list[T | None]) -> list[T]:
    if any(page is None for page in pages):  # tifffile would substitute zeros
        raise ValueError("its metadata lists pages that the file lacks")
    return [page for page in pages if page is not None]
