"""Compose two skills: one model can add numbers, and another knows the number behind each of 4,000 keys.

Neither can add keys. The first is the host, which gives the answers, and the second is the donor. A seam (trained
layers that write the donor's final hidden state into the host's residual stream) learns to add keys from 800 of them,
and is scored on others. It is compared with a vote, which only mixes the two models' predictions, and with fine-tuning
the host. The task is key-value arithmetic, after CALM (Bansal et al., 2024). Both models are trained here from nothing.

    python examples/compose.py FOLDER [--seeds 3] [--small]
"""

import argparse
import itertools
import random
import string
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    MistralConfig,
    PreTrainedConfig,
    PreTrainedModel,
    TokenizersBackend,
    set_seed,
)

import oblivion

LETTERS = [*string.ascii_letters, *"äöüßéèàçñåøæ"]
NUMBERS = range(20)
ANSWERS = range(-38, 58)  # all that three numbers can come to
WORDS = ["<pad>", "+", "-", "=", *LETTERS, *map(str, ANSWERS)]

# A key is a pair of letters, such as "a b".
KEYS = random.Random(0).sample([f"{a} {b}" for a, b in itertools.product(LETTERS, LETTERS)], 4000)
VALUES = dict(zip(KEYS, random.Random(1).choices(NUMBERS, k=len(KEYS)), strict=True))
TRAINED_KEYS = KEYS[:800]
UNSEEN_KEYS = KEYS[3000:]  # the seam's settings were chosen on KEYS[2000:3000]

TRAINING_TERM_COUNTS = (1, 2, 3, 3, 3)  # one is drawn for each row. The sums that are scored have three terms
STEPS = 1500
BATCH_SIZE = 128
SEQ_LEN = 16
SEAM = {"after_layer": -1, "stitch_width": 256, "learned_gate": True, "bypass": True, "max_relative_rms": 2}


class Example(TypedDict):
    prompt: str
    completion: str


class Term(NamedTuple):
    text: str
    value: int


def draw_term(rng: random.Random, keys: Sequence[str] | None, illegible_share: float) -> Term:
    """One of the keys or, without keys, a number after a stray letter. So both kinds of term are two tokens long.

    An illegible number is shown as a random letter, which says nothing about its value.
    """
    if keys:
        key = rng.choice(keys)
        return Term(key, VALUES[key])
    number = rng.choice(NUMBERS)
    stray_letter = rng.choice(LETTERS)
    if rng.random() < illegible_share:
        return Term(f"{stray_letter} {rng.choice(LETTERS)}", number)
    return Term(f"{stray_letter} {number}", number)


def draw_sums(
    count: int,
    rng: random.Random,
    keys: Sequence[str] | None = None,
    term_counts: Sequence[int] = (3,),
    illegible_share: float = 0.0,
) -> list[Example]:
    """Plain sums such as `x 7 + y 3 - z 12 =`, or with `keys`, sums such as `a b + c d - e f =`."""
    examples = []
    for _ in range(count):
        text, answer = draw_term(rng, keys, illegible_share)
        term_count = rng.choice(term_counts)
        for sign in rng.choices("+-", k=term_count - 1):
            term = draw_term(rng, keys, illegible_share)
            text += f" {sign} {term.text}"
            answer += term.value if sign == "+" else -term.value
        examples.append(Example(prompt=f"{text} =", completion=f" {answer}"))
    return examples


def draw_facts(count: int, rng: random.Random) -> list[Example]:
    """Each key in turn, with its number as the completion. Most follow a letter and a sign, as they will in a sum."""
    examples = []
    for key in itertools.islice(itertools.cycle(KEYS), count):
        prompt = key
        if rng.random() < 0.7:
            prompt = f"{rng.choice(LETTERS)} {rng.choice('+-')} {key}"
        examples.append(Example(prompt=prompt, completion=f" {VALUES[key]}"))
    return examples


def make_tokenizer() -> TokenizersBackend:
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return TokenizersBackend(tokenizer_object=backend, pad_token="<pad>")


def untrained(config_class: type[PreTrainedConfig], **fields: Any) -> tuple[PreTrainedModel, TokenizersBackend]:
    set_seed(0)
    config = config_class(
        vocab_size=len(WORDS),
        max_position_embeddings=SEQ_LEN,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=None,
        **fields,
    )
    return AutoModelForCausalLM.from_config(config), make_tokenizer()


def train_once(
    model: Path | tuple[PreTrainedModel, TokenizersBackend],
    examples: list[Example],
    out: Path,
    batch_size: int = BATCH_SIZE,
    **options: Any,
) -> Path:
    """Train, unless an earlier call of this script did. A run that was cut off resumes."""
    if out.exists():
        return out
    return oblivion.train(
        model, examples, out, eval_data=examples[:20], batch_size=batch_size, seq_len=SEQ_LEN, packing=False, **options
    )


def fuse_once(
    host: Path, donor: Path, seam_settings: dict[str, Any], out: Path, calibrate: list[Example] | None = None
) -> Path:
    """Fuse, unless an earlier call of this script did."""
    if out.exists():
        return out
    recipe = {"host": host, "seams": [{"name": "lookup", "donor": donor, **seam_settings}]}
    return oblivion.fuse(recipe, out, calibrate=calibrate)


def make_host(folder: Path) -> Path:
    """A model that adds. Illegible numbers and dropout teach it to be unsure when it should be.

    That matters: with a host that is always sure of its answer, the seam learns only to drown out the host's input.
    """
    model = untrained(
        GPT2Config,
        hidden_size=128,
        num_hidden_layers=4,
        n_inner=256,
        activation_function="gelu",
        tie_word_embeddings=False,
        embd_pdrop=0.1,
        resid_pdrop=0.0,
        attn_pdrop=0.0,
    )
    examples = draw_sums(100_000, random.Random(0), term_counts=TRAINING_TERM_COUNTS, illegible_share=0.05)
    rough_host = train_once(model, examples, folder / "rough host", batch_size=64, epochs=4, learning_rate=2e-3)
    examples = draw_sums(100_000, random.Random(5), term_counts=TRAINING_TERM_COUNTS, illegible_share=0.05)
    return train_once(rough_host, examples, folder / "host", epochs=3, learning_rate=1e-3)


def make_donor(folder: Path) -> Path:
    """A model that knows each key's number. With a window of two tokens, it learns them several times as fast."""
    model = untrained(
        MistralConfig,
        hidden_size=192,
        num_hidden_layers=3,
        intermediate_size=384,
        sliding_window=2,
        num_key_value_heads=4,
    )
    examples = draw_facts(80_000, random.Random(0))
    return train_once(model, examples, folder / "donor", batch_size=250, epochs=4, learning_rate=2e-3)


def make_contenders(folder: Path, host: Path, donor: Path, seed: int, steps: int) -> dict[str, Path]:
    """Each learns from the same examples: four fifths are sums of the trained keys, and the rest are plain sums."""
    rng = random.Random(seed)
    count = steps * BATCH_SIZE
    examples = draw_sums(count * 4 // 5, rng, TRAINED_KEYS, TRAINING_TERM_COUNTS)
    examples += draw_sums(count // 5, rng, term_counts=TRAINING_TERM_COUNTS)
    rng.shuffle(examples)

    vote = fuse_once(host, donor, {}, folder / "vote", calibrate=examples[:5000])
    lora = train_once(host, examples, folder / "lora", lora=True, learning_rate=2e-3, seed=seed)
    full = train_once(host, examples, folder / "full", learning_rate=1e-3, seed=seed)
    fresh_seam = fuse_once(host, donor, SEAM, folder / "fresh")
    seam = train_once(fresh_seam, examples, folder / "seam", anchor=False, seed=seed)
    return {"vote": vote, "LoRA": lora, "full fine-tune": full, "seam": seam}


@torch.no_grad()
def accuracy(folder: Path, examples: list[Example]) -> float:
    """The examples are all of one length, and each answer is one token."""
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, device_map="auto")
    texts = [example["prompt"] + example["completion"] for example in examples]
    ids = make_tokenizer()(texts, return_tensors="pt").input_ids.to(model.device)
    predicted = model(ids[:, :-1]).logits[:, -1].argmax(-1)
    return (predicted == ids[:, -1]).float().mean().item()


def print_scores(folders_by_model: dict[str, list[Path]]) -> None:
    """Print a line for each model, with one accuracy for each of its seeds."""
    rng = random.Random("scored")
    test_sets = {
        "unseen keys": draw_sums(2000, rng, UNSEEN_KEYS),
        "trained keys": draw_sums(2000, rng, TRAINED_KEYS),
        "plain sums": draw_sums(2000, rng),
    }
    for model_name, folders in folders_by_model.items():
        columns = []
        for set_name, examples in test_sets.items():
            scores = " ".join(f"{accuracy(folder, examples):.1%}" for folder in folders)
            columns.append(f"{set_name} {scores}")
        print(f"{model_name:<16}" + "   ".join(columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="One seed, and half of the steps.")
    options = parser.parse_args()
    steps = STEPS // 2 if options.small else STEPS
    seeds = 1 if options.small else options.seeds

    host = make_host(options.folder)
    donor = make_donor(options.folder)
    folders_by_model = defaultdict(list, host=[host], donor=[donor])
    for seed in range(seeds):
        contenders = make_contenders(options.folder / f"{steps} steps, seed {seed}", host, donor, seed, steps)
        for name, folder in contenders.items():
            folders_by_model[name].append(folder)
    print_scores(folders_by_model)


if __name__ == "__main__":
    main()
