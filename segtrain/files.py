"""Safe file names, and reading text as editors save it."""

import re
import unicodedata
from pathlib import Path

import chardet

from segtrain.errors import InputError

TEXT_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
# File systems allow 255; the rest is left for numbers and suffixes.
MAX_NAME_BYTES = 180


def safe_name(text: str) -> str:
    """Turn any text into a file name that is not hidden, and valid on Linux, macOS and Windows."""
    name = re.sub(r'[\x00-\x1f\x7f<>:"/\\|?*]|\.{2,}', "_", text)
    name = name.encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")
    name = name.replace("?", "_").strip(" .")
    return f"_{name}" if not name or WINDOWS_DEVICE.match(name) else name


def name_key(name: str) -> str:
    """Return a key that is equal for names that macOS would take for the same file."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or Windows-1252 text, without its BOM and with plain newlines."""
    try:
        raw = path.read_bytes()
        found = chardet.detect(raw, include_encodings=TEXT_ENCODINGS, max_bytes=len(raw) + 1)
        text = raw.decode(found["encoding"] or "utf-8")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not text, or mixes encodings (see byte {error.start}). Save it as UTF-8 "
            "text, and a spreadsheet as CSV."
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
