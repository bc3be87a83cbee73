"""Fonts for class and file names in any script. A character that no font has is shown as its code point."""

import unicodedata
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.ft2font import FT2Font
from PIL import ImageDraw, ImageFont

DEJAVU_PATH = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")  # Latin, Greek and Cyrillic


def _select_font(text: str) -> tuple[str, Path]:
    """Return the text to draw, and DejaVu Sans or else an installed font that has all of its glyphs."""
    text = unicodedata.normalize("NFC", text)
    code_points = {ord(character) for character in text if character.isprintable()}
    for path in (DEJAVU_PATH, *_list_system_fonts()):
        if code_points <= _read_code_points(path):
            return text, path
    missing = code_points - _read_code_points(DEJAVU_PATH)
    return text.translate({code_point: f"<U+{code_point:04X}>" for code_point in missing}), DEJAVU_PATH


def prepare_plot_text(text: str, size: float) -> tuple[str, FontProperties]:
    """Return the text to draw for `text`, and a matplotlib font of `size` points that has its glyphs."""
    text, path = _select_font(text)
    return text, FontProperties(fname=path, size=size)


def draw_caption(draw: ImageDraw.ImageDraw, caption: str, left: int, bottom: int, font_size: int) -> None:
    """Draw `caption` in white with a black outline, above the point (`left`, `bottom`)."""
    caption, font_path = (caption, None) if caption.isascii() else _select_font(caption)
    position = left, max(0, bottom - font_size - 2)
    draw.text(
        position, caption, "white", _load_font(font_path, font_size), stroke_width=1, stroke_fill="black"
    )


@cache
def _list_system_fonts() -> list[Path]:
    """matplotlib's own fonts are excluded: its last-resort font maps every character to a placeholder."""
    paths = sorted({Path(entry.fname) for entry in fontManager.ttflist})
    return [path for path in paths if path.parent != DEJAVU_PATH.parent and path.is_file()]


@cache
def _read_code_points(path: Path) -> frozenset[int]:
    return frozenset(FT2Font(str(path)).get_charmap())


@lru_cache(maxsize=8)
def _load_font(path: Path | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)
