"""A reply is the same alone, in a crowd and after a kept history. It holds only new text, and stops where it should."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny
import torch
import transformers as tf
from servers import HI, TOKENIZER, chat, complete, serving, until
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import oblivion
from oblivion.configuration_oblivion import SeamConfig
from oblivion.fusing.text_tables import build_text_tables
from oblivion.fusing.vocabulary import Vocabulary
from oblivion.integrations.batching import batching_manager
from oblivion.serving import engine
from oblivion.serving.generator import TextGenerator
from oblivion.serving.requests import Responder
from oblivion.serving.sampling import Sampling

pytestmark = pytest.mark.filterwarnings("ignore:^deprecated$:DeprecationWarning")

LETTERS = "abcdefghijklmnopqrstuvwxyz"
SPECIAL = ["<pad>", "<s>", "</s>", "<|turn|>"]


def wrapped(backend, template=tiny.TEMPLATE):
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": ["<|turn|>"]}
    return tf.TokenizersBackend(tokenizer_object=backend, chat_template=template, **names)


def byte_fallback(template=tiny.TEMPLATE):
    """As Llama 2's. Byte b is token b + 4."""
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *LETTERS]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return wrapped(backend, template)


def word_pieces():
    pieces = [*SPECIAL, *LETTERS, *(f"##{letter}" for letter in LETTERS), "?"]
    backend = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.decoder = decoders.WordPiece(cleanup=False)
    return wrapped(backend)


def llama(**changes):
    return tiny.stock(tiny.llama(**{"max_position_embeddings": 2048} | changes))


def random_request(rng):
    edges = {
        "max_tokens": [0, 1, 2, 9, 9, 9],
        "temperature": [None, 0, 1e-9, 1, 100],
        "top_p": [None, None, 0, 0.5, 1],
        "presence_penalty": [0, 0, -2, 2],
        "frequency_penalty": [0, 0, 2],
        "logit_bias": [{}, {}, {"2": 100}, {"30": -100}],
        "stop": [None, None, list(LETTERS), "<|turn|>"],
        "n": [1, 1, 2],
        "seed": [0, -(2**63), 2**63 - 1],
        "logprobs": [0, 20],
        "echo": [False, False, False, True],
    }
    prompt = "".join(rng.choices("ab é\ufffd🌶", k=rng.choice([1, 5, 30]))) + rng.choice("a\ufffd")
    return {"prompt": prompt} | {name: rng.choice(values) for name, values in edges.items()}


def spelt(names):
    """The text of tokens, from the names that the log-probabilities give them."""
    pieces = []
    for name in names:
        if name.startswith("bytes:"):
            pieces.append(bytes.fromhex(name[6:].replace("\\x", "")))
        elif name not in tiny.SPECIAL:
            pieces.append(name.encode())
    return b"".join(pieces).decode(errors="replace")


@pytest.mark.parametrize("make_tokenizer", [tiny.tokenizer, byte_fallback, word_pieces])
def test_any_request_gets_the_same_reply_in_a_crowd_as_alone_and_only_new_text(make_tokenizer):
    tokenizer = make_tokenizer()
    rng = random.Random(len(tokenizer))
    requests = [random_request(rng) for _ in range(24)]
    model = llama(vocab_size=len(tokenizer) + 3)
    with serving(model, tokenizer, places=64) as served:

        def ask(request):
            choices = complete(served, **request).choices
            return [(choice.text, choice.logprobs.tokens, choice.finish_reason) for choice in choices]

        manager = served.engine.manager
        served.engine.manager = None  # so that even a request for two replies runs in `generate`
        alone = list(map(ask, requests))
        served.engine.manager = manager
        with ThreadPoolExecutor(24) as pool:
            assert list(pool.map(ask, requests)) == alone
        assert manager.current_batch > 0

    for request, replies in zip(requests, alone, strict=True):
        for text, names, _ in replies:
            if request["echo"]:
                assert text.startswith(request["prompt"])
            elif not request["stop"]:
                assert text == spelt(names)
                assert len(names) <= request["max_tokens"]


def saying(tokenizer, prompt_length, ids):
    """A model that says these tokens, after a prompt of that length."""
    model = llama(vocab_size=len(tokenizer))
    model.generation_config.eos_token_id = 2

    def speak(module, args, kwargs, output):
        output.logits[:, -1, ids[min(output.cache.get_seq_length() - prompt_length, len(ids) - 1)]] = 1e4

    model.register_forward_hook(speak, with_kwargs=True)
    return model


def test_text_is_spelt_by_its_bytes_in_every_command():
    tokenizer = byte_fallback()
    space, a = tokenizer.convert_tokens_to_ids(["▁", "a"])
    said = [space, a, 4 + 0x0A, space, space, a, 4 + 0xC3, 4 + 0xA9, 4 + 0xFF, 4 + 0x0A, 4 + 0xC3]
    want = " a\n  aé\ufffd\n\ufffd"
    model = saying(tokenizer, len(tokenizer("é").input_ids), said)
    assert TextGenerator(model, tokenizer, None).reply("é", Sampling(len(said))).text == want
    with serving(model, tokenizer) as served:
        assert complete(served, "é", max_tokens=len(said)).choices[0].text == want
        assert complete(served, tokenizer("aé").input_ids[:-1], max_tokens=1).choices[0].text == " "

    model = saying(tokenizer, len(tokenizer.apply_chat_template(HI, add_generation_prompt=True).input_ids), said)
    assert TextGenerator(model, tokenizer, None).reply(HI, Sampling(2)).text == "a"  # an answer starts a new text


def test_a_reply_stops_at_the_templates_end_of_turn_and_a_raw_prompt_may_be_in_the_chat_format():
    tokenizer = tiny.tokenizer(chat_template=tiny.TEMPLATE.replace("</s>", "<|vid_end|>"))
    prompt = tokenizer.apply_chat_template(HI, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(prompt).input_ids
    model = saying(tokenizer, len(ids), tokenizer("Yes<|patch|>, ok<|vid_end|>more").input_ids)
    handler = Responder(model, tokenizer, None)
    assert handler({"inputs": HI}) == handler({"inputs": prompt}) == [{"generated_text": "Yes, ok"}]
    assert handler({"inputs": HI, "parameters": {"stop": ["<|patch|>"]}}) == [{"generated_text": "Yes"}]

    with serving(model, tokenizer) as served:

        def ask(**options):
            reply = chat(served, **options)
            return reply.choices[0].message.content, reply.choices[0].finish_reason, reply.usage.completion_tokens

        assert ask() == ask(max_tokens=10**12) == ("Yes, ok", "stop", 9)
        assert ask(stop=[*map(str, range(31)), "<|patch|>"]) == ("Yes", "stop", 4)
        assert ask(extra_body={"stop_token_ids": [tiny.SPECIAL.index("<|patch|>")]}) == ("Yes", "stop", 4)
        assert ask(tools=[{"type": "function", "function": {"name": "f"}}]) == ask()  # the template has no tools
        assert complete(served, prompt).usage.prompt_tokens == len(ids)


def test_a_raw_prompt_has_one_bos():
    generator = TextGenerator(llama(), byte_fallback(), None)
    for prompt in ("a<|turn|>", "<s>a<|turn|>"):
        ids = generator.reply(prompt, Sampling(1)).inputs["input_ids"][0].tolist()
        assert (ids[0], ids.count(1), ids[-1]) == (1, 1, 3)


def test_generate_asks_a_chat_model_and_continues_with_any_other(tmp_path):
    model = llama()
    for part in (model, TOKENIZER):
        part.save_pretrained(tmp_path)
    generator = TextGenerator(model, TOKENIZER, None)
    answer, continuation = (generator.reply(prompt, Sampling(6)).text for prompt in (HI, "Hi"))
    assert oblivion.generate(tmp_path, "Hi", max_new_tokens=6) == answer != continuation
    assert oblivion.generate(tmp_path, "Hi", max_new_tokens=6, raw=True) == continuation
    (tmp_path / "chat_template.jinja").unlink()
    assert oblivion.generate(tmp_path, "Hi", max_new_tokens=6) == continuation
    with pytest.raises(oblivion.InputError, match="raw"):
        oblivion.generate(tmp_path, "Hi", raw=True, system="Be brief")


def test_a_reply_may_fill_the_context_and_a_longer_prompt_is_refused_as_openai_does():
    with serving(llama(max_position_embeddings=1100, num_hidden_layers=1)) as served:
        options = {"logit_bias": {"50": 100}, "n": 2, "max_tokens": None}
        assert complete(served, [50] * 70, **options).usage.completion_tokens == 2 * 1030
        assert complete(served, [50] * 1098, **options | {"max_tokens": 10**6}).usage.completion_tokens == 2 * 2
        for ask, prompt in [
            (complete, [50] * 1100),
            (complete, "a" * 500_000),
            (chat, [{"role": "user", "content": "a" * 1100}]),
        ]:
            with pytest.raises(openai.BadRequestError) as refused:
                ask(served, prompt)
            assert refused.value.code == "context_length_exceeded"


def test_the_models_own_settings_end_a_reply():
    model = llama()
    plain = {"suppress_tokens": [*range(11), *range(105, tiny.VOCAB)]}  # printable ASCII only
    text = TOKENIZER.decode(model.generate(torch.tensor([[50]]), max_new_tokens=8, **plain)[0, 1:])
    with serving(
        model, forced_eos_token_id=2, max_new_tokens=8, suppress_tokens=plain["suppress_tokens"][3:]
    ) as served:
        choice = complete(served, [50], max_tokens=None, logit_bias=dict.fromkeys("012", -100)).choices[0]
        assert (choice.text, choice.finish_reason) == (text[:7], "stop")
    with serving(model, stop_strings=text[4], **plain) as served:
        assert complete(served, [50]).choices[0].text == text.partition(text[4])[0]
    model.generation_config.update(stop_strings=text[4], **plain)
    generator = TextGenerator(model, TOKENIZER, None)
    assert generator.reply(TOKENIZER.decode([50]), Sampling(8)).text == text.partition(text[4])[0]


@torch.no_grad()
def uncached(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[-count:]


@pytest.mark.parametrize("kind", [tf.Phi3Config, tf.LlamaConfig])
def test_longrope_gives_each_request_the_frequencies_for_its_own_length(kind):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [1.0, 4.0, 16.0, 32.0],
    }
    rope["original_max_position_embeddings"] = 48
    lengths = {"max_position_embeddings": 512, "original_max_position_embeddings": 48}
    config = kind(**tiny.TOKENS, **tiny.HEADS, hidden_size=32, num_hidden_layers=2, rope_parameters=rope, **lengths)
    model = tiny.stock(config)
    ids = tiny.ids(1, 80)[0].tolist()
    prompts = [ids[:length] for length in (20, 43, 48, 49, 80)]  # short, crossing the switch, and long
    want = [uncached(model, prompt, 10) for prompt in prompts]

    options = tf.ContinuousBatchingConfig(page_size=8, max_batch_tokens=32, num_blocks=64)
    manager = batching_manager(model, tf.GenerationConfig(eos_token_id=-1), options, None)
    manager.start()
    names = [manager.add_request(prompt, max_new_tokens=10) for prompt in prompts]
    results = [manager.get_result(timeout=60) for _ in prompts]
    manager.stop()
    assert {x.request_id: x.generated_tokens for x in results} == dict(zip(names, want, strict=True))

    with serving(model) as served:
        texts = [TOKENIZER.decode(made[: [*made, 2].index(2)], skip_special_tokens=True) for made in want]  # up to EOS
        assert [complete(served, prompt, max_tokens=10).choices[0].text for prompt in prompts] == texts
        assert [choice.text for choice in complete(served, prompts, max_tokens=10).choices] == texts


def count_reading(model):
    """A list that gets the number of tokens in each call of the model."""
    counts = []

    def count(module, args, kwargs):
        counts.append(kwargs["input_ids"].shape[1] if "input_ids" in kwargs else args[0].shape[1])

    model.register_forward_pre_hook(count, with_kwargs=True)
    return counts


def text_vote():
    """A fusion whose donor reads the text in its own tokens."""
    seam = SeamConfig(name="donor", donor_config=tiny.llama(), reads="text", known_tokens=tiny.VOCAB)
    vocabularies = [Vocabulary(x, tiny.VOCAB) for x in (TOKENIZER, tiny.tokenizer([("a", "b"), ("1", "2")]))]
    tables = build_text_tables(seam, *vocabularies)
    model = tiny.fusion(tiny.llama(), seam, head={"scale": 1.0})
    model.load_state_dict({f"seams.donor.{name}": table for name, table in tables.items()}, strict=False)
    return model


@pytest.mark.parametrize("name", ["llama", "text_vote", "voting", *tiny.FIVE])
def test_a_chats_next_turn_reads_only_what_is_new(name):
    model = (tiny.MODELS | {"llama": llama, "text_vote": text_vote})[name]()
    counts = count_reading(model)
    history = tiny.ids(1, 120)[0].tolist()
    # As when a template rewrites the end of the last prompt. Between the turns comes another chat with the same start.
    prompts = [history[:80], history[:40] + [60] * 30, history[:77] + history[90:], history[:77] + history[90:]]
    with serving(model) as served:

        def ask(prompt, **options):
            counts.clear()
            choice = complete(served, prompt, max_tokens=4, logprobs=0, logit_bias={"2": -100}, **options).choices[0]
            return choice.logprobs, sum(counts) - 3

        kept = list(map(ask, prompts))
        assert kept[0][1] == 80 and kept[2][1] <= 30 + 16 and kept[3][1] <= 16
        if name in ("flagship", "voting"):
            assert ask(prompts[3], extra_body={"generation_config": json.dumps({"gates": 0.5})})[1] == 107
        for prompt, (got, _) in zip(prompts, kept, strict=True):
            served.engine.solo.history.clear()
            want, _ = ask(prompt)
            assert got.tokens == want.tokens
            assert got.token_logprobs == pytest.approx(want.token_logprobs, abs=1e-3)
    assert kept[0][0].tokens[0] == served.token_names.name(uncached(model, prompts[0], 1)[0])


def test_a_long_history_is_not_read_again_when_a_crowd_comes_or_goes(monkeypatch):
    monkeypatch.setattr(engine, "CPU_LIMITS", engine.CPU_LIMITS._replace(step_tokens=128))
    model = llama()
    counts = count_reading(model)
    alone, in_crowd = tiny.ids(2, 600).tolist()
    with serving(model) as served:
        complete(served, alone[:550], max_tokens=2)
        complete(served, [[50], in_crowd[:550]], max_tokens=2)
        until(lambda: not served.engine.is_batch_running)
        for prompts in ([alone, [50]], [in_crowd]):
            counts.clear()
            complete(served, prompts, max_tokens=2)
            assert sum(counts) < 100
