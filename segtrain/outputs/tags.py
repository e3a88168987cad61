"""The provenance tag in each output file: its kind, a digest of its input, and a checksum.

The tag is stored where the format allows a comment, so it moves with the file. When another program
saves the file, it either drops the tag or invalidates the checksum. The checksum covers the bytes
rather than the voxels, so that an edit to a header or a segment's name is detected too. That is why
the tag is spliced into the finished file, and not set through the format's library.
"""

import os
import re
import shutil
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal, cast

from segtrain.hashing import checksum, digest, file_chunks
from segtrain.outputs.staging import staged, write_table

# `predict` writes the first three: a mask, one class of a mask, and any other output for a scan.
Kind = Literal[
    "mask", "class", "extra", "validate", "convert", "export", "check", "demo", "compare", "audit"
]
Origin = frozenset[str]  # digests of an input; two origins match if they share any digest
# Takes a file's first `HEAD_BYTES` and a tag, and returns those bytes with the tag in them.
TagInserter = Callable[[bytes, bytes], bytes]

HEAD_BYTES = 8192  # The tag must be within these. In a CSV file, a long first row precedes it.
TAG = re.compile(
    rb"segtrain:(?P<kind>[a-z]+):(?P<origin>[0-9a-f,]*)(/(?P<model>[0-9a-f]+))?"
    rb":(?P<checksum>[0-9a-f]{8})"
)
UNKNOWN_MODEL = "0"


@dataclass(frozen=True)
class Tag:
    kind: Kind
    origin: Origin = frozenset()
    model: str = ""  # a digest of the models and options that predicted the content, if any did

    def __str__(self) -> str:
        model = f"/{self.model}" if self.model else ""
        return f"segtrain:{self.kind}:{','.join(sorted(self.origin))}{model}:"


def origin_of_folders(folders: Sequence[Path | None], output: Path, *settings: object) -> Origin:
    """Identify input folders. They match by absolute path, or by path relative to the output."""
    absolute = [folder and folder.resolve() for folder in folders]
    start = output.resolve()
    relative = [os.path.relpath(f, start) if f and f.drive == start.drive else f for f in absolute]
    return frozenset([digest(*absolute, *settings), digest(*relative, *settings)])


def write_tag(path: Path, tag: Tag, covering: Sequence[Path] = ()) -> None:
    """Tag a file that was just written. Its checksum also covers the files in `covering`."""
    text = str(tag).encode()
    suffixes = [suffix for suffix in _INSERTERS if path.name.lower().endswith(suffix)]
    insert = _INSERTERS[max(suffixes, key=len)]
    with staged(path) as partial, path.open("rb") as plain, partial.open("wb") as tagged:
        head = plain.read(HEAD_BYTES)
        value = _checksum_around_tag(insert(head, text + b"0" * 8), [path, *covering], len(head))
        tagged.write(insert(head, text + b"%08x" % value))
        shutil.copyfileobj(plain, tagged)


def write_table_to_tag(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file with an empty last column for `write_tag` to fill. It needs a data row."""
    write_table(path, (*header, "mark"), ((*row, "") for row in rows))


def read_tag(path: Path) -> Tag | None:
    """Return the file's tag, or None if it has none. The checksum is not verified."""
    match = TAG.search(_head_of(path))
    if not match:
        return None
    origin = frozenset(match["origin"].decode().split(",")) - {""}
    return Tag(cast(Kind, match["kind"].decode()), origin, (match["model"] or b"").decode())


def is_own(
    path: Path, kind: Kind, origin: Origin = frozenset(), covering: Sequence[Path] = ()
) -> bool:
    """Whether the file is an unedited segtrain output of this kind, and of this origin if given."""
    tag = read_tag(path)
    if not tag or tag.kind != kind or (origin and not origin & tag.origin):
        return False
    head = _head_of(path)
    match = TAG.search(head)
    if not match:
        return False
    stored = int(match["checksum"], 16)
    try:
        return _checksum_around_tag(head, [path, *covering], len(head)) == stored
    except OSError:
        return False


def register_inserter(suffixes: Iterable[str], insert: TagInserter) -> None:
    """Tell `write_tag` how to tag files with these suffixes. `io.formats` calls this."""
    _INSERTERS.update(dict.fromkeys(suffixes, insert))


def insert_line(head: bytes, line: bytes) -> bytes:
    """Insert a second line, since the first often identifies the format."""
    return head.replace(b"\n", b"\n" + line + b"\n", 1)


def _checksum_around_tag(head: bytes, files: Sequence[Path], skipped_bytes: int) -> int:
    """Checksum `head`, followed by the files from `skipped_bytes` into the first.

    It omits the tag's checksum digits and the next four bytes, which in a PNG are the chunk's CRC.
    """
    match = TAG.search(head)
    assert match
    start, end = match.span("checksum")
    return checksum(chain([head[:start], head[end + 4 :]], file_chunks(files, skipped_bytes)))


def _head_of(path: Path) -> bytes:
    """Return a file's first bytes, or no bytes if it is not a readable file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(HEAD_BYTES)
    return b""


def _in_onnx_doc_string(head: bytes, text: bytes) -> bytes:
    """Insert protobuf field 6, the model's `doc_string`, after the two-byte first field."""
    return head[:2] + bytes([6 << 3 | 2, len(text)]) + text + head[2:]


def _in_png_comment(head: bytes, text: bytes) -> bytes:
    """Insert a tEXt chunk after the 33 bytes of the signature and the IHDR chunk."""
    content = b"Comment\0" + text
    chunk = struct.pack(">I", len(content)) + b"tEXt" + content
    return head[:33] + chunk + struct.pack(">I", checksum([chunk[4:]])) + head[33:]


# The formats of scans and masks are added from the table in `io/formats.py`.
_INSERTERS: dict[str, TagInserter] = {
    ".png": _in_png_comment,
    ".onnx": _in_onnx_doc_string,
    ".html": lambda head, text: insert_line(head, b"<!-- %s -->" % text),
    ".svg": lambda head, text: insert_line(head, b"<!-- %s -->" % text),
    ".txt": lambda head, text: insert_line(head, b"# " + text),
    # The empty last cell of the first data row, which `write_table_to_tag` leaves.
    ".csv": lambda head, text: head.replace(b",\r\n", b',"%s"\r\n' % text, 1),
}
