"""Give a small vision-language model the knowledge of a larger text model. `make demo` runs this.

The host, SmolVLM-256M, is the model whose tokenizer and vision tower the result keeps. The donor, SmolLM2-360M, votes:
it predicts each token too, and the two predictions are mixed. The mix is fitted on text alone. The script scores the
fusion beside both models, and then shows that it writes better than the host and still sees.
"""

import importlib
import inspect
import random
import tempfile
import textwrap
import time
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor, PreTrainedModel, ProcessorMixin

import oblivion
from oblivion.evaluating.results import describe

ROOT = Path(__file__).resolve().parents[1]
MODULES = [
    "calendar",
    "difflib",
    "fractions",
    "heapq",
    "inspect",
    "ipaddress",
    "logging",
    "pathlib",
    "shutil",
    "statistics",
    "string",
    "textwrap",
]
HELD_OUT_ROWS = 12
CALIBRATION_TOKENS = 10_000
PICTURED_WORD = "Harbour"
TEXT_QUESTIONS = ["Write a Python function that tests whether a number is prime.", "Why is the sky blue?"]
COLUMN_WIDTH = 56


def documented_functions() -> list[Callable]:
    """The functions that `MODULES` define with a docstring of some length."""
    functions = []
    for name in MODULES:
        for _, function in inspect.getmembers(importlib.import_module(name), inspect.isfunction):
            is_documented = len(function.__doc__ or "") > 80
            if function.__module__ in MODULES and is_documented and function not in functions:
                functions.append(function)
    return functions


def make_rows() -> list[dict[str, str]]:
    """Data from Python's library. Rows alternate between a function's source and a question about a function."""
    functions = documented_functions()
    random.Random(0).shuffle(functions)
    rows = []
    for index, function in enumerate(functions):
        if index % 2 == 0:
            rows.append({"text": inspect.getsource(function)[:1000]})
        else:
            question = f"What does Python's {function.__module__}.{function.__name__} do?"
            rows.append({"instruction": question, "output": inspect.getdoc(function)[:600]})
    return rows


def draw_word(word: str) -> Image.Image:
    picture = Image.new("RGB", (512, 320), "white")
    ImageDraw.Draw(picture).text((256, 160), word, fill="black", font=ImageFont.load_default(80), anchor="mm")
    return picture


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
        ids = model.generate(**inputs, gates=gate, max_new_tokens=80)
        return processor.decode(ids[0, prompt_length:], skip_special_tokens=True).strip()

    print_side_by_side(f"THE HOST ALONE\n{reply(gate=0)}", f"THE FUSION\n{reply(gate=1)}")


def main() -> None:
    started = time.monotonic()
    rows = make_rows()
    held_out = rows[:HELD_OUT_ROWS]
    calibration = rows[HELD_OUT_ROWS:]
    (ROOT / "runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="demo-", dir=ROOT / "runs"))

    fused = oblivion.fuse(
        ROOT / "recipes/demo.yaml", folder / "fused", calibrate=calibration, calibration_tokens=CALIBRATION_TOKENS
    )
    print(oblivion.inspect(fused), describe(oblivion.eval(fused, held_out)), sep="\n\n")

    # From here on, only Transformers and the code inside the folder are at work.
    model = AutoModelForImageTextToText.from_pretrained(fused, trust_remote_code=True, device_map="auto")
    processor = AutoProcessor.from_pretrained(fused, trust_remote_code=True, do_image_splitting=False)
    question = "Which word is written here?"
    print(f"\n[A picture of the word {PICTURED_WORD}] {question}\n")
    compare_replies(model, processor, question, draw_word(PICTURED_WORD))
    for question in TEXT_QUESTIONS:
        print(f"\n{question}\n")
        compare_replies(model, processor, question)
    print(f"\nThe model is in {fused}. This took {time.monotonic() - started:.0f} s on the {model.device.type}.")


if __name__ == "__main__":
    main()
