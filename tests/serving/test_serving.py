"""`oblivion serve` through OpenAI's client, and the replies that it is made of."""

import base64
import time
from concurrent.futures import ThreadPoolExecutor

import omni
import openai
import pytest
import tiny
import torch
from processes import OBLIVION, blocks, free_port, listening

import oblivion
from oblivion.checkpoints.source import Source
from oblivion.serving.detokenizer import Detokenizer, Spelling
from oblivion.serving.generator import ReplyStreamer
from oblivion.serving.reply import StopFilter
from oblivion.serving.sampling import Sampling
from oblivion.serving.terminal import load_generator

PICTURE = omni.picture_file(omni.pixels(56, 84))


def asking(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def folder(saved):
    return saved("flagship")


@pytest.mark.parametrize(
    ("has_bf16", "asked", "expected"),
    [(False, None, torch.float32), (False, "bfloat16", torch.bfloat16), (True, None, torch.bfloat16)],
)
def test_a_cpu_without_bf16_answers_in_fp32(tmp_path, monkeypatch, has_bf16, asked, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    for part in (tiny.stock(tiny.llama()).to(torch.bfloat16), tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    assert load_generator(Source(tmp_path, dtype=asked)).model.dtype == expected


def test_the_server_answers_eight_at_once_as_alone_and_stops_for_one_that_hangs_up(folder, tmp_path, capsys):
    pytest.importorskip("oblivion.serving.server", reason="it needs Transformers 5.27", exc_type=ImportError)
    generator, port = load_generator(Source(folder)), free_port()
    with listening(*OBLIVION, "serve", folder, "--port", port, "--api-key", "secret", port=port) as address:
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="secret", max_retries=0)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="guess").models.list()
        (name,) = (model.id for model in client.models.list())

        def ask(content, **options):
            return client.chat.completions.create(model=name, messages=asking(content), **{"max_tokens": 8} | options)

        def streamed(content, **options):
            return "".join(x.choices[0].delta.content or "" for x in ask(content, stream=True, **options))

        questions = [f"Is {n} a </s>?" for n in range(8)]
        alone = [generator.reply(asking(x), Sampling(8)).text for x in questions]
        assert len(set(alone)) > 1
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda x: ask(x).choices[0].message.content, questions)) == alone
            together = list(pool.map(lambda n: streamed(questions[n], temperature=1, seed=n), range(8)))
        assert together == [streamed(x, temperature=1, seed=n) for n, x in enumerate(questions)]
        assert streamed(questions[0]) == alone[0]
        capsys.readouterr()
        exec(blocks("serving.md", "python")[1].replace("8000", str(port)).replace('"model"', repr(name)))
        assert capsys.readouterr().out == generator.reply(asking("Hello"), Sampling(16)).text
        continued = client.post(
            "/completions", body={"model": folder.name, "prompt": "Once", "max_tokens": 8}, cast_to=object
        )
        assert continued["choices"][0]["text"] == generator.reply("Once", Sampling(8)).text

        def picture(url):
            return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]

        seen = ask(picture(f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}")).choices[0].message.content
        assert seen == oblivion.generate(folder, "What?", images=[PICTURE], max_new_tokens=8)
        (tmp_path / "picture.png").write_bytes(PICTURE)
        for content, options, message in [
            (picture(str(tmp_path / "picture.png")), {}, "never opened"),
            ("Hi" * 20_000, {}, "at most 32,768"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                ask(content, **options)

        def seconds(tokens):
            started = time.monotonic()
            assert ask("Hi", max_tokens=tokens).usage.completion_tokens == tokens
            return time.monotonic() - started

        usual = seconds(40)
        with ask("Hi", max_tokens=4000, stream=True, temperature=1) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert seconds(40) < 20 * usual  # requests take turns, and that one would take 100 times as long


def decoding(tokenizer):
    return Detokenizer(Spelling(tokenizer), continues_prompt=False)


def test_a_reply_streams_and_never_shows_its_stop_string():
    tokenizer, shown = tiny.tokenizer(), []
    reply = ReplyStreamer(decoding(tokenizer), StopFilter(["\n\nUser:"], strip_leading_spaces=True), shown.append)
    for id in [1, *tokenizer(" One two\n\nthree\n\nUser:").input_ids]:
        reply.put(torch.tensor([id]))
    reply.end()
    assert "".join(shown) == reply.text == "One two\n\nthree"
    assert len(list(filter(None, shown))) > 2


def test_a_reply_is_its_content_alone_if_the_tokenizer_says_how_to_parse_it():
    tokenizer, shown = tiny.tokenizer(), []
    thought = {"open": "to=self<|patch|>", "close": "<|turn|>", "content": "text"}
    content = {"open": "to=user<|patch|>", "close": "</s>", "content": "text"}
    tokenizer.response_template = {
        "start_anchor": "assistant\n",
        "fields": {"reasoning_content": thought, "content": content},
    }
    reply = ReplyStreamer(decoding(tokenizer), StopFilter([]), shown.append)
    reply.keep_only_content(tokenizer, torch.tensor(tokenizer("<|turn|>assistant\n").input_ids))
    for id in [1, *tokenizer("to=self<|patch|>Let me see<|turn|>assistant to=user<|patch|>It is four</s>").input_ids]:
        reply.put(torch.tensor([id]))
    reply.end()
    assert "".join(shown) == reply.text == "It is four"
