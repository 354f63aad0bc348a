"""Give distilgpt2 sight and hearing from pretrained encoders, and compare with the same encoders left random.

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
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from sklearn.datasets import load_digits
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoProcessor, set_seed

import oblivion

TEXT_MODEL = "distilbert/distilgpt2"
VISION_ENCODER = "facebook/dinov2-small"
AUDIO_ENCODER = "openai/whisper-tiny"
SCORING_BATCH = 20

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
GRAMMAR = [  # a sentence takes one word from each list
    ["bin", "lay", "place", "set"],
    ["blue", "green", "red", "white"],
    ["at", "by", "in", "with"],
    DIGITS,
    ["again", "now", "please", "soon"],
]
ACCENTS = ["en-us", "en-gb", "en-gb-scotland", "en-gb-x-rp", "en-029"]
TRAINING_VOICES = ["m1", "m2", "m4", "m5", "m6", "m7", "f1", "f2", "f4", "f5"]
HELD_OUT_VOICES = ["m3", "f3"]


class Example(NamedTuple):
    """A picture or a clip, and the text that the model should answer it with."""

    kind: str  # "image" or "audio"
    file: Path
    answer: str

    def question(self) -> dict:
        return {"role": "user", "content": [{"type": self.kind, "path": str(self.file)}]}

    def as_row(self) -> dict:
        return {"messages": [self.question(), {"role": "assistant", "content": self.answer}]}


class Splits(NamedTuple):
    training: list[Example]
    held_out: list[Example]


class Task(NamedTuple):
    make_data: Callable[[Path], Splits]
    encoder: str
    epochs: int


def speak(text: str, file: Path, voices: list[str]) -> Example:
    """Synthesise a clip. The file's name seeds its accent, voice, speed and pitch."""
    rng = random.Random(file.name)
    accent = rng.choice(ACCENTS)
    voice = rng.choice(voices)
    speed = rng.randint(140, 210)
    pitch = rng.randint(25, 75)
    command = ["espeak-ng", "-v", f"{accent}+{voice}", "-s", str(speed), "-p", str(pitch), "-z", "-w", file, text]
    subprocess.run(command, check=True)
    return Example("audio", file, text)


def make_speech(folder: Path, texts: list[str], held_out_count: int) -> Splits:
    splits = Splits(training=[], held_out=[])
    for number, text in enumerate(texts):
        file = folder / f"{number}.wav"
        if number < held_out_count:
            splits.held_out.append(speak(text, file, HELD_OUT_VOICES))
        else:
            splits.training.append(speak(text, file, TRAINING_VOICES))
    return splits


def make_spoken_digits(folder: Path) -> Splits:
    return make_speech(folder, DIGITS * 50, held_out_count=200)


def make_spoken_sentences(folder: Path) -> Splits:
    sentences = [" ".join(words) for words in itertools.product(*GRAMMAR)]
    return make_speech(folder, random.Random(0).sample(sentences, 700), held_out_count=100)


def make_handwriting(folder: Path) -> Splits:
    data = load_digits()
    examples = []
    for number, (ink, digit) in enumerate(zip(data.images, data.target, strict=True)):
        file = folder / f"{number}.png"
        Image.fromarray((255 - 15 * ink).astype("uint8")).save(file)  # ink runs from 0 to 16
        examples.append(Example("image", file, DIGITS[digit]))
    random.Random(0).shuffle(examples)
    return Splits(training=examples[300:], held_out=examples[:300])


TASKS = {
    "handwriting": Task(make_handwriting, VISION_ENCODER, epochs=6),
    "digits": Task(make_spoken_digits, AUDIO_ENCODER, epochs=6),
    "sentences": Task(make_spoken_sentences, AUDIO_ENCODER, epochs=4),
}


def save_with_random_weights(encoder: str, folder: Path) -> Path:
    set_seed(0)
    AutoModel.from_config(AutoConfig.from_pretrained(encoder)).save_pretrained(folder)
    AutoProcessor.from_pretrained(encoder).save_pretrained(folder)
    return folder


@torch.no_grad()
def greedy_replies(folder: Path, examples: list[Example]) -> list[str]:
    """The first line of the model's reply to each example."""
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    replies = []
    for start in range(0, len(examples), SCORING_BATCH):
        inputs = processor.apply_chat_template(
            [[example.question()] for example in examples[start : start + SCORING_BATCH]],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            padding=True,
            padding_side="left",
        )
        ids = model.generate(**inputs, max_new_tokens=10, do_sample=False)
        prompt_length = inputs["input_ids"].shape[1]
        replies += processor.batch_decode(ids[:, prompt_length:], skip_special_tokens=True)
    return [reply.partition("\n")[0] for reply in replies]


def word_errors(reply: str, answer: str) -> int:
    """The edit distance in words: the fewest to change, add or drop to turn the reply into the answer."""
    answer_words = answer.split()
    distances = list(range(len(answer_words) + 1))  # from the reply so far to each prefix of the answer
    for word in reply.split():
        previous = distances
        distances = [previous[0] + 1]
        for index, answer_word in enumerate(answer_words):
            change = previous[index] + (word != answer_word)
            drop = previous[index + 1] + 1
            add = distances[index] + 1
            distances.append(min(change, drop, add))
    return distances[-1]


def describe_scores(folder: Path, examples: list[Example]) -> str:
    replies = greedy_replies(folder, examples)
    errors = [word_errors(reply, example.answer) for reply, example in zip(replies, examples, strict=True)]
    accuracy = errors.count(0) / len(examples)
    word_error_rate = sum(errors) / sum(len(example.answer.split()) for example in examples)
    return f"{accuracy:.1%} right, word error rate {word_error_rate:.1%}"


def run(task: Task, folder: Path) -> None:
    folder.mkdir(parents=True)
    splits = task.make_data(folder)
    rows = [example.as_row() for example in splits.training]
    encoders = {"pretrained": task.encoder, "random": save_with_random_weights(task.encoder, folder / "encoder")}
    for name, encoder in encoders.items():
        started = time.monotonic()
        attached = folder / f"{name}-attached"
        if task.encoder == VISION_ENCODER:
            oblivion.attach(TEXT_MODEL, attached, vision_encoder=encoder, image_tokens=4)
        else:
            oblivion.attach(TEXT_MODEL, attached, audio_encoder=encoder)
        trained = oblivion.train(attached, rows, folder / name, epochs=task.epochs, batch_size=8)
        seconds = time.monotonic() - started
        print(f"{folder.name}, {name} encoder, {seconds:.0f} s: {describe_scores(trained, splits.held_out)}")


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    for name in sys.argv[2:] or TASKS:
        run(TASKS[name], folder / name)


if __name__ == "__main__":
    main()
