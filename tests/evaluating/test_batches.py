"""Batches that share prefixes and drop finished rows give what each row gives alone."""

import pytest
import tiny
import torch

from oblivion.evaluating import reply_cache
from oblivion.evaluating.decoding import Continuation, Decoder, ReplyRequest, batch_continuations, batch_replies
from oblivion.evaluating.grouped_queries import GroupedQueries

BUILDERS = {
    "learned positions": lambda: tiny.stock(tiny.gpt2()),
    "sliding window": lambda: tiny.stock(tiny.gemma()),
    "recurrent": lambda: tiny.stock(tiny.qwen()),
    "votes and a cut": tiny.voting,
}
SYSTEM = (20, 21, 22, 23, 24, 25)
PROMPTS = [(*SYSTEM, 30, 31, 32), (*SYSTEM, 40, 41, 42, 43, 44), (*SYSTEM, 30, 31, 32, 50), (*SYSTEM, 60, 61, 62)]


@pytest.fixture(scope="module", params=BUILDERS)
def decoder(request):
    return Decoder(BUILDERS[request.param]())


@pytest.mark.parametrize("prompts", [PROMPTS, [(70,), (71, 72)]], ids=["shared", "short"])
def test_likelihoods_are_those_of_each_row_alone(decoder, prompts):
    model = decoder.model
    likeliest = model(torch.tensor([prompts[0]])).logits[0, -1].argmax().item()
    requests = [Continuation(x, tokens) for x in prompts for tokens in [(likeliest,), (91,), (92, 93, 94)]]
    results = decoder.likelihoods(requests)
    for (prompt, tokens), result in zip(requests, results, strict=True):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        want = logits.log_softmax(-1)[range(len(tokens)), tokens].sum().item()
        assert result.log_probability == pytest.approx(want, abs=1e-3)
        assert result.is_greedy == (tuple(logits.argmax(-1).tolist()) == tokens)
    assert results[0].is_greedy


def test_replies_are_those_of_generate(decoder):
    requests = [ReplyRequest(prompt, length) for prompt, length in zip(PROMPTS, (1, 4, 2, 5), strict=True)]
    replies = decoder.replies(requests, lambda request, tokens: len(tokens) == request.max_new_tokens)
    for (prompt, length, _), reply in zip(requests, replies, strict=True):
        want = decoder.model.generate(torch.tensor([prompt]), max_new_tokens=length, eos_token_id=None)
        assert reply == want[0, len(prompt) :].tolist()


def test_shared_tokens_are_read_once_and_finished_rows_no_more():
    decoder = Decoder(tiny.stock(tiny.llama()))
    shapes = []
    decoder.model.get_input_embeddings().register_forward_hook(lambda _, args, out: shapes.append(tuple(args[0].shape)))
    prompts = [PROMPTS[0], PROMPTS[3]]
    decoder.likelihoods([Continuation(prompt, (letter, 99)) for prompt in prompts for letter in (90, 91, 92)])
    assert shapes == [(1, 6), (2, 2), (6, 2)]
    shapes.clear()
    decoder.replies([ReplyRequest(prompts[0], 1), ReplyRequest(prompts[1], 3)], lambda x, tokens: len(tokens) == x[1])
    assert shapes == [(1, 6), (2, 2), (2, 1), (1, 1), (1, 1)]


def test_a_batch_holds_prompts_of_similar_lengths():
    prompts = [(7,) * length for length in (900, 10, 12, 11, 901)]
    replies = batch_replies([ReplyRequest(prompt, 5) for prompt in prompts], batch_size=2)
    assert [[len(x.prompt) for x in batch] for batch in replies] == [[10, 11], [12], [900, 901]]
    choices = batch_continuations([Continuation(prompt, (8,)) for prompt in prompts], batch_size=9)
    assert [[len(x.prompt) for x in batch] for batch in choices] == [[10, 11, 12], [900, 901]]


def test_a_large_batch_that_outgrows_its_buffers_equals_the_stock_cache(decoder, monkeypatch):
    monkeypatch.setattr(reply_cache, "SPARE_TOKENS", 2)
    requests = [ReplyRequest((*SYSTEM, 30 + row), 1 + row // 2) for row in range(20)]

    def replies(batch):
        return decoder.replies(batch, lambda request, tokens: len(tokens) == request.max_new_tokens)

    together = replies(requests)
    monkeypatch.setenv("OBLIVION_PLAIN", "1")
    assert together[::3] == [replies([request])[0] for request in requests[::3]]
    assert [len(reply) for reply in together] == [request.max_new_tokens for request in requests]


@pytest.mark.parametrize(
    ("queries", "options", "is_grouped"),
    [
        (1, {"scale": 0.3}, True),
        (2, {}, False),
        (1, {"is_causal": True}, False),
        (1, {"attn_mask": torch.arange(6 * 7).view(6, 1, 7) % 4 > 0}, False),
    ],
)
def test_grouped_queries_attend_as_separate_heads_do(queries, options, is_grouped):
    query, key, value = torch.randn(3, 6, queries, 8), torch.randn(3, 2, 7, 8), torch.randn(3, 2, 7, 8)
    attend = torch.nn.functional.scaled_dot_product_attention
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile, GroupedQueries():
        result = attend(query, key, value, enable_gqa=True, **options)
    expected = attend(query, key.repeat_interleave(3, 1), value.repeat_interleave(3, 1), **options)
    torch.testing.assert_close(result, expected)
    [call] = [event for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    assert (call.input_shapes[0] == [3, 2, 3, 8]) == is_grouped
