import pytest

from segtrain.data.discovery.channel_names import channel_order
from segtrain.errors import InputError


@pytest.mark.parametrize(
    ("given", "wanted", "order"),
    [
        ("T2 t1", "t1 t2", [1, 0]),
        ("T2w T1w", "t1 t2", [1, 0]),
        ("SUV CTres", "CT PET", [1, 0]),
        ("T1", "MRI", [0]),
        ("venous", "CT", [0]),
        ("SUV", "CT", [0]),
        ("image", "flair", [0]),
        ("flair t1", "0 1", [0, 1]),
        ("CT SUV", "CT_0 CT_1", [0, 1]),
        ("PET CT", "CT noNorm", [1, 0]),
    ],
)
def test_channels_match_by_name_and_unnamed_ones_by_position(given, wanted, order):
    assert channel_order(given.split(), wanted.split()) == order


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("flair", "t1"),
        ("CT", "MRI"),
        ("CT", "PET"),
        ("t1 flair", "t1 t2"),
        ("t1ce t2", "t1 t2"),
        ("t2 flair", "flair t1"),
        ("arterial venous", "early late"),
        ("a b t1", "t1 1 2"),
    ],
)
def test_conflicting_names_are_refused_with_the_setting_to_add(given, wanted):
    with pytest.raises(InputError, match=rf"data.images: .{wanted.split()[0]}: PATTERN"):
        channel_order(given.split(), wanted.split())
