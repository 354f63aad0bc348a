"""Let a text model vote in a smaller one that sees. Fitted on text alone, the fusion writes better and still sees."""

import importlib
import inspect
import random
import tempfile
import textwrap
import time
from itertools import zip_longest
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

import oblivion
from oblivion.training.evaluation import describe

ROOT = Path(__file__).resolve().parents[1]
MODULES = "calendar difflib fractions heapq inspect ipaddress logging pathlib shutil statistics string textwrap"
QUESTIONS = ["Write a Python function that tests whether a number is prime.", "Why is the sky blue?"]
COLUMN = 56


def python_library():
    """The source of functions, and questions about others that their docstrings answer."""
    modules = map(importlib.import_module, MODULES.split())
    found = (x for module in modules for _, x in inspect.getmembers(module, inspect.isfunction))
    functions = [x for x in dict.fromkeys(found) if x.__module__ in MODULES.split() and len(x.__doc__ or "") > 80]
    random.Random(0).shuffle(functions)
    return [
        {"instruction": f"What does Python's {x.__module__}.{x.__name__} do?", "output": inspect.getdoc(x)[:600]}
        if n % 2
        else {"text": inspect.getsource(x)[:1000]}
        for n, x in enumerate(functions)
    ]


def sign():
    picture = Image.new("RGB", (512, 320), "white")
    ImageDraw.Draw(picture).text((256, 160), "Harbour", "black", ImageFont.load_default(80), "mm")
    return [{"type": "image", "image": picture}, {"type": "text", "text": "Which word is written here?"}]


def side_by_side(*texts):
    columns = ([x for line in text.splitlines() for x in textwrap.wrap(line, COLUMN) or [""]] for text in texts)
    return "\n".join(f"{left:<{COLUMN}} | {right}" for left, right in zip_longest(*columns, fillvalue=""))


def main():
    started, rows = time.monotonic(), python_library()
    (ROOT / "runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="demo-", dir=ROOT / "runs"))
    fused = oblivion.fuse(ROOT / "recipes/vote.yaml", folder / "fused", calibrate=rows[12:], calibration_tokens=10_000)
    print(oblivion.inspect(fused), describe(oblivion.eval(fused, rows[:12])), sep="\n\n")

    # From here on, only Transformers and the code inside the folder are at work.
    model = AutoModelForImageTextToText.from_pretrained(fused, trust_remote_code=True, device_map="auto")
    processor = AutoProcessor.from_pretrained(fused, trust_remote_code=True, do_image_splitting=False)
    for content in [sign(), *([{"type": "text", "text": x}] for x in QUESTIONS)]:
        form = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": content}], **form).to(model.device)
        replies = (
            model.generate(**inputs, gates=gate, max_new_tokens=80)[0, inputs["input_ids"].shape[1] :]
            for gate in (0, 1)
        )
        host, fusion = (processor.decode(ids, skip_special_tokens=True).strip() for ids in replies)
        print(f"\n{'[A picture of the word Harbour] ' * (len(content) > 1)}{content[-1]['text']}\n")
        print(side_by_side(f"THE HOST ALONE\n{host}", f"THE FUSION\n{fusion}"))
    print(f"\nThe model is in {fused}. This took {time.monotonic() - started:.0f} s on the {model.device.type}.")


if __name__ == "__main__":
    main()
