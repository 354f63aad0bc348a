"""Loads pictures, video and sound for the processors, from files, bytes, data: URIs, arrays or PIL images.

Whatever the form, the same media gives the same result. Media that is damaged or over the limits below raises an
`InputError` that names it. No URL is ever fetched.
"""

import base64
import io
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from .base_errors import InputError, summarize_error

try:
    import av
    from av.container import InputContainer
    from PIL import Image, ImageOps
except ImportError:
    raise ImportError("Reading media needs Pillow and PyAV: pip install pillow av torchvision") from None

MAX_PIXELS = 80_000_000  # in a picture, or in one frame
MAX_SECONDS = 3600
MAX_CHANNELS = 8
MIN_SAMPLING_RATE = 1000
MAX_SAMPLING_RATE = 768_000
MAX_MESSAGE_LENGTH = 200  # of a path, or of another library's error, within one of our messages

PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")
PICTURE_CHANNELS = (1, 3, 4)
# Playlists and the like are left out, since they name other files to open.
CONTAINER_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,apng,wav,w64,mp3,flac,ogg,aac,aiff,caf,amr"

Picture = Image.Image
MediaSource = Any  # whatever a user passes as one picture, video or sound. The loaders here find out what it is


# Files and arrays


def is_file(source: MediaSource) -> bool:
    """Whether `source` is encoded media: a path, a URI, bytes or an open file."""
    if isinstance(source, dict):  # as the `datasets` library holds it
        return "array" not in source and ("bytes" in source or "path" in source)
    return isinstance(source, str | bytes | bytearray | os.PathLike) or hasattr(source, "read")


@contextmanager
def _naming_errors(name: str, noun: str) -> Iterator[None]:
    """Turn a failure to open or decode a file into an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{name} does not exist.") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is damaged, or is not a picture in a format that Pillow reads.") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels.") from None
    except (OSError, EOFError, SyntaxError, ValueError, av.FFmpegError) as error:
        raise InputError(f"{name} cannot be read as {noun}: {summarize_error(error, MAX_MESSAGE_LENGTH)}") from None


@contextmanager
def _open_file(source: MediaSource, noun: str) -> Iterator[tuple[IO[bytes], str]]:
    """The file, and its name for messages. A failure to decode it within the block is reported under that name.

    `noun` is "picture", "video" or "sound".
    """
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path")
    is_data_uri = isinstance(source, str) and source.startswith("data:")

    if isinstance(source, str | os.PathLike) and not is_data_uri:
        name = summarize_error(Exception(os.fspath(source)), MAX_MESSAGE_LENGTH)  # on one line, and shortened
        if "://" in name:
            raise InputError(
                f"{name} is a URL, and media is never fetched. Download it, and pass the file or its bytes."
            )
        with _naming_errors(name, noun), Path(source).expanduser().open("rb") as file:
            yield file, name
        return

    name = f"The {noun}"
    with _naming_errors(name, noun):
        if is_data_uri:
            yield io.BytesIO(base64.b64decode(source.partition(",")[2])), name
        elif hasattr(source, "read"):
            source.seek(0)
            yield source, name
        else:
            yield io.BytesIO(source), name


@contextmanager
def _open_container(source: MediaSource, noun: str) -> Iterator[tuple[InputContainer, str]]:
    """As `_open_file`, for video and sound. A file whose header says that it is too long is refused at once."""
    options = {"format_whitelist": CONTAINER_FORMATS, "max_pixels": str(MAX_PIXELS)}
    with (
        _open_file(source, noun) as (file, name),
        av.open(file, "r", options=options, metadata_errors="ignore") as container,
    ):
        _check_seconds((container.duration or 0) / av.time_base, name)
        yield container, name


def _check_pixels(height: int, width: int, name: str) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise InputError(f"{name} is {width} x {height} pixels. It needs at least 1, and at most {MAX_PIXELS:,}.")


def _check_seconds(seconds: float, name: str) -> None:
    if seconds > MAX_SECONDS:
        raise InputError(f"{name} lasts {seconds:,.0f} s or more, and the limit is {MAX_SECONDS:,} s.")


def _to_array(source: MediaSource, noun: str) -> np.ndarray:
    """An array of finite numbers that is not empty."""
    if isinstance(source, torch.Tensor):
        if source.is_floating_point():
            source = source.float()  # NumPy has no bf16
        source = source.numpy(force=True)
    array = np.asarray(source)
    if array.dtype.kind not in "buif":  # booleans, unsigned and signed integers, floats
        raise InputError(f"A {type(source).__name__} cannot be read as {noun}. Pass a path, bytes or an array.")
    if array.size == 0 or (array.dtype.kind == "f" and not np.isfinite(array).all()):
        raise InputError(f"The {noun} is empty, or holds values that are not finite.")
    return array


# Pictures


def _to_uint8(levels: np.ndarray) -> np.ndarray:
    """Scale to 0 to 255. Floats and booleans run from 0 to 1, and unsigned 16-bit integers to 65,535."""
    if levels.dtype.kind in "bf":
        white = 1
    elif levels.dtype.kind == "u" and levels.dtype.itemsize == 2:
        white = 65_535
    else:
        white = 255
    if levels.min() < 0 or levels.max() > white:
        raise InputError(
            f"A picture of {levels.dtype} must lie within 0 to {white}, not {levels.min()} to {levels.max()}."
        )
    if white != 255:
        levels = np.rint(levels * np.float32(255 / white))
    return levels.astype(np.uint8)


def _to_upright_rgb(picture: Picture, name: str) -> Picture:
    _check_pixels(picture.height, picture.width, name)
    picture = ImageOps.exif_transpose(picture)
    # Pillow's own conversion would clip floats and 16-bit grey, where they should be scaled.
    if picture.mode == "F":
        picture = Image.fromarray(_to_uint8(np.asarray(picture)))
    elif picture.mode.startswith("I"):
        picture = Image.fromarray(_to_uint8(np.asarray(picture).clip(0, 65_535).astype(np.uint16)))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _picture_from_array(source: MediaSource) -> Picture:
    array = _to_array(source, "picture")
    if array.ndim == 2:
        return Image.fromarray(_to_uint8(array))

    fits_channels_first = array.ndim == 3 and array.shape[0] in PICTURE_CHANNELS
    fits_channels_last = array.ndim == 3 and array.shape[-1] in PICTURE_CHANNELS
    if not (fits_channels_first or fits_channels_last):
        raise InputError(f"A picture is [H, W], or has 1, 3 or 4 channels first or last. This is {list(array.shape)}.")
    # If both fit, follow each library's custom: channels come first in PyTorch, and last in NumPy.
    if fits_channels_first and (isinstance(source, torch.Tensor) or not fits_channels_last):
        array = np.moveaxis(array, 0, -1)
    if array.shape[-1] == 1:
        array = array[..., 0]
    return Image.fromarray(_to_uint8(array))


def load_image(source: MediaSource) -> Picture:
    """An upright 8-bit RGB picture, on white where it was transparent."""
    if is_file(source):
        with _open_file(source, "picture") as (file, name), warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
            return _to_upright_rgb(Image.open(file, formats=PICTURE_FORMATS), name)

    picture = source if isinstance(source, Image.Image) else _picture_from_array(source)
    name = getattr(picture, "filename", None) or "The picture"
    try:
        return _to_upright_rgb(picture, name)
    except OSError as error:  # if the caller opened a file, Pillow reads its pixels only now
        raise InputError(f"{name} cannot be read: {error}") from None


# Video


@dataclass
class Video:
    """The frames that were kept of a video."""

    frames: list[Picture]
    indices: list[int]  # of those frames, among all the video's
    count: int  # of all the video's frames
    fps: float | None  # of the whole video, if that is known


FrameChooser = Callable[[int, float | None], list[int]]  # from a video's `count` and `fps` to the indices to keep
FrameResizer = Callable[[Picture], Picture]


def load_video(source: MediaSource, choose: FrameChooser, resize: FrameResizer, fps: float | None = None) -> Video:
    """The frames that `choose` names, upright. Each is resized as soon as it is decoded, and no other is kept.

    `source` is a file, frames in a list or an array, or {"frames": ..., "fps": ...}. The argument `fps` is for frames
    that state no rate of their own.
    """
    if is_file(source):
        return _video_from_file(source, choose, resize)

    frames = source
    if isinstance(source, dict):
        frames = source.get("frames", ())
        fps = source.get("fps", fps)
    has_frames = hasattr(frames, "__len__") and len(frames) > 0
    if not has_frames or not (fps is None or fps > 0):
        raise InputError("A video needs at least one frame, and its fps, if given, must be above 0.")
    indices = choose(len(frames), fps)
    kept = _resize_frames((load_image(frames[index]) for index in indices), resize, "The video")
    return Video(kept, indices, len(frames), fps)


def _video_from_file(source: MediaSource, choose: FrameChooser, resize: FrameResizer) -> Video:
    """The file is read twice: to count its frames, and then to decode the chosen ones."""
    with _open_container(source, "video") as (container, name):
        if not container.streams.video:
            raise InputError(f"{name} has no video stream.")
        stream = container.streams.video[0]
        _check_pixels(stream.height, stream.width, name)
        fps = float(stream.average_rate or stream.guessed_rate or 1)
        count = _count_frames(container, fps, name)
    indices = choose(count, fps)
    with _open_container(source, "video") as (container, name):
        kept = _resize_frames(_decode_frames(container, indices, name), resize, name)
    return Video(kept, indices, count, fps)


def _count_frames(container: InputContainer, fps: float, name: str) -> int:
    """Many headers leave the number out, so the packets are counted, without decoding them."""
    stream = container.streams.video[0]
    stored = 0
    shown = 0  # a trimmed file stores frames that it does not show
    for packet in container.demux(stream):
        if packet.size == 0:
            continue
        stored += 1
        if not packet.is_discard:
            shown += 1
        _check_seconds(shown / fps, name)
    if shown == 0 or ("mp4" in container.format.name and stored < stream.frames):
        raise InputError(f"{name} is cut off: it holds {stored:,} of its {stream.frames:,} frames.")
    return shown


def _decode_frames(container: InputContainer, indices: list[int], name: str) -> Iterator[Picture]:
    """The frames at `indices`, which are in order and may repeat."""
    container.streams.video[0].thread_type = "AUTO"
    done = 0
    for index, frame in enumerate(container.decode(video=0)):
        while indices[done] == index:
            yield frame.to_image().rotate(frame.rotation, expand=True)
            done += 1
            if done == len(indices):
                return
    raise InputError(f"{name} is damaged: frame {indices[done]:,} cannot be decoded.")


def _resize_frames(frames: Iterable[Picture], resize: FrameResizer, name: str) -> list[Picture]:
    resized = [resize(frame) for frame in frames]
    if len({frame.size for frame in resized}) > 1:
        raise InputError(f"{name} has frames of different sizes.")
    return resized


# Sound


class SoundPiece(NamedTuple):
    """A stretch of sound as it was stored."""

    samples: np.ndarray  # [channels, samples], as floats from -1 to 1
    rate: int


def load_audio(source: MediaSource, rate: int, array_rate: int | None = None) -> np.ndarray:
    """Mono samples at `rate`.

    `source` is a file, {"array": ..., "sampling_rate": ...}, or an array. An array that states no rate of its own is at
    `array_rate`, and by default at `rate`.
    """
    if is_file(source):
        with _open_container(source, "sound") as (container, name):
            if not container.streams.audio:
                raise InputError(f"{name} has no sound stream.")
            return _to_mono(_decode_sound(container), rate, name)

    if isinstance(source, dict):
        array_rate = source.get("sampling_rate", array_rate)
        source = source.get("array")
    piece = _sound_from_array(source, rate if array_rate is None else array_rate)
    return _to_mono([piece], rate, "The sound")


def load_soundtrack(source: MediaSource, rate: int) -> np.ndarray | None:
    """The sound of a video as mono samples at `rate`, or None if it has none. Bare frames may come with "audio"."""
    if isinstance(source, dict) and "frames" in source:
        source = source.get("audio")
        if source is not None and not is_file(source):
            return load_audio(source, rate)
    if not is_file(source):
        return None
    with _open_container(source, "sound") as (container, name):
        return _to_mono(_decode_sound(container), rate, name) if container.streams.audio else None


def encode_sound(samples: MediaSource, rate: int) -> bytes:
    """An array of samples as a mono WAV file of floats, from which `load_audio` gives what it gives for the array."""
    piece = _sound_from_array(samples, rate)
    frame = av.AudioFrame.from_ndarray(piece.samples.mean(0, dtype=np.float32, keepdims=True), "flt", "mono")
    frame.sample_rate = rate
    file = io.BytesIO()
    # Without "bitexact" the file would name FFmpeg's version, and an upgrade would change the digest of the data.
    with av.open(file, "w", format="wav", options={"fflags": "bitexact"}) as container:
        stream = container.add_stream("pcm_f32le", rate=rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))  # None flushes the encoder
    return file.getvalue()


def _decode_sound(container: InputContainer) -> Iterator[SoundPiece]:
    to_planar_floats = av.AudioResampler("fltp")
    for stored_frame in container.decode(audio=0):
        for frame in to_planar_floats.resample(stored_frame):
            yield SoundPiece(frame.to_ndarray(), frame.sample_rate)


def _sound_from_array(source: MediaSource, rate: int) -> SoundPiece:
    array = np.atleast_2d(_to_array(source, "sound"))
    if len(array) > max(MAX_CHANNELS, array.shape[-1]):  # it is [samples, channels]
        array = array.T
    if array.ndim > 2 or len(array) > MAX_CHANNELS or not MIN_SAMPLING_RATE <= rate <= MAX_SAMPLING_RATE:
        raise InputError(
            f"Sound has at most {MAX_CHANNELS} channels, at 1 to 768 kHz. This is {list(array.shape)} at {rate} Hz."
        )
    _check_seconds(array.shape[1] / rate, "The sound")
    if array.dtype.kind == "f":
        return SoundPiece(array, int(rate))

    if array.dtype.name not in ("uint8", "int16", "int32"):
        raise InputError(f"Sound of {array.dtype} has no known scale. Pass floats, uint8, int16 or int32.")
    samples = array / np.float32(2 ** (8 * array.itemsize - 1))
    if array.dtype == np.uint8:  # its silence is 128
        samples -= 1
    return SoundPiece(samples, int(rate))


def _to_mono(pieces: Iterable[SoundPiece], rate: int, name: str) -> np.ndarray:
    """The mean of the channels, resampled to `rate`."""
    resampler = av.AudioResampler("flt", "mono", rate)
    resampled = []
    seconds = 0.0
    for piece in pieces:
        seconds += piece.samples.shape[1] / piece.rate
        _check_seconds(seconds, name)  # the header may have understated the length
        frame = av.AudioFrame.from_ndarray(piece.samples.mean(0, dtype=np.float32, keepdims=True), "flt", "mono")
        frame.sample_rate = piece.rate
        resampled += [output.to_ndarray()[0] for output in resampler.resample(frame)]
    if seconds == 0:
        raise InputError(f"{name} holds no sound.")
    resampled += [output.to_ndarray()[0] for output in resampler.resample(None)]  # None flushes the resampler
    if not resampled:  # the sound is shorter than one sample at the new rate
        return np.zeros(1, np.float32)
    return np.concatenate(resampled)
