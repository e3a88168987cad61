"""pydicom, made to forgive harmless defects and to report the others as messages."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue

from segtrain.errors import SegtrainError
from segtrain.geometry import Array
from segtrain.io.scan import damaged

LIBRARY_MODULES = r"pydicom|highdicom|segtrain\.io\.dicom"
SYNTAX_OF_ENCODING = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


def silence_libraries() -> None:
    """Their warnings about a value that breaks the standard quote it, a patient's name included."""
    # warnings.catch_warnings is not thread-safe, so the filter is left in place.
    newest = warnings.filters[0][3] if warnings.filters else None
    if getattr(newest, "pattern", None) != LIBRARY_MODULES:
        warnings.filterwarnings("ignore", category=UserWarning, module=LIBRARY_MODULES)


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """pydicom parses a value on first use, and a corrupt one can raise nearly anything."""
    silence_libraries()
    try:
        yield
    except (SegtrainError, MemoryError, PermissionError, FileNotFoundError):
        raise
    except Exception:
        # The cause is dropped because it may quote the file.
        raise damaged(path, "it is truncated, or not valid DICOM") from None


def read_dataset(path: Path, tags: Sequence[int] | None = None) -> Dataset:
    """The whole file; or only `tags`, with long values left on disk until they are used."""
    with parsing(path):
        if tags is None:
            dataset = pydicom.dcmread(path, force=True)
        else:
            dataset = pydicom.dcmread(path, "1 KB", force=True, specific_tags=list(tags))
        if "TransferSyntaxUID" not in dataset.file_meta:
            implicit, little = dataset.original_encoding
            dataset.file_meta.TransferSyntaxUID = SYNTAX_OF_ENCODING[bool(implicit), bool(little)]
        return dataset


def text(dataset: Dataset, keyword: str) -> str:
    value = dataset.get(keyword)
    parts = value if isinstance(value, MultiValue) else [] if value is None else [value]
    return "\\".join(str(part) for part in parts).strip()


def decimals(dataset: Dataset, keyword: str) -> Array:
    """A decimal string's numbers, or none. Through pydicom each would cost microseconds."""
    element = dataset.get_item(keyword)
    raw = element.value if isinstance(element, RawDataElement) else None
    content = text(dataset, keyword) if raw is None else raw.decode("ascii")
    content = content.strip(" \0").replace(",", ".")
    return np.array(content.split("\\") if content else [], np.float64)


def number(dataset: Dataset, keyword: str, default: float) -> float:
    values = decimals(dataset, keyword)
    return float(values[0]) if len(values) and np.isfinite(values[0]) else default


def items(dataset: Dataset, *keywords: str) -> list[Dataset]:
    """Every item at the end of a path of nested sequences, any of which may be absent."""
    found: list[Any] = [dataset]
    for keyword in keywords:
        found = [item for parent in found for item in parent.get(keyword) or ()]
    return found
