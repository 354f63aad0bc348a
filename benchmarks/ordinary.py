"""Two small stock models with the defaults, on a GPU, with random weights in bf16. Prints JSON Lines.

The host has Qwen3-4B's shape, and the donor Llama-3.2-3B's: its layers 8 to 27 after host layer 24, or whole, voting.
Name parts to run only those: python benchmarks/ordinary.py decode
"""

import json
import sys
import sysconfig
import tempfile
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

CUT = {"first_layer": 8, "last_layer": 27, "after_layer": 24, "bypass": True}
VOTE = {"head": {"tied": True}}
NEW = 128
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}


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


def best_ms(model, ids=None, **options):
    return min(token_ms(model, prompt() if ids is None else ids, 4, 68, **options)[0] for _ in range(2))


def decode():
    host, donor = (best_ms(build(config)) for config in (shapes.qwen3(), shapes.llama3_3b()))
    for name, seam in (("cut", CUT), ("vote", VOTE)):
        model = build(shapes.qwen3(), seam)
        ms = best_ms(model)
        read = sum(weight.nbytes for weight in model.parameters())
        figures = {"ms": ms, "share_of_copy_rate": share_of_copy_rate(read, ms), "closed_ms": best_ms(model, gates=0)}
        graphs.kept_workspaces.clear()
        calls = [
            round(timed(partial(model.generate, prompt(n), max_new_tokens=16, eos_token_id=None))[1], 3)
            for n in (200, 300)
        ]
        report(f"decode, {name}", **figures, host_ms=host, donor_ms=donor, first_and_second_call_s=calls)


def many_rows():
    """The stock model is the vote with its fast paths off. It is eager, since a vote does not compile whole."""
    model = build(shapes.qwen3(), VOTE)
    for rows in (1, 16, 64):
        ids = torch.randint(100_000, (rows, 512), device="cuda")
        times = {name: best_ms(model, ids, **options) for name, options in {"greedy": {}, "sampled": SAMPLING}.items()}
        report(f"the vote, a step of {rows} rows", **times, stock=stock_paths(token_ms)(model, ids, 2, 8)[0])


def eight_bits():
    host_ms = best_ms(build(shapes.qwen3()))
    with tempfile.TemporaryDirectory() as folder:
        build(shapes.qwen3(), VOTE).save_pretrained(folder)
        options = {"quantization_config": oblivion.quantization_config(folder), "device_map": "cuda"}
        model = oblivion.OblivionForCausalLM.from_pretrained(folder, **options)
    ms = best_ms(model)
    times = {f"{rows} rows": best_ms(model, torch.randint(100_000, (rows, 512), device="cuda")) for rows in (16, 64)}
    times["torchao alone"] = stock_paths(token_ms)(model, prompt(), 2, 8)[0]
    report("the vote in 8 bits", ms=ms, host_in_bf16_ms=host_ms, over_the_host=round(ms / host_ms, 2), **times)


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
    model = build(shapes.qwen3(), CUT)
    ids = prompt(512)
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


PARTS = (decode, many_rows, eight_bits, stock, lookup, assistant, draft_layers, batches)

if __name__ == "__main__":
    report("card", **card())
    parts = {part.__name__: part for part in PARTS}
    for name in sys.argv[1:] or parts:
        parts[name]()
        release()
