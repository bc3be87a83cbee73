import io
import unicodedata

import pytest
import torch
from matplotlib.figure import Figure

from cpseg_fast import encode_rle
from cpseg_fast.engine.reporting import captions
from cpseg_fast.engine.reporting.captions import prepare_plot_text
from cpseg_fast.engine.reporting.overlays import draw_overlay


def render_caption(caption):
    mask = torch.zeros(1, 64, 512, dtype=torch.bool)
    mask[0, 30:50, 10:30] = True
    return draw_overlay(torch.zeros(3, 64, 512), encode_rle(mask), [caption]).tobytes()


@pytest.mark.parametrize(
    "characters", ["клетжя", "éèñüłș", "细胞核細莓枠", "さいぼうセル", "세포핵꽃", "🍎🍐𠮷𠮟"]
)
def test_each_character_has_distinct_glyph(characters):
    """A font draws the same box for every character that it lacks."""
    assert len({render_caption(f"{character} 0.90") for character in characters}) == len(characters)


@pytest.mark.filterwarnings("error:Glyph .* missing")
def test_plot_font_has_every_glyph():
    figure = Figure(figsize=(1, 1))
    text, font = prepare_plot_text("细胞 клетка", 8)
    figure.text(0, 0, text, fontproperties=font)
    figure.savefig(io.BytesIO(), format="png")


@pytest.mark.parametrize("name", ["cellule déchirée", "세포"])
def test_decomposed_name_is_drawn_as_composed(name):
    assert render_caption(unicodedata.normalize("NFD", name)) == render_caption(name)


def test_system_font_is_used_before_code_points(monkeypatch):
    math_font = captions.DEJAVU_PATH.with_name("STIXGeneral.ttf")  # has Fraktur, which DejaVu Sans lacks
    monkeypatch.setattr(captions, "_list_system_fonts", list)
    assert prepare_plot_text("é \U0001d504", 8)[0] == "é <U+1D504>"
    monkeypatch.setattr(captions, "_list_system_fonts", lambda: [math_font])
    text, font = prepare_plot_text("é \U0001d504", 8)
    assert (text, font.get_file()) == ("é \U0001d504", str(math_font))
