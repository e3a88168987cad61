"""The report's pictures: close-ups drawn as inline SVG, within a budget of bytes.

The scan is a small embedded image, and the masks are vector outlines over it. Outlines stay sharp
at any size and hide no tissue, so the image never has to be upsampled. A page that shows these
pictures must include `pictures.css.j2`.
"""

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
from segtrain.report.html import data_uri, render

# The budget for the pictures of all cases, which keeps a report small enough to send by email.
GALLERY_BYTES = 12_000_000
# This is enough for a picture at full resolution, unless its masks are noise.
AMPLE_BYTES = 400_000
# Below these sizes, it is better to leave out close-ups or slices than to shrink them further.
MIN_CLOSE_UP_BYTES = 8_000
MIN_SLICE_BYTES = 2_500

MAX_PIXELS = 256
MIN_PIXELS = 24
WEBP_QUALITY = 75
MAX_SCALE_BAR_FRACTION = 0.3  # of the picture's width


class Gallery:
    """The pictures of a known number of cases, which share `GALLERY_BYTES`."""

    def __init__(self, case_count: int, shares: int = 1, channels: Sequence[str] = ()) -> None:
        """`shares` is how many galleries will be pooled into one report, as folds are."""
        self.pictures: dict[str, dict[int, str]] = {}  # by case and class
        self._channels = channels
        self._case_count = case_count
        self._available_bytes = GALLERY_BYTES // shares

    def add(self, score: CaseScore, image: Volume, truth: LabelMap, predicted: LabelMap) -> None:
        """Draw a case's classes, worst first. Bytes that it does not use go to later cases."""
        case_bytes = self._available_bytes // (self._case_count - len(self.pictures))
        zoom = Zoom(image, truth, predicted, self._channels)
        pictures = _draw_classes(zoom, score.worst_first, case_bytes)
        self.pictures[score.case] = pictures
        self._available_bytes -= sum(map(len, pictures.values()))


def draw_class(
    image: Volume,
    truth: LabelMap,
    predicted: LabelMap,
    class_index: int,
    available_bytes: int = AMPLE_BYTES,
    channels: Sequence[str] = (),
) -> str:
    """Draw close-ups of a class's main components as HTML, which is empty if it has none."""
    zoom = Zoom(image, truth, predicted, channels)
    return _draw_classes(zoom, [class_index], available_bytes).get(class_index, "")


def _draw_classes(zoom: Zoom, classes: Sequence[int], available_bytes: int) -> dict[int, str]:
    """Draw as many close-ups as fit, and always at least one. Return the HTML by class."""
    even_share = available_bytes // max(len(classes), 1)
    close_up_bytes = min(max(even_share, MIN_CLOSE_UP_BYTES), available_bytes)
    pictures: dict[int, str] = {}
    for index, close_up in _round_robin(zoom, classes):
        html = _draw_within(close_up, close_up_bytes)
        available_bytes -= len(html)
        if pictures and available_bytes < 0:
            break
        pictures[index] = pictures.get(index, "") + html
    return pictures


def _round_robin(zoom: Zoom, classes: Sequence[int]) -> Iterator[tuple[int, CloseUp]]:
    """Yield every class's first close-up, then every class's second, and so on."""
    remaining = []
    for index in classes:
        close_ups = [(index, close_up) for close_up in zoom.close_ups(index)]
        yield from close_ups[:1]
        remaining.append(close_ups[1:])
    for one_per_class in zip_longest(*remaining):
        yield from filter(None, one_per_class)


def _draw_within(close_up: CloseUp, available_bytes: int) -> str:
    """Draw a close-up, with fewer slices and then fewer pixels if it would not fit."""
    if available_bytes < len(close_up.channels) * len(close_up.slices) * MIN_SLICE_BYTES:
        close_up = close_up.with_fewer_slices()
    full_pixels = min(MAX_PIXELS, max(max(part.truth.shape) for part in close_up.slices))
    pixels = full_pixels
    while True:
        drawings = [
            [_draw_slice(part, channel, pixels) for part in close_up.slices]
            for channel in range(len(close_up.channels))
        ]
        html = render(
            "close_up.html.j2",
            **vars(close_up),
            drawings=drawings,
            is_coarse=pixels < full_pixels,
            has_ignored=any(part.ignored.any() for part in close_up.slices),
        )
        if len(html) <= available_bytes or pixels <= MIN_PIXELS:
            return html
        shrink = 0.85 * math.sqrt(max(available_bytes, 0) / len(html))
        pixels = max(MIN_PIXELS, int(shrink * pixels))


def _draw_slice(part: Slice, channel: int, max_pixels: int) -> str:
    """Draw a slice at its true aspect ratio, in an SVG square of 100 units."""
    height_mm, width_mm = np.multiply(part.truth.shape, part.spacing_mm)
    side_mm = max(height_mm, width_mm)
    width, height = 100 * width_mm / side_mm, 100 * height_mm / side_mm
    x, y = (100 - width) / 2, (100 - height) / 2
    placement = f'x="{x:.4g}" y="{y:.4g}" width="{width:.4g}" height="{height:.4g}"'
    placement += ' preserveAspectRatio="none"'

    masks = {"ignored": part.ignored, "reference": part.truth, "prediction": part.predicted}
    steps = [math.ceil(size / max_pixels) for size in part.truth.shape]
    paths = "".join(
        f'<path class="{name}" d="{outline_path(_downsample(mask, *steps))}"/>'
        for name, mask in masks.items()
        if mask.any()
    )
    rows, columns = 2 * np.divide(part.truth.shape, steps)
    bar_mm = _round_down(MAX_SCALE_BAR_FRACTION * side_mm)
    uri = _image_uri(part.images[channel], max_pixels)
    left, top = part.sides[0], part.sides[2]
    return (
        f'<svg class="slice" viewBox="0 0 100 100"><image {placement} href="{uri}"/>'
        f'<g><svg {placement} viewBox="0 0 {columns:.5g} {rows:.5g}">{paths}</svg></g>'
        f'<path d="M97 97h-{100 * bar_mm / side_mm:.3g}"/>'
        f'<text x="97" y="94.5" text-anchor="end">{bar_mm:g} mm</text>'
        f'<text x="2.5" y="97">{part.plane} {part.number}</text>'
        f'<text x="2.5" y="52">{left}</text><text x="48.5" y="6.5">{top}</text></svg>'
    )


def outline_path(mask: Mask) -> str:
    """An SVG path along the boundary of the mask's pixels, in units of half a pixel."""
    from contourpy import contour_generator

    parts = []
    for line in contour_generator(z=np.pad(mask, 1), line_type="Separate").lines(0.5):
        points = np.rint(2 * np.asarray(line) - 1).astype(int)
        steps = np.diff(points, axis=0)
        corners = np.flatnonzero(np.r_[True, (steps[1:] != steps[:-1]).any(axis=1)])
        moves = " ".join(map(str, np.diff(points[corners], axis=0).ravel().tolist()))
        parts.append(f"M{points[0, 0]} {points[0, 1]}l{moves}z")
    return "".join(parts).replace(" -", "-")


def _round_down(length: float) -> float:
    """Round down to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(length))
    return next((factor * power for factor in (5, 2) if factor * power <= length), power)


def _downsample(mask: Mask, row_step: int, column_step: int) -> Mask:
    """Downsample by majority vote. If the mask would vanish, keep every block that touches it."""
    padded = np.pad(mask, [(0, -mask.shape[0] % row_step), (0, -mask.shape[1] % column_step)])
    blocks = padded.reshape(-1, row_step, padded.shape[1] // column_step, column_step)
    majority = blocks.mean(axis=(1, 3)) >= 0.5
    return np.asarray(majority if majority.any() else blocks.any(axis=(1, 3)))


def _image_uri(grey: NDArray[np.uint8], max_pixels: int) -> str:
    from PIL import Image

    rows, columns = (min(size, max_pixels) for size in grey.shape)
    webp = io.BytesIO()
    picture = Image.fromarray(grey).resize((columns, rows), Image.Resampling.BOX)
    picture.save(webp, "WEBP", quality=WEBP_QUALITY, method=2)
    return data_uri("image/webp", webp.getvalue())
