"""Decoding in each family on a GPU, as a host with no seams and as the stock model, with random weights in bf16.

    python benchmarks/families.py [--no-stock] [FAMILY ...]

The stock model has a static cache and `torch.compile`. Each family has a process of its own, so that all compile at
once, and then they take turns to be timed. Together they need some 60 GB. Prints JSON Lines.
"""

import argparse
import multiprocessing
import warnings
from functools import partial

import shapes
import torch
from harness import card, report, share_of_copy_rate
from ordinary import best_ms

import oblivion

PROMPT_TOKENS = 512


def bytes_read(model):
    """Those of the weights that one token needs."""
    config = model.config.get_text_config()
    total = 0
    for name, weight in model.named_parameters():
        share = config.num_experts_per_tok / len(weight) if ".experts." in name else 1
        total += share * weight.nbytes
    return total


def measure(family, with_stock, all_compiled, turn):
    warnings.filterwarnings("ignore", module="torch")
    try:
        config = oblivion.OblivionConfig(host_config=shapes.family(family), seams=[], dtype="bfloat16")
        with torch.device("cuda"):
            ours = oblivion.OblivionForCausalLM._from_config(config).eval()
        ids = torch.randint(100_000, (1, PROMPT_TOKENS), device="cuda")
        works = {"ms": partial(best_ms, ours, ids)}
        if with_stock:
            works["stock_ms"] = partial(best_ms, stock_twin(ours, family), ids, cache_implementation="static")
        for work in works.values():
            work()
    finally:
        all_compiled.wait()
    with turn:
        times = {name: work() for name, work in works.items()}
        report(family, **times, share_of_copy_rate=share_of_copy_rate(bytes_read(ours), times["ms"]))
        torch.cuda.empty_cache()


def stock_twin(ours, family):
    """Transformers' own model, on the same tensors."""
    with torch.device("meta"):
        stock = type(ours.host)._from_config(shapes.family(family), dtype=torch.bfloat16).eval()
    stock.load_state_dict(ours.host.state_dict(), assign=True)
    for name, buffer in ours.host.named_buffers():
        module_name, _, attribute = name.rpartition(".")
        setattr(stock.get_submodule(module_name), attribute, buffer)
    return stock


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(shapes.FAMILIES))
    parser.add_argument("--no-stock", action="store_true")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    shared = not options.no_stock, context.Barrier(len(options.families)), context.Lock()
    processes = [context.Process(target=measure, args=(family, *shared)) for family in options.families]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    report("card", **card())


if __name__ == "__main__":
    main()
