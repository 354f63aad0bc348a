"""Our other models, written back in their original format, in vLLM's own classes."""

import omni
import pytest
import stand_in_muse_spark
import tiny
from engine import PICTURE, agree, ask, running, saved


def exported(model, folder, companion=None):
    """As after fine-tuning, the model has been saved and loaded in our own format first."""
    loaded = type(model).from_pretrained(saved(model, folder / "ours"))
    return saved(loaded, folder / "original", companion, save_original_format=True)


@pytest.mark.parametrize("changes", [{"layer_types": ["full_attention"] * 3}, {}], ids=["1", "1.5"])
def test_rnj1(changes, tmp_path):
    model = tiny.rnj1(**changes)
    with running(exported(model, tmp_path)) as llm:
        agree(model, ask(llm))


def test_step3p5(tmp_path):
    model = tiny.step3p5(swiglu_limits=[0.0, 0.0, 7.0, 0.0, 0.0, 0.0])  # vLLM takes only the published limit
    with running(exported(model, tmp_path)) as llm:
        agree(model, ask(llm))


def compare_with_media(model, folder, cell):
    """The picture needs no resizing, in which the two processors may differ by a level."""
    processor, picture = omni.processor_for(model), PICTURE.resize((3 * cell, 2 * cell))
    chat = omni.chat("See", ("image", picture), reply=None)
    inputs = processor.apply_chat_template(chat, **omni.PROMPT)
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    with running(exported(model, folder, processor)) as llm:
        replies, [seeing] = ask(llm), ask(llm, [{"prompt": text, "multi_modal_data": {"image": picture}}])
    agree(model, replies)
    assert seeing.prompt_token_ids == inputs["input_ids"][0].tolist()
    agree(model, [seeing], pixel_values=inputs["pixel_values"], image_grid_thw=inputs["image_grid_thw"])


def test_muse_spark(tmp_path, monkeypatch):
    stand_in_muse_spark.install(monkeypatch)
    text = omni.muse_fields()["text_config"] | {"moe_hidden_size": 32, "moe_intermediate_size": 128}  # as kernels need
    compare_with_media(tiny.muse_spark(text), tmp_path, 28)


def test_qwen3_omni(tmp_path):
    compare_with_media(tiny.qwen3_omni(), tmp_path, 32)
