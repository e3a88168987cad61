"""Drawing text on a PNG, in a font that has glyphs for it.

Matplotlib's font fallback is no substitute. It has to be told which fonts to try, and where none
has a glyph it draws a placeholder, so that different Chinese names look the same. It also raises
an error on a file name that is not valid Unicode.
"""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFont import FreeTypeFont

TEXT_COLOUR = (225, 229, 235)
MAX_FALLBACK_FONTS = 8


def draw_text(
    picture: "Image", position: tuple[float, float], text: str, size: int, anchor: str = "lm"
) -> None:
    from PIL import ImageDraw

    text, font = _choose_font(text, size)
    ImageDraw.Draw(picture).text(position, text, TEXT_COLOUR, font, anchor)


def text_width(text: str, size: int) -> float:
    text, font = _choose_font(text, size)
    return font.getlength(text)


def shortened(text: str, size: int, width: float) -> str:
    """Shorten `text` to fit `width` by dropping its middle, since names differ at their ends."""
    short = text
    kept = min(len(text) // 2, int(width) // 4)
    while kept > 1 and text_width(short, size) > width:
        kept -= 1
        short = f"{text[:kept]}…{text[-kept:]}"
    return short


def _choose_font(text: str, size: int) -> tuple[str, "FreeTypeFont"]:
    """Return the text to draw and its font.

    If no font covers the text, the missing characters become escapes. Unlike empty boxes, those
    keep different names distinguishable.
    """
    text = " ".join(text.split())
    default = _default_font()
    if set(text) <= _characters(default):
        return text, _font(default, size)
    for path in _system_fonts():
        if set(text) <= _characters(path):
            return text, _font(path, size)
    escaped = (c if c in _characters(default) else f"\\u{ord(c):04x}" for c in text)
    return "".join(escaped), _font(default, size)


@cache
def _default_font() -> str:
    import matplotlib

    return str(Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf")


@cache
def _system_fonts() -> list[str]:
    """The largest upright fonts that are installed. Large fonts cover many scripts."""
    from matplotlib.font_manager import fontManager

    paths = {
        Path(font.fname)
        for font in fontManager.ttflist
        if font.style == "normal" and "resort" not in font.name.lower() and "Emoji" not in font.name
    }
    present = [path for path in sorted(paths) if path.is_file()]
    present.sort(key=lambda path: -path.stat().st_size)
    return [str(path) for path in present[:MAX_FALLBACK_FONTS]]


@cache
def _characters(path: str) -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    return frozenset(map(chr, FT2Font(path).get_charmap()))


@cache
def _font(path: str, size: int) -> "FreeTypeFont":
    from PIL import ImageFont

    return ImageFont.truetype(path, size)
