"""What holds for every model with towers, on prompts that mix all kinds of media."""

import re

import omni
import pytest
import tiny
import torch
from transformers import AutoProcessor, Trainer, TrainingArguments

from oblivion import InputError

OPTIONS = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
OPTIONS |= {"suppress_tokens": list(range(16))}


@pytest.fixture(params=["muse_spark", "muse_on_rnj1", "qwen3_omni", "omni_host", "attached"])
def model(request):
    return tiny.MODELS[request.param]()


def prompts(model, chats):
    return omni.processor_for(model).apply_chat_template(chats, padding=True, padding_side="left", **omni.PROMPT)


def logits(model, inputs, **options):
    return torch.stack(model.generate(**inputs, **OPTIONS | options).logits, dim=1)


@torch.no_grad()
def test_each_sample_of_a_mixed_batch_equals_itself_alone_and_uncached(model):
    chats = omni.mixed_chats(reply=None)
    together = logits(model, prompts(model, chats))
    for row, chat in enumerate(chats):
        inputs = prompts(model, [chat])
        ids = torch.cat([inputs["input_ids"], together[[row], :-1, 16:].argmax(-1) + 16], dim=1)
        tiny.close(together[[row]], model(**dict(inputs, input_ids=ids, attention_mask=None)).logits[:, -5:])


@pytest.mark.parametrize(
    "options", [{"prefill_chunk_size": 7}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str
)
def test_any_way_of_caching_gives_the_same_logits(model, options):
    inputs = prompts(model, omni.mixed_chats(reply=None))
    tiny.close(logits(model, inputs, **options), logits(model, inputs))


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}], ids=str)
def test_several_sequences_keep_their_own_media(model, options):
    inputs = prompts(model, omni.mixed_chats(reply=None))
    want = logits(model, inputs)[:, 0].repeat_interleave(2, dim=0)
    tiny.close(logits(model, inputs, num_return_sequences=2, **options)[:, 0], want)


@pytest.mark.parametrize("media", ["all", "new"])
@torch.no_grad()
def test_a_cache_serves_a_second_turn(model, media):
    first, second = omni.mixed_chats()[0], omni.mixed_chats(reply=None)[3]
    start = omni.processor_for(model).apply_chat_template(first, **omni.PROMPT | {"add_generation_prompt": False})
    whole = prompts(model, [first + second])
    given = (
        whole
        if media == "all"
        else dict(prompts(model, [second])) | {k: whole[k] for k in ("input_ids", "attention_mask")}
    )
    tiny.close(logits(model, given, cache=model(**start).cache), logits(model, whole))


@torch.no_grad()
def test_decoding_by_hand_continues_after_media(model):
    inputs = prompts(model, omni.mixed_chats(reply=None)[:1])
    ids = inputs.pop("input_ids")
    del inputs["attention_mask"]
    tiny.close(model(ids[:, -2:], cache=model(ids[:, :-2], **inputs).cache).logits, model(ids, **inputs).logits[:, -2:])
    tiny.close(
        logits(model, dict(inputs, input_ids=ids), prompt_lookup_num_tokens=2),
        logits(model, dict(inputs, input_ids=ids)),
    )


@torch.no_grad()
def test_packed_conversations_equal_separate_ones(model):
    chats = omni.mixed_chats(reply=None)
    batch = prompts(model, chats)
    real = batch.pop("attention_mask").bool()
    packed = {"input_ids": batch["input_ids"][real][None], "position_ids": (real.cumsum(-1) - 1)[real][None]}
    tiny.close(model(**dict(batch) | packed).logits[0], model(**batch, attention_mask=real).logits[real])


def test_the_collator_labels_the_replies_alone(model):
    processor, chats = omni.processor_for(model), omni.mixed_chats()
    samples = [
        {"messages": chats[0] + omni.chat(("audio", omni.tone(1, 16_000)), reply="Twice.")},
        {"messages": chats[2]},
    ]
    by_column = [{"role": "user", "content": [{"type": "image", "text": None}]}, {"role": "assistant", "content": "Ok"}]
    samples += [{"messages": by_column, "images": [omni.pixels(30, 30)]}, {"text": "Plain"}]
    batch = processor.collate(samples, **omni.SMALL)
    learnt = [processor.decode(row[row != -100]) for row in batch["labels"]]
    assert learnt == ["Fine.</s>Twice.</s>", "Fine.</s>", "Ok</s>", "lain"]
    assert model(**batch).loss.isfinite()
    masked = processor.apply_chat_template(samples[0]["messages"], return_assistant_tokens_mask=True, **omni.PROMPT)
    assert processor.decode(masked["input_ids"][masked["assistant_masks"].bool()]) == learnt[0]


def test_trainer_moves_every_tower_and_checkpointing_changes_no_gradient(model, tmp_path):
    processor, samples = omni.processor_for(model), [{"messages": chat} for chat in omni.mixed_chats()]
    batch, calls = processor.collate(samples, **omni.SMALL), []
    want = tiny.gradients(model.train(), **batch)
    assert want.keys() >= {name for name, weight in model.named_parameters() if weight.requires_grad}
    model.activation_checkpointing_enable()
    first = next(module for name, module in model.named_modules() if re.search(r"audio\S+layers.0.", name))
    with first.register_forward_pre_hook(lambda *_: calls.append(1)):
        model(**batch)
        once = len(calls)
        tiny.close(tiny.gradients(model, **batch), want, 1e-5)
    assert len(calls) == 3 * once > 0
    arguments = TrainingArguments(tmp_path, use_cpu=True, max_steps=3, learning_rate=3e-3, remove_unused_columns=False)
    Trainer(model, arguments, lambda rows: processor.collate(rows, **omni.SMALL), samples).train()
    assert model(**batch).loss < want["loss"] - 0.3


def test_bf16_takes_the_processors_fp32_media(model):
    batch = prompts(model, omni.mixed_chats())
    want = model(**batch).logits[:, -1]
    assert (model.bfloat16()(**batch).logits[:, -1] - want).norm() < 0.15 * want.norm()


def test_a_typed_marker_stays_text(model):
    processor, picture = omni.processor_for(model), omni.pixels(28, 28)
    typed = f"What is {processor.image_token} or {processor.audio_token}?</s>"
    chat = omni.chat(("image", picture), typed, reply=None)
    ids = processor.apply_chat_template(chat, **omni.PROMPT)["input_ids"]
    assert typed in processor.decode(ids[0], skip_special_tokens=True)
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    assert torch.equal(processor(text=text, images=picture, return_tensors="pt")["input_ids"], ids)


@pytest.mark.parametrize(
    "options",
    [
        {"truncation": True, "max_length": 64},
        {"padding": "max_length", "max_length": 200},
        {"padding": True, "pad_to_multiple_of": 8},
    ],
    ids=str,
)
def test_text_options_never_touch_sound(model, options):
    processor = omni.processor_for(model)
    given = {
        "text": processor.audio_token + "x" * 99,
        "audio": omni.tone(2, 16_000),
        "sampling_rate": 16_000,
        "return_tensors": "pt",
    }
    plain, changed = processor(**given), processor(**given, **options)
    padded = 152 if model.config.model_type == "oblivion_attached" else 128  # its sound takes twice the tokens
    assert changed["input_ids"].shape[1] == options.get("max_length", padded)
    assert (changed["input_ids"] == 6).sum() == (plain["input_ids"] == 6).sum() >= 25
    real = changed["attention_mask"].bool()
    tiny.close(model(**changed).logits[real][:64], model(**plain).logits[0, :64])
    with pytest.raises(InputError, match="would cut media"):
        processor(**given, truncation=True, max_length=20)


def test_media_is_counted_for_each_prompt(model):
    processor, picture = omni.processor_for(model), omni.pixels(28, 28)
    texts = [processor.image_token, "none", processor.image_token]
    both = processor(text=texts, images=[picture, None, picture])
    assert len(both.get("image_grid_thw", both["pixel_values"])) == 2
    with pytest.raises(InputError, match="Prompt 0 has 1"):
        processor(text=texts, images=[[picture, picture], [], []])
    with pytest.raises(InputError, match=r"2 .* markers, and comes with 1"):
        processor(text=texts, images=picture)
    inputs = processor(text=processor.audio_token, audio=omni.tone(1, 16_000), return_tensors="pt")
    with pytest.raises(ValueError, match="audio markers"):
        model(**dict(inputs, input_ids=inputs["input_ids"][:, 2:], attention_mask=None))


def test_token_counts_can_be_predicted(model):
    processor = omni.processor_for(model)
    counts = processor._get_num_multimodal_tokens([(75, 130)], [(3, 90, 60)], [150])
    given = {"images": omni.pixels(75, 130), "videos": omni.pixels(3, 90, 60), "audio": omni.tone(1, 150)}
    (ids,) = processor(text=f"{processor.image_token} {processor.video_token} {processor.audio_token}", **given)[
        "input_ids"
    ]
    assert [ids.count(4), ids.count(6)] == counts.num_image_tokens + counts.num_audio_tokens
    assert ids.count(5) == counts.num_video_tokens[0] // (2 if "Muse" in type(processor).__name__ else 1)


def test_the_processor_loads_as_remote_code(model, tmp_path):
    model.save_pretrained(tmp_path)
    omni.processor_for(model).save_pretrained(tmp_path)
    loaded, chats = AutoProcessor.from_pretrained(tmp_path, trust_remote_code=True), omni.mixed_chats(reply=None)
    assert type(loaded).__module__.startswith("transformers_modules")
    tiny.close(
        dict(loaded.apply_chat_template(chats, padding=True, padding_side="left", **omni.PROMPT)),
        dict(prompts(model, chats)),
        0,
    )
