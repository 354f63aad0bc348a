"""Two small stock models with the defaults, on a GPU, with random weights in bf16. Prints JSON Lines.

The host has Qwen3-4B's shape, and the donor Llama-3.2-3B's: its layers 8 to 27 after host layer 24, or whole, voting.
Name parts to run only those: python benchmarks/ordinary.py decode
"""

import json
import sys
import sysconfig
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import shapes
import torch
from harness import card, release, report, share_of_copy_rate, stock_paths, timed, token_ms
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, TokenizersBackend
from transformers.generation.candidate_generator import AssistedCandidateGenerator

import oblivion
from oblivion.fast import graphs
from oblivion.modeling_step3p5 import Drafter
from oblivion.training.trainer import StepCallback

CUT = {"first_layer": 8, "last_layer": 27, "after_layer": 24, "bypass": True}
VOTE = {"head": {"tied": True}}
NEW = 128


@torch.no_grad()
def build(host, *seams):
    seams = [{"name": "donor", "donor_config": shapes.llama3_3b(), **seam} for seam in seams]
    config = oblivion.OblivionConfig(host_config=host, seams=seams, head={}, dtype="bfloat16")
    with torch.device("cuda"):
        model = oblivion.OblivionForCausalLM._from_config(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith(("output_stitch.weight", "vote.share")):
            weight.normal_(0.5 * (weight.ndim == 1), 0.002)
    return model


def prompt(count=1024):
    return torch.randint(100_000, (1, count), device="cuda")


def best_ms(model, **options):
    caller = SimpleNamespace(generate=partial(model.generate, **options))
    return min(token_ms(caller, prompt(), 4, 68)[0] for _ in range(2))


def decode():
    host, donor = (best_ms(build(config)) for config in (shapes.qwen3(), shapes.llama3_3b()))
    for name, seam in (("cut", CUT), ("vote", VOTE)):
        model = build(shapes.qwen3(), seam)
        ms, read = best_ms(model), sum(weight.nbytes for weight in model.parameters())
        figures = {"ms": ms, "share_of_copy_rate": share_of_copy_rate(read, ms), "closed_ms": best_ms(model, gates=0)}
        graphs.kept_workspaces.clear()
        calls = [
            round(timed(partial(model.generate, prompt(n), max_new_tokens=16, eos_token_id=None))[1], 3)
            for n in (200, 300)
        ]
        report(f"decode, {name}", **figures, host_ms=host, donor_ms=donor, first_and_second_call_s=calls)


def stock():
    model = build(shapes.qwen3(), CUT)
    report("decode, cut, stock layers", eager_ms=stock_paths(token_ms)(model, prompt(), 2, 12)[0])
    report("decode, cut, stock layers", static_compiled_ms=stock_paths(best_ms)(model, cache_implementation="static"))


def seconds(model, ids, new=NEW, **options):
    """The best of three calls, with the tokens that each pass of the model gave."""
    rounds = []
    streamer = SimpleNamespace(put=lambda tokens: rounds.append(1), end=lambda: None)
    call = partial(model.generate, ids, max_new_tokens=new, eos_token_id=None, streamer=streamer, **options)
    return {
        "s": round(min(timed(call)[1] for _ in range(3)), 3),
        "tokens_a_pass": round(new / (len(rounds) / 3 - 1), 2),
    }


def saying(text):
    """Random weights say nothing in particular, so this makes the model go on with `text`."""

    class Saying:  # Transformers reads a processor's signature at each call, and a bare function's slowly
        def __call__(self, ids, scores):
            return scores.scatter(1, text[:, ids.shape[1], None], 1e4)

    return [Saying()]


def lookup():
    model, ids = build(shapes.qwen3(), CUT), prompt(512)
    texts = {
        "new": prompt(1024),
        "repeating": ids.repeat(1, 2),
        "misleading": torch.randint(100, (1, 1024), device="cuda"),
    }
    for name, text in texts.items():
        run = partial(seconds, model, text[:, :512], logits_processor=saying(text))
        report(f"lookup, {name} text", plain=run(), lookup=run(prompt_lookup_num_tokens=10))


def assistant():
    model = build(shapes.qwen3(), CUT)
    with torch.device("cuda"):
        assistants = {"stock": AutoModelForCausalLM.from_config(shapes.qwen3("0.6B"), dtype=torch.bfloat16).eval()}
    assistants["fusion without seams"] = build(shapes.qwen3("0.6B"))
    text, start = prompt(1024), AssistedCandidateGenerator.__init__
    guess = text.where(torch.rand(text.shape, device="cuda") < 0.8, 0)

    def guessing(drafter, **options):
        start(drafter, **options | {"logits_processor": saying(guess)})

    run = partial(seconds, model, text[:, :512], logits_processor=saying(text))
    for name, small in assistants.items():
        small.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
        with mock.patch.object(AssistedCandidateGenerator, "__init__", guessing):
            report(
                f"assistant of Qwen3-0.6B's shape, {name}, 80% right", plain=run(), graphs=run(assistant_model=small)
            )


def draft_layers():
    """Step-3.5's first 16 layers, and its three draft layers. Their drafts are replaced by ones that are 80% right."""
    with torch.device("cuda"):
        model = oblivion.Step3p5ForCausalLM._from_config(shapes.step3p5(16, drafts=3), dtype=torch.bfloat16).eval()
    text, drafted = prompt(1024), Drafter.get_candidates
    guess = text.where(torch.rand(text.shape, device="cuda") < 0.8, 0)

    def guessing(drafter, ids, **options):
        return torch.cat([ids, guess[:, ids.shape[1] : drafted(drafter, ids, **options)[0].shape[1]]], dim=1), None

    run = partial(seconds, model, text[:, :512], logits_processor=saying(text))
    with mock.patch.object(Drafter, "get_candidates", guessing):
        for new in (NEW, 500):
            report(f"draft layers, 80% right, {new} tokens", plain=run(new), graphs=run(new, use_mtp=True))


def training():
    words = Tokenizer(models.WordLevel({str(n): n for n in range(100_000)} | {"a": 100_000}, "a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    with tempfile.TemporaryDirectory() as folder:
        model = build(shapes.qwen3(), CUT | {"calibrated": True})
        for part in (model, TokenizersBackend(tokenizer_object=words)):
            part.save_pretrained(fused := Path(folder, "fused"))
        del model, part
        rows = [{"text": " ".join(map(str, x.tolist()))} for x in torch.randint(100_000, (4200, 512))]
        for tokens in (100_000, 1_000_000, 2_100_000):
            release()
            ends = []

            def note_time(callback, arguments, *more, ends=ends, **rest):
                ends.append((time.perf_counter(), arguments.per_device_train_batch_size))
                if len(ends) == 25:
                    raise KeyboardInterrupt

            try:
                with mock.patch.object(StepCallback, "on_step_end", note_time):
                    oblivion.train(fused, rows, Path(folder, str(tokens)), tokens=tokens, anchor=False)
            except KeyboardInterrupt:
                (first, size), (last, _) = ends[4], ends[-1]
                report(
                    f"train, a run of {tokens:,} tokens",
                    rows=size,
                    tokens_a_second=round(20 * 512 * size / (last - first)),
                )


def batches():
    """Whether a larger batch costs loss. Two small models learn Python's library from nothing, by its bytes."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = [{"text": path.read_text(encoding="utf-8")} for path in files]
    held_out, rest = [{"text": x["text"][:4000]} for x in texts[::8]], [x for n, x in enumerate(texts) if n % 8]
    alphabet = Tokenizer(models.BPE({x: n for n, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    alphabet.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    with tempfile.TemporaryDirectory() as scratch:
        folder, parents = Path(scratch), []
        for width, tokens in ((192, 1_500_000), (256, 8_000_000)):
            sizes = {
                "hidden_size": width,
                "intermediate_size": 3 * width,
                "num_hidden_layers": 3,
                "num_attention_heads": width // 32,
            }
            blank = (
                AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, **sizes)),
                TokenizersBackend(tokenizer_object=alphabet),
            )
            parents.append(oblivion.train(blank, rest[::2], folder / str(width), tokens=tokens, learning_rate=3e-3))
        seam = {"name": "cut", "donor": parents[1], "first_layer": 1, "last_layer": 2, "after_layer": 1, "bypass": True}
        fused = oblivion.fuse({"host": parents[0], "seams": [seam]}, folder / "fused", calibrate=rest[1::2])
        for size in (None, 1):
            options = {"tokens": 1_000_000, "batch_size": size, "eval_data": held_out, "anchor": False}
            out = oblivion.train(fused, rest[1::2], folder / str(size), **options)
            first, *_, last = map(json.loads, (out / "training" / "log.jsonl").read_text().splitlines())
            report("train on 1,000,000 bytes", steps=last["step"], before=first["eval_loss"], after=last["eval_loss"])


PARTS = {part.__name__: part for part in (decode, stock, lookup, assistant, draft_layers, training, batches)}

if __name__ == "__main__":
    report("card", **card())
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
        release()
