"""Opens a data file, which may be compressed. Its suffixes tell its format and its compression: `train.jsonl.zst`."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from ..base_errors import InputError

DAMAGE_ERRORS = (EOFError, OSError, lzma.LZMAError, zlib.error)  # what the decompressors raise


def _open_zstandard(path: Path) -> Any:
    import pyarrow  # unlike the `zstandard` package, it notices a file that is cut off

    return io.BufferedReader(pyarrow.input_stream(path.open("rb"), compression="zstd"))


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
    ".zstd": _open_zstandard,
}


def compression_suffix(path: Path) -> str:
    """A suffix such as ".gz", or "" if the file is not compressed."""
    suffix = path.suffix.lower()
    return suffix if suffix in OPENERS else ""


def plain_name(path: Path) -> Path:
    """The file's name in lower case, without the suffix of its compression."""
    return Path(path.name.lower().removesuffix(compression_suffix(path)))


def format_suffix(path: Path) -> str:
    """The suffix that tells the file's format."""
    return plain_name(path).suffix


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for reading, and decompress it."""
    suffix = compression_suffix(path)
    return OPENERS[suffix](path) if suffix else path.open("rb")


def open_text(path: Path, newline: str | None = None) -> IO[str]:
    """Open a UTF-8 file, which may be compressed and may begin with a byte order mark."""
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", newline=newline)


def refuse_nul(text: str, path: Path) -> None:
    """UTF-16 text and binary files can be valid UTF-8, but they hold NUL bytes."""
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
