"""Decoding in graphs with a donor that reads text, against one plain pass. Without a GPU, graphs are re-run."""

import pytest
import tiny
import torch
import transformers as tf

import oblivion
from oblivion import oblivion_tree
from oblivion.fast import graph_cache, graph_pages, graph_text, graphs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = 0.03 if DEVICE == "cuda" else 1e-3  # on a GPU, Triton multiplies fp32 as tf32
OPTIONS = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
HOST_MERGES = [("i", "n"), ("t", "in"), ("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("in", "g")]
DONOR_MERGES = [("t", "h"), ("th", "e"), ("th", "i"), ("Ġ", "the"), ("n", "g")]
PROMPTS = ["the thin th", "in the tin thing", "t"]
TEXT = " the thing in the tin, then thinking"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:triton", "error:This model runs without")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Beside the donor that reads text, which has a sliding window, one reads the host's tokens."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 2}
    host = tiny.stock(tiny.llama(**sizes)), tiny.tokenizer(HOST_MERGES)
    sliding = tf.MistralConfig(**tiny.TOKENS | tiny.HEADS | sizes, sliding_window=7)
    seams = [
        {"name": "text", "donor": (tiny.stock(sliding, 1), tiny.tokenizer(DONOR_MERGES)), "weight": 0.6},
        {"name": "tokens", "donor": (tiny.stock(tiny.llama(), 2), host[1]), "weight": 0.3, "reads": "tokens"},
    ]
    return oblivion.fuse({"host": host, "seams": seams}, tmp_path_factory.mktemp("text") / "fused")


@pytest.fixture
def model(folder, monkeypatch):
    """Its slots and its tree's stores run out, and the tree is pruned, within a few steps."""
    for module in (graphs, graph_cache, graph_pages):
        monkeypatch.setattr(module, "GRAPH_TOKENS", 16)
    monkeypatch.setattr(oblivion_tree, "SPARE_NODES", 0)
    monkeypatch.setattr(oblivion_tree, "MIN_NODES_TO_PRUNE", 30)
    monkeypatch.setattr(oblivion_tree, "REMEMBERED_CALLS", 2)
    return oblivion.OblivionForCausalLM.from_pretrained(folder).to(DEVICE)


@pytest.fixture
def node_counts(monkeypatch):
    """How many nodes each step of the donor's graphs had."""
    counts = []
    run = graph_text.TreeGraphs.__call__
    monkeypatch.setattr(graph_text.TreeGraphs, "__call__", lambda *args: counts.append(len(args[-1])) or run(*args))
    return counts


class Dictation:
    def __init__(self, ids):
        self.ids = iter(ids)

    def __call__(self, input_ids, scores):
        return scores.index_fill(1, torch.tensor([next(self.ids)], device=scores.device), 1e4)


@pytest.mark.parametrize(("rows", "with_kernels"), [(1, False), (3, False), (1, True)])
@torch.no_grad()
def test_generate_gives_the_logits_of_one_pass(model, rows, with_kernels, kernels, captures, node_counts):
    tokenizer = tiny.tokenizer(HOST_MERGES)
    inputs = tokenizer(PROMPTS[:rows], padding=True, padding_side="left", return_tensors="pt").to(DEVICE)
    reply = tokenizer.encode(TEXT, add_special_tokens=False)
    if with_kernels:
        kernels.add("on")
    output = model.generate(**inputs, logits_processor=[Dictation(reply)], max_new_tokens=len(reply), **OPTIONS)
    kernels.discard("on")

    mask = torch.nn.functional.pad(inputs.attention_mask, (0, len(reply)), value=1)
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    whole = model(output.sequences, mask, positions, use_cache=False).logits
    tiny.close(torch.stack(output.logits, dim=1), whole[:, -len(reply) - 1 : -1], TOLERANCE)
    assert captures and max(node_counts) > rows  # so some new nodes followed others of the same step
    assert ("attend_step" in kernels) == with_kernels

    following = model(output.sequences[:, -1:], mask, positions[:, -1:], cache=output.cache).logits
    tiny.close(following, whole[:, -1:], TOLERANCE)


def test_a_closed_gate_and_drafts_change_nothing(model, captures, node_counts):
    ids = tiny.tokenizer(HOST_MERGES)(PROMPTS[0] * 2, return_tensors="pt").input_ids.to(DEVICE)
    for options in ({"gates": {"text": 0.0}}, {"prompt_lookup_num_tokens": 3}):
        got = model.generate(ids, max_new_tokens=10, **options, **OPTIONS)
        want = model.generate(ids, max_new_tokens=10, disable_compile=True, **options, **OPTIONS)
        tiny.close(got.logits, want.logits, TOLERANCE)
    assert captures and not node_counts


def test_a_batch_gives_what_each_request_gets_alone(model, captures, node_counts):
    prompts = tiny.tokenizer(HOST_MERGES)(PROMPTS).input_ids
    config = tf.GenerationConfig(max_new_tokens=14, eos_token_id=-1)
    batching = tf.ContinuousBatchingConfig(return_logprobs=True, page_size=4, num_blocks=40)
    for prompt, got in zip(prompts, model.generate_batch(prompts, config, batching).values(), strict=True):
        want = model.generate(torch.tensor([prompt], device=DEVICE), max_new_tokens=14, disable_compile=True, **OPTIONS)
        assert got.generated_tokens == want.sequences[0, -14:].tolist()
        tiny.close(torch.tensor(got.logprobs), torch.cat(want.logits).log_softmax(-1).amax(-1).cpu(), TOLERANCE)
    assert captures and node_counts
