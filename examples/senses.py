"""Give distilgpt2 sight and hearing from pretrained encoders, beside the same encoders with random weights.

    python examples/senses.py FOLDER [handwriting] [digits] [sentences]

The handwriting is scikit-learn's copy of the UCI digits (Alpaydin and Kaynak). The speech is synthetic, so this needs
`espeak-ng` on the PATH, besides scikit-learn and the `media` extra. Held-out clips use voices that training never
hears. The sentences follow the grammar of the GRID corpus (Cooke et al., 2006), without its letter.
"""

import itertools
import random
import subprocess
import sys
import time
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_digits
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoProcessor, set_seed

import oblivion

MODEL, SEEING, HEARING = "distilbert/distilgpt2", "facebook/dinov2-small", "openai/whisper-tiny"
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
GRAMMAR = [["bin", "lay", "place", "set"], ["blue", "green", "red", "white"], ["at", "by", "in", "with"], DIGITS]
GRAMMAR += [["again", "now", "please", "soon"]]
ACCENTS = ["en-us", "en-gb", "en-gb-scotland", "en-gb-x-rp", "en-029"]
VOICES, OTHER_VOICES = ["m1", "m2", "m4", "m5", "m6", "m7", "f1", "f2", "f4", "f5"], ["m3", "f3"]


def row(kind, file, text):
    question = {"role": "user", "content": [{"type": kind, "path": str(file)}]}
    return {"messages": [question, {"role": "assistant", "content": text}]}


def spoken(file, text, voices):
    choose = random.Random(file.name)
    style = ["-v", f"{choose.choice(ACCENTS)}+{choose.choice(voices)}", "-s", str(choose.randint(140, 210))]
    subprocess.run(["espeak-ng", *style, "-p", str(choose.randint(25, 75)), "-z", "-w", file, text], check=True)
    return row("audio", file, text)


def speech(folder, texts, held_out):
    rows = [spoken(folder / f"{n}.wav", x, OTHER_VOICES if n < held_out else VOICES) for n, x in enumerate(texts)]
    return rows[held_out:], rows[:held_out]


def handwriting(folder):
    data, rows = load_digits(), []
    for number, (pixels, digit) in enumerate(zip(data.images, data.target, strict=True)):
        Image.fromarray((255 - 15 * pixels).astype("uint8")).save(folder / f"{number}.png")
        rows.append(row("image", folder / f"{number}.png", DIGITS[digit]))
    random.Random(0).shuffle(rows)
    return rows[300:], rows[:300]


def digits(folder):
    return speech(folder, DIGITS * 50, held_out=200)


def sentences(folder):
    texts = random.Random(0).sample(list(itertools.product(*GRAMMAR)), 700)
    return speech(folder, map(" ".join, texts), held_out=100)


TASKS = {  # the data, the encoder's option and name, and the passes
    "handwriting": (handwriting, "vision_encoder", SEEING, 6),
    "digits": (digits, "audio_encoder", HEARING, 6),
    "sentences": (sentences, "audio_encoder", HEARING, 4),
}


def with_random_weights(encoder, folder):
    set_seed(0)
    AutoModel.from_config(AutoConfig.from_pretrained(encoder)).save_pretrained(folder)
    AutoProcessor.from_pretrained(encoder).save_pretrained(folder)
    return folder


def word_errors(said, truth):
    """The fewest words to change, add or drop."""
    costs = list(range(len(truth) + 1))
    for word in said:
        before, costs = costs, [costs[0] + 1]
        for at, right in enumerate(truth):
            costs.append(min(before[at] + (word != right), before[at + 1] + 1, costs[at] + 1))
    return costs[-1]


@torch.no_grad()
def scores(folder, rows):
    """The share of greedy replies that are right, and their word error rate."""
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    processor, errors = AutoProcessor.from_pretrained(folder, trust_remote_code=True), []
    truths = [x["messages"][1]["content"].split() for x in rows]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "padding": True, "padding_side": "left"}
    for at in range(0, len(rows), 20):
        questions = [x["messages"][:1] for x in rows[at : at + 20]]
        inputs = processor.apply_chat_template(questions, add_generation_prompt=True, **options)
        ids = model.generate(**inputs, max_new_tokens=10, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        for reply in processor.batch_decode(ids, skip_special_tokens=True):
            errors.append(word_errors(reply.partition("\n")[0].split(), truths[len(errors)]))
    return errors.count(0) / len(rows), sum(errors) / sum(map(len, truths))


def run(folder, make_data, option, encoder, epochs):
    folder.mkdir(parents=True)
    training, held_out = make_data(folder)
    for name, source in (("pretrained", encoder), ("random", with_random_weights(encoder, folder / "encoder"))):
        started, options = time.monotonic(), {option: source, "image_tokens": 4 if encoder == SEEING else None}
        attached = oblivion.attach(MODEL, folder / f"{name}-attached", **options)
        trained = oblivion.train(attached, training, folder / name, epochs=epochs, batch_size=8)
        seconds, (right, rate) = time.monotonic() - started, scores(trained, held_out)
        print(f"{folder.name}, {name} encoder, {seconds:.0f} s: {right:.1%} right, word error rate {rate:.1%}")


if __name__ == "__main__":
    for task in sys.argv[2:] or TASKS:
        run(Path(sys.argv[1]).resolve() / task, *TASKS[task])
