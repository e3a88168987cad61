"""DICOM series, SEG and RTSTRUCT. Only `sniffing` and `source` can be imported without pydicom."""

import importlib
import sys
from contextlib import suppress
from importlib.machinery import PathFinder


def _import_gdcm_safely() -> None:
    """Import GDCM, which pydicom uses, with any module or folder named `dl` hidden.

    GDCM mistakes such a module for Python 2's `dl`, and then fails to import.
    """
    if "gdcm" in sys.modules or not ("dl" in sys.modules or PathFinder.find_spec("dl")):
        return
    shadowing_module = sys.modules.get("dl")
    sys.modules["dl"] = None  # type: ignore[assignment]  # This makes `import dl` fail.
    try:
        with suppress(ImportError):
            importlib.import_module("gdcm")
    finally:
        del sys.modules["dl"]
        if shadowing_module:
            sys.modules["dl"] = shadowing_module


_import_gdcm_safely()
