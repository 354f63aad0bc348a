"""The full-size flagship with random weights on an H200, beside its stock peer. Prints JSON Lines.

The peer is the same weights with every fast path off: the three stock models joined by hooks, eager, with dynamic
caches. It uses fla if that is installed. Name parts to run only those: python benchmarks/flagship.py decode
"""

import sys
from functools import partial
from pathlib import Path

import torch
from harness import card, peak_gib, relative_error, release, report, share_of_copy_rate, stock_paths, timed, token_ms
from transformers import MuseGlimmerImageProcessor

from oblivion import OblivionConfig, OblivionForCausalLM


@torch.no_grad()
def build():
    config = OblivionConfig.from_pretrained(Path(__file__).resolve().parents[1])
    # Left as they start, 80 random layers are chaotic: rounding alone moves the logits by half their size. So
    # attention is made less sharp, and each layer adds less. Neither changes the work.
    config.get_text_config().qk_scale_factor = 1.1
    with torch.device("cuda"):
        model = OblivionForCausalLM._from_config(config).eval()
    for name, weight in model.named_parameters():
        if "output_stitch.weight" in name:
            weight.normal_(std=0.02)
        elif "post_feedforward_layernorm" in name or ("post_attention_layernorm" in name and "qwen" not in name):
            weight.sub_(0.9)
        elif "gemma" in name and "q_norm" in name:
            weight.mul_(0.1)
        elif "A_log" in name:
            weight.sub_(6)  # with no memory, a head's normed output would jump with the sign of one product
        elif "qwen" in name and ("out_proj" in name or "o_proj" in name or "down_proj" in name):
            weight.mul_(0.1)
    return model


def tokens(rows, count):
    return torch.randint(200_000, (rows, count), device="cuda")


def logits(model, ids, **media):
    """Those of eight steps of `generate`, and those of the peer's single pass over the same tokens."""
    output = model.generate(
        ids, max_new_tokens=8, eos_token_id=None, output_logits=True, return_dict_in_generate=True, **media
    )
    whole = stock_paths(model)(output.sequences[:, :-1], use_cache=False, logits_to_keep=8, **media).logits
    return torch.stack(output.logits, dim=1), whole


@torch.no_grad()
def agreement(model):
    ids = tokens(2, 2100)  # past every window
    _, first = timed(lambda: model.generate(ids[:1, :1000], max_new_tokens=8, eos_token_id=None))
    _, second = timed(lambda: model.generate(ids[:1, :777], max_new_tokens=8, eos_token_id=None))
    report("first calls", first_s=round(first, 1), other_length_s=round(second, 2))
    media = MuseGlimmerImageProcessor()(torch.randint(256, (3, 480, 640), dtype=torch.uint8), return_tensors="pt").to(
        "cuda"
    )
    markers = ids.new_full((1, int(media.image_grid_thw.prod()) // 4), model.config.image_token_id)
    report(
        "error of logits",
        one_row=relative_error(*logits(model, ids[:1])),
        two_rows=relative_error(*logits(model, ids)),
        picture=relative_error(*logits(model, torch.cat([ids[:1, :8], markers, ids[1:, :8]], dim=1), **media)),
        stock_cached=relative_error(*stock_paths(logits)(model, ids[:1])),
        closed_gates=relative_error(*(model(ids[:1], logits_to_keep=8, gates=gate).logits for gate in (0.0, 1.0))),
    )


@torch.no_grad()
def decode(model):
    parts = model.host.model.language_model.layers, model.host.lm_head, model.seams
    weights = sum(weight.nbytes for part in parts for weight in part.parameters())
    for rows, context in ((1, 1024), (16, 1024), (1, 32_768)):
        ids, read = tokens(rows, context), weights
        for layer in model(ids[:, :2], logits_to_keep=1).cache.layers:
            if hasattr(layer, "keys"):
                read += layer.keys.nbytes * (min(context, layer.sliding_window) if layer.is_sliding else context)
            else:
                read += 2 * layer.recurrent_states[0].nbytes  # read and written
        (ours, setup), (stock, _) = token_ms(model, ids, 4, 68), stock_paths(token_ms)(model, ids, 2, 8)
        figures = {"ms": ours, "stock_ms": stock, "read_gb": round(read / 1e9, 1), "first_four_tokens_s": setup}
        report(f"decode, {rows} x {context}", **figures, share_of_copy_rate=share_of_copy_rate(read, ours))
        release()


def compare(name, work, peer, repeats):
    figures = {}
    for side, call in {"": work, "stock_": peer}.items():
        if call is not None:
            peak, seconds = min((timed(partial(peak_gib, call)) for _ in range(repeats)), key=lambda pair: pair[1])
            figures |= {f"{side}s": round(seconds, 3), f"{side}peak_gib": peak}
    report(name, **figures, **({"speedup": round(figures["stock_s"] / figures["s"], 2)} if peer else {}))
    release()


@torch.no_grad()
def prefill(model):
    for count, repeats in ((8192, 3), (32_768, 1), (131_072, 1)):
        work = partial(model, tokens(1, count), logits_to_keep=1)
        compare(f"prefill, {count}", work, stock_paths(work) if count < 100_000 else None, repeats)


def training(model):
    stitches = [x for name, x in model.requires_grad_(False).named_parameters() if "put_stitch." in name]
    optimizer = torch.optim.AdamW([x.requires_grad_() for x in stitches], lr=0, fused=True)

    def step(ids):
        optimizer.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        return torch.cat([x.grad.flatten() for x in stitches])

    for seam in model.train().seams.values():
        seam.block.activation_checkpointing_enable({"use_reentrant": False})
    work = partial(step, tokens(1, 4096))
    report("error of gradients", stitches=relative_error(work(), stock_paths(work)()))
    compare("seam training, 4096, blocks checkpointed", work, stock_paths(work), 2)
    model.activation_checkpointing_enable()
    compare("seam training, 16384, all checkpointed", partial(step, tokens(1, 16_384)), None, 1)
    model.eval()


PARTS = {part.__name__: part for part in (agreement, decode, prefill, training)}

if __name__ == "__main__":
    report("card", **card())
    flagship = build()
    for part in sys.argv[1:] or PARTS:
        PARTS[part](flagship)
