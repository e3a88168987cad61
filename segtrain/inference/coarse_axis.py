"""Along an axis of thick slices, nnU-Net takes the nearest scores and does not interpolate."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from segtrain.dataset.nnunet_preprocessing import nearest_indices
from segtrain.dataset.preprocessing import Frame
from segtrain.dataset.slabs import SliceBuffer
from segtrain.device import Device


def nearest_scores(
    slices: Iterator[Tensor], frame: Frame, device: Device
) -> tuple[Iterator[Tensor], Frame]:
    """Score slices that have the scan's own voxels along any such axis, and their frame."""
    axis = frame.splines.nearest_score_axis if frame.splines else None
    if axis is None:
        return slices, frame
    indices = nearest_indices(frame.box_shape[axis], frame.shape[axis])
    shape = (*frame.shape[:axis], len(indices), *frame.shape[axis + 1 :])
    if axis == 0:
        return _chosen(slices, indices.tolist()), replace(frame, shape=shape)
    (there,) = device.upload_together([indices])
    return (one.index_select(axis - 1, there) for one in slices), replace(frame, shape=shape)


def _chosen(slices: Iterator[Tensor], indices: list[int]) -> Iterator[Tensor]:
    held = SliceBuffer(slices)
    for index in indices:
        yield from held.get([index])
    for _ in slices:  # The last few may not be needed, but their progress must end.
        pass
