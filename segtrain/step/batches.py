"""Builds each step's batch on the device: reads the sampler's crops and augments them.

Crops come from the cache on disk, or from a copy of it on the device. Both give the same bits: fp16
images and label codes of shape (sample, channel, slice, row, column), mirrored as sampled, and
padded with zeros beyond the scan. In 2.5D, only the middle slice has label codes.
"""

import itertools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from segtrain.data.cache import CachedCase, CacheHeader, read_with_repair
from segtrain.device import Device, is_out_of_memory
from segtrain.events import Note, OnEvent, Progress, WarningEvent, ignore_event
from segtrain.geometry import Array
from segtrain.labels import look_up
from segtrain.model.losses import IGNORED
from segtrain.plan import Plan
from segtrain.step.augmentation import Augmenter
from segtrain.step.sampling import Sampler, Samples
from segtrain.threads import map_ahead
from segtrain.units import format_bytes

Crops = tuple[Tensor, Tensor]
MARGIN = 2**16  # `ResidentCache` is padded with this many zeros, which is more than a crop's width.
OUTSIDE = -(2**60)  # This offset makes any address negative, so that it is clamped to the margin.
UPLOAD_VOXELS = 2**24


class LabelCodes:
    """Renumbers each case's label codes, so that all cases share them. 0 is background."""

    def __init__(self, sampler: Sampler) -> None:
        numbers = {(0,) * sampler.plan.label_layers: 0}
        by_case = [
            [
                numbers.setdefault(row, len(numbers))
                for row in _targets_by_code(case.header, sampler.plan)
            ]
            for case in sampler.cases
        ]
        self.dtype = np.dtype(np.uint8 if len(numbers) <= 256 else np.int32)
        self.by_case = [np.array(table, self.dtype) for table in by_case]  # lookup tables
        self.labels = np.array(list(numbers), np.int16).T  # (layer, code), as the loss takes them


def _targets_by_code(header: CacheHeader, plan: Plan) -> list[tuple[int, ...]]:
    rows: list[tuple[int, ...]] = []
    for code, classes in enumerate(header.members):
        if code == header.ignored:
            rows.append((IGNORED,) * plan.label_layers)
        elif plan.loss.activation == "softmax":
            rows.append((classes[0] + 1 if classes else 0,))
        else:
            rows.append(tuple(int(number in classes) for number in range(plan.label_layers)))
    return rows


def _labelled_slices(samples: Samples, plan: Plan) -> slice:
    depth = samples.crop_shape[0]
    return slice(depth // 2, depth // 2 + 1) if plan.network.slices else slice(0, depth)


def _read_and_paste(read: Callable[[Samples], Crops], samples: Samples, plan: Plan) -> Crops:
    images, codes = read(samples)
    if samples.paste:
        others = zip(*read(samples.paste.crops), strict=True)
        places = zip(samples.paste.rows.tolist(), samples.paste.boxes.tolist(), strict=True)
        for (row, (starts, stops)), (other_image, other_codes) in zip(places, others, strict=True):
            slices, rows, columns = map(slice, starts, stops)
            images[row, :, slices, rows, columns] = other_image[:, slices, rows, columns]
            slices = slice(None) if plan.network.slices else slices
            codes[row, :, slices, rows, columns] = other_codes[:, slices, rows, columns]
    return images, codes


def read_crops(sampler: Sampler, codes: LabelCodes, samples: Samples) -> Crops:
    """Read the crops on the host, from the cache's memory maps."""
    return _read_and_paste(partial(_read, sampler, codes), samples, sampler.plan)


def _read(sampler: Sampler, codes: LabelCodes, samples: Samples) -> Crops:
    plan, count, shape = sampler.plan, len(samples.cases), samples.crop_shape
    label_shape = plan.network.output_shape(shape)
    to_labels = (_labelled_slices(samples, plan).start, 0, 0)
    images = np.zeros((count, plan.network.in_channels, *shape), np.float16)
    labels = np.zeros((count, 1, *label_shape), codes.dtype)
    for row, case in enumerate(samples.cases):
        flipped = tuple(axis + 1 for axis in range(3) if samples.flips[row, axis])
        corner = samples.corners[row]
        with sampler.cases[case].opened() as (image, case_codes):
            source, target = _overlap(corner, shape, case_codes.shape)
            np.flip(images[row], flipped)[:, *target] = image[:, *source]
            source, target = _overlap(corner + to_labels, label_shape, case_codes.shape)
            np.flip(labels[row], flipped)[0, *target] = codes.by_case[case].take(case_codes[source])
    return torch.from_numpy(images), torch.from_numpy(labels)


def _overlap(
    corner: Array, crop: Sequence[int], scan: Sequence[int]
) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Return the intersection of a crop and its scan, as slices of the scan and of the crop."""
    source, target = [], []
    for first, size, limit in zip(corner.tolist(), crop, scan, strict=True):
        low, high = max(first, 0), min(first + size, limit)
        source.append(slice(low, high))
        target.append(slice(low - first, high - first))
    return tuple(source), tuple(target)


def resident_bytes(sampler: Sampler, codes: LabelCodes) -> int:
    voxel_bytes = 2 * sampler.plan.network.in_channels + codes.dtype.itemsize
    return (int(sampler.shapes.prod(1).sum()) + 2 * MARGIN) * voxel_bytes


class ResidentCache:
    """A copy of all cases on the device, flattened and concatenated into one row per channel."""

    def __init__(
        self, sampler: Sampler, codes: LabelCodes, device: Device, on_event: OnEvent
    ) -> None:
        self._plan, self._shapes, self._device = sampler.plan, sampler.shapes, device
        self._starts = MARGIN + np.cumsum([0, *self._shapes.prod(1)])
        length, channels = int(self._starts[-1]) + MARGIN, self._plan.network.in_channels
        code_type = getattr(torch, codes.dtype.name)
        self._images = torch.zeros(channels, length, dtype=torch.float16, device=device.handle)
        self._codes = torch.zeros(1, length, dtype=code_type, device=device.handle)
        for number, case in enumerate(sampler.cases):
            read_with_repair(partial(self._load, case, self._starts[number], codes.by_case[number]))
            on_event(Progress("Loading", number + 1, len(sampler.cases)))

    def _load(self, case: CachedCase, start: int, common_codes: Array) -> None:
        with case.opened() as (image, case_codes):
            for line, channel in zip(self._images, image, strict=True):
                self._fill(line[start:], channel)
            self._fill(self._codes[0, start:], look_up(common_codes, case_codes))

    def _fill(self, line: Tensor, voxels: Array) -> None:
        for start in range(0, voxels.size, UPLOAD_VOXELS):
            part = torch.tensor(voxels.ravel()[start : start + UPLOAD_VOXELS])
            line[start : start + len(part)] = self._device.upload(part)

    def crops(self, samples: Samples) -> Crops:
        return _read_and_paste(self._fetch, samples, self._plan)

    def _fetch(self, samples: Samples) -> Crops:
        """Gather whole rows by their start addresses, which avoids an index for every voxel."""
        depths, heights, widths = self._shapes[samples.cases].T[..., None]
        slices, rows, columns = (_crop_indices(axis, samples) for axis in range(3))
        first_column = samples.corners[:, 2:]
        by_slice = self._starts[samples.cases, None] + first_column + slices * heights * widths
        tables = self._device.upload_together(
            [
                np.where(_within(slices, depths), by_slice, OUTSIDE)[:, :, None],
                np.where(_within(rows, heights), rows * widths, OUTSIDE)[:, None, :],
                (columns - first_column)[:, None, None, :],
                ~_within(columns, widths)[:, None, None, :],
            ]
        )
        slice_addresses, row_offsets, order, is_outside = tables
        addresses = (slice_addresses + row_offsets).clamp_(min=0)

        def fetch(lines: Tensor, addresses: Tensor) -> Tensor:
            fetched = lines.unfold(1, samples.crop_shape[2], 1)[:, addresses]
            ordered = fetched.gather(-1, order.expand_as(fetched))
            return ordered.masked_fill_(is_outside, 0).transpose(0, 1)

        labelled = addresses[:, _labelled_slices(samples, self._plan)]
        return fetch(self._images, addresses), fetch(self._codes, labelled)


def _crop_indices(axis: int, samples: Samples) -> Array:
    """Return each crop's voxel indices in its scan along one axis, reversed if it is mirrored."""
    steps = np.arange(samples.crop_shape[axis])
    return np.asarray(
        samples.corners[:, axis, None] + np.where(samples.flips[:, axis, None], steps[::-1], steps)
    )


def _within(places: Array, sizes: Array) -> Array:
    return (places >= 0) & (places < sizes)


@dataclass(frozen=True)
class Batch:
    images: Tensor  # (sample, channel, slice, row, column), fp32
    labels: Tensor  # (sample, 1 or class, slice, row, column), int16, as the loss takes them
    cases: tuple[str, ...]
    known: Tensor | None = None  # (sample, class), True where annotated; None if all are

    def __getitem__(self, rows: slice) -> "Batch":
        known = None if self.known is None else self.known[rows]
        return Batch(self.images[rows], self.labels[rows], self.cases[rows], known)

    def clone(self) -> "Batch":
        known = None if self.known is None else self.known.clone()
        return Batch(self.images.clone(), self.labels.clone(), self.cases, known)

    def copy_(self, other: "Batch") -> None:
        """Copy a batch of the same shape into this one."""
        self.images.copy_(other.images)
        self.labels.copy_(other.labels)
        if self.known is not None and other.known is not None:
            self.known.copy_(other.known)

    def split(self, size: int) -> list["Batch"]:
        return [self[start : start + size] for start in range(0, len(self.cases), size)]


class Batches:
    """The source of batches. It prefetches in threads unless the cache is on the device.

    Call `close` to stop the threads.
    """

    def __init__(self, sampler: Sampler, device: Device) -> None:
        self._device, self._available_bytes = device, 0
        self._augment = Augmenter(sampler.plan, device)
        self._resident: ResidentCache | None = None
        self._ahead: Generator[tuple[Samples, Crops], None, None] | None = None
        self._next_step: int | None = None
        self.use(sampler)

    def use(self, sampler: Sampler) -> None:
        """Switch to another sampler. If the cache was on the device, upload the new cases."""
        was_resident = self._resident is not None
        self.close()
        self.sampler, self._codes = sampler, LabelCodes(sampler)
        self._labels = self._device.upload(torch.from_numpy(self._codes.labels))
        if was_resident:
            self._device.release_memory()
            self.move_to_device(self._available_bytes, ignore_event)

    def at(self, step: int, micro_batch: int) -> Batch:
        """Return the step's batch, augmenting `micro_batch` samples at a time to bound memory."""
        if self._resident:
            samples = read_with_repair(lambda: self.sampler.at(step))
            crops = self._resident.crops(samples)
        else:
            samples, crops = read_with_repair(lambda: self._read_ahead(step))
        parts = []
        for start in range(0, len(samples.cases), micro_batch):
            rows = slice(start, start + micro_batch)
            images, codes = (self._device.upload(crop[rows]) for crop in crops)
            parts.append(self._augment(images, codes, samples.augmentation[rows]))
        images, codes = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        labels = self._labels[:, codes[:, 0]].transpose(0, 1)
        known = None
        if self.sampler.plan.has_unknown_classes:
            is_annotated = self.sampler.known[samples.cases]
            if samples.paste:
                is_annotated[samples.paste.rows] &= self.sampler.known[samples.paste.crops.cases]
            known = self._device.upload(torch.from_numpy(is_annotated))
        cases = tuple(self.sampler.cases[n].id for n in samples.cases)
        return Batch(_with_standard_strides(images), _with_standard_strides(labels), cases, known)

    def move_to_device(self, available_bytes: int, on_event: OnEvent) -> None:
        """Keep the cache on the device, if it fits and its crops equal the host's."""
        self._available_bytes = available_bytes
        size_bytes = resident_bytes(self.sampler, self._codes)
        cache = f"The cache of {format_bytes(size_bytes)}"
        too_large = (
            f"{cache} does not fit in the device's spare memory, so patches come from the host."
        )
        if size_bytes > available_bytes:
            on_event(Note(too_large))
            return
        samples, expected = read_with_repair(lambda: self._read(0))
        try:
            resident = ResidentCache(self.sampler, self._codes, self._device, on_event)
            found = [crop.cpu() for crop in resident.crops(samples)]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            on_event(Note(too_large))
            return
        if all(map(torch.equal, found, expected)):
            self.close()
            self._resident = resident
            on_event(Note(f"{cache} is kept on the device."))
        else:
            on_event(
                WarningEvent(
                    "Patches sampled on the device differ from the host's, so the host's are used."
                )
            )

    def free_device_cache(self) -> bool:
        """Free the cache's copy on the device, and return whether there was one."""
        was_there, self._resident = self._resident is not None, None
        return was_there

    def stop_prefetching(self) -> None:
        if self._ahead:
            self._ahead.close()
        self._ahead = self._next_step = None

    def close(self) -> None:
        self.stop_prefetching()
        self._resident = None

    def _read(self, step: int) -> tuple[Samples, Crops]:
        samples = self.sampler.at(step)
        return samples, read_crops(self.sampler, self._codes, samples)

    def _read_ahead(self, step: int) -> tuple[Samples, Crops]:
        if self._ahead is None or step != self._next_step:
            self.stop_prefetching()
            threads = 1 if self._device.is_cpu else 3
            self._ahead = map_ahead(self._read, itertools.count(step), threads)
        self._next_step = None  # A read that fails ends the generator.
        read = next(self._ahead)
        self._next_step = step + 1
        return read


def _with_standard_strides(tensor: Tensor) -> Tensor:
    """Give a batch standard strides. Any change of strides makes torch.compile compile again.

    `contiguous` alone does not change the stride of an axis of size 1.
    """
    return tensor.contiguous().view(-1).view(tensor.shape)
