"""Small models with random weights that are large enough to show a fault."""

import copy
import json

import omni
import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from oblivion import (
    AttachedConfig,
    AttachedForCausalLM,
    MuseSparkForCausalLM,
    MuseSparkOmniConfig,
    OblivionConfig,
    OblivionForCausalLM,
    Qwen3OmniConfig,
    Qwen3OmniForCausalLM,
    Rnj1Config,
    Rnj1ForCausalLM,
    Step3p5Config,
    Step3p5ForCausalLM,
)
from oblivion.base_private import RECURRENT_ROLLBACK

VOCAB = 288
WINDOW = 4
SPECIAL = [
    *("<pad>", "<s>", "</s>", "<|turn|>", "<|patch|>", "<|video|>"),
    *("<|image_start|>", "<|image_end|>", "<|vid_start|>", "<|vid_end|>", "<|vid_frame_separator|>"),
]
TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
TEMPLATE = (
    "<s>{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{{ '<|turn|>assistant\n' if add_generation_prompt }}"
)


def tokenizer(merges=(), chat_template=TEMPLATE):
    """One token a byte, plus `merges`."""
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tf.TokenizersBackend(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=SPECIAL[3:],
        chat_template=chat_template,
    )


def glimmer():
    text = {"hidden_size": 32, "num_hidden_layers": 4, "head_dim": 8, "sliding_window": WINDOW, "qk_scale_factor": 1.3}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
    return tf.MuseGlimmerConfig(
        text_config=TOKENS | HEADS | text | {"final_logit_softcapping": 5.0, "output_multiplier": 1.7},
        vision_config=vision | {"pos_emb_height": 4, "pos_emb_width": 4},
        out_hidden_size=64,
        projector_hidden_size=16,
        image_token_id=SPECIAL.index("<|patch|>"),
        video_token_id=SPECIAL.index("<|video|>"),
    )


def glimmer_processor():
    images, videos = tf.MuseGlimmerImageProcessor(), tf.MuseGlimmerVideoProcessor()
    return tf.MuseGlimmerProcessor(images, videos, tokenizer(), chat_template=TEMPLATE)


def qwen():
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0], "partial_rotary_factor": 0.25}
    text = {"hidden_size": 24, "num_hidden_layers": 8, "head_dim": 16, "linear_num_value_heads": 4}
    return tf.Qwen3_5Config(
        text_config=TOKENS | HEADS | linear | text | {"rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 24},
        image_token_id=SPECIAL.index("<|patch|>"),
        video_token_id=SPECIAL.index("<|video|>"),
        vision_start_token_id=SPECIAL.index("<|image_start|>"),
        vision_end_token_id=SPECIAL.index("<|image_end|>"),
    )


def gemma(**changes):
    fields = {
        "hidden_size": 40,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
        "sliding_window": WINDOW - 1,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
    }
    return tf.Gemma4TextConfig(**TOKENS | HEADS | fields | changes)


def gpt2():
    return tf.GPT2Config(
        **TOKENS, n_embd=32, n_layer=3, n_head=4, n_positions=96, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0
    )


def llama(**changes):
    return tf.LlamaConfig(**TOKENS | HEADS | {"hidden_size": 24, "num_hidden_layers": 4} | changes)


def mixtral():
    return tf.MixtralConfig(**TOKENS | HEADS, hidden_size=32, num_hidden_layers=3, num_local_experts=4)


def rnj1_fields(**changes):
    """A config.json as RNJ-1.5 would publish it. Chunks hold two tokens."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 4, "beta_slow": 1}
    fields = {
        "model_type": "gemma3_text",
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "layer_types": ["chunked_attention", "full_attention", "chunked_attention"],
        "sliding_window": WINDOW,
        "head_dim": 16,
        "query_pre_attn_scalar": 9,
        "rope_theta": 100,
        "rope_scaling": yarn,
        "max_position_embeddings": 128,
        "final_logit_softcapping": 5.0,
    }
    return TOKENS | HEADS | fields | changes


def step3p5_fields(**changes):
    """A config.json as Step-3.5 publishes it, with clamps low enough to bind."""
    llama3 = {"factor": 2.0, "original_max_position_embeddings": 16, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    fields = {
        "model_type": "step3p5",
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_nextn_predict_layers": 3,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"] + ["sliding_attention"] * 3,
        "sliding_window": WINDOW,
        "num_attention_heads": 4,
        "num_attention_groups": 2,
        "head_dim": 16,
        "attention_other_setting": {"attention_type": "sliding_attention", "num_attention_heads": 6},
        "rope_theta": [500.0, 50.0, 500.0, 50.0, 50.0, 50.0],
        "partial_rotary_factors": [0.5, 1.0, 0.5, 1.0, 1.0, 1.0],
        "rope_scaling": {"rope_type": "llama3"} | llama3,
        "yarn_only_types": ["full_attention"],
        "moe_layers_enum": "1,2",
        "moe_num_experts": 6,
        "moe_top_k": 2,
        "moe_intermediate_size": 24,
        "share_expert_dim": 16,
        "moe_router_scaling_factor": 3.0,
        "swiglu_limits": [0.0, 0.0, 0.7, 0.0, 0.0, 0.0],
        "swiglu_limits_shared": [0.8, 0.0, 1, 0.0, 0.9, 0.0],
        "max_position_embeddings": 128,
    }
    return TOKENS | fields | changes


@torch.no_grad()
def scramble(model, seed=0):
    """Unit gain for matrices, and every norm weight, bias and output stitch moved off its neutral value."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("vote.share"):
            tensor.copy_(torch.tensor([0.9, 0.5]))
        elif tensor.ndim > 1:
            tensor.copy_(noise * tensor.shape[-1] ** -0.5)
        elif "k_norm" in name or "q_norm" in name:
            tensor.mul_(0.5).add_(0.1 * noise)  # Gemma 4 does not scale its scores, and would saturate
        elif "A_log" in name:
            tensor.copy_(noise - 2)  # slow decay, so that old recurrent state matters
        else:
            tensor.add_(0.2 * noise)
    return model.eval()


def stock(config, seed=0):
    multimodal = type(config) in tf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = tf.AutoModelForImageTextToText if multimodal else tf.AutoModelForCausalLM
    return scramble(auto.from_config(copy.deepcopy(config)), seed)


def seam(name, donor, first, last, after, **more):
    key = "donor_config" if isinstance(donor, tf.PreTrainedConfig) else "donor"
    return {"name": name, key: donor, "first_layer": first, "last_layer": last, "after_layer": after, **more}


def fusion(host, *seams, head=None):
    return scramble(OblivionForCausalLM(OblivionConfig(host_config=host, seams=seams, head=head)))


def flagship():
    """The flagship's three families. Each block starts in the middle of its donor's pattern of layers."""
    seams = seam("qwen", qwen(), 2, 4, 1), seam("gemma", gemma(), 1, 3, 2, gate=0.7, bypass=True)
    return fusion(glimmer(), *seams, head={"scale": 1.7, "softcap": 5.0})


def attention_only():
    """Learned positions and tied embeddings in the host, and two seams after one layer."""
    return fusion(gpt2(), seam("llama", llama(), 0, 1, 1), seam("gemma", gemma(), 3, 5, 1))


def voting():
    """Two votes and a cut, in a host that sees. One voter also writes, and the other has a vocabulary of its own."""
    other = llama(vocab_size=VOCAB - 16, tie_word_embeddings=True)
    writer = {"after_layer": -1, "votes": True, "stitch_width": 12, "learned_gate": True, "head": {"softcap": 4.0}}
    model = fusion(
        glimmer(),
        {"name": "voter", "donor_config": other, "head": {"tied": True}, "gate": 0.8},
        {"name": "writer", "donor_config": gemma(num_hidden_layers=3, layer_types=gemma().layer_types[:3]), **writer},
        seam("cut", llama(), 1, 2, 1, writes_after_media=False),
        head={"scale": 1.7, "softcap": 5.0},
    )
    tables = model.seams["voter"]
    tables.tokens.pieces[40:80, 1] = torch.arange(100, 140)
    tables.vote.host_groups[40:80] = tables.vote.donor_groups[40:80] = torch.arange(80, 120).int()
    return model


def rnj1(**changes):
    return scramble(Rnj1ForCausalLM(Rnj1Config(**rnj1_fields(**changes))))


def step3p5(**changes):
    return scramble(Step3p5ForCausalLM(Step3p5Config(**step3p5_fields(**changes))))


def own_parents():
    """Step-3.5 as host, and blocks of RNJ-1 and of Step-3.5."""
    rnj, step = Rnj1Config(**rnj1_fields()), Step3p5Config(**step3p5_fields())
    return fusion(step, seam("step", step, 1, 1, 0), seam("rnj", rnj, 1, 2, 2))


def muse_spark(text=None, **changes):
    fields = omni.muse_fields() | ({"text_config": text} if text else {}) | changes
    del fields["model_type"]
    return scramble(MuseSparkForCausalLM(MuseSparkOmniConfig(**fields)))


def qwen3_omni():
    return scramble(Qwen3OmniForCausalLM(Qwen3OmniConfig(**omni.qwen_fields())))


def attached():
    encoders = {"vision_config": tf.ViTConfig(**omni.VIT), "audio_config": omni.whisper()[0]}
    sizes = {"image_tokens": 4, "frames_per_token": 2}
    return scramble(AttachedForCausalLM(AttachedConfig(text_config=llama(), **encoders, **sizes, **omni.MARKERS)))


def omni_host():
    return fusion(Qwen3OmniConfig(**omni.qwen_fields()), seam("llama", llama(), 0, 1, 0))


# Every model in this table runs the suite in tests/equalities.
MODELS = {
    "flagship": flagship,
    "attention_only": attention_only,
    "voting": voting,
    "rnj1": rnj1,
    "step3p5": step3p5,
    "own_parents": own_parents,
    "muse_spark": muse_spark,
    "muse_on_rnj1": lambda: muse_spark(rnj1_fields()),
    "qwen3_omni": qwen3_omni,
    "omni_host": omni_host,
    "attached": attached,
}


FIVE = ["flagship", "rnj1", "step3p5", "muse_spark", "qwen3_omni"]  # one of each kind


def dflash():
    """A drafter for `flagship`."""
    sizes = HEADS | {"hidden_size": 32, "num_hidden_layers": 1, "head_dim": 8, "block_size": 4, "mask_token_id": 3}
    ends = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return scramble(tf.AutoModel.from_config(tf.MuseGlimmerAssistantConfig(**sizes, **ends, target_layer_ids=[1, 2])))


def needs_rollback(model):
    if getattr(model, "is_recurrent", False) and not RECURRENT_ROLLBACK:
        pytest.skip("this Transformers cannot roll recurrent state back")
    return model


def ids(*shape, seed=0):
    return torch.randint(len(SPECIAL), 256, shape, generator=torch.Generator().manual_seed(seed))


def rank_batch(model, rank):
    """Rank 0 has a picture if the model takes one. Rank 1 has one repeated token, so few experts."""
    inputs = {"input_ids": ids(1, 9) if rank == 0 else torch.full((1, 3), 77)}
    if "audio" in model.input_modalities:  # pictures and video on one rank, sound on the other
        return omni.processor_for(model).collate([{"messages": omni.mixed_chats()[rank]}], **omni.SMALL)
    if rank == 0 and "image" in model.input_modalities:
        picture = (ids(3, 28, 56)).to(torch.uint8)
        inputs = dict(glimmer_processor()(text="see <|patch|> now", images=picture, return_tensors="pt"))
    return inputs | {"labels": inputs["input_ids"]}


def readable(model):
    """Make it generate printable ASCII only, so that different replies are different texts."""
    model.generation_config.suppress_tokens = [*range(len(SPECIAL)), *range(len(SPECIAL) + 94, VOCAB)]
    return model


def save(name, folder):
    """One of `MODELS` as a complete folder."""
    model, companion = readable(MODELS[name]()), tokenizer()
    if "audio" in model.input_modalities:
        companion = omni.processor_for(model)
    elif "image" in model.input_modalities:
        companion = glimmer_processor()
        companion.chat_template = omni.muse_processor().chat_template
    for part in (model, companion):
        part.save_pretrained(folder)
    return folder


def expert_counts(model, moe, rows):
    """How many of the rows' tokens go to each expert of one layer."""
    chosen = []
    with moe.experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1].flatten())):
        for row in rows:
            model(row[None])
    return torch.cat(chosen).bincount(minlength=moe.experts.num_experts)


def close(got, want, tolerance=2e-4):
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)


def gradients(model, **inputs):
    """The loss, and its gradient for each weight that has one."""
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
