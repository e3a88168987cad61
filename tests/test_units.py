import pytest

from segtrain.errors import InputError
from segtrain.units import format_bytes, format_duration, parse_bytes, parse_duration


@pytest.mark.parametrize("text", ["16GB", "16 GiB", "16g", "16Gi", "16384 mb", "17179869184"])
def test_every_spelling_of_a_size_is_binary(text):
    assert parse_bytes(text) == 16 * 2**30


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("10 min", 600), ("1h30m", 5400), ("1.5 Hours", 5400), ("2d 1s", 172801)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "10", "1:30", "1h30", "-5m", "0s", "1,5h", "5 x", "1e999h"])
def test_unclear_durations_are_refused(text):
    with pytest.raises(InputError):
        parse_duration(text)


@pytest.mark.parametrize("text", ["", "16", "-1GB", "0GB", "1,5GB", "80%", "16 gallons", "1e999g"])
def test_unclear_sizes_are_refused(text):
    with pytest.raises(InputError):
        parse_bytes(text)


def test_formatting():
    sizes = [0, 999, 1536, 1000 * 2**20, 16 * 2**30]
    assert list(map(format_bytes, sizes)) == ["0 B", "999 B", "1.5 KB", "0.977 GB", "16 GB"]
    times = [0, 2.54, 59.7, 125, 3599.9, 5400]
    assert list(map(format_duration, times)) == ["0s", "2.5s", "1m", "2m5s", "1h", "1h30m"]
