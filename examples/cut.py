"""Cut a donor's layers into a host, train the seam on Python's library, and load the result through Transformers."""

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
TRAINING_TOKENS = 24_000


def write_corpus(folder: Path) -> tuple[Path, Path]:
    """Split the library's modules into training and held-out files.

    Indentation is removed: GPT-2 spends a token on each space, and learning that would dwarf everything else.
    """
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    random.Random(0).shuffle(modules)
    texts = ["\n".join(map(str.strip, path.read_text(encoding="utf-8").splitlines())) for path in modules]
    held_out = [text[len(text) // 2 :][:1100] for text in texts[:16]]
    paths = folder / "train.jsonl", folder / "held_out.jsonl"
    for path, part in zip(paths, (texts[16:], held_out), strict=True):
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
    return paths


def main() -> None:
    started = time.monotonic()
    (ROOT / "runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="cut-", dir=ROOT / "runs"))
    training, held_out = write_corpus(folder)

    fused = oblivion.fuse(ROOT / "recipes/demo.yaml", folder / "fused", calibrate=training, calibration_tokens=16_384)
    print(oblivion.inspect(fused))
    before = oblivion.eval(fused, held_out, seq_len=SEQ_LEN)
    trained = oblivion.train(fused, training, folder / "trained", tokens=TRAINING_TOKENS, seq_len=SEQ_LEN)
    after = oblivion.eval(trained, held_out, seq_len=SEQ_LEN)

    # From here on, only Transformers and the code inside the folder are at work.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(trained, trust_remote_code=True).to(device)
    tokenizer = AutoTokenizer.from_pretrained(trained, trust_remote_code=True)
    prompt = tokenizer("def read_lines(path):\nwith open(", return_tensors="pt").to(device)
    for label, gate in (("The host alone", 0.0), ("The fusion", 1.0)):
        torch.manual_seed(0)
        ids = model.generate(**prompt, gates=gate, max_new_tokens=48, do_sample=True, temperature=0.7, pad_token_id=0)
        print(f"\n--- {label} ---\n{tokenizer.decode(ids[0], skip_special_tokens=True).strip()}")

    print(f"\nHeld-out loss in nats per token, over {after['tokens']:,} tokens:")
    print(f"  before training  {before['loss']:.3f}\n  after training   {after['loss']:.3f}")
    print(f"The model is in {trained}. This took {time.monotonic() - started:.0f} s on the {device}.")


if __name__ == "__main__":
    main()
