"""Plain text on a picture, in a font that has its letters."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFont import FreeTypeFont

INK = (225, 229, 235)
SEARCHED_FONTS = 8


def draw_text(
    picture: "Image", at: tuple[float, float], text: str, size: int, anchor: str = "lm"
) -> None:
    from PIL import ImageDraw

    text, font = _typeset(text, size)
    ImageDraw.Draw(picture).text(at, text, INK, font, anchor)


def text_width(text: str, size: int) -> float:
    text, font = _typeset(text, size)
    return font.getlength(text)


def shortened(text: str, size: int, width: float) -> str:
    """`text`, with its middle left out if it is too wide. Names tend to differ at their ends."""
    short, kept = text, min(len(text) // 2, int(width) // 4)
    while kept > 1 and text_width(short, size) > width:
        kept -= 1
        short = f"{text[:kept]}…{text[-kept:]}"
    return short


def _typeset(text: str, size: int) -> tuple[str, "FreeTypeFont"]:
    """Where no font has all the letters, escapes keep names apart as empty boxes would not."""
    text = " ".join(text.split())
    default = _default_font()
    if set(text) <= _letters(default):
        return text, _font(default, size)
    for path in _system_fonts():
        if set(text) <= _letters(path):
            return text, _font(path, size)
    escaped = (c if c in _letters(default) else f"\\u{ord(c):04x}" for c in text)
    return "".join(escaped), _font(default, size)


@cache
def _default_font() -> str:
    import matplotlib

    return str(Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf")


@cache
def _system_fonts() -> list[str]:
    """Upright fonts, the largest first: those are the ones that cover many scripts."""
    from matplotlib.font_manager import fontManager

    paths = {
        Path(font.fname)
        for font in fontManager.ttflist
        if font.style == "normal" and "resort" not in font.name.lower() and "Emoji" not in font.name
    }
    present = [path for path in sorted(paths) if path.is_file()]
    return [str(path) for path in sorted(present, key=lambda p: -p.stat().st_size)[:SEARCHED_FONTS]]


@cache
def _letters(path: str) -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    return frozenset(map(chr, FT2Font(path).get_charmap()))


@cache
def _font(path: str, size: int) -> "FreeTypeFont":
    from PIL import ImageFont

    return ImageFont.truetype(path, size)
