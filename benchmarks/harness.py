"""What the benchmarks share: timing, the card's two ceilings, and the report."""

import gc
import json
import os
import statistics
import time
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from torch.nn.attention import sdpa_kernel

from oblivion.fast.switch import WITHOUT_CUDNN


def timed(work):
    """The result of one call, and the seconds until the GPU has finished it."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return result, time.perf_counter() - started


def milliseconds(works, rounds=5, calls=4):
    """Each work's median time. They take turns, so that all meet the card at the same temperature."""

    def repeat(work):
        for _ in range(calls):
            work()

    times = {name: [] for name in works}
    for _ in range(1 + rounds):
        for name, work in works.items():
            times[name].append(timed(lambda work=work: repeat(work))[1] * 1000 / calls)
    return {name: round(statistics.median(seen[1:]), 4) for name, seen in times.items()}


def stock_paths(work):
    """`work` with every fast path off, which leaves Transformers' own modules and eager decoding."""

    def plainly(*args, **kwargs):
        # cuDNN's attention plans anew for each length of a growing cache, which would slow the peer.
        with mock.patch.dict(os.environ, OBLIVION_PLAIN="1"), sdpa_kernel(WITHOUT_CUDNN):
            return work(*args, **kwargs)

    return plainly


def token_ms(model, ids, short, long, **options):
    """The time for a token in `generate`, from token `short` to `long`, and the seconds from token 1 to `short`."""
    arrivals = []
    streamer = SimpleNamespace(put=lambda _: arrivals.append(time.perf_counter()), end=lambda: None)
    options = {"do_sample": False, "eos_token_id": None, **options}
    model.generate(ids, max_new_tokens=long + 2, streamer=streamer, **options)
    return round((arrivals[long] - arrivals[short]) / (long - short) * 1000, 3), round(arrivals[short] - arrivals[1], 3)


def release():
    gc.collect()
    torch.cuda.empty_cache()


def peak_gib(work):
    """The most memory in use during one call, weights included."""
    torch.cuda.reset_peak_memory_stats()
    work()
    return round(torch.cuda.max_memory_allocated() / 2**30, 2)


def relative_error(got, want):
    return float(f"{(got.float() - want.float()).norm() / want.float().norm():.2g}")


def graphed(work):
    """`work` as a CUDA graph. Capturing fails if it waits for the host."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


@cache
def card():
    """The card and its ceilings. The copy rate counts bytes read and bytes written."""
    source, target = torch.empty(2, 2**31, dtype=torch.uint8, device="cuda")
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    times = milliseconds({"copy": lambda: target.copy_(source), "product": lambda: matrix @ matrix}, calls=10)
    return {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "copy_tb_s": round(2 * source.nbytes / times["copy"] / 1e9, 3),
        "product_tflop_s": round(2 * 8192**3 / times["product"] / 1e9),
    }


def share_of_copy_rate(read_bytes, ms):
    return round(read_bytes / ms / 1e9 / card()["copy_tb_s"], 3)


def report(name, **figures):
    """One line of JSON."""
    print(json.dumps({"work": name, **figures}), flush=True)
