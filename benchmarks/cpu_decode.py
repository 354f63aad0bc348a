"""Decoding on the CPU with real weights: the demo's fusion, beside its stock host and its donor's layers alone."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from harness import report, token_ms
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache

import oblivion

CONTEXT, STEPS = 128, 48


@torch.no_grad()
def block_ms(stack):
    cache, stream = DynamicCache(), torch.randn(1, CONTEXT, stack.config.hidden_size)
    stack(inputs_embeds=stream, cache=cache)
    started = time.perf_counter()
    for _ in range(STEPS):
        stack(inputs_embeds=stream[:, :1], cache=cache)
    return (time.perf_counter() - started) / STEPS * 1000


with tempfile.TemporaryDirectory() as folder:
    out = oblivion.fuse(Path(__file__).resolve().parents[1] / "recipes/demo.yaml", Path(folder) / "fused")
    fusion, ids = oblivion.OblivionForCausalLM.from_pretrained(out), torch.randint(50_000, (1, CONTEXT))
    (seam,) = fusion.config.seams
    host = AutoModelForCausalLM.from_pretrained(fusion.config.host)
    block = AutoModel.from_pretrained(seam.donor, num_hidden_layers=len(seam.layers), dtype=torch.float32)
    rounds = [(token_ms(fusion, ids, 2, STEPS)[0], token_ms(host, ids, 2, STEPS)[0], block_ms(block)) for _ in range(7)]
    fused, host_alone, block_alone = (round(statistics.median(times), 1) for times in zip(*rounds, strict=True))
    report(
        "CPU decode",
        ms=fused,
        host_ms=host_alone,
        block_ms=block_alone,
        ratio=round(fused / (host_alone + block_alone), 3),
    )
