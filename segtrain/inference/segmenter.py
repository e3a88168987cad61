"""What a user may ask of a prediction, in `predict`, `validate`, `audit` and `Predictor` alike.

The one path from an image to labels, for `predict`, `validate` and the Python API.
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
from segtrain.inference.decoding import NOBODY, Callbacks, NotFiniteError, decode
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
from segtrain.inference.resampling import ResampledScores, ScanBox, nearest_scores, turn_between
from segtrain.inference.streaming import DiskSlab, Patches, Slab, resliced, stream_scores
from segtrain.inference.windows import (
    Placement,
    Tiling,
    Window,
    Windows,
    placements,
    power_of_two_above,
    slab_bytes,
    slice_bytes,
    stream_bytes,
    window_bytes,
)
from segtrain.labels import LabelMap
from segtrain.model.model_file import Model
from segtrain.plan import Overlap, Plan, Postprocess

T = TypeVar("T")
MOST_WORKING_VOXELS = 2**33
# A voxel is surely background if each class's odds against the background are under this.
SURE_BACKGROUND_ODDS = 0.05
LARGE_SCAN_VOXELS = 2**21  # Smaller scans are done before a progress bar could be read.


@dataclass(frozen=True)
class InferenceOptions:
    """The options that change a mask."""

    tta: bool = False
    overlap: Overlap = "auto"
    postprocess: Postprocess = "auto"

    def __post_init__(self) -> None:
        is_share = isinstance(self.overlap, int | float) and 0 <= self.overlap <= 0.9
        if not is_share and self.overlap != "auto":
            raise InputError(f"the overlap is {self.overlap}. Give auto, or a share from 0 to 0.9.")
        if self.postprocess not in get_args(Postprocess):
            choices = ", ".join(get_args(Postprocess))
            raise InputError(f"the post-processing {self.postprocess!r} is unknown. Use {choices}.")

    def changes(self) -> list[str]:
        """Those that are not at their default, as parts of a folder's name."""
        parts = ["tta"] if self.tta else []
        if self.overlap != "auto":
            parts.append(f"overlap-{self.overlap:g}")
        if self.postprocess != "auto":
            parts.append(f"postprocess-{self.postprocess}")
        return parts


DEFAULT_INFERENCE = InferenceOptions()


class Segmenter:
    """One or more models on a device. `segment` gives a scan's labels."""

    def __init__(
        self,
        models: Sequence[Model],
        device: Device,
        precision: str,
        on_event: OnEvent,
        options: InferenceOptions = DEFAULT_INFERENCE,
        scratch: Path | None = None,
    ) -> None:
        self.plan, self.groups = models[0].plan, group_models(models)
        self.preprocessings = [model.plan.preprocessing for model in models]
        classes, plans = len(self.plan.labelling.classes), [model.plan for model in models]
        self.largest_component_only = classes_to_filter(options.postprocess, classes, plans)
        self.measure: Measure = "disagreement" if len(models) > 1 else "entropy"
        self.device, self.precision, self.on_event = device, device.precision(precision), on_event
        self.options, self.scratch = options, scratch
        self._steps_down = 0
        if options.tta and not any(model.plan.recipe.mirror for model in models):
            on_event(Note("The model was trained without mirroring, so TTA changes nothing."))
        device.tune(self.precision, any(m.plan.network.slices is None for m in models), on_event)
        self._forward = Forward(models, device, on_event, device.may_try_bf16(precision))

    def grids(self, image: Volume) -> list[WorkingGrid]:
        """Where the models see this scan. Like models share one working grid."""
        channels = self.plan.preprocessing.channels
        if len(image.array) != len(channels):
            remedy = (
                "Give them as one 4D file, as _0000 siblings, or with --channel NAME=PATTERN. With "
                "`predict --frames`, a file's fourth axis is time, and each channel needs a file."
            )
            if len(channels) == 1:
                remedy = (
                    "If they are time points, use `predict --frames`. Otherwise save the channel "
                    "that you mean as a 3D file."
                )
            raise InputError(
                f"the scan has {len(image.array)} channels, and the model takes {len(channels)} "
                f"({', '.join(channel.name for channel in channels)}). {remedy}"
            )
        grids = working_grids(self.groups, image)
        if (voxels := max(math.prod(grid.frame.shape) for grid in grids)) > MOST_WORKING_VOXELS:
            raise InputError(
                f"at the model's spacing the scan would have {voxels:,} voxels, "
                f"over the limit of {MOST_WORKING_VOXELS:,}. Check its spacing and units."
            )
        return grids

    def segment(
        self, image: Volume, listeners: Callbacks = NOBODY, grids: Sequence[WorkingGrid] = ()
    ) -> LabelMap:
        """The labels on the image's grid, before stray components are removed."""
        grids = grids or self.grids(image)
        orientation = grids[0].frame.orientation
        grids = sorted(grids, key=lambda grid: -math.prod(grid.frame.box_shape))
        box = ScanBox.spanned_by(grids[0].frame, orientation)  # The others' crops lie within it.
        with_spread = listeners.on_uncertainty is not None and self.measure == "disagreement"
        width = self.plan.network.out_channels + with_spread

        def attempt(placement: Placement) -> LabelMap:
            holder, on_windows, sources = self._holder(placement), self._progress(grids), {}
            for grid in grids:
                frame, own = grid.frame, ScanBox.spanned_by(grid.frame, box.orientation)
                turn = turn_between(frame.orientation, box.orientation)
                slices = self.scores(image, grid, placement, with_spread, on_windows)
                slices, frame = nearest_scores(slices, frame, holder)
                slices = resliced(slices, (*frame.shape, width), turn, holder, self.scratch)
                source = ResampledScores(slices, frame.shape[turn.order[0]], own, box, holder)
                sources[source] = sum(grid.model_counts)
            return decode(sources, box, self.plan, holder, placement.thickness, listeners)

        return self._retrying(attempt, *stream_bytes(grids, box, width))

    def scores(
        self,
        image: Volume,
        grid: WorkingGrid,
        placement: Placement,
        with_spread: bool = False,
        on_windows: Callable[[int], None] = lambda _: None,
    ) -> Iterator[Tensor]:
        """The mean logits on one working grid, as slices of (row, column, output)."""
        streams = [
            self._group_scores(group, image, grid.frame, placement, with_spread, on_windows)
            for group in grid.groups
        ]
        for parts in zip(*streams, strict=True):
            yield mean_scores(parts, grid.model_counts, self.plan)

    def check_memory(self, shape: Sequence[int]) -> Placement:
        """Score one batch of windows beside the slabs of a scan of this shape, to see it fit.

        It runs in plain torch, which takes the most memory and is what a first batch also runs in.
        """
        plan, network = self.groups[0].plan, self.groups[0].models[0].network
        pixels, handle = math.prod(shape[1:]), self.device.handle

        def attempt(placement: Placement) -> Placement:
            held = []
            if placement.slab == "device":
                sizes = [slice_bytes([plan], pixels, pixels)] * placement.thickness
                for size_bytes in (slab_bytes([plan], shape), *sizes):
                    held.append(torch.empty(size_bytes, dtype=torch.uint8, device=handle))
            size = (placement.window_batch, plan.network.in_channels, *plan.patch)
            images = torch.empty(size, device=handle, memory_format=self._forward.layout).zero_()
            with self.device.autocast(self.precision):
                network(images).float()
            return placement

        return self._retrying(
            attempt, slab_bytes([plan], shape), slice_bytes([plan], pixels, pixels)
        )

    @torch.no_grad()
    def _retrying(self, attempt: Callable[[Placement], T], slab_bytes: int, slice_bytes: int) -> T:
        """Try again in less memory, or in a safer precision. What worked is kept."""
        plans = [group.plan for group in self.groups]
        options = placements(plans, slab_bytes, slice_bytes, self.device, self.precision)
        while True:
            try:
                return attempt(options[min(self._steps_down, len(options) - 1)])
            except NotFiniteError:
                self._use_safer_precision()
                continue
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._step_down(options)

    def _progress(self, grids: Sequence[WorkingGrid]) -> Callable[[int], None]:
        """A function that takes the number of further windows that are done."""
        done, is_shown = 0, any(math.prod(grid.frame.shape) > LARGE_SCAN_VOXELS for grid in grids)
        total = sum(
            self._windows(group, grid.frame).count for grid in grids for group in grid.groups
        )

        def on_windows(count: int) -> None:
            nonlocal done
            done += count
            if is_shown and count:
                self.on_event(Progress("Windows", done, total))

        return on_windows

    def _group_scores(
        self,
        group: EnsembleGroup,
        image: Volume,
        frame: Frame,
        placement: Placement,
        with_spread: bool,
        on_windows: Callable[[int], None],
    ) -> Iterator[Tensor]:
        plan, shape = group.plan, frame.shape
        mirror = frame.axes if self.options.tta else ()
        run, holder = placement.run(plan, shape[0]), self._holder(placement)
        windows = self._windows(group, frame)
        most = power_of_two_above(windows.least_in_a_round * run)
        batch_size = max(1, min(placement.window_batch, most) // run)
        width = plan.network.out_channels + with_spread
        slab = self._slab((windows.depth(run), *shape[1:], width), windows.is_adaptive, placement)
        first_pass: list[Tensor] = []  # its log odds, since the last round

        def score(batch: Sequence[Window], patches: list[Tensor]) -> Tensor:
            if not self.device.is_cpu:
                # Each new shape has its kernels tuned anew, which takes longer than spare windows.
                patches = patches + patches[-1:] * (batch_size - len(patches))
            images = torch.cat(patches)
            scores = group.scores(images, self._forward, self.precision, mirror, with_spread)
            on_windows(sum(min(run, shape[0] - w.slices.in_scan.start) for w in batch))
            scores = torch.unflatten(scores, 0, (-1, run)).flatten(1, 2)
            if batch[-1].is_first_pass:  # Those come last in a round.
                first = [window.is_first_pass for window in batch].index(True)
                first_pass.append(_log_odds(scores[first : len(batch)], plan).to(holder.handle))
            return functional.pad(scores, (0, 1), value=1) if windows.is_adaptive else scores

        def take_found() -> NDArray[np.bool_]:
            found = torch.cat(first_pass) > math.log(SURE_BACKGROUND_ODDS)
            first_pass.clear()
            return holder.download_later(found)().numpy()

        channels = plan.preprocessing.channels
        slices = working_slices(image, frame, channels, self.device, placement.thickness)
        patches = Patches(slices, shape[0], plan.patch, group.window_shape[0], run)
        rounds = windows.rounds(run, holder, take_found, on_windows)
        return stream_scores(patches, rounds, score, slab, batch_size, placement.thickness)

    def _windows(self, group: EnsembleGroup, frame: Frame) -> Windows:
        overlap, is_nnunets = self.options.overlap, group.plan.preprocessing.nnunet is not None
        if overlap == "auto":
            tiling = Tiling(0.5, is_adaptive=not is_nnunets, as_nnunet=is_nnunets)
        else:
            tiling = Tiling(overlap, as_nnunet=is_nnunets)
        return Windows(frame.shape, group.window_shape, tiling)

    def _holder(self, placement: Placement) -> Device:
        """Where the scores are blended and decoded."""
        return self.device if placement.slab == "device" else HOST

    def _slab(self, shape: Sequence[int], sums_weights: bool, placement: Placement) -> Slab:
        shape = (*shape[:-1], shape[-1] + 1) if sums_weights else shape
        if placement.slab == "disk":
            return DiskSlab(shape, sums_weights, self.scratch)
        return Slab(torch.zeros(shape, device=self._holder(placement).handle), sums_weights)

    def _step_down(self, options: list[Placement]) -> None:
        self.device.release_memory()
        if self._steps_down + 1 >= len(options):
            self._steps_down = 0
            needed_gib = max(window_bytes(g.plan, self.precision) for g in self.groups) / 2**30
            raise SegtrainError(
                f"out of memory on {self.device.name}, even one window at a time, which takes "
                f"about {needed_gib:.2g} GB. Free the device, raise --memory, or use --device cpu."
            )
        self._steps_down += 1
        self.on_event(Note(f"Out of memory. Going on with {options[self._steps_down]}."))

    def _use_safer_precision(self) -> None:
        safer = safer_precision(self.precision, self.device.kind, self.device.has_bf16)
        if safer is None:
            raise SegtrainError(
                "the model's scores are not finite, even in fp32. Its training has diverged: "
                "train again with a lower train.lr."
            )
        self.on_event(
            WarningEvent(f"The scores overflow in {self.precision}. Going on in {safer}.")
        )
        self.precision = safer


def _log_odds(scores: Tensor, plan: Plan) -> Tensor:
    """Of the likeliest class against the background, from scores (..., output)."""
    logits = scores[..., : plan.network.out_channels]
    if plan.loss.activation == "softmax":
        return logits[..., 1:].amax(-1) - logits[..., 0]
    return logits.amax(-1)
