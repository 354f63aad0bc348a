"""Convert a model from `oblivion distill` to GGUF, and check that llama.cpp's server answers as Transformers does.

    python examples/check_gguf.py STUDENT --converter convert_hf_to_gguf.py --server llama-server

`make test-llama-cpp` installs both programs and runs this. Both sides compute in fp32, so that their greedy replies can
be expected to be equal.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, PreTrainedModel

Messages = list[dict[str, Any]]

NEW_TOKENS = 48
START_SECONDS = 120
CONVERSATIONS: list[Messages] = [
    [{"role": "user", "content": "Why is the sky blue?"}],
    [{"role": "user", "content": "Write a Python function that tests whether a number is prime."}],
    [
        {"role": "system", "content": "You answer in one sentence."},
        {"role": "user", "content": "What is 12 + 30?"},
        {"role": "assistant", "content": "It is 42."},
        {"role": "user", "content": "Und was ist die Hälfte davon?"},
    ],
]


class Original:
    """The student in Transformers, with no code of ours."""

    def __init__(self, folder: Path) -> None:
        self.sees = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
        auto_class = AutoModelForImageTextToText if self.sees else AutoModelForCausalLM
        self.model: PreTrainedModel = auto_class.from_pretrained(folder, dtype=torch.float32)
        self.processor = AutoProcessor.from_pretrained(folder)

    def prompt(self, messages: Messages) -> list[int]:
        if self.sees:  # such a template takes each message as a list of parts
            messages = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        inputs = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        return inputs["input_ids"][0].tolist()

    def reply(self, messages: Messages) -> str:
        prompt = self.prompt(messages)
        ids = self.model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
        return self.processor.decode(ids[0, len(prompt) :], skip_special_tokens=True).strip()


class Converted:
    """The student in a running `llama-server`."""

    def __init__(self, port: int) -> None:
        self.address = f"http://127.0.0.1:{port}"

    def post(self, path: str, **body: Any) -> Any:
        request = Request(self.address + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urlopen(request) as response:
            return json.load(response)

    def is_ready(self) -> bool:
        try:
            self.post("/tokenize", content="")
        except OSError:
            return False
        return True

    def prompt(self, messages: Messages) -> list[int]:
        text = self.post("/apply-template", messages=messages)["prompt"]
        return self.post("/tokenize", content=text, add_special=True)["tokens"]

    def reply(self, messages: Messages) -> str:
        response = self.post("/v1/chat/completions", messages=messages, max_tokens=NEW_TOKENS, temperature=0)
        return response["choices"][0]["message"]["content"].strip()


@contextmanager
def serving(server: str, gguf: Path) -> Iterator[Converted]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    in_fp32 = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    command = [server, "--model", str(gguf), "--port", str(port), "--ctx-size", "2048", "--log-disable", *in_fp32]
    with subprocess.Popen(command) as process:
        try:
            converted = Converted(port)
            deadline = time.monotonic() + START_SECONDS
            while not converted.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{server} did not start.")
                time.sleep(0.5)
            yield converted
        finally:
            process.terminate()


def agree(what: str, ours: object, theirs: object) -> bool:
    if ours == theirs:
        print(f"  The {what} are equal.")
    else:
        print(f"  The {what} differ.\n    Transformers: {ours!r}\n    llama.cpp:    {theirs!r}")
    return ours == theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("student", type=Path)
    parser.add_argument("--converter", required=True, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--server", default="llama-server")
    options = parser.parse_args()

    original = Original(options.student)
    checks = []
    with tempfile.TemporaryDirectory() as folder:
        gguf = Path(folder) / "student.gguf"
        convert = [sys.executable, options.converter, options.student, "--outfile", gguf, "--outtype", "f32"]
        subprocess.run(convert, check=True)
        with serving(options.server, gguf) as converted:
            for messages in CONVERSATIONS:
                print(messages[-1]["content"])
                checks.append(agree("prompts' tokens", original.prompt(messages), converted.prompt(messages)))
                checks.append(agree("replies", original.reply(messages), converted.reply(messages)))
    sys.exit(0 if all(checks) else 1)


if __name__ == "__main__":
    main()
