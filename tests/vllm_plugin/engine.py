"""Runs a folder in vLLM, and compares what it says with our own model."""

import json
from contextlib import contextmanager

import omni
import tiny
import torch
from PIL import Image
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.plugins import load_general_plugins

from oblivion.vllm_plugin import model as classes
from oblivion.vllm_plugin.config import host_config_for_vllm

TOLERANCE = 2e-4
# Prompts cross blocks of the cache, and are read in chunks, beside other requests' decoding.
SMALL = {"max_model_len": 96, "max_num_batched_tokens": 24, "max_num_seqs": 4, "block_size": 32}
SMALL |= {"kv_cache_memory_bytes": 2**24}
PROMPTS = [tiny.ids(length, seed=length).tolist() for length in (70, 1, 9, 33)]
PICTURE = Image.fromarray(omni.pixels(56, 84))
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=-1, detokenize=False)


def saved(model, folder, companion=None, **options):
    model.save_pretrained(folder, **options)
    (companion or tiny.tokenizer()).save_pretrained(folder)
    return folder


@contextmanager
def running(folder, **options):
    llm, fields = None, json.loads((folder / "config.json").read_text())
    load_general_plugins()
    if fields["model_type"] == "oblivion":  # vLLM would start a process to look at the class, as it does for a server
        [name] = host_config_for_vllm(fields).architectures
        ModelRegistry.register_model(name, getattr(classes, name))
    try:
        yield (llm := LLM(str(folder), **SMALL | {"dtype": "float32", "max_logprobs": -1} | options))
    finally:
        if llm:
            llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def ask(llm, prompts=PROMPTS):
    return llm.generate(prompts, GREEDY, use_tqdm=False)


@torch.no_grad()
def log_probabilities(model, prompt, said, gates=None, **media):
    """Ours, at each token that was said. In two calls, since a marker that was sampled has no picture."""
    gated = {"gates": gates} if gates else {}
    first = model(torch.tensor([prompt]), use_cache=True, **gated, **media)
    rest = model(torch.tensor([said[:-1]]), cache=first.cache, **gated)
    return torch.cat([first.logits[0, -1:], rest.logits[0]]).log_softmax(-1)


def difference(model, reply, **inputs):
    """The largest in log-probability, over the vocabulary and the reply's tokens. Infinite if ours would differ."""
    said = reply.outputs[0]
    ours = log_probabilities(model, reply.prompt_token_ids, said.token_ids, **inputs)
    theirs = torch.tensor([[step[id].logprob for id in range(len(step))] for step in said.logprobs])
    return (ours - theirs).abs().max().item() if ours.argmax(-1).tolist() == list(said.token_ids) else torch.inf


def near(differences):
    print(f"largest difference: {differences.max():.1e}")  # `pytest -rP` shows it
    assert differences.max() < TOLERANCE


def agree(model, replies, **inputs):
    near(torch.tensor([difference(model, reply, **inputs) for reply in replies]))


def every_seam_counts(model, replies, **inputs):
    """The comparison fails with any one of our seams closed."""
    for name in [seam.name for seam in model.config.seams if seam.gate]:
        assert max(difference(model, x, gates={name: 0}, **inputs) for x in replies) > 50 * TOLERANCE, name
