"""`oblivion serve` under load. Prints JSON Lines.

    python benchmarks/serving.py MODEL --clients 8 --prompt 20 100 --new 64
    python benchmarks/serving.py    # on a GPU: 64 clients of the cut in ordinary.py
    python benchmarks/serving.py --tokenizers HOST DONOR    # the same for its vote, with these models' tokenizers

All clients ask at once as soon as the server is ready, for several rounds, and then up to eight ask in turn. The same
prompts also run as one padded batch in `generate`.
With --requests N, that many short ones follow, and the server's memory is read as they go.
"""

import argparse
import asyncio
import random
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager

import openai
import psutil
import torch
from harness import report
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, TokenizersBackend

import oblivion
from oblivion.checkpoints.loading import load_model
from oblivion.checkpoints.source import Source


def save_ordinary(folder):
    from ordinary import CUT, build, shapes

    words = Tokenizer(models.WordLevel({str(n): n for n in range(152_000)} | {"a": 152_000}, "a"))
    for part in (build(shapes.qwen3(), CUT), TokenizersBackend(tokenizer_object=words)):
        part.save_pretrained(folder)
    return folder


def save_vote(folder, tokenizer_names):
    """With two different tokenizers, the donor reads text. Each vocabulary is as large as its tokenizer's."""
    import shapes

    parents = []
    for config, name in zip((shapes.qwen3(), shapes.llama3_3b()), tokenizer_names, strict=True):
        tokenizer = AutoTokenizer.from_pretrained(name)
        config.vocab_size = len(tokenizer)
        config.eos_token_id = tokenizer.eos_token_id
        with torch.device("cuda"):
            parents.append((AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), tokenizer))
    return str(oblivion.fuse({"host": parents[0], "seams": [{"name": "donor", "donor": parents[1]}]}, f"{folder}/vote"))


def padded_seconds(source, prompts, new):
    model = load_model(source)
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(x)) + x for x in prompts], device=model.device)
    times = []
    for count in (16, new, new):
        started = time.perf_counter()
        model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=count, eos_token_id=None).tolist()
        times.append(time.perf_counter() - started)
    return min(times[1:])


@contextmanager
def server(model, dtype):
    command = [sys.executable, "-m", "oblivion.cli.main", "serve", model, "--port", "0", "--dtype", dtype]
    started = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            report("starting the server", seconds=round(time.perf_counter() - started, 1))
            yield openai.AsyncOpenAI(base_url=address, api_key="unused", max_retries=0), psutil.Process(process.pid)
        finally:
            process.kill()


async def load(client, process, options, prompts, ends):
    async def ask(prompt, new=options.new):
        """The seconds until the first text."""
        started, first = time.perf_counter(), None
        settings = {"model": options.model, "max_tokens": new, "temperature": 0, "logit_bias": ends, "stream": True}
        # As bytes, since making objects of all clients' chunks would take this process longer than the server takes.
        create = client.completions.with_streaming_response.create
        async with create(prompt="", extra_body={"prompt": prompt}, **settings) as response:
            body = b""
            async for piece in response.iter_bytes():
                first, body = first or time.perf_counter() - started, body + piece
        assert b'"finish_reason": "length"' in body, body[-300:]
        return first

    async def in_turn(prompts):
        return [await ask(prompt) for prompt in prompts]

    def at_once(prompts):
        return asyncio.gather(*map(ask, prompts))

    for name, run, count in [*[("at once", at_once, None)] * options.rounds, ("in turn", in_turn, 8)]:
        asked, started = prompts()[:count], time.perf_counter()
        firsts = await run(asked)
        speed = round(len(asked) * options.new / (time.perf_counter() - started), 1)
        waits = {"median": statistics.median(firsts), "most": max(firsts)}
        report(f"clients {name}", tokens_a_second=speed, first_token_s={x: round(y, 2) for x, y in waits.items()})
    sizes = []
    for _ in range(options.requests // options.clients):
        await asyncio.gather(*(ask(prompt[:8], 4) for prompt in prompts()))
        sizes.append(round(process.memory_info().rss / 2**20))
    if sizes:
        report(f"{options.requests:,} requests", resident_mb=[*sizes[:: -(-len(sizes) // 5)], sizes[-1]])


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--tokenizers", nargs=2, metavar=("HOST", "DONOR"))
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--prompt", type=int, nargs=2, default=(50, 600), help="the fewest and the most tokens")
    parser.add_argument("--new", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=4, help="at once")
    parser.add_argument("--requests", type=int, default=0)
    parser.add_argument("--dtype", default="bfloat16" if torch.cuda.is_available() else "float32")
    options = parser.parse_args()
    if options.tokenizers:
        options.model = save_vote(scratch, options.tokenizers)
    options.model = options.model or save_ordinary(scratch)
    source = Source(options.model, dtype=options.dtype)
    draw = random.Random(0)
    lengths = [draw.randint(*options.prompt) for _ in range(options.clients)]

    def prompts():
        """New tokens each time, so that no prompt is found in the cache."""
        return [draw.choices(range(100, source.config.vocab_size // 2), k=length) for length in lengths]

    seconds = padded_seconds(source, prompts(), options.new)
    report("one padded batch", tokens_a_second=round(options.clients * options.new / seconds, 1))
    torch.cuda.empty_cache()
    ends = source.generation_config().eos_token_id
    ends = {str(id): -100 for id in (ends if isinstance(ends, list) else [ends]) if id is not None}
    with server(options.model, options.dtype) as (client, process):
        asyncio.run(load(client, process, options, prompts, ends))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "^deprecated$")  # as OpenAI's client calls /v1/completions
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
