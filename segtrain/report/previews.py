"""PNG overlays: a preview of one case, and contact sheets of many.

The scan is grey, the reference is shaded and the prediction is outlined.
"""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Array
from segtrain.labels import class_colour
from segtrain.outputs import staged
from segtrain.report.lettering import draw_text, shortened, text_width
from segtrain.report.views import PLANES, MaskSlice, View, Views

if TYPE_CHECKING:
    from PIL.Image import Image

SHADE_OPACITY = 0.38
# A mask that is shown alone is outlined too, so its shading can be fainter.
OUTLINED_SHADE_OPACITY = 0.2
STRIPE_PIXELS = 8

PREVIEW_PANEL_PIXELS = 440
SHEET_PANEL_PIXELS = 176
SHEET_COLUMNS = 3
ROWS_PER_SHEET = 24  # A row is the three planes of one channel of one case.
SHEET_NAME = "contact-sheet-{}.png"
GAP_PIXELS = 12
LINE_PIXELS = 26
TEXT_PIXELS = 15
BACKGROUND = (28, 32, 38)


def write_preview(path: Path, views: Views, title: str, class_names: Sequence[str]) -> None:
    tile = _tile(title, views, PREVIEW_PANEL_PIXELS)
    for column, view in enumerate(views.slices[: len(PLANES)]):
        left = column * PREVIEW_PANEL_PIXELS + GAP_PIXELS
        draw_text(tile, (left, PREVIEW_PANEL_PIXELS + LINE_PIXELS / 2), view.plane, TEXT_PIXELS - 2)
    compared = views.slices[0].truth and views.slices[0].predicted
    note = "Shaded: reference. Outlined: prediction." if compared else ""
    _write_page(path, [tile], _legend(views.classes, class_names, tile.width, note))


class ContactSheets:
    """Collects small overlays of many cases, and writes a page whenever one is full."""

    def __init__(self, folder: Path, class_names: Sequence[str]) -> None:
        self._folder = folder
        self._class_names = class_names
        self._pending: list[tuple[str, Views]] = []
        self._written: list[Path] = []

    def add(self, title: str, views: Views) -> None:
        self._pending.append((title, views))
        rows = sum(len(pending.slices) for _, pending in self._pending) // len(PLANES)
        if rows >= ROWS_PER_SHEET and len(self._pending) % SHEET_COLUMNS == 0:
            self._write_sheet()

    def close(self) -> list[Path]:
        """Write the last page, and return the paths of all the pages."""
        if self._pending:
            self._write_sheet()
        return list(self._written)

    def _write_sheet(self) -> None:
        tiles = [_tile(title, views, SHEET_PANEL_PIXELS) for title, views in self._pending]
        classes = sorted({index for _, views in self._pending for index in views.classes})
        width = min(len(tiles), SHEET_COLUMNS) * (tiles[0].width + GAP_PIXELS) - GAP_PIXELS
        path = self._folder / SHEET_NAME.format(f"{len(self._written) + 1:03}")
        _write_page(path, tiles, _legend(classes, self._class_names, width))
        self._written.append(path)
        self._pending.clear()


def _blank(width: int, height: int) -> "Image":
    from PIL import Image

    return Image.new("RGB", (width, height), BACKGROUND)


def _tile(title: str, views: Views, panel_pixels: int) -> "Image":
    """Draw one case: a title, and then a row of three planes for each channel."""
    rows = len(views.slices) // len(PLANES)
    tile = _blank(len(PLANES) * panel_pixels, LINE_PIXELS + rows * panel_pixels)
    title = title if views.classes else f"{title} (empty mask)"
    draw_text(tile, (0, LINE_PIXELS / 2), shortened(title, TEXT_PIXELS, tile.width), TEXT_PIXELS)
    for number, view in enumerate(views.slices):
        row, column = divmod(number, len(PLANES))
        top = LINE_PIXELS + row * panel_pixels
        tile.paste(draw_panel(view, panel_pixels), (column * panel_pixels, top))
        if view.channel and column == 0:
            name = shortened(view.channel, TEXT_PIXELS - 2, 0.45 * panel_pixels)
            draw_text(tile, (2, top + TEXT_PIXELS / 2), name, TEXT_PIXELS - 2)
    return tile


def _legend(classes: Iterable[int], names: Sequence[str], width: int, note: str = "") -> "Image":
    """Draw a colour swatch and a name for each class, wrapping lines, and then the note."""
    entries = []
    x = y = 0
    for index in classes:
        name = shortened(names[index], TEXT_PIXELS, width / 2)
        length = 2 * LINE_PIXELS + round(text_width(name, TEXT_PIXELS))
        if x + length > width:
            x, y = 0, y + LINE_PIXELS
        entries.append((x, y + LINE_PIXELS // 2, name, class_colour(index)))
        x += length
    legend = _blank(width, y + LINE_PIXELS * (2 if note else 1))
    half = TEXT_PIXELS // 2
    for left, middle, name, colour in entries:
        legend.paste(colour, (left, middle - half, left + 2 * half, middle + half))
        draw_text(legend, (left + 3 * half, middle), name, TEXT_PIXELS)
    draw_text(legend, (0, y + 1.5 * LINE_PIXELS), note, TEXT_PIXELS)
    return legend


def _write_page(path: Path, tiles: Sequence["Image"], legend: "Image") -> None:
    cell_width = tiles[0].width + GAP_PIXELS
    cell_height = max(tile.height for tile in tiles) + GAP_PIXELS
    legend_top = GAP_PIXELS + math.ceil(len(tiles) / SHEET_COLUMNS) * cell_height
    page = _blank(legend.width + 2 * GAP_PIXELS, legend_top + legend.height + GAP_PIXELS)
    for number, tile in enumerate(tiles):
        row, column = divmod(number, SHEET_COLUMNS)
        page.paste(tile, (GAP_PIXELS + column * cell_width, GAP_PIXELS + row * cell_height))
    page.paste(legend, (GAP_PIXELS, legend_top))
    with staged(path) as partial:
        page.save(partial, "PNG", compress_level=2)


def draw_panel(view: View, side_pixels: int) -> "Image":
    """Draw a slice at its true aspect ratio on a square, with orientation letters around it."""
    from PIL import Image

    margin = 10 + side_pixels // 32
    pixels_per_mm = (side_pixels - 2 * margin) / max(view.size_mm)
    width, height = (max(1, round(size_mm * pixels_per_mm)) for size_mm in view.size_mm)
    grey = Image.fromarray(view.image).resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.array(grey.convert("RGB"))
    _draw_masks(pixels, view, line_pixels=1 + side_pixels // 320)

    panel = Image.new("RGB", (side_pixels, side_pixels))
    panel.paste(Image.fromarray(pixels), ((side_pixels - width) // 2, (side_pixels - height) // 2))
    x, y = (width + margin) / 2, (height + margin) / 2
    for letter, (right, down) in zip(view.sides, [(-x, 0), (x, 0), (0, -y), (0, y)], strict=True):
        position = side_pixels / 2 + right, side_pixels / 2 + down
        draw_text(panel, position, letter, size=round(0.7 * margin), anchor="mm")
    return panel


def _draw_masks(pixels: NDArray[np.uint8], view: View, line_pixels: int) -> None:
    shaded = view.truth or view.predicted
    outlined = view.predicted or view.truth
    if shaded is None or outlined is None:
        return
    _shade(pixels, shaded, OUTLINED_SHADE_OPACITY if shaded is outlined else SHADE_OPACITY)
    codes = _resize_codes(outlined.codes, pixels)
    for index in _outermost_first(outlined):
        mask = outlined.members[:, index].take(codes)
        if shaded is not outlined:
            # A dark border keeps the outline visible over shading of the same colour.
            pixels[_outline(mask, line_pixels + 1)] //= 3
        pixels[_outline(mask, line_pixels)] = class_colour(index)


def _shade(pixels: NDArray[np.uint8], mask: MaskSlice, opacity: float) -> None:
    codes = _resize_codes(mask.codes, pixels)
    colours = np.zeros((len(mask.members), 3))
    for index in _outermost_first(mask):
        colours[mask.members[:, index]] = class_colour(index)
    inside = mask.members.any(axis=1).take(codes)
    pixels[inside] = (1 - opacity) * pixels[inside] + opacity * colours[codes[inside]]
    if mask.ignored is not None:
        stripes = np.indices(codes.shape).sum(axis=0) % STRIPE_PIXELS == 0
        pixels[stripes & (codes == mask.ignored)] = 128


def _outermost_first(mask: MaskSlice) -> list[int]:
    """The classes in drawing order. An outer class has more codes than one nested in it."""
    return sorted(mask.classes, key=lambda index: -mask.members[:, index].sum())


def _resize_codes(codes: Array, pixels: Array) -> Array:
    """Resize `codes` to the shape of `pixels`, by nearest neighbour."""
    for axis in range(2):
        centres = (np.arange(pixels.shape[axis]) + 0.5) * codes.shape[axis] / pixels.shape[axis]
        codes = codes.take(centres.astype(np.intp), axis)
    return codes


def _outline(mask: NDArray[np.bool_], width: int) -> NDArray[np.bool_]:
    """The pixels of the mask that lie within `width` of its edge."""
    core = mask
    for _ in range(width):
        padded = np.pad(core, 1)
        core = core & padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    return mask & ~core
