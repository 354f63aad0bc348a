"""`oblivion app` in a browser, and the figures by which it shades."""

import os
import shutil
import threading
import time

import omni
import pytest
import tiny
import torch
from playwright.sync_api import expect, sync_playwright
from processes import free_port, listening
from relay import Relay

import oblivion
from oblivion.checkpoints.source import Source
from oblivion.serving import chat_session
from oblivion.serving.chat_session import ChatSession, ChatStore, Settings
from oblivion.serving.generator import TextGenerator
from oblivion.serving.message_html import message_html
from oblivion.serving.sampling import Sampling
from oblivion.serving.shading import parent_labels, seam_effects, vote_shares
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


def test_the_key_names_each_model_and_none_of_the_servers_folders():
    seams = [
        {"name": "a", "donor_config": tiny.llama(), "donor": "ibm-granite/granite-4.0-350m"},
        {"name": "b", "donor_config": tiny.llama()},
        tiny.seam("c", tiny.llama(), 1, 2, 1, control="random-donor") | {"donor": "some/model"},
    ]
    config = oblivion.OblivionConfig(host_config=tiny.llama(), seams=seams, host="/home/me/SmolLM2")
    assert list(parent_labels(config).values()) == [
        "SmolLM2 (the host)",
        "granite-4.0-350m (the donor a)",
        "the donor b",
        "the donor c",
    ]


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("a `<b>` *c*", "a <code>&lt;b&gt;</code> *c*"),
        ("So:\n```py\nx = `y`\n```\nDone", "So:\n<div class='code fenced'>x = `y`\n</div>Done"),
        ("````\n```\n````", "<div class='code fenced'>```\n</div>"),
        ("```\nunfinished", "<div class='code fenced'>unfinished</div>"),
        ("if x:\n    y", "<div class='code'>if x:\n    y</div>"),
        ("- a\n    - b", "- a\n    - b"),
    ],
)
def test_code_is_marked_and_nothing_else_is(text, html):
    assert message_html(text).replace("&#10;", "\n") == f"<div class='said'>{html}</div>"


@pytest.fixture(scope="module")
def seeing(saved):
    return load_generator(Source(saved("voting")))


def new_chat(generator):
    return ChatSession(generator, ["The host alone", "The fusion"], [], Settings())


def few_tokens(generator):
    return Settings(3, gates={seam.name: 1.0 for seam in generator.model.config.seams})


def test_a_failure_is_told_in_plain_words_and_the_chat_goes_on(seeing, monkeypatch):
    monkeypatch.setattr(seeing, "reply", lambda *args, **options: 1 / 0)
    chat = new_chat(seeing)
    chat.answer(chat.ask("Hi", [], Settings()))
    assert chat.status == chat_session.FAILED and chat.ask("Again", [], Settings())


@pytest.mark.parametrize(
    ("name", "data", "status"),
    [
        ("a.png", b"text", "“a.png” cannot be opened as a picture. It may be damaged. Try it as JPEG or PNG."),
        ("a.png", PICTURE[:99], "“a.png” cannot be opened as a picture. It may be damaged. Try it as JPEG or PNG."),
        ("a.mp4", b"text", "“a.mp4” cannot be opened as a video. It may be damaged. Try it as MP4."),
        ("a.ppm", b"P6 10000 10000 255 ", "“a.ppm” is too large for this model. Try a smaller or shorter one."),
        ("a.png", b"", "“a.png” is empty."),
        ("a.pdf", b"%PDF", "This model cannot read “a.pdf”. It takes typed text, pictures and videos."),
        ("a.wav", b"RIFF", "This model cannot read “a.wav”. It takes typed text, pictures and videos."),
    ],
    ids=["no picture", "cut short", "no video", "huge", "empty", "document", "sound"],
)
def test_a_bad_file_is_named_in_plain_words(name, data, status, seeing, tmp_path):
    (tmp_path / "good.png").write_bytes(PICTURE), (tmp_path / name).write_bytes(data)
    chat = new_chat(seeing)
    assert not chat.ask("Hi", [tmp_path / "good.png", tmp_path / name], Settings())
    assert chat.status == status and not chat.turns


def test_a_reply_says_which_limit_cut_it_off_if_any(seeing, monkeypatch):
    def notices():
        chat = new_chat(seeing)
        chat.answer(turn := chat.ask("Hi", [], few_tokens(seeing)))
        return {answer.notice for answer in turn.answers}

    assert notices() == {chat_session.CUT_BY_SETTING}
    prompt_length = seeing.encoder.encode([{"role": "user", "content": "Hi"}])["input_ids"].shape[1]
    monkeypatch.setattr(seeing.encoder, "context_length", prompt_length + 2)
    assert notices() == {chat_session.CUT_BY_CONTEXT}
    monkeypatch.setattr(seeing.model.generation_config, "forced_eos_token_id", seeing.tokenizer.eos_token_id)
    assert notices() == {""}  # its very last token ends it


@pytest.mark.parametrize("reading", [1, 2, 3], ids=["for the host", "for the fusion", "for the shading"])
def test_stop_frees_the_model_in_the_middle_of_a_picture(reading, seeing, tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURE)
    chat, steps = new_chat(seeing), []
    first, *_, last = (x for name, x in seeing.model.named_modules() if "vision" in name and type(x) is torch.nn.Linear)

    def stop_after_first(*_):
        steps.append("first")
        if steps.count("first") == reading:
            chat.stop()
            other = threading.Thread(target=lambda: steps.append(torch.nn.Identity()("another thread runs")))
            other.start(), other.join()

    with first.register_forward_hook(stop_after_first), last.register_forward_hook(lambda *_: steps.append("last")):
        chat.answer(chat.ask("Hi", [tmp_path / "a.png"], few_tokens(seeing)))
    assert steps == ["first", "last"] * (reading - 1) + ["first", "another thread runs"]
    assert chat.status == "Stopped." and not torch.nn.modules.module._global_forward_pre_hooks


def test_the_check_for_stop_is_gone_from_the_steps_that_cuda_graphs_capture(seeing):
    chat, hooks = new_chat(seeing), []

    def count_hooks(model, _):
        own = sum(len(module._forward_pre_hooks) for module in model.modules())
        hooks.append((own, len(torch.nn.modules.module._global_forward_pre_hooks)))

    with seeing.model.register_forward_pre_hook(count_hooks):
        count_hooks(seeing.model, ())
        chat.answer(chat.ask("Hi", [], Settings(3)))
    own = hooks[0][0]
    assert hooks == [(own, 0), (own, 1), (own, 0), (own, 0)]  # before the call, for the prompt, and in two steps


def test_a_visitor_who_has_left_loses_the_answer_and_later_the_chat(seeing):
    chats = ChatStore(lambda: new_chat(seeing))
    chat = chats.visit("a")
    turn = chat.ask("Hi", [], few_tokens(seeing))
    chat.last_seen -= 60
    chat.answer(turn)
    assert chat.status == chat_session.ABANDONED and not turn.answers[0].text
    assert chats.visit("b") is not chat and chats.visit("a") is chat
    chat.last_seen -= 24 * 3600
    assert chats.visit("c") and not chats.visit("a").turns


@pytest.fixture(scope="module")
def visit(saved, tmp_path_factory):
    """Opens the page of a Space that runs by itself."""
    space = oblivion.app(saved("voting"), space=tmp_path_factory.mktemp("app") / "space", with_weights=True)
    port = free_port()
    script = (space / "app.py").read_text().replace('host="0.0.0.0"', f"port={port}")
    (space / "app.py").write_text(
        script.replace("import oblivion", "import oblivion\nassert 'space' in oblivion.__file__")
    )
    flags = ["--disable-background-networking", "--disable-component-update"]
    network = Relay(port)
    address = network.address
    with listening("app.py", port=port, cwd=space), sync_playwright() as playwright:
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
            page.locator("#status p").wait_for(state="attached")
            if new_tokens:
                open_settings(page)
                page.get_by_label("number input for New tokens").fill(str(new_tokens))
            return page

        visit.network = network
        yield visit
    network.close()


def open_settings(page):
    """A frame after it shows the controls, Gradio gives them their values again. No person types as fast as that."""
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("number input for New tokens").wait_for()
    for _ in range(3):
        page.evaluate("new Promise(requestAnimationFrame)")


def send(page, text):
    page.locator("#prompt textarea").fill(text)
    page.locator("#prompt textarea").press("Enter")
    expect(page.locator("#prompt textarea")).to_have_value("")


def answers(page, text):
    asked = page.get_by_test_id("user").count()
    send(page, text)
    expect(page.get_by_test_id("user")).not_to_have_count(asked)
    expect(page.get_by_role("status").filter(has_text="…")).to_have_count(0)
    expect(page.locator("#shades")).to_be_visible()
    return last_replies(page)


def last_replies(page):
    return [side.locator(".said").last.text_content() for side in page.locator(".chat").all()]


def attach(page, file, data):
    file.write_bytes(data)
    page.locator("#prompt input[type=file]").set_input_files(file)
    page.locator("#prompt .thumbnail-item").first.wait_for()


@in_a_browser
def test_each_side_answers_from_its_own_earlier_replies(visit, seeing, tmp_path):
    page, typed, generator = visit(12), "<b id='bold'>Hi</b>\n    indented\n\tby\n\t\ttabs", seeing
    attach(page, tmp_path / "picture.png", PICTURE)
    first, second = answers(page, typed), answers(page, "More")
    assert first[0] != first[1]
    for side, options in enumerate([{"gates": 0.0}, {}]):
        talk = [{"role": "user", "content": [{"type": "image", "image": PICTURE}, {"type": "text", "text": typed}]}]
        assert first[side] == generator.reply(talk, Sampling(12, **options)).text
        talk += [{"role": "assistant", "content": first[side]}, {"role": "user", "content": "More"}]
        assert second[side] == generator.reply(talk, Sampling(12, **options)).text
    assert page.locator("#shades span").count() == 3 * 12  # the votes, and two seams that write
    assert page.locator("#bold").count() == 0 and page.locator(".said").first.inner_text() == typed
    assert "mono" in page.locator(".said .code").first.evaluate("x => getComputedStyle(x).fontFamily")
    assert page.locator(".notice").all_inner_texts() == [chat_session.CUT_BY_SETTING] * 4
    assert page.locator("#shades mark").all_inner_texts()[:3] == ["the host", "the donor voter", "the donor writer"]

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
    assert 0 < len(page.locator(".bot .said").last.text_content()) < 1024
    expect(page.locator("#prompt textarea")).to_have_value("typed meanwhile")
    for _ in range(8):
        send(page, "Hi")
        expect(page.locator("#status")).to_contain_text("is writing")
        page.get_by_role("button", name="Start over").click()
        expect(page.locator(".said")).to_have_count(0)
        time.sleep(0.6)
        assert page.locator(".said").count() == 0


@in_a_browser
def test_the_box_keeps_what_is_typed_and_gives_back_what_is_refused(visit, tmp_path):
    page = visit(2, permissions=["clipboard-read", "clipboard-write"])
    box, files = page.locator("#prompt textarea"), page.locator("#prompt .thumbnail-item")
    box.click()
    page.keyboard.type("Hi\nand at once some more", delay=20)
    expect(page.locator("#shades")).to_be_visible()
    assert box.input_value() == "and at once some more" and page.locator(".said").first.inner_text() == "Hi"

    attach(page, tmp_path / "bad.png", b"text")
    box.click()
    page.keyboard.type("\nmeanwhile")
    expect(page.locator("#status")).to_contain_text("“bad.png” cannot be opened")
    assert box.input_value().replace("\n", "") == "and at once some moremeanwhile" and files.count() == 1

    page.get_by_role("button", name="Start over").click()
    expect(page.locator(".said")).to_have_count(0)
    assert files.count() == 0 and box.input_value().startswith("and at once")
    box.fill("")
    page.evaluate("navigator.clipboard.writeText('x'.repeat(1001))")
    box.press("ControlOrMeta+v")
    expect(box).to_have_value("x" * 1001)
    answers(page, "No file goes with this")
    assert page.locator(".chat img").count() == 0


@in_a_browser
def test_a_drop_of_the_network_loses_nothing(visit, seeing, tmp_path):
    page = visit(100)
    box = page.locator("#prompt textarea")
    attach(page, tmp_path / "picture.png", PICTURE)
    send(page, "Hi")
    expect(page.locator("#status")).to_contain_text("is writing")
    with page.expect_event("load"), visit.network.down():  # Gradio reloads the page once the network is back
        expect(page.get_by_text("Connection to the server was lost")).to_be_visible()
        box.fill("typed offline")
        page.wait_for_timeout(3000)
    expect(page.locator("#shades")).to_be_visible()
    talk = [{"role": "user", "content": [{"type": "image", "image": PICTURE}, {"type": "text", "text": "Hi"}]}]
    assert last_replies(page) == [seeing.reply(talk, Sampling(100, gates=gates)).text for gates in (0.0, None)]
    assert box.input_value() == "typed offline" and page.locator(".chat img").count() == 2

    attach(page, tmp_path / "picture.png", PICTURE)
    with page.expect_event("load"), visit.network.down():
        box.press("Enter")
        expect(page.get_by_text("Connection to the server was lost")).to_be_visible()
    expect(page.locator("#shades")).to_be_visible()
    assert box.input_value() == "typed offline" and page.locator("#prompt .thumbnail-item").count() == 1
    open_settings(page)
    expect(page.get_by_label("number input for New tokens")).to_have_value("100")


@in_a_browser
def test_a_first_visitor_on_a_phone_finds_the_prompt_an_example_and_plain_errors(visit):
    page = visit(viewport={"width": 375, "height": 667})
    page.locator("#prompt textarea").fill("A draft")
    page.get_by_role("button", name="Try: What is").click()
    expect(page.locator(".said").first).to_have_text("What is the capital of Japan?")
    expect(page.locator(".bot .said").first).to_be_in_viewport()
    page.get_by_role("button", name="Stop", exact=True).click()
    expect(page.locator("#status")).not_to_contain_text("…")
    assert page.locator("#prompt textarea").input_value() == "A draft"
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
