"""Compose two skills: a host that can add, and a donor that knows the number behind each of 4,000 keys.

Neither can add keys. A seam learns that from 800 keys, and is scored on others. The task is key-value arithmetic, after
CALM (Bansal et al., 2024). The parents are trained here from nothing.

    python examples/compose.py FOLDER [--seeds 3] [--small]
"""

import argparse
import itertools
import random
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, MistralConfig, TokenizersBackend, set_seed

import oblivion

LETTERS = [*string.ascii_letters, *"äöüßéèàçñåøæ"]
NUMBERS = range(20)
WORDS = ["<pad>", "+", "-", "=", *LETTERS, *map(str, range(-38, 58))]
KEYS = random.Random(0).sample([f"{a} {b}" for a, b in itertools.product(LETTERS, LETTERS)], 4000)
VALUES = dict(zip(KEYS, random.Random(1).choices(NUMBERS, k=len(KEYS)), strict=True))
TRAINED, TUNED, REPORTED = KEYS[:800], KEYS[2000:3000], KEYS[3000:]  # settings were chosen on the second part
SEAM = {"after_layer": -1, "stitch_width": 256, "learned_gate": True, "bypass": True, "max_relative_rms": 2}
STEPS = 1500
TERMS = 1, 2, 3, 3, 3  # in training. Sums that are scored have three
ROWS = {"batch_size": 128, "packing": False, "seq_len": 16}


def sums(count, choose, keys=None, terms=(3,), illegible=0.0):
    """Such as `x 7 + y 3 - z 12 =`, where each number follows a stray letter. Or with a key for each such pair.

    An illegible number is shown as a random letter, which says nothing of it.
    """

    def term():
        if keys:
            return (key := choose.choice(keys)), VALUES[key]
        number = choose.choice(NUMBERS)
        return f"{choose.choice(LETTERS)} {choose.choice(LETTERS) if choose.random() < illegible else number}", number

    def row():
        text, answer = term()
        for sign in choose.choices("+-", k=choose.choice(terms) - 1):
            more, value = term()
            text, answer = f"{text} {sign} {more}", answer + (value if sign == "+" else -value)
        return {"prompt": f"{text} =", "completion": f" {answer}"}

    return [row() for _ in range(count)]


def facts(count, choose):
    """Such as `a b + c d`, and the number behind that last key. No row holds a sum."""

    def row(key):
        before = f"{choose.choice(LETTERS)} {choose.choice('+-')} " if choose.random() < 0.7 else ""
        return {"prompt": before + key, "completion": f" {VALUES[key]}"}

    return [row(key) for key in itertools.islice(itertools.cycle(KEYS), count)]


def tokenizer():
    backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return TokenizersBackend(tokenizer_object=backend, pad_token="<pad>")


def fresh(family, width, depth, **more):
    set_seed(0)
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "max_position_embeddings": 16}
    config = family(vocab_size=len(WORDS), num_attention_heads=4, bos_token_id=None, eos_token_id=None, **sizes | more)
    return AutoModelForCausalLM.from_config(config), tokenizer()


def trained(model, rows, out, **options):
    """A finished run is kept, and a cut-off one resumes."""
    return out if out.exists() else oblivion.train(model, rows, out, eval_data=rows[:20], **ROWS | options)


def make_host(folder):
    """Illegible numbers and dropout teach it doubt. A seam learns only to blind a host that is always sure."""
    shape = {"n_inner": 256, "activation_function": "gelu", "tie_word_embeddings": False}
    host = fresh(GPT2Config, 128, 4, **shape, embd_pdrop=0.1, resid_pdrop=0.0, attn_pdrop=0.0)
    first, second = (sums(100_000, random.Random(seed), terms=TERMS, illegible=0.05) for seed in (0, 5))
    host = trained(host, first, folder / "rough host", epochs=4, learning_rate=2e-3, batch_size=64)
    return trained(host, second, folder / "host", epochs=3, learning_rate=1e-3)


def make_donor(folder):
    """With a window of two tokens, it learns its keys several times as fast."""
    donor = fresh(MistralConfig, 192, 3, intermediate_size=384, sliding_window=2, num_key_value_heads=4)
    rows = facts(80_000, random.Random(0))
    return trained(donor, rows, folder / "donor", epochs=4, learning_rate=2e-3, batch_size=250)


@torch.no_grad()
def accuracy(folder, rows):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, device_map="auto")
    ids = tokenizer()([x["prompt"] + x["completion"] for x in rows], return_tensors="pt").input_ids.to(model.device)
    return (model(ids[:, :-1]).logits[:, -1].argmax(-1) == ids[:, -1]).float().mean().item()


def contenders(folder, host, donor, seed, steps):
    """Each learns from the same rows: sums of the trained keys, and a fifth of plain sums."""

    def fused(name, seam, **options):
        recipe, out = {"host": host, "seams": [{"name": "lookup", "donor": donor, **seam}]}, folder / name
        return out if out.exists() else oblivion.fuse(recipe, out, **options)

    choose, count = random.Random(seed), steps * ROWS["batch_size"]
    rows = sums(count * 4 // 5, choose, TRAINED, TERMS) + sums(count // 5, choose, terms=TERMS)
    choose.shuffle(rows)
    yield "vote", fused("vote", {}, calibrate=rows[:5000])
    yield "LoRA", trained(host, rows, folder / "lora", lora=True, learning_rate=2e-3, seed=seed)
    yield "full fine-tune", trained(host, rows, folder / "full", learning_rate=1e-3, seed=seed)
    yield "seam", trained(fused("fresh", SEAM), rows, folder / "seam", anchor=False, seed=seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="One seed, and half of the steps.")
    options, choose = parser.parse_args(), random.Random("scored")
    sets = {"unseen keys": REPORTED, "trained keys": TRAINED, "plain sums": None}
    sets = {name: sums(2000, choose, keys) for name, keys in sets.items()}
    host, donor = make_host(options.folder), make_donor(options.folder)
    steps = STEPS // 2 if options.small else STEPS
    models = {"host": [host], "donor": [donor]}
    for seed in range(1 if options.small else options.seeds):
        for name, model in contenders(options.folder / f"{steps} steps, seed {seed}", host, donor, seed, steps):
            models.setdefault(name, []).append(model)
    for name, some in models.items():
        scores = (f"{kind} " + " ".join(f"{accuracy(x, rows):.1%}" for x in some) for kind, rows in sets.items())
        print(f"{name:<16}" + "   ".join(scores))


if __name__ == "__main__":
    main()
