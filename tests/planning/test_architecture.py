import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segtrain.model.building import training_flops
from segtrain.model.unet import UNet
from segtrain.planning.architecture import Family, rounded_patch


def family(slices=None, all_stages=False):
    return Family(1, 2, slices, "instance", (32, 64, 128, 256, 320, 320), all_stages, False, False)


@pytest.mark.parametrize(
    ("patch", "spacing_mm", "strides", "flat_stages"),
    [
        ((40, 56, 40), (1, 1, 1), [(2, 2, 2)] * 3, 0),
        ((128, 128, 128), (1, 1, 1), [(2, 2, 2)] * 5, 0),
        ((20, 320, 256), (3.6, 0.625, 0.625), [(1, 2, 2)] * 2 + [(2, 2, 2)] * 2 + [(1, 2, 2)], 2),
    ],
)
def test_the_finest_axes_are_halved_first(patch, spacing_mm, strides, flat_stages):
    stages = family().network(patch, spacing_mm).stages
    assert [stage.stride for stage in stages] == [(1, 1, 1), *strides]
    kernels = [(1, 3, 3)] * flat_stages + [(3, 3, 3)] * (len(stages) - flat_stages)
    assert [stage.kernel for stage in stages] == kernels


@given(
    patch=st.tuples(*[st.integers(1, 200)] * 3),
    spacing_mm=st.tuples(*[st.floats(0.3, 10)] * 3),
    slices=st.sampled_from([None, 1, 3]),
    all_stages=st.booleans(),
)
def test_any_patch_is_rounded_to_one_that_the_network_takes(patch, spacing_mm, slices, all_stages):
    spec = family(slices, all_stages).network(patch, spacing_mm)
    rounded = rounded_patch(spec, patch, up=True)
    assert all(new >= old for new, old in list(zip(rounded, patch, strict=True))[bool(slices) :])
    with torch.device("meta"):
        logits = UNet(spec)(torch.zeros(1, 1, *rounded))
    assert logits.shape[2:] == spec.output_shape(rounded)


@pytest.mark.parametrize(("slices", "taps", "upsampled"), [(None, 27, 8), (3, 9, 4)])
def test_a_steps_work_is_three_times_the_convolutions(slices, taps, upsampled):
    patch = (slices or 8, 8, 8)
    spec = Family(1, 2, slices, "instance", (4, 8), True, False, False).network(patch, (1, 1, 1))
    top = taps * 4 * ((slices or 1) + 4 + 8 + 4) + 8 * 4 + 4 * 2  # convolutions, upsampling, head
    below = taps * 8 * (4 + 8) / upsampled
    assert training_flops(spec, patch) == 3 * 2 * (top + below) * (64 if slices else 512)
