"""The server through OpenAI's client: each parameter against the model itself, and the batch against one alone."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import openai
import pytest
import tiny
import torch
import transformers as tf
from servers import HI, TOKENIZER, chat, complete, health, serving, until

from oblivion.integrations import batching
from oblivion.serving.engine import Engine
from oblivion.serving.job import Job
from oblivion.serving.sampling import Sampling

# The client says so of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:^deprecated$:DeprecationWarning")


@pytest.fixture(scope="module")
def served():
    with serving(tiny.voting()) as service:
        yield service


def greedy(model, prompt, change=lambda logits, made: logits, count=12):
    ids, made = TOKENIZER(prompt).input_ids, []
    for _ in range(count):
        made.append(int(change(model(torch.tensor([ids + made])).logits[0, -1].detach(), made).argmax()))
    return made


def text_of(ids):
    return TOKENIZER.decode(ids, skip_special_tokens=True)


@pytest.fixture
def script(monkeypatch):
    """Makes the model say a text."""

    def script(text):
        ids = TOKENIZER(text).input_ids
        monkeypatch.setattr(
            Job, "sample", lambda job, _, alike=(): torch.tensor([ids[x.new_token_count] for x in (job, *alike)])
        )
        return len(ids)

    return script


@pytest.fixture
def widths(monkeypatch):
    """How many rows ran together in each call that the batch made."""
    seen, rows = [], batching._Rows
    monkeypatch.setattr(batching, "_Rows", lambda spans, *more: seen.append(len(spans)) or rows(spans, *more))
    return seen


@pytest.fixture
def hold(served, monkeypatch):
    """Holds replies at their ninth token until so many are open."""

    def hold(count):
        draw, came = Job.sample, threading.Event()

        def held(job, logits, alike=()):
            if len(served.engine.jobs) >= count:
                came.set()
            elif any(len(x.ids) == x.prompt_length + 8 for x in (job, *alike)):
                until(lambda: came.is_set() or len(served.engine.jobs) >= count)
            return draw(job, logits, alike)

        monkeypatch.setattr(Job, "sample", held)

    return hold


def test_a_crowd_is_batched_and_each_gets_what_it_would_alone(served, widths, hold):
    kinds = [{}, {"temperature": 1, "seed": 5}, {"frequency_penalty": 1.5}, {"temperature": 2, "top_p": 0.5, "seed": 1}]
    asks = [{"prompt": "Once " * (n + 1), "max_tokens": 24, "logprobs": 2} | kinds[n % 4] for n in range(8)]
    alone = [complete(served, **ask).choices[0] for ask in asks]
    assert not widths
    hold(8)
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda ask: complete(served, **ask).choices[0], asks))
    assert max(widths) > 4
    until(lambda: not served.engine.manager.is_running())  # and the next crowd starts it again
    widths.clear()
    assert [x.text for x in complete(served, n=2, **asks[0]).choices] == [alone[0].text] * 2
    assert widths
    for got, want in zip(together, alone, strict=True):
        assert (got.text, got.logprobs.tokens) == (want.text, want.logprobs.tokens)
        assert got.logprobs.token_logprobs == pytest.approx(want.logprobs.token_logprobs, abs=1e-3)


def test_a_reply_in_progress_moves_to_the_batch_and_one_with_its_own_gates_runs_beside_it(served, widths, hold):
    options, shut = {"temperature": 1, "seed": 3, "max_tokens": 24}, {"generation_config": '{"gates": 0}'}
    hold(2)
    stream = complete(served, stream=True, **options)
    first = next(stream).choices[0].text
    hosts = complete(served, extra_body=shut).choices[0].text
    assert first + "".join(x.choices[0].text for x in stream) == complete(served, **options).choices[0].text
    assert set(widths) == {1}
    assert hosts == text_of(greedy(served.engine.model.host, "Once upon")) != complete(served).choices[0].text


def test_when_the_batch_fails_its_requests_go_on_in_turn_and_it_is_set_up_again(monkeypatch, capsys, widths):
    def fail(*arguments):
        raise torch.OutOfMemoryError("No room")

    with serving(model := tiny.rnj1()) as served:
        with monkeypatch.context() as short_of_memory:
            short_of_memory.setattr(batching, "_Rows", fail)
            short_of_memory.setattr(Engine, "_set_up_batching", fail)
            got = complete(served, ["One", "Two", "Three"])
            until(lambda: served.engine.manager is None)
            assert [x.text for x in got.choices] == [text_of(greedy(model, x)) for x in ("One", "Two", "Three")]
            assert len(complete(served, n=2).choices) == 2
            assert health(served) == (200, "degraded")
        until(lambda: health(served) == (200, "ok"))
        assert complete(served, ["One", "Two", "Three"]).choices == got.choices
        assert widths
    assert "now take turns: No room" in capsys.readouterr().err


def test_a_recurrent_model_says_why_its_requests_take_turns():
    with serving(model := tiny.flagship()) as served:
        assert "recurrent" in served.engine.why_unbatched
        assert [x.text for x in complete(served, ["a", "b"]).choices] == [text_of(greedy(model, x)) for x in "ab"]


def test_a_full_queue_answers_429_and_clients_that_hang_up_free_their_places(monkeypatch):
    draw = Job.sample
    monkeypatch.setattr(Job, "sample", lambda *args: time.sleep(0.5) or draw(*args))
    with serving(tiny.attention_only(), places=3) as served:
        options = {"max_tokens": 4000, "logit_bias": {str(TOKENIZER("a").input_ids[0]): 100}}
        streams = [complete(served, stream=True, **options) for _ in range(2)]
        with pytest.raises(openai.RateLimitError) as full:
            complete(served, n=2)
        assert full.value.code == "rate_limit_exceeded"
        with pytest.raises(openai.APITimeoutError):
            complete(served, timeout=1, **options)
        jobs = list(served.engine.jobs.values())
        for stream in streams:
            stream.close()
        scheduler = served.engine.manager.batch_processor.scheduler
        until(lambda: not (served.open_replies or served.engine.jobs or scheduler.has_pending_requests()))
        assert all(job.tokens_left > 10 for job in jobs)
        assert len(complete(served, n=3, max_tokens=1).choices) == 3


def test_penalties_and_biases_follow_the_reference(served):
    model, plain = served.engine.model, greedy(served.engine.model, "Once upon")

    def penalised(presence, frequency):
        def change(logits, made):
            counts = torch.bincount(torch.tensor(made, dtype=torch.long), minlength=len(logits))
            return logits - frequency * counts - presence * (counts > 0)

        return change

    results = set()
    for presence, frequency in [(0, 0), (2, 0), (-1, 0), (0, -1)]:
        got = complete(served, presence_penalty=presence, frequency_penalty=frequency, max_tokens=40).choices[0].text
        assert got == text_of(greedy(model, "Once upon", penalised(presence, frequency), 40))
        results.add(got)
    assert len(results) == 4
    banned = greedy(model, "Once upon", lambda logits, made: logits.index_fill(0, torch.tensor(plain[0]), -100))
    assert complete(served, logit_bias={str(plain[0]): -100}).choices[0].text == text_of(banned) != text_of(plain)
    assert complete(served, temperature=2, top_p=0, seed=-1).choices[0].text == text_of(plain)


def test_n_samples_differ_repeat_with_their_seed_and_follow_the_temperature(served):
    first, again = (complete(served, ["a", "bc"], n=3, temperature=1, seed=7) for _ in range(2))
    assert [x.index for x in first.choices] == list(range(6))
    assert len({x.text for x in first.choices}) == 6
    assert first.choices == again.choices
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (3, 72)
    options = {"n": 32, "max_tokens": 1, "temperature": 0.3, "logprobs": 0}
    drawn = [x.logprobs.token_logprobs[0] for n in range(8) for x in complete(served, seed=n, **options).choices]
    logprobs = served.engine.model(torch.tensor([TOKENIZER("Once upon").input_ids])).logits[0, -1].log_softmax(-1)
    expected = ((logprobs / 0.3).softmax(-1) * logprobs).sum().item()
    assert sum(drawn) / len(drawn) == pytest.approx(expected, abs=0.15)


def test_settings_that_are_left_out_are_the_models_own():
    model = tiny.rnj1()
    settings = {"repetition_penalty": 3.0, "suppress_tokens": [TOKENIZER.eos_token_id]}  # which always ends a reply
    prompt = torch.tensor([TOKENIZER("Once upon").input_ids])
    want = model.generate(prompt, max_new_tokens=12, eos_token_id=None, **settings)[0, -12:].tolist()
    unpenalised = model.generate(prompt, max_new_tokens=6, eos_token_id=None, **settings | {"repetition_penalty": 1.0})
    assert want[:6] != unpenalised[0, -6:].tolist()
    with serving(model, eos_token_id=want[5], **settings) as served:
        for choice in complete(served, n=2).choices:
            assert (choice.text, choice.finish_reason) == (text_of(want[: want.index(want[5]) + 1]), "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_ends_before_its_stop_string(served, script, stream):
    count = script("one é two. End three")

    def ask(**options):
        got = chat(served, max_tokens=count, logprobs=True, stream=stream, **options)
        choices = [x.choices[0] for x in (got if stream else [got])]
        text = "".join((x.delta if stream else x.message).content for x in choices)
        return (
            text,
            bytes(y for x in choices for entry in x.logprobs.content for y in entry.bytes),
            choices[-1].finish_reason,
        )

    assert ask(stop=["End", "two!"]) == ("one é two. ", "one é two. ".encode(), "stop")
    assert ask(stop="three!") == ("one é two. End three", "one é two. End three".encode(), "length")


def test_log_probabilities_are_the_models_and_echo_rates_the_prompt(served, monkeypatch):
    monkeypatch.setattr("oblivion.serving.solo.LOGPROB_CHUNK_TOKENS", 4)
    ids = TOKENIZER(prompt := "Once upé").input_ids
    made = greedy(served.engine.model, prompt, count=3)
    logprobs = served.engine.model(torch.tensor([ids + made])).logits[0, :-1].log_softmax(-1)
    want = logprobs[range(len(logprobs)), (ids + made)[1:]].tolist()
    for given, count in [(prompt, 3), (ids, 3), ([ids], 0)]:
        (choice,) = complete(served, given, echo=True, logprobs=2, max_tokens=count, temperature=0).choices
        assert choice.text == prompt + text_of(made[:count])
        assert choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(want[: len(ids) - 1 + count], abs=1e-3)
        assert choice.logprobs.tokens[5:9] == ["u", "p", "bytes:\\xc3", "bytes:\\xa9"]
        assert choice.logprobs.text_offset[5:9] == [5, 6, 7, 8]
        assert max(choice.logprobs.top_logprobs[1].values()) == pytest.approx(logprobs[0].max().item(), abs=1e-3)
    entry = chat(served, logprobs=True, top_logprobs=3).choices[0].logprobs.content[0]
    asked = torch.tensor([TOKENIZER.apply_chat_template(HI, add_generation_prompt=True).input_ids])
    best = served.engine.model(asked).logits[0, -1].log_softmax(-1).topk(3).values.tolist()
    assert [x.logprob for x in (entry, *entry.top_logprobs)] == pytest.approx([best[0], *best], abs=1e-3)


def test_a_stream_ends_with_its_usage_and_a_developer_is_the_system(served):
    *pieces, last = chat(served, stream=True, n=2, stream_options={"include_usage": True})
    assert (last.choices, last.usage.completion_tokens) == ([], 24)
    assert sorted(x.choices[0].index for x in pieces if x.choices[0].finish_reason == "length") == [0, 1]
    system, developer = (chat(served, [{"role": x, "content": "Be brief"}, *HI]) for x in ("system", "developer"))
    assert (system.choices, system.usage) == (developer.choices, developer.usage)


TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
WITH_TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for x in m.tool_calls or [] %}{{ x.function.arguments.a }}{% endfor %}{% endfor %}<|im_start|>assistant\n"
)


def test_a_fusion_keeps_its_hosts_way_of_parsing_reasoning_and_tool_calls(script):
    host = tf.Qwen3Config(**tiny.TOKENS, **tiny.HEADS, hidden_size=32, head_dim=8, num_hidden_layers=2)
    model = tiny.fusion(host, tiny.seam("a", tiny.llama(), 0, 1, 0))
    with serving(model, tiny.tokenizer(chat_template=WITH_TOOLS), eos_token_id=2) as served:
        options = {"tools": TOOLS, "max_tokens": script(f"<think>Hmm</think>\n\nAdding.\n{CALL}\n{CALL}</s>")}
        (choice,) = (whole := chat(served, **options)).choices
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hmm", "Adding.", "tool_calls")
        assert [(x.function.name, x.function.arguments) for x in message.tool_calls] == [("add", '{"a": 1}')] * 2
        deltas = [x.choices[0].delta for x in chat(served, stream=True, **options)]
        assert "".join(x.content or "" for x in deltas) == "Adding."
        assert [(y.index, y.function.name) for x in deltas for y in x.tool_calls or []] == [(0, "add"), (1, "add")]
        assert len(chat(served, parallel_tool_calls=False, **options).choices[0].message.tool_calls) == 1
        unaided = chat(served, tool_choice="none", **options)
        assert unaided.choices[0].message.tool_calls is None and CALL in unaided.choices[0].message.content
        assert unaided.usage.prompt_tokens < whole.usage.prompt_tokens
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "1"}
        later = chat(served, [*HI, message.model_dump(), result], **options).usage.prompt_tokens
        assert later - whole.usage.prompt_tokens == len("<|im_start|>assistant\nAdding.11<|im_start|>tool\n1")
        cut = chat(served, tools=TOOLS, max_tokens=script(CALL[:25])).choices[0]
        assert (cut.message.content, cut.finish_reason) == ('{"name": "add"', "length")


@pytest.mark.parametrize(
    ("ask", "name", "value"),
    [
        *((chat, "response_format", {"type": kind}) for kind in ("yaml", "json_schema")),
        (chat, "response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "dict"}}}),
        (
            chat,
            "response_format",
            {"type": "json_schema", "json_schema": {"schema": {"not": {"const": 1}}, "strict": True}},
        ),
        (chat, "tool_choice", "required"),
        (chat, "stop_token_ids", [99999]),
        (chat, "reasoning_effort", "high"),
        (chat, "top_logprobs", 2),
        (chat, "store", True),
        (chat, "audio", {"voice": "alloy"}),
        (chat, "chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
        (chat, "logit_bias", {"99999": 1}),
        (chat, "logit_bias", {"a": 1}),
        (chat, "n", 0),
        (chat, "n", 33),
        (chat, "temperature", "1"),
        (chat, "stop", ["a"] * 33),
        (chat, "generation_config", '{"num_beams": 2}'),
        (chat, "messages", []),
        (chat, "messages", [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{}"}}]}]),
        (chat, "messages", [{"role": "user", "content": "Hi", "colour": "red"}]),
        (complete, "suffix", "end"),
        (complete, "best_of", 2),
        *((complete, "prompt", prompt) for prompt in ("", [], [[]], [-1], [1.5], ["a", 1], {"a": 1}, [5] * 40_000)),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:20],
)
def test_what_cannot_be_done_gets_a_400_that_names_it(served, ask, name, value):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(served, extra_body={name: value})
    assert refused.value.body.keys() == {"message", "type", "param", "code"}
    assert refused.value.param == name


def test_the_key_guards_all_but_health_and_every_error_has_openais_shape():
    with serving(tiny.rnj1(), key="key") as served:

        def status(path, body=None, key="key", **headers):
            request = Request(served.address + path, body, {"Authorization": f"Bearer {key}"} | headers)
            try:
                return urlopen(request).status
            except HTTPError as error:
                assert json.load(error)["error"].keys() == {"message", "type", "param", "code"}
                return error.code

        assert [status(path, key="wröng") for path in ("/health", "/v1/models", "/nothing")] == [200, 401, 401]
        assert [status(x) for x in ("/v1/models/org/tiny", "/v1/models/other", "/nothing")] == [200, 404, 404]
        assert status("/v1/completions") == 405
        assert status("/v1/completions", b"{}", **{"Content-Length": str(10**9)}) == 413
        bodies = [b"{", b"[]", b"[" * 10**5, b"\xff", b'{"prompt": "a", "top_p": NaN}', b'{"prompt": "\\ud800"}']
        bodies += [b'{"prompt": "a", "\\ud800": 1}', b'{"prompt": "a", "user": "\\ud800", "n": true}']
        assert {status("/v1/completions", body) for body in bodies} == {400}
        assert status("/v1/completions", b'{"prompt": "a", "max_tokens": 1, "stop": null, "user": "me"}') == 200


def test_nothing_of_a_finished_job_is_kept(served):
    async def run():
        jobs = [Job([50 + n] * 300, Sampling(2)) for n in range(4)]

        async def follow(job):
            with served.engine.running(job):
                while not isinstance(await job.events.get(), str):
                    pass

        await asyncio.gather(*map(follow, jobs))

    asyncio.run(run())
    manager = served.engine.manager
    until(lambda: not manager.batch_processor.scheduler.has_pending_requests())
    assert not (
        served.engine.jobs
        or served.engine.batched_jobs
        or manager.batch_processor.cache.layer_to_allocator[0].block_table
    )


def test_lm_evaluation_harness_scores_over_http_as_it_does_directly(served, tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    TOKENIZER.save_pretrained(tmp_path)
    remote = LocalCompletionsAPI(
        base_url=f"{served.address}/v1/completions", model="tiny", tokenizer=str(tmp_path), batch_size=2, max_retries=1
    )
    direct = HFLM(tiny.voting(), tokenizer=TOKENIZER, backend="causal")
    pairs = [("Once upon", " a time"), ("The sky is", " blue"), ("Two", "s")]
    asks = [Instance("loglikelihood", {}, pair, n) for n, pair in enumerate(pairs)]
    for got, want in zip(remote.loglikelihood(asks), direct.loglikelihood(asks), strict=True):
        assert got == (pytest.approx(want[0], abs=1e-3), want[1])
    ask = Instance("generate_until", {}, ("Once upon", {"until": ["never"], "max_gen_toks": 12}), 0)
    assert remote.generate_until([ask]) == [text_of(greedy(served.engine.model, "Once upon"))]
