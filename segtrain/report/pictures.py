"""Drawing a slice as SVG: the scan as a small picture, and the masks as lines over it.

Lines stay sharp at any size and hide no tissue, so the scan needs no more pixels than it has.

HTML pictures of a case, zoomed on a class, with the reference against the prediction.

A page that shows them includes `pictures.css.j2`.
"""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from segtrain.geometry import Volume
from segtrain.labels import LabelMap
from segtrain.metrics.scores import CaseScore
from segtrain.report.close_ups import CloseUp, Mask, Slice, Zoom
from segtrain.report.html import render

WEBP_QUALITY = 75
BAR_SHARE = 0.3  # the most of a picture's width that its scale bar takes

MOST_PIXELS, LEAST_PIXELS = 256, 24
# Short of room, it is better to leave close-ups or slices out than to give each fewer bytes.
LEGIBLE_BYTES, LEGIBLE_SLICE_BYTES = 8_000, 2_500
# More than a picture in full detail takes, unless its masks are noise.
AMPLE_BYTES = 400_000
# A report's share for the pictures of all its cases. With the rest, it stays fit to send by mail.
GALLERY_BYTES = 12_000_000


def draw_slice(cut: Slice, channel: int, most_pixels: int) -> str:
    """A square of 100 units, at true aspect. The style sheet's `.slice` gives lines their looks."""
    height_mm, width_mm = np.multiply(cut.truth.shape, cut.spacing_mm)
    side_mm = max(height_mm, width_mm)
    width, height = 100 * width_mm / side_mm, 100 * height_mm / side_mm
    x, y = (100 - width) / 2, (100 - height) / 2
    place = f'x="{x:.4g}" y="{y:.4g}" width="{width:.4g}" height="{height:.4g}"'
    place += ' preserveAspectRatio="none"'

    masks = {"ignored": cut.ignored, "reference": cut.truth, "prediction": cut.predicted}
    steps = [math.ceil(size / most_pixels) for size in cut.truth.shape]
    paths = "".join(
        f'<path class="{name}" d="{outline_path(_thinned(mask, *steps))}"/>'
        for name, mask in masks.items()
        if mask.any()
    )
    rows, columns = 2 * np.divide(cut.truth.shape, steps)
    bar_mm = _round_down(BAR_SHARE * side_mm)
    uri = _uri(cut.images[channel], most_pixels)
    left, top = cut.sides[0], cut.sides[2]
    return (
        f'<svg class="slice" viewBox="0 0 100 100"><image {place} href="{uri}"/>'
        f'<g><svg {place} viewBox="0 0 {columns:.5g} {rows:.5g}">{paths}</svg></g>'
        f'<path d="M97 97h-{100 * bar_mm / side_mm:.3g}"/>'
        f'<text x="97" y="94.5" text-anchor="end">{bar_mm:g} mm</text>'
        f'<text x="2.5" y="97">{cut.plane} {cut.number}</text>'
        f'<text x="2.5" y="52">{left}</text><text x="48.5" y="6.5">{top}</text></svg>'
    )


def outline_path(mask: Mask) -> str:
    """An SVG path midway between the mask's pixels and the rest. Its unit is half a pixel."""
    from contourpy import contour_generator

    parts = []
    for line in contour_generator(z=np.pad(mask, 1), line_type="Separate").lines(0.5):
        points = np.rint(2 * np.asarray(line) - 1).astype(int)
        steps = np.diff(points, axis=0)
        turns = np.flatnonzero(np.r_[True, (steps[1:] != steps[:-1]).any(axis=1)])
        moves = " ".join(map(str, np.diff(points[turns], axis=0).ravel().tolist()))
        parts.append(f"M{points[0, 0]} {points[0, 1]}l{moves}z")
    return "".join(parts).replace(" -", "-")


def _round_down(length: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    unit = 10.0 ** math.floor(math.log10(length))
    return unit * (5 if length >= 5 * unit else 2 if length >= 2 * unit else 1)


def _thinned(mask: Mask, row_step: int, column_step: int) -> Mask:
    """The blocks that are mostly in the mask. If that loses it all, those with any of it."""
    padded = np.pad(mask, [(0, -mask.shape[0] % row_step), (0, -mask.shape[1] % column_step)])
    blocks = padded.reshape(-1, row_step, padded.shape[1] // column_step, column_step)
    most = blocks.mean(axis=(1, 3)) >= 0.5
    return np.asarray(most if most.any() else blocks.any(axis=(1, 3)))


def _uri(grey: NDArray[np.uint8], most_pixels: int) -> str:
    from PIL import Image

    rows, columns = (min(size, most_pixels) for size in grey.shape)
    webp = io.BytesIO()
    picture = Image.fromarray(grey).resize((columns, rows), Image.Resampling.BOX)
    picture.save(webp, "WEBP", quality=WEBP_QUALITY, method=2)
    return f"data:image/webp;base64,{base64.b64encode(webp.getvalue()).decode()}"


class Gallery:
    """The pictures of a known number of cases, which share a fixed number of bytes."""

    def __init__(self, case_count: int, shares: int = 1, channels: Sequence[str] = ()) -> None:
        """With `shares`, that many galleries will be shown in one report."""
        self.pictures: dict[str, dict[int, str]] = {}  # by case and class
        self._channels = channels
        self._case_count, self._available_bytes = case_count, GALLERY_BYTES // shares

    def add(self, score: CaseScore, image: Volume, truth: LabelMap, predicted: LabelMap) -> None:
        """Draw the case's worst classes. What it leaves of its share goes to the later cases."""
        share_bytes = self._available_bytes // (self._case_count - len(self.pictures))
        zoom = Zoom(image, truth, predicted, self._channels)
        drawn = _draw_classes(zoom, score.worst_first, share_bytes)
        self.pictures[score.case] = drawn
        self._available_bytes -= sum(map(len, drawn.values()))


def draw_class(
    image: Volume,
    truth: LabelMap,
    predicted: LabelMap,
    class_index: int,
    available_bytes: int = AMPLE_BYTES,
    channels: Sequence[str] = (),
) -> str:
    """Close-ups of the class's chief pieces, as HTML. Empty if neither mask has it."""
    zoom = Zoom(image, truth, predicted, channels)
    return _draw_classes(zoom, [class_index], available_bytes).get(class_index, "")


def _draw_classes(zoom: Zoom, classes: Sequence[int], available_bytes: int) -> dict[int, str]:
    """As many close-ups as there is room for, and always the first."""
    share_bytes = min(max(available_bytes // max(len(classes), 1), LEGIBLE_BYTES), available_bytes)
    pictures: dict[int, str] = {}
    for index, close_up in _by_turns(zoom, classes):
        html = _draw_within(close_up, share_bytes)
        available_bytes -= len(html)
        if pictures and available_bytes < 0:
            break
        pictures[index] = pictures.get(index, "") + html
    return pictures


def _by_turns(zoom: Zoom, classes: Sequence[int]) -> Iterator[tuple[int, CloseUp]]:
    """Every class's first close-up comes before any second one."""
    later = []
    for index in classes:
        own = [(index, close_up) for close_up in zoom.close_ups(index)]
        yield from own[:1]
        later.append(own[1:])
    for turn in zip_longest(*later):
        yield from filter(None, turn)


def _draw_within(close_up: CloseUp, available_bytes: int) -> str:
    count = len(close_up.channels)
    if available_bytes < count * len(close_up.slices) * LEGIBLE_SLICE_BYTES:
        close_up = close_up.with_fewer_slices()
    pixels = _full_pixels(close_up)
    while len(html := _draw(close_up, pixels)) > available_bytes and pixels > LEAST_PIXELS:
        shrink = 0.85 * math.sqrt(max(available_bytes, 0) / len(html))
        pixels = max(LEAST_PIXELS, int(shrink * pixels))
    return html


def _full_pixels(close_up: CloseUp) -> int:
    return min(MOST_PIXELS, max(max(cut.truth.shape) for cut in close_up.slices))


def _draw(close_up: CloseUp, most_pixels: int) -> str:
    drawings = [
        [draw_slice(cut, channel, most_pixels) for cut in close_up.slices]
        for channel in range(len(close_up.channels))
    ]
    has_ignored = any(cut.ignored.any() for cut in close_up.slices)
    return render(
        "close_up.html.j2",
        **vars(close_up),
        drawings=drawings,
        is_coarse=most_pixels < _full_pixels(close_up),
        has_ignored=has_ignored,
    )
