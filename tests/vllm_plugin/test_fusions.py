"""Fusions in vLLM give the tokens and log-probabilities that they give in Transformers."""

import omni
import pytest
import tiny
import torch
import transformers as tf
from engine import PICTURE, PROMPTS, agree, ask, every_seam_counts, running, saved

import oblivion


@pytest.mark.parametrize("name", ["attention_only", "flagship", "voting"])
def test_text(name, tmp_path):
    model = tiny.MODELS[name]()
    with running(tiny.save(name, tmp_path)) as llm:
        replies = ask(llm)
    agree(model, replies)
    every_seam_counts(model, replies)


def test_every_option_of_a_cut(tmp_path):
    options = {
        "bypass": {"bypass": True, "gate": -0.6},
        "hidden": {"stitch_width": 12, "learned_gate": True},
        "capped": {"max_relative_rms": 0.3},
        "control": {"control": "no-donor", "bypass": True},
        "closed": {"gate": 0.0},
    }
    seams = [tiny.seam(name, tiny.llama(), 1, 2, n % 3 - 1, **x) for n, (name, x) in enumerate(options.items())]
    model = tiny.fusion(tiny.llama(hidden_size=32), *seams)
    with running(saved(model, tmp_path)) as llm:
        replies = ask(llm)
    agree(model, replies)
    every_seam_counts(model, replies)


def test_a_voter_falls_silent_past_its_context_and_opens_with_its_own_token(tmp_path):
    voter = {"name": "voter", "donor_config": tiny.llama(max_position_embeddings=36), "opening": 7}
    model = tiny.fusion(tiny.gpt2(), voter)
    with running(saved(model, tmp_path)) as llm:
        replies = ask(llm)
    agree(model, replies)
    every_seam_counts(model, replies)


def test_what_fuse_writes(parents, tmp_path):
    seams = [
        tiny.seam("mixtral", str(parents / "mixtral"), 1, 2, 0),
        {"name": "voter", "donor": str(parents / "llama"), "reads": "tokens"},
    ]
    folder = oblivion.fuse({"host": str(parents / "gpt2"), "seams": seams}, tmp_path / "fused")
    with running(folder) as llm:
        agree(oblivion.OblivionForCausalLM.from_pretrained(folder), ask(llm))


def compare_with_a_picture(model, processor, marker, folder):
    """The picture is read chunks before the reply, and for the second reply it is in the cache already."""
    text = f"see {marker} and " + "then some more " * 9
    seeing = {"prompt": text, "multi_modal_data": {"image": PICTURE}}
    with running(saved(model, folder, processor), max_model_len=192, limit_mm_per_prompt={"video": 0}) as llm:
        first, plain = ask(llm, [seeing, PROMPTS[0]])
        [second] = ask(llm, [seeing])
    inputs = dict(processor(text=text, images=PICTURE, return_tensors="pt"))
    assert second.num_cached_tokens and first.prompt_token_ids == inputs["input_ids"][0].tolist()
    media = {name: x for name, x in inputs.items() if name.startswith(("pixel", "image"))}
    agree(model, [first, second], **media)
    agree(model, [plain])
    every_seam_counts(model, [plain])


@pytest.mark.parametrize("name", ["flagship", "voting"])
def test_pictures(name, tmp_path):
    compare_with_a_picture(tiny.MODELS[name](), tiny.glimmer_processor(), "<|patch|>", tmp_path)


@pytest.mark.parametrize("family", ["Idefics3", "SmolVLM"])
def test_pictures_in_the_other_hosts(family, tmp_path):
    names = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<video>"]
    tokenizer, sizes = omni.tokenizer(names, {}), {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
    parts = {"image_processor": getattr(tf, f"{family}ImageProcessor")(**sizes), "tokenizer": tokenizer}
    parts |= {"video_processor": tf.SmolVLMVideoProcessor()} if family == "SmolVLM" else {}
    processor = getattr(tf, f"{family}Processor")(**parts, image_seq_len=4)
    host = getattr(tf, f"{family}Config")(
        text_config=tiny.llama(vocab_size=320), vision_config=dict(omni.VIT), image_token_id=4, pad_token_id=0
    )
    model = tiny.fusion(host, {"name": "voter", "donor_config": tiny.llama(), "after_layer": 1, "votes": True})
    compare_with_a_picture(model, processor, "<image>", tmp_path)


def test_video(tmp_path):
    model, processor, frames = tiny.voting(), tiny.glimmer_processor(), omni.pixels(4, 28, 56)
    processor.video_processor.return_metadata = True  # without which Transformers' processor fails on any video
    with running(saved(model, tmp_path, processor), max_model_len=192) as llm:
        replies = ask(llm, [{"prompt": "see <|video|> now", "multi_modal_data": {"video": frames}}])
    media = processor.video_processor(frames, do_sample_frames=False, return_metadata=False, return_tensors="pt")
    agree(model, replies, **media)


def test_only_the_layers_of_blocks_take_memory_and_pages_fit_the_state(tmp_path):
    """The donor's attention is 8 times as wide as the host's, and its state is worth 153 of its tokens."""
    donor = tiny.qwen().text_config
    donor.head_dim, donor.linear_key_head_dim, donor.linear_value_head_dim = 64, 96, 96
    model = tiny.fusion(tiny.llama(head_dim=8), tiny.seam("qwen", donor, 2, 3, 1))
    with running(saved(model, tmp_path)) as llm:
        [weights] = llm.apply_model(lambda served: sum(x.numel() for x in served.seams.parameters()))
        config = llm.llm_engine.vllm_config
        assert weights == sum(x.numel() for x in model.seams.parameters())
        assert len(config.compilation_config.static_forward_context) == 4 + 2
        assert config.cache_config.block_size == 160
        agree(model, ask(llm))


def test_bfloat16_is_as_near_to_fp32_as_ours_is(tmp_path):
    model = tiny.voting().bfloat16()
    with running(saved(model, tmp_path, tiny.glimmer_processor()), dtype="auto") as llm:
        assert llm.model_config.dtype == torch.bfloat16
        replies = ask(llm)
    ids = [torch.tensor([reply.prompt_token_ids]) for reply in replies]
    theirs = torch.tensor([[x.outputs[0].logprobs[0][id].logprob for id in range(tiny.VOCAB)] for x in replies])
    with torch.no_grad():
        ours, exact = (
            torch.cat([model.to(dtype)(x).logits[:, -1].float().log_softmax(-1) for x in ids])
            for dtype in (torch.bfloat16, torch.float32)
        )
    assert (theirs - exact).abs().mean() < 2 * (ours - exact).abs().mean()
