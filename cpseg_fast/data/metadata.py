"""Handling of malformed image metadata, which Pillow rejects together with the pixels."""

import re
import struct
import zlib

from PIL import ExifTags, Image

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_PIXEL_CHUNKS = (b"tRNS", b"acTL", b"fcTL", b"fdAT")  # transparency and animation
# APP0 (JFIF) and APP14 (Adobe) select the color transform if they are complete. APP1 holds the orientation.
MIN_JPEG_SEGMENT_LENGTHS = {0xE0: 16, 0xE1: 0, 0xEE: 14}


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation among the metadata that Pillow has read so far; 1 if it is malformed."""
    try:  # PNG's override of getexif would decode the pixels
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        return int(orientation) if orientation in range(1, 9) else 1
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1


def strip_metadata(data: bytes) -> bytes:
    """Return a PNG, JPEG or AVIF file without the metadata that does not affect its displayed pixels.

    Other formats are returned unchanged. A truncated file may raise `struct.error`.
    """
    if data.startswith(PNG_SIGNATURE):
        return _strip_png_chunks(data)
    if data.startswith(b"\xff\xd8"):
        return _strip_jpeg_segments(data)
    if data[4:8] == b"ftyp":  # decoders skip items of unknown type; AVIF stores its rotation outside EXIF
        return re.sub(rb"(?s)(infe.{8,10})Exif", rb"\1skip", data)
    return data


def _strip_png_chunks(data: bytes) -> bytes:
    """Keep the critical chunks, `PNG_PIXEL_CHUNKS`, and EXIF data whose checksum is correct."""
    chunks, offset = [PNG_SIGNATURE], len(PNG_SIGNATURE)
    while offset + 8 <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        chunk = data[offset : offset + length + 12]
        is_valid_exif = chunk_type == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if chunk_type[:1].isupper() or chunk_type in PNG_PIXEL_CHUNKS or is_valid_exif:
            chunks.append(chunk)
        offset += len(chunk)
    return b"".join(chunks)


def _strip_jpeg_segments(data: bytes) -> bytes:
    """Remove the application segments before the first scan, except as in `MIN_JPEG_SEGMENT_LENGTHS`."""
    segments, offset = [data[:2]], 2
    while True:
        prefix, marker, length = struct.unpack_from(">BBH", data, offset)
        if prefix != 0xFF or marker in (0xDA, 0xFF):
            return b"".join([*segments, data[offset:]])
        if not 0xE0 <= marker <= 0xEF or length >= MIN_JPEG_SEGMENT_LENGTHS.get(marker, 1 << 16):
            segments.append(data[offset : offset + 2 + length])
        offset += 2 + length
