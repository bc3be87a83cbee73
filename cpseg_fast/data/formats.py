"""The image file formats that every command reads, and the search for them in a directory."""

from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cpseg_fast.data.files import walk_files
from cpseg_fast.data.messages import format_truncated_list

# Pillow identifies these, but decodes them only through an external program or handler.
EXCLUDED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # classic TIFF and BigTIFF, in each byte order


class ImageListing(NamedTuple):
    images: list[Path]
    notes: list[str]  # the skipped files, one line for each reason


@cache
def get_image_formats() -> tuple[str, ...]:
    """Return the names of the Pillow formats that are read, common formats first."""
    Image.preinit()
    Image.init()
    return tuple(name for name in Image.ID if name not in EXCLUDED_FORMATS)


def is_tiff_file(path: Path) -> bool:
    """Return whether the file starts with a TIFF signature, whatever its suffix."""
    with path.open("rb") as file:
        return file.read(4) in TIFF_SIGNATURES


def is_image_file(path: Path) -> bool:
    """Return whether the suffix or the header of `path` is that of one of `get_image_formats()`."""
    formats = get_image_formats()
    if Image.registered_extensions().get(path.suffix.lower()) in formats:
        return True
    if not path.is_file():  # opening a named pipe would block
        return False
    try:
        if not is_tiff_file(path):
            Image.open(path, formats=formats).close()
    except Image.DecompressionBombError:
        return True
    except Exception:  # formats without a signature parse any file, and raise arbitrary exception types
        return False
    return True


def list_images(directory: Path, *, output_suffix: str) -> ImageListing:
    """Return the images under `directory`, sorted, except those whose name ends in `output_suffix`."""
    images: list[Path] = []
    skipped: dict[str, list[Path]] = defaultdict(list)
    for path in walk_files(directory, skipped):
        if path.name.endswith(output_suffix):
            skipped["overlays from an earlier prediction"].append(path)
        elif is_image_file(path):
            images.append(path)
        else:
            skipped[f"*{path.suffix.lower()} files in no supported image format"].append(path)
    notes = [
        f"Skipped {len(paths):,} {reason}: {format_truncated_list(map(str, paths))}"
        for reason, paths in skipped.items()
    ]
    return ImageListing(images, notes)
