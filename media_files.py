"""Opens media from a path, bytes, a `data:` URI or a file object. Nothing is ever fetched from a URL."""

import base64
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .errors import InputError, brief

try:
    import av
    from PIL import Image
except ImportError:
    raise ImportError("Reading media needs Pillow and PyAV: pip install pillow av torchvision") from None

MAX_PIXELS = 80_000_000  # in a picture, or in one frame
MAX_SECONDS = 3600
# Playlists and the like are left out, since they name other files to open.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,apng,wav,w64,mp3,flac,ogg,aac,aiff,caf,amr"


def is_file(source: Any) -> bool:
    """Whether `source` is encoded media, and not an array or a picture in memory."""
    if isinstance(source, dict):  # as `datasets` holds it
        return "array" not in source and bool({"bytes", "path"} & source.keys())
    return isinstance(source, str | bytes | bytearray | os.PathLike) or hasattr(source, "read")


@contextmanager
def opened(source: Any, kind: str) -> Iterator[tuple[IO[bytes], str]]:
    """The file, and what to call it. A failure to decode it within the block is reported under that name."""
    source = (source.get("bytes") or source.get("path")) if isinstance(source, dict) else source
    is_uri = isinstance(source, str) and source.startswith("data:")
    is_path = isinstance(source, str | os.PathLike) and not is_uri
    name = brief(Exception(os.fspath(source)), 200) if is_path else f"The {kind}"
    if is_path and "://" in name:
        raise InputError(f"{name} is a URL, and media is never fetched. Download it, and pass the file or its bytes.")
    try:
        if is_path:
            with Path(source).expanduser().open("rb") as file:
                yield file, name
        elif hasattr(source, "read"):
            source.seek(0)
            yield source, name
        else:
            yield io.BytesIO(base64.b64decode(source.partition(",")[2]) if is_uri else source), name
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{name} does not exist.") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is damaged, or is not a picture in a format that Pillow reads.") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels.") from None
    except (OSError, EOFError, SyntaxError, ValueError, av.FFmpegError) as error:
        raise InputError(f"{name} cannot be read as {kind}: {brief(error, 200)}") from None


@contextmanager
def container(source: Any, kind: str) -> Iterator[tuple[Any, str]]:
    """As `opened`, for video and sound, once the header shows that it is not too long."""
    options = {"format_whitelist": CONTAINERS, "max_pixels": str(MAX_PIXELS)}
    with opened(source, kind) as (file, name), av.open(file, "r", options=options, metadata_errors="ignore") as streams:
        check_seconds((streams.duration or 0) / av.time_base, name)
        yield streams, name


def check_pixels(height: int, width: int, name: str) -> None:
    """Refuse a picture or frame that is empty or too large."""
    if not 0 < height * width <= MAX_PIXELS:
        raise InputError(f"{name} is {width} x {height} pixels. It needs at least 1, and at most {MAX_PIXELS:,}.")


def check_seconds(seconds: float, name: str) -> None:
    """Refuse video or sound that is too long."""
    if seconds > MAX_SECONDS:
        raise InputError(f"{name} lasts {seconds:,.0f} s or more, and the limit is {MAX_SECONDS:,} s.")
