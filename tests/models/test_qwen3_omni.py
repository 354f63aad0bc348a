import copy
import json

import omni
import pytest
import tiny
import torch
import transformers as tf
from safetensors.torch import save_file

import oblivion


def oracle():
    return tiny.scramble(
        tf.Qwen3OmniMoeThinkerForConditionalGeneration(tf.Qwen3OmniMoeThinkerConfig(**omni.qwen_fields()))
    )


def stock_processor():
    ours = omni.qwen_processor()
    return tf.Qwen3OmniMoeProcessor(
        ours.image_processor, ours.video_processor, ours.feature_extractor, ours.tokenizer, ours.chat_template
    )


def publish(stock, folder, layout):
    """The whole model's checkpoint, with a talker, and with experts in one of their three layouts."""
    weights = {"talker.model.norm.weight": torch.ones(3), "code2wav.code_embedding.weight": torch.ones(3)}
    for name, tensor in stock.state_dict().items():
        name = "thinker." + name.removeprefix("model.").replace("language_model", "model")
        if ".experts." in name and layout == "per expert":
            parts = ["down_proj"] if name.endswith("down_proj") else ["gate_proj", "up_proj"]
            for expert, matrix in enumerate(tensor):
                for part, piece in zip(parts, matrix.chunk(len(parts)), strict=True):
                    weights[f"{name.rpartition('.')[0]}.{expert}.{part}.weight"] = piece.clone()
        else:
            weights[name] = tensor.mT.contiguous() if ".experts." in name and layout == "transposed" else tensor
    stock_processor().save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    fields = {"model_type": "qwen3_omni_moe", "thinker_config": stock.config.to_dict(), "talker_config": {"size": 1}}
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


@pytest.mark.parametrize("layout", ["per expert", "fused", "transposed"])
def test_the_full_checkpoint_is_adopted_fused_and_saved_back(layout, tmp_path, parents):
    stock = oracle()
    out = oblivion.adopt(publish(stock, tmp_path / "theirs", layout), tmp_path / "ours")
    model = tf.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    tiny.close(model.state_dict(), stock.state_dict(), 0)
    model.save_pretrained(tmp_path / "back", save_original_format=True)
    tiny.close(type(stock).from_pretrained(tmp_path / "back").state_dict(), stock.state_dict(), 0)

    seams = [tiny.seam("llama", str(parents / "llama"), 0, 1, 1), tiny.seam("own", str(out), 1, 2, 1)]
    fused = oblivion.fuse({"host": str(tmp_path / "theirs"), "seams": seams}, tmp_path / "fused")
    inputs = tf.AutoProcessor.from_pretrained(fused, trust_remote_code=True).apply_chat_template(
        omni.mixed_chats()[3], **omni.PROMPT
    )
    tiny.close(
        tf.AutoModelForCausalLM.from_pretrained(fused, trust_remote_code=True)(**inputs).logits, model(**inputs).logits
    )


LOUD = omni.media_file(omni.pixels(4, 40, 60), sound=omni.tone(3, 16_000)[None])
QUIET = omni.media_file(omni.pixels(16, 40, 60), sound=omni.tone(0.4, 16_000)[None])
SAMPLES = {
    "picture and silent video": omni.mixed_chats()[0],
    "short clip": omni.chat(("audio", omni.tone(0.5, 16_000))),
    "long clips": omni.chat(("audio", omni.tone(5.17, 16_000)), ("audio", omni.tone(1, 16_000))),
    "sound outlasts video": omni.chat(("video", LOUD), "?", ("image", omni.pixels(70, 70))),
    "video outlasts sound": omni.chat(("video", QUIET), "!"),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_in_a_mixed_batch_equals_stock_on_that_sample_alone(name):
    stock, model, processor = oracle(), tiny.qwen3_omni(), omni.qwen_processor()
    model.load_state_dict(stock.state_dict())
    batch = processor.collate([{"messages": chat} for chat in SAMPLES.values()], **omni.SMALL)
    alone = processor.collate([{"messages": SAMPLES[name]}], **omni.SMALL)
    flag, row = {"use_audio_in_video": "outlasts" in name}, list(SAMPLES).index(name)
    want = stock(**alone, **flag).logits[0]
    tiny.close(model(**batch).logits[row, : len(want)], want)
    tiny.close(tiny.gradients(model, **alone), tiny.gradients(stock, **alone, **flag))


def test_tokens_and_features_equal_stocks():
    given = {"text": "".join(omni.QWEN_PARTS.values()), "images": omni.pixels(64, 96), "audio": omni.tone(2.5, 16_000)}
    given |= {"videos": omni.pixels(7, 352, 384), "return_tensors": "pt"}
    ours, theirs = omni.qwen_processor()(**given), stock_processor()(**given)
    tiny.close(dict(ours), {name: theirs[name].to(ours[name].dtype) for name in ours}, 1e-5)


def test_sound_is_interleaved_by_time_with_video_first_on_a_tie():
    video = {"frames": omni.pixels(4, 64, 64), "fps": 1, "audio": omni.tone(4, 16_000)}
    inputs = omni.qwen_processor()(text="<|video_pad|>", videos=video, fps=1, **omni.SMALL)
    assert inputs["input_ids"] == [[9, *[5] * 4, *[6] * 26, *[5] * 4, *[6] * 26, 10]]


@pytest.mark.parametrize("options", [{}, {"num_frames": 8}])
def test_a_video_file_is_sampled_and_timed(options):
    inputs = omni.qwen_processor()(
        text="<|video_pad|>", videos=omni.media_file(omni.pixels(120, 8, 16), fps=30), **options
    )
    assert (inputs["video_grid_thw"][0, 0], inputs["video_second_per_grid"].tolist()) == (4, [1.0])


def test_the_released_settings_give_the_known_counts():
    sizes = [(10, 10), (224, 224), (480, 640), (1080, 1920), (3024, 4032)]
    videos = [(7, 720, 1280), (20, 360, 640), (1, 64, 64)]
    counts = omni.qwen_processor()._get_num_multimodal_tokens(sizes, videos, [1600, 16_001, 40_000, 640_000])
    assert counts.num_image_tokens == [4, 49, 300, 2040, 11_844]
    assert (counts.num_video_tokens, counts.num_audio_tokens) == ([2880, 2200, 144], [2, 13, 33, 520])


def test_logits_to_keep_and_the_routers_loss():
    stock, model, ids = oracle(), tiny.qwen3_omni(), tiny.ids(2, 9)
    model.load_state_dict(stock.state_dict())
    assert model(ids, logits_to_keep=2).logits.shape[1] == 2
    ours, theirs = (x(input_ids=ids, labels=ids, output_router_logits=True) for x in (model, stock))
    tiny.close([ours.loss, ours.aux_loss], [theirs.loss, theirs.aux_loss], 1e-5)


@torch.no_grad()
def test_a_copied_and_cropped_cache_remembers_how_far_text_lags():
    model = tiny.qwen3_omni()
    chat = omni.chat(("image", omni.pixels(128, 128)), "What is it?", reply=None)
    inputs = omni.qwen_processor().apply_chat_template(chat, **omni.PROMPT)
    whole = model(**inputs)
    cache = copy.deepcopy(whole.cache)
    cache.crop(-3)
    tiny.close(model(inputs["input_ids"][:, -3:], cache=cache).logits, whole.logits[:, -3:])
