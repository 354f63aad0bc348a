import base64
import io
import struct
import tracemalloc
import wave
import zlib

import numpy as np
import omni
import pytest
import torch
from PIL import Image

from oblivion import InputError, omni_media
from oblivion.omni_media import load_audio, load_image, load_video

PIXELS = omni.pixels(12, 20)


def routes(data, folder):
    (path := folder / "media").write_bytes(data)
    uri = "data:application/octet-stream;base64," + base64.b64encode(data).decode()
    return [data, path, str(path), io.BytesIO(data), uri, {"bytes": data, "path": None}]


def pictures():
    exif = Image.Exif()
    exif[0x0112] = 6
    yield omni.picture_file(np.rot90(PIXELS), exif=exif), PIXELS
    alpha = np.where(np.arange(20) < 10, 255, 0).astype(np.uint8)[None, :, None].repeat(12, 0)
    yield omni.picture_file(np.dstack([PIXELS, alpha])), np.where(alpha, PIXELS, 255)
    yield omni.picture_file(PIXELS[..., 0].astype(np.uint16) * 257), PIXELS[..., [0, 0, 0]]
    yield omni.picture_file(Image.fromarray(PIXELS).convert("CMYK"), "TIFF"), PIXELS
    yield omni.picture_file(PIXELS, "BMP"), PIXELS
    yield omni.picture_file(Image.new("P", (20, 12)), "GIF", transparency=0), np.full_like(PIXELS, 255)


@pytest.mark.parametrize(("data", "want"), list(pictures()), ids=["exif", "alpha", "16 bits", "cmyk", "bmp", "palette"])
def test_a_picture_is_the_same_by_every_route(data, want, tmp_path):
    for source in (*routes(data, tmp_path), Image.open(io.BytesIO(data))):
        assert np.array_equal(load_image(source), want)


def test_arrays_of_any_layout_are_the_same_picture():
    tensor = torch.from_numpy(PIXELS).permute(2, 0, 1)
    for source in (PIXELS, tensor, tensor.numpy(), tensor / 255, PIXELS.astype(np.uint16) * 257, PIXELS.astype(int)):
        assert np.array_equal(load_image(source), PIXELS)


def huge_png(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n" + struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    )


def whole(source, **options):
    return load_video(source, lambda count, fps: list(range(count)), lambda frame: frame, **options)


def sound(source):
    return load_audio(source, 16_000)


@pytest.mark.parametrize(
    ("load", "data", "message"),
    [
        (load_image, b"no picture", "damaged"),
        (load_image, omni.picture_file(PIXELS)[:300], "cannot be read"),
        (load_image, huge_png(10_000), "at most 80,000,000"),
        (load_image, huge_png(50_000), "limit of 80,000,000"),
        (whole, b"no video" * 99, "cannot be read"),
        (whole, omni.media_file(omni.pixels(9, 16, 16))[:2000], "cannot be read"),
        (whole, omni.media_file(sound=omni.tone(1, 16_000)[None]), "no video stream"),
        (whole, b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n", "cannot be read"),
        (sound, b"", "cannot be read"),
        (sound, omni.media_file(omni.pixels(2, 16, 16)), "no sound stream"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_is_refused_by_name(load, data, message, tmp_path):
    (tmp_path / "mine.bin").write_bytes(data)
    with pytest.raises(InputError, match=rf"mine\.bin.*{message}"):
        load(tmp_path / "mine.bin")


@pytest.mark.parametrize(
    ("load", "source", "message"),
    [
        (load_image, "nowhere.png", "does not exist"),
        (load_image, "https://example.invalid/a.png", "never fetched"),
        (load_image, PIXELS.astype(float), "0 to 1"),
        (load_image, np.zeros((5, 6, 7)), "channels"),
        (whole, [], "at least one frame"),
        (whole, [PIXELS, PIXELS[1:]], "different sizes"),
        (sound, np.zeros(0), "empty"),
        (sound, np.full(9, np.nan), "not finite"),
        (sound, np.zeros((20, 30)), "channels"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_other_bad_input_says_why(load, source, message):
    with pytest.raises(InputError, match=message):
        load(source)


def test_the_limits_on_duration_and_frames_hold(monkeypatch):
    data = omni.media_file(omni.pixels(12, 16, 16), sound=omni.tone(3, 16_000)[None])
    monkeypatch.setattr(omni_media, "MAX_SECONDS", 2)
    for load in (whole, sound):
        with pytest.raises(InputError, match="limit is 2 s"):
            load(data)
    monkeypatch.undo()
    monkeypatch.setattr(omni_media, "MAX_PIXELS", 200)
    with pytest.raises(InputError, match="at most 200"):
        whole(data)


@pytest.mark.parametrize("count", [1, 7])
def test_a_video_is_the_same_by_every_route(count, tmp_path):
    frames = omni.pixels(count, 12, 20)
    bare = [frames, torch.from_numpy(frames).permute(0, 3, 1, 2), list(map(Image.fromarray, frames))]
    for source in (*routes(omni.media_file(frames), tmp_path), *({"frames": x, "fps": 4} for x in bare)):
        video = whole(source)
        assert np.array_equal(video.frames, frames)
        assert (video.count, video.fps) == (count, 4)


@pytest.mark.parametrize("rotation", [90, -90, 180])
def test_a_phones_rotation_is_applied(rotation):
    frames = omni.pixels(2, 12, 20)
    assert np.array_equal(
        whole(omni.media_file(frames, rotation=rotation)).frames, np.rot90(frames, rotation // 90, (1, 2))
    )


def test_a_long_video_keeps_only_the_chosen_frames():
    levels = np.arange(500) // 2
    data = omni.media_file([np.full((96, 96, 3), x, np.uint8) for x in levels], 25, format="mp4", codecs=("h264", None))
    seen = []
    tracemalloc.start()
    video = load_video(data, lambda count, fps: [0, 250, count - 1], lambda frame: seen.append(1) or frame)
    assert tracemalloc.get_traced_memory()[1] < 50 * 96 * 96 * 3
    tracemalloc.stop()
    assert len(seen) == 3
    assert np.allclose(np.mean(video.frames, axis=(1, 2, 3)), levels[video.indices], atol=3)


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
def test_stereo_sound_is_the_same_by_every_route(rate, tmp_path):
    stereo = np.rint(np.stack([omni.tone(0.5, rate), np.zeros(rate // 2)], axis=1) * 2**15).astype(np.int16)
    with wave.open(file := io.BytesIO(), "w") as out:
        out.setparams((2, 2, rate, 0, "NONE", ""))
        out.writeframes(stereo.tobytes())
    arrays = [stereo, stereo.T, stereo / 2**15, torch.from_numpy(stereo.T / 2**15), stereo.mean(1) / 2**15]
    first, *rest = map(
        sound, [*routes(file.getvalue(), tmp_path), *({"array": x, "sampling_rate": rate} for x in arrays)]
    )
    assert np.abs(first - omni.tone(0.5, 16_000) / 2)[50:-50].max() < 2e-3
    assert all(np.allclose(other, first, atol=1e-6) for other in rest)


@pytest.mark.parametrize(("format", "codec"), [("mp3", "mp3"), ("ipod", "aac"), ("flac", "flac")])
def test_compressed_sound_keeps_its_pitch_and_level(format, codec):
    samples = (0.5 * np.sin(2 * np.pi * 440 * np.arange(48_000) / 48_000)).astype(np.float32)
    got = sound(omni.media_file(sound=np.stack([samples, samples]), rate=48_000, format=format, codecs=(None, codec)))
    assert np.abs(np.fft.rfft(got[:16_000])).argmax() == 440
    assert got[1000:15_000].std() == pytest.approx(samples.std(), rel=0.06)
