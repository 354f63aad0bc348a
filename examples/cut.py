"""Run some layers of SmolLM2-135M (the donor) inside distilgpt2 (the host), which is called a cut.

The script builds recipes/cut.yaml, trains the linear maps that join the two models on Python's library, scores the
result, and loads it through Transformers alone.
"""

import json
import random
import sysconfig
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import oblivion

ROOT = Path(__file__).resolve().parents[1]
SEQ_LEN = 128
CALIBRATION_TOKENS = 16_384
TRAINING_TOKENS = 24_000
HELD_OUT_MODULES = 16
HELD_OUT_CHARACTERS = 1100  # from the middle of each module


def read_without_indentation(path: Path) -> str:
    """GPT-2 spends a token on each space of indentation, and learning that would dwarf everything else."""
    lines = path.read_text(encoding="utf-8").splitlines()
    return "\n".join(line.strip() for line in lines)


def write_jsonl(path: Path, texts: list[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_corpus(folder: Path) -> tuple[Path, Path]:
    """Split the library's modules into a training file and a held-out file."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    random.Random(0).shuffle(modules)
    texts = [read_without_indentation(path) for path in modules]
    training = texts[HELD_OUT_MODULES:]
    held_out = []
    for text in texts[:HELD_OUT_MODULES]:
        middle = len(text) // 2
        held_out.append(text[middle : middle + HELD_OUT_CHARACTERS])
    return write_jsonl(folder / "train.jsonl", training), write_jsonl(folder / "held_out.jsonl", held_out)


def print_samples(folder: Path, device: str) -> None:
    """Only Transformers and the code inside the folder are at work here. With `gates=0` the donor's layers are off."""
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True).to(device)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    prompt = tokenizer("def read_lines(path):\nwith open(", return_tensors="pt").to(device)
    for label, gate in (("The host alone", 0.0), ("The fusion", 1.0)):
        torch.manual_seed(0)
        ids = model.generate(**prompt, gates=gate, max_new_tokens=48, do_sample=True, temperature=0.7, pad_token_id=0)
        print(f"\n--- {label} ---")
        print(tokenizer.decode(ids[0], skip_special_tokens=True).strip())


def main() -> None:
    started = time.monotonic()
    (ROOT / "runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="cut-", dir=ROOT / "runs"))
    training, held_out = write_corpus(folder)

    fused = oblivion.fuse(
        ROOT / "recipes/cut.yaml", folder / "fused", calibrate=training, calibration_tokens=CALIBRATION_TOKENS
    )
    print(oblivion.inspect(fused))
    before = oblivion.eval(fused, held_out, seq_len=SEQ_LEN)
    trained = oblivion.train(fused, training, folder / "trained", tokens=TRAINING_TOKENS, seq_len=SEQ_LEN)
    after = oblivion.eval(trained, held_out, seq_len=SEQ_LEN)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    print_samples(trained, device)
    print(f"\nHeld-out loss in nats per token, over {after['tokens']:,} tokens:")
    print(f"  before training  {before['loss']:.3f}")
    print(f"  after training   {after['loss']:.3f}")
    print(f"The model is in {trained}. This took {time.monotonic() - started:.0f} s on the {device}.")


if __name__ == "__main__":
    main()
