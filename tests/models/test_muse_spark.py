import numpy as np
import omni
import pytest
import tiny
import torch
import transformers as tf
from PIL import Image

import oblivion
from oblivion import InputError, omni_windows
from oblivion.modeling_muse_spark import assign_to_ranks
from oblivion.processing_muse_spark import RELEASED_VIDEO


def stock_processor():
    videos = tf.MuseGlimmerVideoProcessor(**RELEASED_VIDEO)
    parts = tf.MuseGlimmerImageProcessor(), videos, omni.muse_processor().tokenizer, tf.MuseSparkFeatureExtractor()
    return tf.MuseSparkProcessor(*parts)


def test_an_adopted_checkpoint_equals_stock_in_logits_and_gradients_and_saves_back(tmp_path):
    stock = tiny.stock(tf.MuseSparkConfig(**omni.muse_fields()))
    stock.save_pretrained(tmp_path / "theirs")
    stock_processor().save_pretrained(tmp_path / "theirs")
    out = oblivion.adopt(tmp_path / "theirs", tmp_path / "ours")
    model = tf.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    processor = tf.AutoProcessor.from_pretrained(out, trust_remote_code=True)
    batch = processor.collate([{"messages": chat} for chat in omni.mixed_chats()], **omni.SMALL)
    real = batch["attention_mask"].bool()
    tiny.close(model(**batch).logits[real], stock(**batch).logits[real])
    tiny.close(tiny.gradients(model, **batch), tiny.gradients(stock, **batch))
    model.save_pretrained(tmp_path / "back", save_original_format=True)
    back = tf.AutoModelForImageTextToText.from_pretrained(tmp_path / "back", trust_remote_code=False)
    tiny.close(back(**batch).logits, stock(**batch).logits, 0)


def test_the_released_config_gives_the_released_towers():
    with torch.device("meta"):
        model = oblivion.MuseSparkForCausalLM(oblivion.MuseSparkOmniConfig(**tf.MuseSparkConfig().to_dict())).model
    assert round(model.vision_tower.num_parameters() / 1e9, 2) == 1.85
    assert round(model.audio_tower.num_parameters() / 1e9, 3) == 0.118


def test_tokens_equal_stocks_and_pixels_pillows():
    picture, frames, sound = omni.pixels(100, 170), omni.pixels(30, 56, 84), omni.tone(0.2, 24_000)
    given = {"text": "a<|patch|>b<|video|>c<|audio|>", "images": picture, "videos": frames, "audio": sound}
    given |= {"video_metadata": [{"fps": 7, "total_num_frames": 30}], "sampling_rate": 24_000, "return_tensors": "pt"}
    ours, theirs = omni.muse_processor()(**given), stock_processor()(**given, return_metadata=True)
    assert "video_metadata" not in ours
    for name in ours.keys() - {"pixel_values"}:
        tiny.close(ours[name], theirs[name], 1e-6)
    _, rows, columns = ours["image_grid_thw"][0].tolist()
    resized = np.asarray(Image.fromarray(picture).resize((14 * columns, 14 * rows), Image.LANCZOS))
    tiny.close(
        ours["pixel_values"][1, :588].view(3, 14, 14), torch.tensor(resized[:14, 14:28]).permute(2, 0, 1) / 127.5 - 1
    )


def test_the_released_settings_give_the_known_counts():
    processor = omni.muse_processor()
    sizes = [(10, 10), (224, 224), (480, 640), (512, 512), (1080, 1920), (3024, 4032), (20, 200_000)]
    counts = processor._get_num_multimodal_tokens(sizes, [(20, 720, 1280)], [120, 48_000, 720_000])
    assert counts.num_image_tokens == [1, 64, 391, 361, 2691, 4015, 4096]
    assert (counts.num_video_tokens, counts.num_audio_tokens) == ([2520], [1, 25, 375])
    (ids,) = processor(text="<|video|>", videos=omni.media_file(omni.pixels(300, 8, 8), fps=30))["input_ids"]
    times = processor.decode(ids, skip_special_tokens=True).split("Time: ")[1:]
    assert (len(times), times[1], times[-1]) == (10, "1.03s", "9.43s")


def test_a_tokenizer_without_the_audio_delimiters_is_refused():
    with pytest.raises(InputError, match="soft_audio_start"):
        omni.muse_processor(without=["<|soft_audio_start|>"])(text="<|audio|>", audio=omni.tone(1, 24_000))


def rows(**media):
    torch.manual_seed(0)
    (encoded,) = tiny.muse_spark().model.encode(**media).values()
    return list(encoded.pooler_output)


def test_every_form_of_input_gives_the_same_rows():
    pictures, videos, clips = torch.randn(2, 3, 28, 56), torch.randn(2, 3, 3, 56, 28), torch.randn(2, 4000)
    raw = {"do_resize": False, "do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
    want = rows(**tf.MuseGlimmerImageProcessor()(list(pictures), **raw))
    for form in (pictures, pictures[None], list(pictures), [pictures[:1], pictures[1]]):
        tiny.close(rows(pixel_values=form), want)
    tiny.close(rows(pixel_values=pictures.flatten(), image_sizes=[(28, 56)] * 2), want)
    want = rows(**tf.MuseGlimmerVideoProcessor()(list(videos), do_sample_frames=False, **raw))
    tiny.close([rows(pixel_values_videos=form) for form in (videos, list(videos))], [want, want])
    tiny.close(rows(pixel_values_videos=videos.flatten(), video_sizes=[(3, 56, 28)] * 2), want)
    want = rows(input_values=clips)
    tiny.close(rows(input_values=list(clips)), want)
    tiny.close(rows(input_values=clips.flatten(), audio_lengths=[4000, 4000]), want)


@pytest.mark.parametrize(
    ("media", "message"),
    [
        ({"pixel_values": torch.zeros(99), "image_sizes": [(28, 28)]}, "99 values, and image_sizes calls for 2,352"),
        ({"pixel_values": torch.zeros(2352)}, "needs image_sizes"),
        ({"pixel_values": torch.zeros(3, 28, 30)}, "multiples of 28"),
        ({"pixel_values": torch.zeros(1, 3, 28, 56), "image_sizes": [(56, 28)]}, "image_sizes calls for"),
        ({"pixel_values": torch.zeros(5, 1176), "image_grid_thw": torch.tensor([[1, 2, 2]])}, r"calls for \[4, 1176"),
        ({"pixel_values_videos": torch.zeros(2352), "video_sizes": [(28, 28)]}, "video_sizes needs a row of 3"),
        ({"input_values": torch.zeros(10), "audio_lengths": [4, 4]}, "audio_lengths calls for 8"),
        ({"input_values": torch.zeros(1, 9, dtype=torch.int16)}, "floats"),
    ],
)
def test_sizes_that_disagree_are_named(media, message):
    with pytest.raises(ValueError, match=message):
        rows(**media)


def test_short_clips_do_not_run_at_the_longest_length():
    model, steps = tiny.muse_spark().model, []
    model.audio_tower.proj.register_forward_hook(lambda _, args, out: steps.append(out.shape[:2].numel()))
    model.encode(input_values=[torch.randn(1920 * n) for n in (20, 1, 2)])
    assert steps == [23]


def test_the_layers_attend_once_each_and_read_nothing_back(monkeypatch):
    model, calls = tiny.muse_spark().model, []
    attend = omni_windows.F.scaled_dot_product_attention
    monkeypatch.setattr(omni_windows.F, "scaled_dot_product_attention", lambda *x: calls.append(1) or attend(*x))
    with monkeypatch.context() as inside:

        def forbid(*_):
            inside.setattr(torch.Tensor, "tolist", None)
            inside.setattr(torch.Tensor, "item", None)

        model.vision_tower.layers[0].register_forward_pre_hook(forbid)
        model.vision_tower.layers[-1].register_forward_hook(lambda *_: inside.undo())
        model.encode(torch.randn(5, 3, 112, 112))
    assert len(calls) == len(model.vision_tower.layers)


def test_items_are_shared_out_by_falling_size():
    assert assign_to_ranks([391, 64, 2520, 64, 1369, 1000], 2) == [[2, 1, 3], [4, 5, 0]]


@pytest.mark.parametrize(
    ("absent", "media"),
    [("vision", {"pixel_values": torch.zeros(3, 28, 28)}), ("audio", {"input_values": torch.zeros(1, 9)})],
)
def test_either_tower_may_be_absent(absent, media, tmp_path):
    tiny.muse_spark(**{f"{absent}_config": None}).save_pretrained(tmp_path)
    model = oblivion.MuseSparkForCausalLM.from_pretrained(tmp_path)
    assert not [name for name in model.state_dict() if absent in name]
    with pytest.raises(ValueError, match=f"no {absent} tower"):
        model(tiny.ids(1, 3), **media)
