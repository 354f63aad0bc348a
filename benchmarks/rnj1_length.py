"""RNJ-1 on long inputs, with random weights.

python benchmarks/rnj1_length.py gpu   the 8B shape: a 160k-token prefill and a 64k-token LoRA step, within 80 GB
python benchmarks/rnj1_length.py cpu   two small chunked layers, forward and backward, from 4k to 40k tokens
"""

import resource
import subprocess
import sys
import time

import shapes
import torch
from harness import card, peak_gib, release, report, timed
from peft import LoraConfig, get_peft_model

from oblivion import Rnj1Config, Rnj1ForCausalLM

H100_BYTES = 78 * 2**30  # what an 80 GB card leaves to PyTorch


def on_gpu():
    report("card", **card())
    release()
    torch.cuda.set_per_process_memory_fraction(min(1.0, H100_BYTES / torch.cuda.mem_get_info()[1]))
    with torch.device("cuda"):
        model = Rnj1ForCausalLM._from_config(shapes.rnj1_5(), dtype=torch.bfloat16).eval()
    ids = torch.randint(128_000, (1, 163_840), device="cuda")
    peak, seconds = timed(lambda: peak_gib(lambda: model.generate(ids[:, 1:], max_new_tokens=1)))
    report("prefill", tokens=ids.shape[1] - 1, peak_gib=peak, first_call_s=round(seconds, 1))

    release()
    model.activation_checkpointing_enable()
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer, ids = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad]), ids[:, :65_536]

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()

    peak, seconds = timed(lambda: peak_gib(step))
    report("LoRA step", tokens=ids.shape[1], peak_gib=peak, first_call_s=round(seconds, 1))


def on_cpu(tokens):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    types = {"layer_types": ["chunked_attention"] * 2, "num_hidden_layers": 2, "sliding_window": 1024}
    model = Rnj1ForCausalLM(Rnj1Config(vocab_size=512, head_dim=64, **sizes, **types))

    def step(length):
        ids, started = torch.randint(512, (1, length)), time.perf_counter()
        model(ids, labels=ids, use_cache=False).loss.backward()
        return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    (_, before), (seconds, after) = step(16), step(tokens)
    report("CPU step", tokens=tokens, seconds=round(seconds, 2), added_mib=round(after - before))


if __name__ == "__main__":
    if sys.argv[1:] == ["gpu"]:
        on_gpu()
    elif sys.argv[1:] == ["cpu"]:
        for tokens in (4000, 10_000, 20_000, 40_000):  # a process each, so that each has its own peak
            subprocess.run([sys.executable, __file__, "cpu", str(tokens)], check=True)
    else:
        on_cpu(int(sys.argv[2]))
