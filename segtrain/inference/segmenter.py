"""`Segmenter`, which turns an image into labels for every command and for the Python API.

It chains generators of slices: the image is resampled to the working grid (`data.preprocessing`),
the logits of its `windows` are blended (`streaming`), and the scores are resampled back to the
scan's grid (`resampling`) and turned into labels (`decoding`).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from segtrain.data.preprocessing import Frame, working_slices
from segtrain.data.slabs import HOST
from segtrain.device import Device, is_out_of_memory, safer_precision
from segtrain.errors import InputError, SegtrainError
from segtrain.events import Note, OnEvent, Progress, WarningEvent
from segtrain.geometry import Volume
from segtrain.inference.decoding import NO_CALLBACKS, Callbacks, NotFiniteError, decode
from segtrain.inference.ensemble import (
    EnsembleGroup,
    WorkingGrid,
    group_models,
    mean_scores,
    working_grids,
)
from segtrain.inference.forward import Forward
from segtrain.inference.postprocessing import classes_to_filter
from segtrain.inference.probabilities import Measure
from segtrain.inference.resampling import ResampledScores, ScanBox, nearest_scores, reorientation
from segtrain.inference.streaming import DiskSlab, Patches, Slab, resliced, stream_scores
from segtrain.inference.windows import (
    Placement,
    Window,
    Windows,
    placements,
    power_of_two_above,
    slab_bytes,
    slice_bytes,
    window_bytes,
)
from segtrain.labels import LabelMap
from segtrain.model.model_file import Model
from segtrain.plan import Overlap, Plan, Postprocess

T = TypeVar("T")
MAX_WORKING_VOXELS = 2**33
# A voxel is confidently background if every class's odds against the background are below this.
BACKGROUND_ODDS = 0.05
LARGE_SCAN_VOXELS = 2**21  # Smaller scans finish too quickly to need a progress bar.


@dataclass(frozen=True)
class InferenceOptions:
    """The options of `predict`, `validate` and `Predictor` that affect the mask."""

    tta: bool = False
    overlap: Overlap = "auto"
    postprocess: Postprocess = "auto"

    def __post_init__(self) -> None:
        is_fraction = isinstance(self.overlap, int | float) and 0 <= self.overlap <= 0.9
        if not is_fraction and self.overlap != "auto":
            raise InputError(
                f"the overlap is {self.overlap}. Give auto, or a fraction from 0 to 0.9."
            )
        if self.postprocess not in get_args(Postprocess):
            choices = ", ".join(get_args(Postprocess))
            raise InputError(f"the post-processing {self.postprocess!r} is unknown. Use {choices}.")

    def changes(self) -> list[str]:
        """Describe each option that differs from its default, for use in a folder name."""
        parts = ["tta"] if self.tta else []
        if self.overlap != "auto":
            parts.append(f"overlap-{self.overlap:g}")
        if self.postprocess != "auto":
            parts.append(f"postprocess-{self.postprocess}")
        return parts


DEFAULT_INFERENCE = InferenceOptions()


class Segmenter:
    """Segments scans with one or more models on a device. Temporary files go in `scratch`."""

    def __init__(
        self,
        models: Sequence[Model],
        device: Device,
        precision: str,
        on_event: OnEvent,
        options: InferenceOptions = DEFAULT_INFERENCE,
        scratch: Path | None = None,
    ) -> None:
        plans = [model.plan for model in models]
        self.plan = plans[0]
        self.groups = group_models(models)
        self.preprocessings = [plan.preprocessing for plan in plans]
        class_count = len(self.plan.labelling.classes)
        self.largest_component_only = classes_to_filter(options.postprocess, class_count, plans)
        self.measure: Measure = "disagreement" if len(models) > 1 else "entropy"
        self.device, self.precision = device, device.precision(precision)
        self.on_event, self.options, self.scratch = on_event, options, scratch
        self._fallback = 0  # An index into `placements`, which rises when memory runs out.
        if options.tta and not any(plan.recipe.mirror for plan in plans):
            on_event(Note("The model was trained without mirroring, so TTA changes nothing."))
        device.tune(self.precision, any(plan.network.slices is None for plan in plans), on_event)
        self._forward = Forward(models, device, on_event, device.may_try_bf16(precision))

    def segment(
        self, image: Volume, callbacks: Callbacks = NO_CALLBACKS, grids: Sequence[WorkingGrid] = ()
    ) -> LabelMap:
        """Return the labels on the image's grid, before non-largest components are removed."""
        grids = grids or self.grids(image)
        orientation = grids[0].frame.orientation
        grids = sorted(grids, key=lambda grid: -math.prod(grid.frame.box_shape))
        box = ScanBox.spanned_by(grids[0].frame, orientation)  # The largest crop holds the others.
        with_variance = callbacks.on_uncertainty is not None and self.measure == "disagreement"
        channels = self.plan.network.out_channels + with_variance

        def attempt(placement: Placement) -> LabelMap:
            device = self._score_device(placement)
            on_windows = self._progress(grids)
            sources = {}
            for grid in grids:
                crop = ScanBox.spanned_by(grid.frame, orientation)
                change = reorientation(grid.frame.orientation, orientation)
                slices = self.scores(image, grid, placement, with_variance, on_windows)
                slices, frame = nearest_scores(slices, grid.frame, device)
                slices = resliced(slices, (*frame.shape, channels), change, device, self.scratch)
                source = ResampledScores(slices, frame.shape[change.order[0]], crop, box, device)
                sources[source] = sum(grid.model_counts)
            return decode(sources, box, self.plan, device, placement.thickness, callbacks)

        return self._with_retries(attempt, *self._stream_bytes(grids, box, channels))

    def grids(self, image: Volume) -> list[WorkingGrid]:
        """Check that the scan suits the models, and return their distinct working grids."""
        channels = self.plan.preprocessing.channels
        if len(image.array) != len(channels):
            remedy = (
                "Give them as one 4D file, as files numbered from _0000, or with --channel "
                "NAME=PATTERN. With `predict --frames`, a file's fourth axis is time, and each "
                "channel needs a file."
            )
            if len(channels) == 1:
                remedy = (
                    "If they are time points, use `predict --frames`. Otherwise save the channel "
                    "to segment as a 3D file."
                )
            raise InputError(
                f"the scan has {len(image.array)} channels, and the model takes {len(channels)} "
                f"({', '.join(channel.name for channel in channels)}). {remedy}"
            )
        grids = working_grids(self.groups, image)
        voxels = max(math.prod(grid.frame.shape) for grid in grids)
        if voxels > MAX_WORKING_VOXELS:
            raise InputError(
                f"at the model's spacing the scan would have {voxels:,} voxels, "
                f"over the limit of {MAX_WORKING_VOXELS:,}. Check its spacing and units."
            )
        return grids

    def scores(
        self,
        image: Volume,
        grid: WorkingGrid,
        placement: Placement,
        with_variance: bool = False,
        on_windows: Callable[[int], None] = lambda _: None,
    ) -> Iterator[Tensor]:
        """Yield the mean logits on one working grid, as slices of (row, column, output)."""
        streams = [
            self._group_scores(group, image, grid.frame, placement, with_variance, on_windows)
            for group in grid.groups
        ]
        for parts in zip(*streams, strict=True):
            yield mean_scores(parts, grid.model_counts, self.plan)

    def check_memory(self, shape: Sequence[int]) -> Placement:
        """Find by trial a placement that fits a scan with this shape on the working grid.

        This allocates the scan's buffers and runs one batch of windows. It does so without fused
        kernels, which takes the most memory and is how a real first batch runs too.
        """
        plan, network = self.groups[0].plan, self.groups[0].models[0].network
        pixels = math.prod(shape[1:])
        slab_size = slab_bytes(plan, shape, self.options.overlap)
        slice_size = slice_bytes([plan], pixels, pixels)
        device = self.device.handle

        def attempt(placement: Placement) -> Placement:
            buffers = []
            if placement.slab == "device":
                for size_bytes in [slab_size] + [slice_size] * placement.thickness:
                    buffers.append(torch.empty(size_bytes, dtype=torch.uint8, device=device))
            size = (placement.window_batch, plan.network.in_channels, *plan.patch)
            images = torch.empty(size, device=device, memory_format=self._forward.layout).zero_()
            with self.device.autocast(self.precision):
                network(images).float()
            return placement

        return self._with_retries(attempt, slab_size, slice_size)

    def _group_scores(
        self,
        group: EnsembleGroup,
        image: Volume,
        frame: Frame,
        placement: Placement,
        with_variance: bool,
        on_windows: Callable[[int], None],
    ) -> Iterator[Tensor]:
        """Run the sliding window for one group of models, and return its blended score slices."""
        plan, depth = group.plan, frame.shape[0]
        tta_axes = frame.axes if self.options.tta else ()
        device = self._score_device(placement)
        windows = Windows(frame.shape, plan, self.options.overlap)
        patches_per_window = placement.patches_per_window(plan, depth)
        largest_useful_batch = power_of_two_above(windows.first_round_count * patches_per_window)
        batch_size = max(1, min(placement.window_batch, largest_useful_batch) // patches_per_window)
        channels = plan.network.out_channels + with_variance + windows.is_adaptive
        slab_shape = (windows.slab_depth(patches_per_window), *frame.shape[1:], channels)
        if placement.slab == "disk":
            slab: Slab = DiskSlab(slab_shape, windows.is_adaptive, self.scratch)
        else:
            slab = Slab(torch.zeros(slab_shape, device=device.handle), windows.is_adaptive)
        first_pass_log_odds: list[Tensor] = []  # of the current round

        def score(batch: Sequence[Window], patches: list[Tensor]) -> Tensor:
            if not self.device.is_cpu:
                # Pad a short batch, which is cheaper than tuning the kernels for a new shape.
                patches = patches + [patches[-1]] * (batch_size - len(patches))
            images = torch.cat(patches)
            scores = group.scores(images, self._forward, self.precision, tta_axes, with_variance)
            on_windows(sum(min(patches_per_window, depth - w.slices.in_scan.start) for w in batch))
            scores = torch.unflatten(scores, 0, (-1, patches_per_window)).flatten(1, 2)
            if batch[-1].is_first_pass:  # First-pass windows come last in a round.
                first = [window.is_first_pass for window in batch].index(True)
                log_odds = _foreground_log_odds(scores[first : len(batch)], plan)
                first_pass_log_odds.append(log_odds.to(device.handle))
            return functional.pad(scores, (0, 1), value=1) if windows.is_adaptive else scores

        def take_foreground() -> NDArray[np.bool_]:
            foreground = torch.cat(first_pass_log_odds) > math.log(BACKGROUND_ODDS)
            first_pass_log_odds.clear()
            return device.download_later(foreground)().numpy()

        slices = working_slices(
            image, frame, plan.preprocessing.channels, self.device, placement.thickness
        )
        patches = Patches(slices, depth, plan, patches_per_window)
        rounds = windows.rounds(patches_per_window, device, take_foreground, on_windows)
        return stream_scores(patches, rounds, score, slab, batch_size, placement.thickness)

    def _score_device(self, placement: Placement) -> Device:
        """Return the device on which the scores are blended and decoded."""
        return self.device if placement.slab == "device" else HOST

    def _progress(self, grids: Sequence[WorkingGrid]) -> Callable[[int], None]:
        """Return a function that reports progress, given the number of newly finished windows."""
        is_shown = any(math.prod(grid.frame.shape) > LARGE_SCAN_VOXELS for grid in grids)
        total = sum(
            Windows(grid.frame.shape, plan, self.options.overlap).count
            for grid in grids
            for plan in grid.plans
        )
        done = 0

        def on_windows(count: int) -> None:
            nonlocal done
            done += count
            if is_shown and count:
                self.on_event(Progress("Windows", done, total))

        return on_windows

    def _stream_bytes(
        self, grids: Sequence[WorkingGrid], box: ScanBox, channels: int
    ) -> tuple[int, int]:
        """Return `slab_bytes` and `slice_bytes` for all grids, for scores with these channels."""
        slab_size = slice_size = 0
        for grid in grids:
            frame = grid.frame
            crop = ScanBox.spanned_by(frame, box.orientation)
            # A model with another slice axis is scored in one plane and decoded in another.
            decoded_axis = reorientation(frame.orientation, box.orientation).order[0]
            slice_count = min(frame.shape[0], frame.shape[decoded_axis])
            working_pixels = math.prod(frame.shape) // slice_count
            scan_pixels = max(math.prod(frame.box_shape[1:]), math.prod(crop.shape[1:]))
            for plan in grid.plans:
                slab_size += slab_bytes(plan, frame.shape, self.options.overlap)
            slice_size += slice_bytes(grid.plans, working_pixels, scan_pixels)
        outputs = self.plan.network.out_channels
        return slab_size * channels // outputs, slice_size * channels // outputs

    @torch.no_grad()
    def _with_retries(
        self, attempt: Callable[[Placement], T], slab_size: int, slice_size: int
    ) -> T:
        """Call `attempt`, retrying with less memory or a safer precision if it fails.

        The settings that worked are kept for later scans.
        """
        plans = [group.plan for group in self.groups]
        options = placements(plans, slab_size, slice_size, self.device, self.precision)
        while True:
            try:
                return attempt(options[min(self._fallback, len(options) - 1)])
            except NotFiniteError:
                self._use_safer_precision()
                continue
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the `except`, whose traceback would keep the attempt's tensors alive.
            self._use_less_memory(options)

    def _use_less_memory(self, options: list[Placement]) -> None:
        self.device.release_memory()
        if self._fallback + 1 >= len(options):
            self._fallback = 0
            needed_gib = max(window_bytes(g.plan, self.precision) for g in self.groups) / 2**30
            raise SegtrainError(
                f"out of memory on {self.device.name}, even one window at a time, which takes "
                f"about {needed_gib:.2g} GB. Free the device, raise --memory, or use --device cpu."
            )
        self._fallback += 1
        self.on_event(Note(f"Out of memory. Continuing with {options[self._fallback]}."))

    def _use_safer_precision(self) -> None:
        safer = safer_precision(self.precision, self.device.kind, self.device.has_bf16)
        if safer is None:
            raise SegtrainError(
                "the model's scores are not finite, even in fp32. Its training has diverged: "
                "train again with a lower train.lr."
            )
        self.on_event(
            WarningEvent(f"The scores overflow in {self.precision}. Continuing in {safer}.")
        )
        self.precision = safer


def _foreground_log_odds(scores: Tensor, plan: Plan) -> Tensor:
    """Return the log odds of the likeliest class against the background, at each voxel."""
    logits = scores[..., : plan.network.out_channels]
    if plan.loss.activation == "softmax":
        return logits[..., 1:].amax(-1) - logits[..., 0]
    return logits.amax(-1)
