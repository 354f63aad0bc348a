"""A vote's kernels and the shortlist for sampling, against their plain twins."""

import pytest
import tiny
import torch
import transformers as tf

from oblivion.fast import sampling

pytest.importorskip("triton")

from oblivion.fast import kernel_vote, vote

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:triton")


@pytest.fixture
def turn_on(monkeypatch):
    """Lets the vote's kernels run in fp32, over several blocks, and returns the list of their launches."""

    def turn_on():
        launched = []
        launch = kernel_vote.launch
        monkeypatch.setattr(kernel_vote, "launch", lambda *args, **more: launched.append(launch(*args, **more)))
        monkeypatch.setattr(kernel_vote, "BLOCK", 128)
        monkeypatch.setattr(vote, "triton_applies", lambda tensor: True)
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
        return launched

    return turn_on


@pytest.mark.parametrize(("gates", "launches"), [({"writer": 0.0}, 6), (None, 10)], ids=["one vote", "two"])
@torch.no_grad()
def test_the_kernels_give_the_plain_votes_logits(gates, launches, turn_on):
    """The donor's vocabulary is smaller, some groups have two tokens, and the host keeps some tokens."""
    model = tiny.voting().to(DEVICE)
    ids = tiny.ids(2, 3).to(DEVICE)
    want = model(ids, gates=gates).logits
    launched = turn_on()
    tiny.close(model(ids, gates=gates).logits, want)
    assert len(launched) == launches


@torch.no_grad()
def test_a_silent_vote_leaves_the_hosts_logits_as_they_are(turn_on):
    model = tiny.fusion(tiny.llama(), {"name": "v", "donor_config": tiny.llama()}, head={}).to(DEVICE)
    model.seams["v"].vote.share.zero_()
    ids = tiny.ids(1, 4).to(DEVICE)
    launched = turn_on()
    assert model(ids).logits.equal(model.host(ids).logits)
    assert launched


@pytest.mark.parametrize("top_p", [0.3, 0.9, 0.999])
def test_the_shortlist_leaves_the_probabilities_that_top_k_and_top_p_do(top_p):
    """Rounded scores tie often. PyTorch does not promise which of two equal scores it sorts first."""
    scores = (3 * torch.randn(6, 5000, device=DEVICE)).mul(2).round() / 2
    scores[0, 7:] = -torch.inf  # as a grammar leaves it
    stock = tf.LogitsProcessorList(
        [tf.TemperatureLogitsWarper(0.8), tf.TopKLogitsWarper(50), tf.TopPLogitsWarper(top_p)]
    )
    ours = sampling.with_shortlist(stock)
    assert len(ours) == 2
    got = ours(None, scores)
    assert got.sort().values.equal(stock(None, scores).sort().values)
    assert got[got.isfinite()].equal((scores / 0.8)[got.isfinite()])


def test_generate_samples_the_same_with_the_shortlist(captures, monkeypatch):
    model = tiny.rnj1().to(DEVICE)
    options = {
        "input_ids": tiny.ids(2, 5).to(DEVICE),
        "max_new_tokens": 12,
        "do_sample": True,
        "top_k": 9,
        "top_p": 0.8,
    }
    monkeypatch.setattr(sampling, "SHORTLIST", 16)
    torch.manual_seed(0)
    want = model.generate(**options, disable_compile=True)
    torch.manual_seed(0)
    assert model.generate(**options).equal(want)
    monkeypatch.setattr(sampling, "SHORTLIST", 1)  # which shows that it was in use
    assert model.generate(**options).equal(model.generate(options["input_ids"], max_new_tokens=12))
