"""The time for a token of a vote whose donor reads text, beside its two parents as stock models. Prints JSON.

    python benchmarks/text_vote_speed.py HOST DONOR

Only the parents' configs and tokenizers are read. The weights are random, and every model is made to write the same
reply, so that the donor has real text to tokenise. It runs in bf16 on a GPU, and in fp32 on a CPU.
"""

import json
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import oblivion

QUESTION = "A shop sells 48 pens in April, and half as many in May. How many is that in all? Answer with code too."
REPLY = """In April the shop sells 48 pens. In May it sells half as many, which is 48 / 2 = 24 pens.

**Total:** 48 + 24 = 72 pens.

```python
def total_pens(april):
    return april + april // 2
```"""
ROUNDS = 3


class Dictation:
    """A logits processor that makes the model write `ids`, and notes when each is due."""

    def __init__(self, ids):
        self.ids = ids
        self.times = []

    def __call__(self, input_ids, scores):
        scores[:, self.ids[len(self.times)]] = 1e9
        self.times.append(time.perf_counter())
        return scores


def token_times(model, tokenizer):
    messages = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
    dictation = Dictation(tokenizer(REPLY, add_special_tokens=False).input_ids)
    model.generate(**inputs, logits_processor=[dictation], max_new_tokens=len(dictation.ids), do_sample=False)
    return [later - earlier for earlier, later in pairwise(dictation.times)]


def main(host, donor):
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    models = {}
    for role, name in (("host", host), ("donor", donor)):
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=dtype).eval()
        models[role] = model, AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory() as scratch:
        recipe = {"host": models["host"], "seams": [{"name": "donor", "donor": models["donor"], "reads": "text"}]}
        fused = oblivion.fuse(recipe, Path(scratch, "fused"))
        fusion = oblivion.OblivionForCausalLM.from_pretrained(fused, dtype=dtype, device_map=device)
    models["fusion"] = fusion, models["host"][1]

    # The models take turns, so that a change in the machine's load falls on all alike.
    rounds = {role: [] for role in models}
    for _ in range(ROUNDS):
        for role, (model, tokenizer) in models.items():
            rounds[role].append(1000 * statistics.mean(token_times(model, tokenizer)))
    ms = {role: round(min(times), 2) for role, times in rounds.items()}
    print(json.dumps({"device": device, **ms, "over_the_sum": round(ms["fusion"] / (ms["host"] + ms["donor"]), 2)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
