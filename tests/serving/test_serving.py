"""`oblivion serve` through OpenAI's client, and `oblivion app` in a browser."""

import base64
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import omni
import openai
import pytest
import tiny
import torch
from playwright.sync_api import expect, sync_playwright
from processes import OBLIVION, blocks, free_port, listening

import oblivion
from oblivion.checkpoints.source import Source
from oblivion.serving.generator import TextGenerator
from oblivion.serving.page import seam_effects
from oblivion.serving.terminal import load_generator

PICTURE = omni.picture_file(omni.pixels(56, 84))


def asking(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def folder(saved):
    return saved("flagship")


def test_the_server_answers_eight_at_once_as_alone_and_stops_for_one_that_hangs_up(folder, tmp_path, capsys):
    pytest.importorskip("oblivion.serving.server", reason="it needs Transformers 5.27", exc_type=ImportError)
    generator, port = load_generator(Source(folder)), free_port()
    with listening(*OBLIVION, "serve", folder, "--port", port, port=port) as address:
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)
        (name,) = (model.id for model in client.models.list())

        def ask(content, **options):
            return client.chat.completions.create(model=name, messages=asking(content), **{"max_tokens": 8} | options)

        def streamed(content, **options):
            return "".join(x.choices[0].delta.content or "" for x in ask(content, stream=True, **options))

        questions = [f"Is {n} a </s>?" for n in range(8)]
        alone = [generator.reply(asking(x), max_new_tokens=8).text for x in questions]
        assert len(set(alone)) > 1
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda x: ask(x).choices[0].message.content, questions)) == alone
            together = list(pool.map(lambda n: streamed(questions[n], temperature=1, seed=n), range(8)))
        assert together == [streamed(x, temperature=1, seed=n) for n, x in enumerate(questions)]
        assert streamed(questions[0]) == alone[0]
        capsys.readouterr()
        exec(blocks("publishing.md", "python")[1].replace("8000", str(port)).replace('"model"', repr(name)))
        assert capsys.readouterr().out == generator.reply(asking("Hello"), max_new_tokens=16).text
        continued = client.post(
            "/completions", body={"model": folder.name, "prompt": "Once", "max_tokens": 8}, cast_to=object
        )
        assert continued["choices"][0]["text"] == generator.reply("Once", max_new_tokens=8).text

        def picture(url):
            return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]

        seen = ask(picture(f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}")).choices[0].message.content
        assert seen == oblivion.generate(folder, "What?", images=[PICTURE], max_new_tokens=8)
        (tmp_path / "picture.png").write_bytes(PICTURE)
        for content, options, message in [
            (picture(str(tmp_path / "picture.png")), {}, "never opened"),
            ("Hi", {"max_tokens": 10**6}, "4096"),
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


def test_a_seams_effect_is_the_change_in_each_tokens_log_probability():
    model, gates = tiny.attention_only(), {"llama": 0.5, "gemma": 1.0}
    reply = TextGenerator(model, tiny.tokenizer(), None).reply("Hello", max_new_tokens=4, gates=gates)

    def score(at, **closed):
        return model(reply.ids[:, :at], gates=gates | closed).logits[0, -1].log_softmax(-1)[reply.ids[0, at]]

    for name, effects in seam_effects(model, reply, gates).items():
        tiny.close(torch.tensor(effects), torch.stack([score(at) - score(at, **{name: 0.0}) for at in range(5, 9)]))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_space_runs_by_itself_and_its_page_works_in_a_browser(folder, tmp_path):
    space, port = oblivion.app(folder, space=tmp_path / "space"), free_port()
    script = (space / "app.py").read_text().replace('host="0.0.0.0"', f"port={port}")
    (space / "app.py").write_text(
        script.replace("import oblivion", "import oblivion\nassert 'space' in oblivion.__file__")
    )
    (tmp_path / "picture.png").write_bytes(PICTURE)
    flags = ["--disable-background-networking", "--disable-component-update"]
    with listening("app.py", port=port, cwd=space) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags, chromium_sandbox=os.geteuid() != 0
        )
        page, typed = browser.new_page(), "<b id='bold'>Hi</b>"
        page.route("**", lambda route: route.continue_() if route.request.url.startswith(address) else route.abort())
        page.set_default_timeout(120_000)
        page.goto(address)

        def answers(turn):
            page.locator("#prompt textarea").fill(typed)
            page.locator("#prompt textarea").press("Enter")
            expect(page.locator("#prompt textarea")).to_have_value("", timeout=120_000)
            expect(page.get_by_test_id("bot")).to_have_count(2 * turn)
            return page.get_by_test_id("bot").all_inner_texts()

        page.get_by_label("number input for New tokens").fill("12")
        page.locator("#prompt input[type=file]").set_input_files(tmp_path / "picture.png")
        page.locator("#prompt .thumbnail-item").first.wait_for()
        host, fusion = answers(1)
        want = oblivion.generate(folder, typed, images=[PICTURE], max_new_tokens=12)
        assert host != fusion
        assert fusion.strip() == want
        assert page.locator("#shades span").count() == 2 * 12
        assert page.locator("#bold").count() == 0 and page.get_by_text(typed).count() == 2

        page.get_by_role("button", name="Start over").click()
        expect(page.get_by_test_id("bot")).to_have_count(0)
        for name in ("qwen", "gemma"):
            page.get_by_label(f"number input for Gate of {name}").fill("0")
        host, fusion = answers(1)
        assert host == fusion
