"""Give a small model that sees the reasoning of a text model of another family, with no data. `make demo` runs this.

The host, SmolVLM-256M, is the model whose tokenizer and vision tower the result keeps. The donor, Granite 350M, votes:
it predicts each token too, and the two predictions are mixed. The script puts maths problems and questions about
pictures to the fusion and to both models, and then shows some of its answers beside the host's.
"""

import json
import random
import tempfile
import textwrap
import time
from itertools import zip_longest
from pathlib import Path

import yaml
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor, PreTrainedModel, ProcessorMixin

import oblivion
from oblivion.evaluating.results import describe

Row = dict[str, str | int]

ROOT = Path(__file__).resolve().parents[1]
ROUNDS_OF_PROBLEMS = 8
WORDS = [
    *("harbour", "lantern", "meadow", "violin", "pepper", "glacier", "saddle", "orchid", "tunnel", "biscuit"),
    *("compass", "walnut", "blanket", "chimney", "dolphin", "feather", "garden", "helmet", "island", "jacket"),
    *("kitchen", "ladder", "mirror", "needle"),
]
PICTURE_QUESTION = "Which word is written here?"
TEXT_QUESTIONS = [
    "A ferry makes 6 trips a day with 35 people on each. How many people does it carry in 3 days?",
    "Write a Python function that tests whether a number is prime.",
]
MAX_NEW_TOKENS = 192
COLUMN_WIDTH = 56


def make_problems() -> list[Row]:
    """Word problems of two steps, with random numbers."""
    chooser = random.Random(0)
    rows: list[Row] = []
    for _ in range(ROUNDS_OF_PROBLEMS):
        few = chooser.randint(3, 9)
        many = chooser.randint(12, 40)
        some = chooser.randint(2, 11)
        answers = {
            f"There are {few} boxes of {many} eggs. {some} eggs break. How many whole eggs are left?": few * many
            - some,
            f"A ticket costs ${many}. What do {few} tickets and a ${some} drink cost in all?": few * many + some,
            f"A tank holds {few * many + some} litres. {some} litres leak out, and the rest fills {few} equal barrels. "
            "How many litres are in each barrel?": many,
        }
        rows += [{"question": question, "answer": answer} for question, answer in answers.items()]
    return rows


def draw_word(word: str) -> Image.Image:
    picture = Image.new("RGB", (512, 320), "white")
    ImageDraw.Draw(picture).text((256, 160), word, fill="black", font=ImageFont.load_default(80), anchor="mm")
    return picture


def make_picture_questions(folder: Path) -> list[Row]:
    rows: list[Row] = []
    for word in WORDS:
        draw_word(word).save(folder / f"{word}.png")
        rows.append({"image": f"{word}.png", "question": PICTURE_QUESTION, "answer": word})
    return rows


def write_rows(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def one_tile_copy(name: str, folder: Path) -> Path:
    """A copy of SmolVLM that reads a picture as one tile, in place of up to 17, which would be slow on a CPU."""
    copy = folder / Path(name).name
    AutoModelForImageTextToText.from_pretrained(name).save_pretrained(copy)
    AutoProcessor.from_pretrained(name, do_image_splitting=False).save_pretrained(copy)
    return copy


def wrap(text: str) -> list[str]:
    """Break a text into lines that fit a column, and keep its blank lines."""
    lines = []
    for line in text.splitlines():
        lines += textwrap.wrap(line, COLUMN_WIDTH) or [""]
    return lines


def print_side_by_side(left: str, right: str) -> None:
    for left_line, right_line in zip_longest(wrap(left), wrap(right), fillvalue=""):
        print(f"{left_line:<{COLUMN_WIDTH}} | {right_line}")


def compare_replies(
    model: PreTrainedModel, processor: ProcessorMixin, question: str, picture: Image.Image | None = None
) -> None:
    """Print the host's reply beside the fusion's. With `gates=0` the donor is off, which leaves the host."""
    content = [{"type": "text", "text": question}]
    if picture is not None:
        content.insert(0, {"type": "image", "image": picture})
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.device)
    prompt_length = inputs["input_ids"].shape[1]

    def reply(gate: float) -> str:
        ids = model.generate(**inputs, gates=gate, max_new_tokens=128)
        return processor.decode(ids[0, prompt_length:], skip_special_tokens=True).strip()

    print_side_by_side(f"THE HOST ALONE\n{reply(gate=0)}", f"THE FUSION\n{reply(gate=1)}")


def main() -> None:
    started = time.monotonic()
    (ROOT / "runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="demo-", dir=ROOT / "runs"))
    recipe = yaml.safe_load((ROOT / "recipes/demo.yaml").read_text(encoding="utf-8"))
    recipe["host"] = str(one_tile_copy(recipe["host"], folder))
    fused = oblivion.fuse(recipe, folder / "fused")

    maths = write_rows(folder / "maths.jsonl", make_problems())
    pictures = write_rows(folder / "pictures.jsonl", make_picture_questions(folder))
    result = oblivion.eval(fused, [maths, pictures], max_new_tokens=MAX_NEW_TOKENS)
    print(oblivion.inspect(fused), describe(result), sep="\n\n")

    # From here on, only Transformers and the code inside the folder are at work.
    model = AutoModelForImageTextToText.from_pretrained(fused, trust_remote_code=True, device_map="auto")
    processor = AutoProcessor.from_pretrained(fused, trust_remote_code=True)
    print(f"\n[A picture of the word {WORDS[0]}] {PICTURE_QUESTION}\n")
    compare_replies(model, processor, PICTURE_QUESTION, draw_word(WORDS[0]))
    for question in TEXT_QUESTIONS:
        print(f"\n{question}\n")
        compare_replies(model, processor, question)
    print(f"\nThe model is in {fused}. This took {time.monotonic() - started:.0f} s on the {model.device.type}.")


if __name__ == "__main__":
    main()
