"""Pictures, video and sound in the forms that people have, each brought to one form. No URL is ever fetched."""

import base64
import io
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from .base_errors import InputError, brief

try:
    import av
    from PIL import Image, ImageOps
except ImportError:
    raise ImportError("Reading media needs Pillow and PyAV: pip install pillow av torchvision") from None

PICTURES = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")
MAX_CHANNELS = 8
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


def _array(source: Any, kind: str) -> np.ndarray:
    if isinstance(source, torch.Tensor):
        source = (source.float() if source.is_floating_point() else source).numpy(force=True)
    array = np.asarray(source)
    if array.dtype.kind not in "buif":
        raise InputError(f"A {type(source).__name__} cannot be read as {kind}. Pass a path, bytes or an array.")
    if not array.size or (array.dtype.kind == "f" and not np.isfinite(array).all()):
        raise InputError(f"The {kind} is empty, or holds values that are not finite.")
    return array


def _bytes(values: np.ndarray) -> np.ndarray:
    """Levels from 0 to 255. Floats run from 0 to 1, and 16-bit integers to 65,535."""
    top = 1 if values.dtype.kind in "bf" else 65_535 if values.dtype.itemsize == 2 and values.dtype.kind == "u" else 255
    if values.min() < 0 or values.max() > top:
        raise InputError(
            f"A picture of {values.dtype} must lie within 0 to {top}, not {values.min()} to {values.max()}."
        )
    return values.astype(np.uint8) if top == 255 else np.rint(values * np.float32(255 / top)).astype(np.uint8)


def _upright_rgb(picture: Image.Image, name: str) -> Image.Image:
    check_pixels(picture.height, picture.width, name)
    picture = ImageOps.exif_transpose(picture)
    if picture.mode[0] in "IF":
        values = np.asarray(picture)
        picture = Image.fromarray(_bytes(values if picture.mode == "F" else values.clip(0, 65_535).astype(np.uint16)))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def load_image(source: Any) -> Image.Image:
    """An upright 8-bit RGB picture, on white where it was transparent."""
    if is_file(source):
        with opened(source, "picture") as (file, name), warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
            return _upright_rgb(Image.open(file, formats=PICTURES), name)
    if not isinstance(source, Image.Image):
        array = _array(source, "picture")
        first, last = (array.ndim == 3 and array.shape[axis] in (1, 3, 4) for axis in (0, -1))
        if not (array.ndim == 2 or first or last):
            raise InputError(
                f"A picture is [H, W], or has 1, 3 or 4 channels first or last. This is {list(array.shape)}."
            )
        array = np.moveaxis(array, 0, -1) if first and (isinstance(source, torch.Tensor) or not last) else array
        source = Image.fromarray(_bytes(array[..., 0] if array.shape[2:] == (1,) else array))
    try:
        return _upright_rgb(source, getattr(source, "filename", None) or "The picture")
    except OSError as error:  # Pillow reads the pixels of an opened file only now
        raise InputError(f"{getattr(source, 'filename', None) or 'The picture'} cannot be read: {error}") from None


@dataclass
class Video:
    """The frames that were kept, their numbers among all `count` frames, and the rate of those, if known."""

    frames: list[Image.Image]
    indices: list[int]
    count: int
    fps: float | None


Chooser = Callable[[int, float | None], list[int]]


def _kept(frames: Iterable[Image.Image], resize: Callable, name: str) -> list[Image.Image]:
    kept = [resize(frame) for frame in frames]
    if len({frame.size for frame in kept}) > 1:
        raise InputError(f"{name} has frames of different sizes.")
    return kept


def _decoded(streams: Any, indices: list[int], name: str) -> Iterator[Image.Image]:
    streams.streams.video[0].thread_type, waiting = "AUTO", indices[::-1]
    for index, frame in enumerate(streams.decode(video=0)):
        while waiting[-1] == index:
            yield frame.to_image().rotate(frame.rotation, expand=True)
            waiting.pop()
            if not waiting:
                return
    raise InputError(f"{name} is damaged: frame {waiting[-1]:,} cannot be decoded.")


def load_video(source: Any, choose: Chooser, resize: Callable, fps: float | None = None) -> Video:
    """The frames that `choose(count, fps)` names, upright. Each is resized as it is decoded, and no other is kept.

    `source` is a file, frames in a list or array, or {"frames": ..., "fps": ...}.
    """
    if not is_file(source):
        frames, fps = (source.get("frames", ()), source.get("fps", fps)) if isinstance(source, dict) else (source, fps)
        if not hasattr(frames, "__len__") or not len(frames) or (fps is not None and not fps > 0):
            raise InputError("A video needs at least one frame, and its fps, if given, must be above 0.")
        indices = choose(len(frames), fps)
        return Video(_kept((load_image(frames[n]) for n in indices), resize, "The video"), indices, len(frames), fps)

    with container(source, "video") as (streams, name):
        if not streams.streams.video:
            raise InputError(f"{name} has no video stream.")
        stream, count, stored = streams.streams.video[0], 0, 0
        check_pixels(stream.height, stream.width, name)
        fps = float(stream.average_rate or stream.guessed_rate or 1)
        for packet in streams.demux(stream):  # counted without decoding, since many headers leave the number out
            stored, count = stored + (packet.size > 0), count + (packet.size > 0 and not packet.is_discard)
            check_seconds(count / fps, name)
        if not count or ("mp4" in streams.format.name and stored < stream.frames):
            raise InputError(f"{name} is cut off: it holds {stored:,} of its {stream.frames:,} frames.")
    indices = choose(count, fps)
    with container(source, "video") as (streams, name):
        return Video(_kept(_decoded(streams, indices, name), resize, name), indices, count, fps)


def _mono(pieces: Iterable[tuple[np.ndarray, int]], rate: int, name: str) -> np.ndarray:
    """The mean of the channels at `rate`, from pieces [channels, samples] with their own rate."""
    resampler, done, seconds = av.AudioResampler("flt", "mono", rate), [], 0.0
    for piece, own_rate in pieces:
        check_seconds(seconds := seconds + piece.shape[1] / own_rate, name)
        frame = av.AudioFrame.from_ndarray(piece.mean(0, dtype=np.float32, keepdims=True), "flt", "mono")
        frame.sample_rate = own_rate
        done += [x.to_ndarray()[0] for x in resampler.resample(frame)]
    if not seconds:
        raise InputError(f"{name} holds no sound.")
    done += [x.to_ndarray()[0] for x in resampler.resample(None)]
    return np.concatenate(done) if done else np.zeros(1, np.float32)


def load_audio(source: Any, rate: int, own_rate: int | None = None, *, optional: bool = False) -> np.ndarray | None:
    """Mono samples at `rate`. With `optional`, a file without sound gives None.

    `source` is a file, an array at `own_rate` (by default `rate`), or {"array": ..., "sampling_rate": ...}.
    """
    if is_file(source):
        with container(source, "sound") as (streams, name):
            if not streams.streams.audio:
                if optional:
                    return None
                raise InputError(f"{name} has no sound stream.")
            planar = av.AudioResampler("fltp")
            frames = itertools.chain.from_iterable(map(planar.resample, streams.decode(audio=0)))
            return _mono(((frame.to_ndarray(), frame.sample_rate) for frame in frames), rate, name)

    if isinstance(source, dict):
        source, own_rate = source.get("array"), source.get("sampling_rate", own_rate)
    array, own_rate = np.atleast_2d(_array(source, "sound")), rate if own_rate is None else own_rate
    array = array.T if len(array) > max(MAX_CHANNELS, array.shape[-1]) else array
    if array.ndim > 2 or len(array) > MAX_CHANNELS or not 1000 <= own_rate <= 768_000:
        raise InputError(
            f"Sound has at most {MAX_CHANNELS} channels, at 1 to 768 kHz. This is {list(array.shape)} at {own_rate} Hz."
        )
    check_seconds(array.shape[1] / own_rate, "The sound")
    if array.dtype.kind != "f":
        if array.dtype.name not in ("uint8", "int16", "int32"):
            raise InputError(f"Sound of {array.dtype} has no known scale. Pass floats, uint8, int16 or int32.")
        array = array / np.float32(2 ** (8 * array.itemsize - 1)) - (array.dtype == np.uint8)
    return _mono([(array, int(own_rate))], rate, "The sound")
