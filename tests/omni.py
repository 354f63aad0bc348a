"""Small configs, tokenizers and media for the models with towers."""

import io

import numpy as np
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import oblivion

TEXT = {"vocab_size": 288, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "hidden_size": 32, "head_dim": 8}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48, "num_hidden_layers": 3}
TEXT |= {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
MUSE_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
MUSE_VISION |= {"pos_emb_height": 4, "pos_emb_width": 4}
MUSE_AUDIO = {"hidden_sizes": [4, 8, 8, 16], "depths": [1, 1, 2, 1], "mlp_ratio": 2.0}
QWEN_NAMES = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "audio_token": "<|audio_pad|>"}
QWEN_NAMES |= {"vision_bos_token": "<|vision_start|>", "vision_eos_token": "<|vision_end|>"}
QWEN_NAMES |= {"audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
MUSE_PARTS = {"image": "<|patch|>", "video": "<|video|>", "audio": "<|audio|>"}
QWEN_PARTS = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
QWEN_PARTS |= {"audio": "<|audio_start|><|audio_pad|><|audio_end|>"}
MARKERS = {"image_token_id": 4, "video_token_id": 5, "audio_token_id": 6}


def muse_fields():
    text = {"num_local_experts": 4, "moe_hidden_size": 16, "sliding_window": 4, "qk_scale_factor": 1.3}
    return MARKERS | {
        "model_type": "muse_spark",
        "text_config": TEXT | text | {"final_logit_softcapping": 5.0, "output_multiplier": 1.7},
        "vision_config": dict(MUSE_VISION),
        "audio_config": MUSE_AUDIO | {"out_hidden_size": 32},
        "out_hidden_size": 64,
        "projector_hidden_size": 16,
    }


def qwen_fields():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    audio = {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 24, "d_model": 16, "output_dim": 32}
    return MARKERS | {
        "text_config": TEXT | {"num_experts": 4, "rope_parameters": rope},
        "vision_config": vision | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
        "audio_config": audio | {"downsample_hidden_size": 4, "n_window_infer": 200, "max_source_positions": 16},
        "vision_start_token_id": 7,
        "audio_start_token_id": 9,
        "position_id_per_seconds": 13,
    }


def tokenizer(tokens, parts, **names):
    """One token a byte. Its template has no generation tags."""
    special = ["<pad>", "<s>", "</s>", "<|turn|>", *tokens]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    template = (
        "<s>{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        f"{{% for p in m.content %}}{{{{ {parts}.get(p.type) or p.text }}}}{{% endfor %}}"
        "{% endif %}</s>{% endfor %}{{ '<|turn|>assistant\n' if add_generation_prompt }}"
    )
    ends = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return tf.TokenizersBackend(tokenizer_object=backend, chat_template=template, **ends, **names)


def muse_processor(without=()):
    tokens = [
        token for token in (*MUSE_PARTS.values(), *oblivion.MuseSparkProcessor.other_tokens) if token not in without
    ]
    return oblivion.MuseSparkProcessor(tokenizer=tokenizer(tokens, MUSE_PARTS))


def qwen_processor():
    return oblivion.Qwen3OmniProcessor(tokenizer=tokenizer(QWEN_NAMES.values(), QWEN_PARTS, **QWEN_NAMES))


def whisper():
    """Its window is one second."""
    sizes = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1, "num_mel_bins": 8, "max_source_positions": 50}
    sizes |= {f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    return tf.WhisperConfig(vocab_size=8, **sizes, **ids), tf.WhisperFeatureExtractor(feature_size=8, chunk_length=1)


VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"image_size": 32, "patch_size": 8}
SIDE = {"height": 32, "width": 32}


def attached_processor():
    parts = tf.ViTImageProcessor(size=SIDE), tokenizer(MUSE_PARTS.values(), MUSE_PARTS), whisper()[1]
    return oblivion.AttachedProcessor(*parts, image_tokens=4, samples_per_token=640)


def processor_for(model):
    config = getattr(model.config, "host_config", model.config)
    if config.model_type == "oblivion_attached":
        return attached_processor()
    return qwen_processor() if "qwen" in config.model_type else muse_processor()


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8)


def tone(seconds, rate, pitch=440):
    time = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * pitch * time * (1 + time))).astype(np.float32)


def picture_file(picture, format="PNG", **options):
    file = io.BytesIO()
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(file, format, **options)
    return file.getvalue()


def media_file(frames=(), fps=4, sound=None, rate=16_000, format="mov", codecs=("png", "pcm_f32le"), rotation=0):
    """Lossless by default. `sound` is [channels, samples]."""
    import av  # here, so that the GPU tests need no PyAV

    file = io.BytesIO()
    with av.open(file, "w", format=format) as out:
        video = out.add_stream(codecs[0], rate=fps) if len(frames) else None
        layout = "stereo" if sound is not None and len(sound) == 2 else "mono"
        audio = None if sound is None else out.add_stream(codecs[1], rate=rate, layout=layout)
        if video:
            video.height, video.width = frames[0].shape[:2]
            video.pix_fmt = "rgb24" if codecs[0] == "png" else "yuv420p"
            if rotation:
                video.set_display_rotation(rotation)
            for frame in [*(av.VideoFrame.from_ndarray(x, "rgb24") for x in frames), None]:
                out.mux(video.encode(frame))
        if audio:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound), "fltp", layout)
            frame.sample_rate, frame.pts = rate, 0
            out.mux([*audio.encode(frame), *audio.encode(None)])
    return file.getvalue()


def chat(*parts, reply="Fine."):
    """A question made of texts and (kind, source) pairs, and its answer."""
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": x[0], x[0]: x[1]} for x in parts]
    return [{"role": "user", "content": content}, *([{"role": "assistant", "content": reply}] if reply else [])]


def mixed_chats(**options):
    """Every modality, two clips in one prompt, a video with sound beside a silent one, and plain text."""
    sounding = media_file(pixels(8, 40, 60), sound=tone(2, 16_000)[None])
    return [
        chat("See", ("image", pixels(60, 150)), "and", ("video", media_file(pixels(6, 64, 30, seed=1))), **options),
        chat(("audio", tone(0.31, 16_000)), "then", ("audio", tone(2.5, 16_000, 300)), **options),
        chat("Only words", **options),
        chat(("video", sounding), "?", ("image", pixels(90, 33, seed=2)), **options),
    ]


SMALL = {"max_video_frame_tokens": 4, "load_audio_from_video": True}
PROMPT = SMALL | {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
