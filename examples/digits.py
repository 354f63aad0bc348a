"""Teach small Muse towers on a frozen SmolLM2-135M-Instruct to name handwritten and spoken digits.

The handwriting is scikit-learn's copy of the UCI digits (Alpaydin and Kaynak). The speech is synthesised, so this
needs `espeak-ng` on the PATH, besides scikit-learn and the `media` extra. Held-out clips use voices that training
never hears.
"""

import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from transformers import AutoModelForCausalLM, AutoProcessor, Trainer, TrainingArguments

import oblivion
from oblivion.omni_media import load_audio

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
ACCENTS = ["en-us", "en-gb", "en-gb-scotland", "en-gb-x-rp", "en-029"]
VOICES = {"training": ["m1", "m2", "m4", "m5", "m6", "m7", "f1", "f2", "f4", "f5"], "held out": ["m3", "f3"]}
VISION = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION |= {"patch_size": 4, "pos_emb_height": 2, "pos_emb_width": 2, "projector_hidden_size": 256}
AUDIO = {"patch_sizes": [120, 4, 2, 4], "hidden_sizes": [96, 96, 128, 192], "depths": [1, 1, 1, 1], "mlp_ratio": 2.0}
STEPS, BATCH = 900, 16
# The usual chat frame would be most of each sample, and so most of the time.
TEMPLATE = (
    "{{ '<|patch|>' if messages[0].content[0].type == 'image' else '<|audio|>' }} is"
    "{{ messages[1].content if messages | length > 1 }}"
)


def sample(kind, media, digit):
    question = {"role": "user", "content": [{"type": kind, kind: media}]}
    return {"messages": [question, {"role": "assistant", "content": " " + WORDS[digit]}]}


def handwritten():
    digits = load_digits()
    samples = [
        sample("image", picture / 16, digit) for picture, digit in zip(digits.images, digits.target, strict=True)
    ]
    random.Random(0).shuffle(samples)
    return samples[300:], samples[:300]


def spoken(split, count):
    def say(number):
        choose = random.Random(f"{split} {number}")
        voice = f"{choose.choice(ACCENTS)}+{choose.choice(VOICES[split])}"
        style = ["-v", voice, "-s", str(choose.randint(140, 210)), "-p", str(choose.randint(25, 75))]
        wav = subprocess.run(
            ["espeak-ng", *style, "-z", "--stdout", WORDS[number % 10]], capture_output=True, check=True
        )
        sound = load_audio(wav.stdout, 24_000)
        return sample("audio", np.pad(sound, (choose.randrange(1000), 0)), number % 10)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(say, range(count)))


@torch.no_grad()
def tune_to_pitches(weight):
    """Start the first layer as a bank of filters, which raw waveforms would otherwise take long to teach it."""
    pitches = torch.linspace(200**0.5, 6000**0.5, len(weight) // 2).square()
    times = torch.arange(weight.shape[1]) / 24_000
    angles = torch.pi * 2 * pitches[:, None] * times
    weight.copy_(
        torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(len(times)) * (pitches.repeat(2)[:, None] / 1000)
    )


def accuracy(model, processor, samples):
    """How often the likeliest token of the whole vocabulary is the digit's name."""
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "padding": True, "padding_side": "left"}
    inputs = processor.apply_chat_template([x["messages"][:-1] for x in samples], add_generation_prompt=True, **options)
    ids = model.generate(**inputs.to(model.device), max_new_tokens=1, do_sample=False)
    answers = processor.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return np.mean([answer == x["messages"][-1]["content"] for answer, x in zip(answers, samples, strict=True)])


def main():
    started, runs = time.monotonic(), Path(__file__).resolve().parents[1] / "runs"
    runs.mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="digits-", dir=runs))
    out = oblivion.attach("HuggingFaceTB/SmolLM2-135M-Instruct", folder / "attached", vision=VISION, audio=AUDIO)
    model = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(out, trust_remote_code=True)
    processor.chat_template = TEMPLATE
    model.model.language_model.requires_grad_(False)
    tune_to_pitches(model.model.audio_tower.layers[0].patch_embedder.proj.weight)

    pictures, unseen = handwritten()
    held_out = {"Handwritten": unseen, "Spoken": spoken("held out", 200)}
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=1.5e-3,
        warmup_steps=20,
        logging_steps=50,
        save_strategy="no",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        report_to="none",
    )
    Trainer(model, arguments, processor.collate, pictures + spoken("training", 3000)).train()
    for name, samples in held_out.items():
        print(f"{name} digits: {accuracy(model.eval(), processor, samples):.1%} of {len(samples)} held-out ones")
    for part in (model, processor):
        part.save_pretrained(folder / "trained")
    print(f"The model is in {folder / 'trained'}. This took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
