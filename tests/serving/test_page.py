"""`oblivion app` in a browser, and the figures by which it shades."""

import os
import shutil
import time

import omni
import pytest
import tiny
import torch
from playwright.sync_api import expect, sync_playwright
from processes import free_port, listening

import oblivion
from oblivion.checkpoints.source import Source
from oblivion.serving.chat_session import FAILED, ChatSession
from oblivion.serving.generator import TextGenerator
from oblivion.serving.sampling import Sampling
from oblivion.serving.shading import seam_effects, vote_shares
from oblivion.serving.terminal import load_generator

PICTURE = omni.picture_file(omni.pixels(56, 84))
in_a_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
expect.set_options(timeout=120_000)


def test_a_seams_effect_is_the_change_in_each_tokens_log_probability():
    model, gates = tiny.attention_only(), {"llama": 0.5, "gemma": 1.0}
    reply = TextGenerator(model, tiny.tokenizer(), None).reply("Hello", Sampling(4, gates=gates))

    def score(at, **closed):
        return model(reply.ids[:, :at], gates=gates | closed).logits[0, -1].log_softmax(-1)[reply.ids[0, at]]

    for name, effects in seam_effects(model, reply, gates).items():
        tiny.close(torch.tensor(effects), torch.stack([score(at) - score(at, **{name: 0.0}) for at in range(5, 9)]))


@torch.no_grad()
def test_the_hosts_part_of_a_token_is_what_is_left_of_its_own_probability():
    model = tiny.fusion(tiny.llama(), {"name": "v", "donor_config": tiny.llama()}, head={"scale": 1.0})
    model.seams["v"].vote.weigh.weight.zero_(), model.seams["v"].vote.weigh.bias.zero_()
    reply = TextGenerator(model, tiny.tokenizer(), None).reply("Hello", Sampling(4))
    mixed, alone = (model(reply.ids, gates=x).logits[0, 4:-1].softmax(-1)[range(4), reply.ids[0, 5:]] for x in (1, 0))
    parts = vote_shares(model, reply, {"v": 1.0})
    tiny.close(parts[""], (1 - 0.9 / 2) * alone / mixed)
    tiny.close(parts["v"], 1 - parts[""])


def test_a_failure_is_told_in_plain_words_and_the_chat_goes_on(monkeypatch):
    generator, talk = TextGenerator(tiny.rnj1(), tiny.tokenizer(), None), ChatSession(["The model"], [])
    monkeypatch.setattr(generator, "reply", lambda *args, **options: 1 / 0)
    assert talk.ask(generator, "Hi", [], True)
    list(talk.answer(generator, Sampling(), {}))
    assert talk.status == FAILED and talk.ask(generator, "Again", [], True)


@pytest.fixture(scope="module")
def visit(saved, tmp_path_factory):
    """Opens the page of a Space that runs by itself."""
    space, port = oblivion.app(saved("voting"), space=tmp_path_factory.mktemp("app") / "space"), free_port()
    script = (space / "app.py").read_text().replace('host="0.0.0.0"', f"port={port}")
    (space / "app.py").write_text(
        script.replace("import oblivion", "import oblivion\nassert 'space' in oblivion.__file__")
    )
    flags = ["--disable-background-networking", "--disable-component-update"]
    with listening("app.py", port=port, cwd=space) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags, chromium_sandbox=os.geteuid() != 0
        )

        def visit(new_tokens=None, **options):
            page = browser.new_page(**options)
            page.route(
                "**", lambda route: route.continue_() if route.request.url.startswith(address) else route.abort()
            )
            page.set_default_timeout(120_000)
            page.goto(address)
            if new_tokens:
                page.get_by_role("button", name="Settings").click()
                page.get_by_label("number input for New tokens").fill(str(new_tokens))
            return page

        yield visit


def send(page, text):
    page.locator("#prompt textarea").fill(text)
    page.locator("#prompt textarea").press("Enter")
    expect(page.locator("#prompt textarea")).to_have_value("")


def answers(page, text):
    send(page, text)
    expect(page.get_by_role("status").filter(has_text="…")).to_have_count(0)
    expect(page.locator("#shades")).to_be_visible()
    return [side.get_by_test_id("bot").last.text_content().strip() for side in page.locator(".chat").all()]


@in_a_browser
def test_each_side_answers_from_its_own_earlier_replies(visit, saved, tmp_path):
    page, typed, generator = visit(12), "<b id='bold'>Hi</b>\n    indented", load_generator(Source(saved("voting")))
    (tmp_path / "picture.png").write_bytes(PICTURE)
    page.locator("#prompt input[type=file]").set_input_files(tmp_path / "picture.png")
    page.locator("#prompt .thumbnail-item").first.wait_for()
    first, second = answers(page, typed), answers(page, "More")
    assert first[0] != first[1]
    for side, options in enumerate([{"gates": 0.0}, {}]):
        talk = [{"role": "user", "content": [{"type": "image", "image": PICTURE}, {"type": "text", "text": typed}]}]
        assert first[side] == generator.reply(talk, Sampling(12, **options)).text
        talk += [{"role": "assistant", "content": first[side]}, {"role": "user", "content": "More"}]
        assert second[side] == generator.reply(talk, Sampling(12, **options)).text
    assert page.locator("#shades span").count() == 3 * 12  # the votes, and two seams that write
    assert page.locator("#bold").count() == 0 and page.locator(".said").first.inner_text() == typed

    page.get_by_role("button", name="Start over").click()
    expect(page.get_by_test_id("bot")).to_have_count(0)
    for name in ("voter", "writer", "cut"):
        page.get_by_label(f"number input for Gate of {name}").fill("0")
    host, fusion = answers(page, typed)
    assert host == fusion


@in_a_browser
def test_an_answer_can_be_stopped_or_cleared_and_a_second_visitor_waits(visit):
    page, other = visit(1024), visit(2)
    send(page, "Hi")
    expect(page.locator("#status")).to_contain_text("is writing")
    page.locator("#prompt textarea").fill("typed meanwhile")
    send(other, "Me too")
    expect(other.locator("#status")).to_contain_text("Waiting for the model")
    page.get_by_role("button", name="Stop", exact=True).click()
    expect(other.locator("#shades")).to_be_visible()
    expect(page.locator("#status")).to_have_text("Stopped.")
    assert 0 < len(page.get_by_test_id("bot").last.text_content().strip()) < 1024
    expect(page.locator("#prompt textarea")).to_have_value("typed meanwhile")
    for _ in range(8):
        send(page, "Hi")
        expect(page.locator("#status")).to_contain_text("is writing")
        page.get_by_role("button", name="Start over").click()
        expect(page.locator(".said")).to_have_count(0)
        time.sleep(0.6)
        assert page.locator(".said").count() == 0


@in_a_browser
def test_a_first_visitor_on_a_phone_finds_the_prompt_an_example_and_plain_errors(visit):
    page = visit(viewport={"width": 375, "height": 667})
    page.get_by_role("button", name="Try: What is").click()
    expect(page.locator("#prompt textarea")).to_have_value("What is the capital of Japan?")
    page.evaluate("scrollTo(0, 0)")
    box = page.locator("#prompt").bounding_box()
    assert box["y"] + box["height"] < 667 and page.evaluate("document.documentElement.scrollWidth") <= 375
    assert page.get_by_text("compare its answer").is_visible()
    for button in page.locator("button:visible").all():
        assert min(button.bounding_box()[x] for x in ("width", "height")) >= 43
        assert button.inner_text().strip() or button.get_attribute("aria-label")
    page.locator("#prompt textarea").fill("x" * 400_001)
    page.locator("#prompt textarea").press("Enter")
    expect(page.locator("#status")).to_contain_text("more than this model can read")
    assert page.locator(".toast-body").count() == 0 and len(page.locator("#prompt textarea").input_value()) == 400_001
