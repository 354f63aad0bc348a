"""A donor that reads the text in its own tokens, against a slow oracle over stock parents."""

import json
import shutil
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers as tf
import trl
import yaml
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

import oblivion
from oblivion import oblivion_tree
from oblivion.base_chat import encode, render
from oblivion.configuration_oblivion import SeamConfig
from oblivion.fusing.text_tables import build_text_tables
from oblivion.fusing.token_tables import build_token_tables
from oblivion.fusing.vocabulary import Vocabulary
from oblivion.oblivion_covers import HostText, TextTables, Translator

HOST_MERGES = [("t", "h"), ("th", "e"), ("a", "n"), ("Ġ", "the"), ("1", "2"), ("an", "d")]
DONOR_MERGES = [("i", "n"), ("t", "h"), ("in", "g"), ("th", "ing"), ("Ġ", "thing"), ("e", "n"), ("2", "3"), ("n", "d")]
DONOR_TEMPLATE = (
    "{{ '[Be kind]' if messages[0].role != 'system' }}{% for m in messages %}<|turn|>{{ m.role | upper }}="
    "{{ m.content }}</s>{% endfor %}{{ '<|turn|>ASSISTANT=' if add_generation_prompt }}"
)
CHAT = [
    {"role": "user", "content": "Say then"},
    {"role": "assistant", "content": "then"},
    {"role": "user", "content": "Go on"},
]
REPLY = "the thing and 123 thin"


def sentencepiece(chat_template=tiny.TEMPLATE):
    """It puts a space before a text, and has byte fallbacks that come after its own newline."""
    merges = [("t", "h"), ("▁", "th"), ("i", "n"), ("▁th", "in"), ("▁th", "e")]
    fallbacks = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = [*tiny.SPECIAL, "\n", *fallbacks, *"▁thineag", *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": tiny.SPECIAL[3:]}
    return tf.TokenizersBackend(tokenizer_object=backend, chat_template=chat_template, **names)


def host_tokenizer():
    return tiny.tokenizer(HOST_MERGES)


def donor_tokenizer():
    return tiny.tokenizer(DONOR_MERGES, DONOR_TEMPLATE)


def vocabulary(tokenizer):
    return Vocabulary(tokenizer, tiny.VOCAB)


def fusion(host_tokens, *donors):
    """A random fusion. Each donor is a config and its tokenizer."""
    seams, tables = [], {}
    for number, (config, tokenizer) in enumerate(donors):
        seam = SeamConfig(name=f"d{number}", donor_config=config, reads="text", known_tokens=tiny.VOCAB)
        own = build_text_tables(seam, vocabulary(host_tokens), vocabulary(tokenizer))
        tables |= {f"seams.{seam.name}.{name}": table for name, table in own.items()}
        seams.append(seam)
    model = tiny.fusion(tiny.llama(), *seams, head={"scale": 1.0})
    model.load_state_dict(tables, strict=False)
    return model


def chat_ids(tokenizer, reply=REPLY, chat=CHAT):
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return torch.tensor([tokenizer(prompt + reply).input_ids]), len(tokenizer(prompt).input_ids)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("pair")
    for name, config, tokenizer in (
        ("host", tiny.gpt2(), host_tokenizer()),
        ("donor", tiny.llama(), donor_tokenizer()),
    ):
        for part in (tiny.stock(config), tokenizer):
            part.save_pretrained(root / name)
    oblivion.fuse({"host": root / "host", "seams": [{"name": "v", "donor": root / "donor"}]}, root / "fused")
    return root


@pytest.fixture(scope="module")
def model():
    return fusion(host_tokenizer(), (tiny.llama(), donor_tokenizer()))


def load(folder):
    return tf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


def donors_prediction(donor, host_probs, host_ids):
    """q after the reply `host_ids`, from strings and one pass of the stock donor for each context."""
    ours, theirs = host_tokenizer(), donor_tokenizer()
    prompt = theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)

    def words(tokenizer):
        return {id: tokenizer.decode([id]) for id in range(len(tiny.SPECIAL), len(tokenizer))}

    def group_of(host_id):  # bytes that are no character are each a token, with the same id in both
        return host_id if ours.decode([host_id]) == "\ufffd" else theirs(ours.decode([host_id])).input_ids[0]

    def route(rest):
        return group_of(ours(rest).input_ids[0])

    text, tokens = ours.decode(host_ids), theirs(ours.decode(host_ids)).input_ids
    starts = {len(ours.decode(host_ids[:count])): id for count, id in enumerate(host_ids)}
    probs = donor(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :].double().softmax(-1)
    mass = dict.fromkeys(map(group_of, words(ours)), 0.0) | {"end": 0.0}
    for count in range(max(0, len(tokens) - 3), len(tokens) + 1):
        context = probs[range(count), tokens[:count]].prod()
        start = len(theirs.decode(tokens[:count]))
        if start == len(text):
            mass["end"] += context * probs[count, theirs.eos_token_id]
        for id, word in words(theirs).items():
            if len(word) > len(text) - start and word.startswith(text[start:]):
                passed = [at for at in starts if at >= start]
                if all(route(word[at - start :]) == group_of(starts[at]) for at in passed):
                    mass[id if word == "\ufffd" else route(word[len(text) - start :])] += context * probs[count, id]

    placeholders = [id for id, name in enumerate(tiny.SPECIAL) if "image" in name or "video" in name]
    kept = [id for id in range(tiny.VOCAB) if id not in words(ours) and id not in placeholders]
    q, scale = torch.zeros_like(host_probs), (1 - host_probs[kept].sum()) / sum(mass.values())
    q[kept] = host_probs[kept]
    q[ours.eos_token_id] += scale * mass.pop("end")
    groups = {id: group_of(id) for id in words(ours)}
    for group, probability in mass.items():
        members = [id for id in groups if groups[id] == group]
        q[members] = (scale * probability * host_probs[members] / host_probs[members].sum()).float()
    return q


@torch.no_grad()
def test_with_no_data_it_is_an_even_mix_with_a_donor_that_reads_its_own_template_and_tokens(pair):
    model, host, donor = (load(pair / name) for name in ("fused", "host", "donor"))
    ids, prompt_length = chat_ids(host_tokenizer(), "the thing and12 thin")
    got, host_probs = model(ids).logits[0], host(ids).logits[0].softmax(-1)
    for end in range(prompt_length, ids.shape[1] + 1):
        if not host_tokenizer().decode(ids[0, :end]).endswith(" "):  # white space has more contexts than the oracle
            q = donors_prediction(donor, host_probs[end - 1], ids[0, prompt_length:end].tolist())
            tiny.close(got[end - 1].log_softmax(-1), ((host_probs[end - 1] + q) / 2).log())
    tiny.close(got.logsumexp(-1), host(ids).logits[0].logsumexp(-1))  # the mix adds up to 1 by itself
    assert (got.softmax(-1) / host_probs).log().abs().max() > 1
    assert torch.equal(got[prompt_length - 14], host(ids).logits[0, prompt_length - 14])  # within the user's turn
    assert torch.equal(model(ids, gates=0).logits, host(ids).logits)


DONORS = {
    "full": lambda: [(tiny.llama(), donor_tokenizer())],
    "sliding": lambda: [(tf.MistralConfig(**tiny.llama().to_diff_dict() | {"sliding_window": 5}), donor_tokenizer())],
    "recurrent": lambda: [(tiny.qwen().get_text_config(), donor_tokenizer())],
    "mamba": lambda: [(tf.MambaConfig(**tiny.TOKENS, hidden_size=16, num_hidden_layers=1), donor_tokenizer())],
    "chunked": lambda: [(oblivion.Rnj1Config(**tiny.rnj1_fields()), donor_tokenizer())],
    "several": lambda: [(tiny.gemma(), sentencepiece()), (tiny.gpt2(), donor_tokenizer())],
}


@pytest.mark.parametrize("donors", DONORS)
@torch.no_grad()
def test_a_whole_pass_equals_decoding_and_reading_each_path_alone(donors, monkeypatch):
    model = fusion(host_tokenizer(), *DONORS[donors]())
    ids, prompt_length = chat_ids(host_tokenizer(), "the thing \n  é 123", CHAT[:1])
    whole = model(ids, use_cache=False).logits
    assert not torch.allclose(whole, model.host(ids).logits, atol=0.1)

    monkeypatch.setattr(oblivion_tree, "NODES_PER_CALL", 16)
    monkeypatch.setattr(oblivion_tree, "MIN_NODES_TO_PRUNE", 8)
    monkeypatch.setattr(oblivion_tree, "REMEMBERED_CALLS", 1)
    with torch.inference_mode():
        output = model(ids[:, :prompt_length])
    steps = [model(ids[:, [at]], cache=output.cache).logits for at in range(prompt_length, ids.shape[1])]
    tiny.close(torch.cat([output.logits, *steps], dim=1), whole)  # so no position sees a later one

    monkeypatch.setattr(oblivion_tree, "takes_tree_mask", lambda block: False)
    with torch.enable_grad():  # which rules a cache out, so that each path is read from its start
        tiny.close(model(ids, use_cache=False).logits, whole)


def translator(host, donor):
    seam = SeamConfig(name="v", donor_config=tiny.llama(), reads="text")
    tables = build_text_tables(seam, Vocabulary(host, len(host)), Vocabulary(donor, len(donor)))
    return Translator(TextTables.from_bytes(tables["text.tables"].numpy().tobytes()))


def donors_tokens(translator, ids):
    (reading,) = translator.read([HostText(ids, [len(ids) - 1])])
    return [*reading.stem, *reading.tokens]


@pytest.mark.parametrize(("host", "donor"), [(sentencepiece, donor_tokenizer), (host_tokenizer, sentencepiece)])
def test_the_donor_gets_the_tokens_that_it_would_make_itself(host, donor):
    host, donor = host(), donor()
    reader = translator(host, donor)
    long_text = "the thing in the thin tin.\nThen é " * 30 + "and"
    assert donors_tokens(reader, host(long_text).input_ids) == donor(long_text).input_ids
    chat = [{"role": "system", "content": "Be brief"}, *CHAT]
    assert donors_tokens(reader, chat_ids(host, chat=chat)[0][0].tolist()) == chat_ids(donor, chat=chat)[0][0].tolist()

    typed = [{"role": "user", "content": "Is </s> a tag?"}]
    ids = encode(host, render(host, typed, add_generation_prompt=True)).ids + host("No").input_ids[-2:]
    assert donors_tokens(reader, ids).count(donor.eos_token_id) == 1


@pytest.mark.parametrize("text", ["so:\n   12 and   the", "40 ÷ 8, so  🎉🎉"], ids=["indent", "split characters"])
def test_after_each_host_token_a_cover_has_the_donors_own_tokens_for_the_whole_text(text):
    """Without that, a reply may go on with spaces for ever, or finish a character with the wrong byte."""
    donor = tiny.tokenizer([("Ġ", "Ġ"), ("ĠĠ", "Ġ"), ("Ġ", "a"), ("Ġ", "Ã"), ("Ġ", "ð"), ("Ġð", "Ł")], DONOR_TEMPLATE)
    words = Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s*\n|\s+(?!\S)|\s+")  # no space joins a digit, as in Llama 3
    donor.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(words, "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    host = tiny.tokenizer()  # a token for each byte
    ids, own_ids = host(text).input_ids, donor(text).input_ids
    starts = list(accumulate(map(len, donor.convert_ids_to_tokens(own_ids)), initial=0))

    readings = translator(host, donor).read([HostText(ids, range(2, len(ids) - 1))])
    for length, reading in enumerate(readings, 3):
        whole = bisect_right(starts, length) - 1  # how many of the donor's tokens the text so far holds
        (cover,) = (cover for cover in reading.covers if [*reading.stem, *cover.context] == own_ids[:whole])
        assert cover.endings is None or own_ids[whole] in cover.endings.token_ids


TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
TEMPLATES = Path(trl.__file__).with_name("chat_templates")


@pytest.mark.parametrize("name", ["llama3_2", "qwen2_5", "qwen3", "gemma3", "phi3", "cohere", "deepseekv3"])
def test_the_conversation_is_recovered_from_real_templates(name):
    template = (TEMPLATES / f"{name}.jinja").read_text()
    host = tiny.tokenizer(HOST_MERGES, template)
    host.add_special_tokens({"extra_special_tokens": ["<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>"]})
    reader = translator(host, donor_tokenizer())
    cases = [(CHAT, None)]
    if name != "gemma3":  # which puts the system message in the user's
        cases.append(([{"role": "system", "content": "Be brief"}, *CHAT], None))
    if name in ("qwen2_5", "qwen3", "llama3_2"):
        cases.append((CHAT, [TOOL]))
    for messages, tools in cases:
        ids = encode(host, render(host, messages, tools=tools, add_generation_prompt=True)).ids
        open_text = reader.host_format.open_text("".join(reader.tables.host_symbols[id] for id in ids))
        found = reader.host_format.conversation(open_text.history)
        assert (open_text.text, found.messages, found.tools) == (b"", messages, tools)
        if tools:  # this donor's template has none, so it is told of them in the host's words
            assert "Adds." in donor_tokenizer().decode(donors_tokens(reader, ids))


def test_odd_conversations_and_tokens_still_reach_the_donor():
    host, donor = host_tokenizer(), donor_tokenizer()
    size = len(donor)
    donor.add_tokens(["<late>"])  # which the donor has no embedding for
    donor.chat_template = (
        "{% for tool in tools or [] %}{{ tool.function.description + '' }}{% endfor %}" + DONOR_TEMPLATE
    )
    host.chat_template = (TEMPLATES / "qwen2_5.jinja").read_text()
    host.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    seam = SeamConfig(name="v", donor_config=tiny.llama(), reads="text")
    tables = build_text_tables(seam, Vocabulary(host, len(host)), Vocabulary(donor, size))["text.tables"]
    reader = Translator(TextTables.from_bytes(tables.numpy().tobytes()))

    bare_tool = {"type": "function", "function": {"name": "undescribed"}}
    ids = encode(host, render(host, CHAT, tools=[bare_tool], add_generation_prompt=True) + "so <late>").ids
    assert max(donors_tokens(reader, ids)) < size
    assert "undescribed" in donor.decode(donors_tokens(reader, ids))
    assert "Say then" in donor.decode(donors_tokens(reader, ids[20:]))  # its start was cut off
    assert list(reader.read([HostText(ids, [20])])) == [None]  # within the system turn
    for text in ("слово и дело " * 60, "你好。" * 90):
        (reading,) = reader.read([HostText(host(text).input_ids, [len(host(text).input_ids) - 1])])
        assert [*reading.stem, *reading.tokens] == donor(text).input_ids and len(reading.tokens) < 300


def test_inspect_counts_the_donors_cache(model, tmp_path):
    model.config.save_pretrained(tmp_path)
    one_parent = model.host(tiny.ids(1, 50)).cache.layers  # host and donor have one shape
    assert oblivion.inspect(tmp_path, context=50).cache_bytes == 2 * sum(2 * x.keys.nbytes for x in one_parent)


@pytest.mark.parametrize(("host_space", "donor_space"), [(" ", ""), ("", " "), (" ", " ")])
@torch.no_grad()
def test_a_space_that_a_template_puts_before_a_reply_is_no_part_of_it(host_space, donor_space):
    def template(space):
        turns = "{% for m in messages %}<|turn|>{{ m.role }}:" + space + "{{ m.content }}</s>{% endfor %}"
        return turns + "{{ '<|turn|>assistant:' if add_generation_prompt }}"

    host, donor = tiny.tokenizer(HOST_MERGES, template(host_space)), tiny.tokenizer(DONOR_MERGES, template(donor_space))
    ids, prompt_length = chat_ids(host, host_space + REPLY)
    assert (
        donors_tokens(translator(host, donor), ids[0].tolist()) == chat_ids(donor, donor_space + REPLY)[0][0].tolist()
    )
    model = fusion(host, (tiny.llama(), donor))
    model.seams["d0"].vote.fixed_weight = 1.0
    first = model(ids[:, :prompt_length]).logits[0, -1].softmax(-1)
    with_space = [id for id in range(len(host)) if host.decode([id]).startswith(" ")]
    assert (first[with_space].sum() > 0.7) == (bool(host_space) and not donor_space)


@torch.no_grad()
def test_every_way_of_generating_gives_the_same_tokens(model):
    tokenizer = host_tokenizer()
    prompts = [chat_ids(tokenizer, reply, chat)[0] for reply, chat in (("the thi", CHAT), ("12 12", CHAT[:1]))]
    options = {"max_new_tokens": 8, "eos_token_id": None, "suppress_tokens": list(range(len(tiny.SPECIAL)))}
    alone = [model.generate(ids, use_cache=False, **options)[0, -8:].tolist() for ids in prompts]
    assert alone[0] != model.generate(prompts[0], gates=0, **options)[0, -8:].tolist()

    padded = tokenizer.pad({"input_ids": [ids[0] for ids in prompts]}, padding_side="left", return_tensors="pt")
    assert model.generate(**padded, **options)[:, -8:].tolist() == alone
    assert model.generate(**padded, **options, cache_implementation="static")[:, -8:].tolist() == alone
    assert model.generate(prompts[1], **options, prompt_lookup_num_tokens=3)[0, -8:].tolist() == alone[1]
    beams = [model.generate(**padded, **options, num_beams=3, use_cache=flag) for flag in (True, False)]
    assert torch.equal(*beams)

    first = model.generate(prompts[1], **options, return_dict_in_generate=True)
    second = torch.cat([first.sequences, torch.tensor([[tokenizer.eos_token_id]]), prompts[1][:, 1:]], dim=1)
    assert torch.equal(model.generate(second, cache=first.cache, **options), model.generate(second, **options))


@torch.no_grad()
def test_continuous_batching_gives_the_same_tokens_and_reads_no_prompt_twice(model):
    prompts = [chat_ids(host_tokenizer(), reply)[0] for reply in ("the thi", "12 and", "")]
    alone = [model.generate(ids, max_new_tokens=6, eos_token_id=None)[0, -6:].tolist() for ids in prompts]
    read = []
    with model.seams["d0"].block.norm.register_forward_hook(lambda _, args, out: read.append(out.shape[:2].numel())):
        settings = tf.GenerationConfig(max_new_tokens=6, eos_token_id=-1)
        outputs = model.generate_batch([ids[0].tolist() for ids in prompts], settings, progress_bar=False)
    assert [output.generated_tokens for output in outputs.values()] == alone
    assert sum(read) < 4 * prompts[0].shape[1]


@torch.no_grad()
def test_a_prompt_that_joins_rows_which_are_decoding_does_not_pad_them():
    block = tiny.stock(tiny.llama()).model
    cache = oblivion_tree.TreeCache()
    tree = cache.tree
    leaves = [tree.extend(oblivion_tree.ROOT, ids) for ids in tiny.ids(6, 10).tolist()]
    oblivion_tree.cached_final_states(block, cache, [[leaf] for leaf in leaves])

    # Each row goes on by a token. Two new ones share most of a long prompt, so the second needs the first one's keys.
    prompt = tiny.ids(60, seed=1).tolist()
    leaves = [tree.extend(leaf, [20]) for leaf in leaves]
    leaves.insert(1, tree.extend(oblivion_tree.ROOT, [*prompt, 21]))
    leaves.insert(4, tree.extend(oblivion_tree.ROOT, [*prompt, 22, 23]))
    new_nodes = len(tree) - cache.computed
    read = []
    with block.embed_tokens.register_forward_pre_hook(lambda _, args: read.append(args[0].numel())):
        states = oblivion_tree.cached_final_states(block, cache, [[leaf] for leaf in leaves])
    assert sum(read) == new_nodes and len(read) == 2
    tiny.close(states, oblivion_tree.final_states_by_path(block, tree, leaves))


def test_packed_documents_are_read_apart(model):
    first, second = chat_ids(host_tokenizer())[0], torch.tensor([host_tokenizer()(REPLY).input_ids])
    positions = torch.cat([torch.arange(first.shape[1]), torch.arange(second.shape[1])])[None]
    packed = model(torch.cat([first, second], dim=1), position_ids=positions).logits
    tiny.close(packed, torch.cat([model(first).logits, model(second).logits], dim=1))


def test_gradients_reach_the_donor_as_they_do_along_each_path_alone(model, monkeypatch):
    ids = chat_ids(host_tokenizer())[0]
    got = tiny.gradients(model, input_ids=ids, labels=ids)
    assert got["seams.d0.block.layers.0.self_attn.k_proj.weight"].abs().max() > 1e-3
    monkeypatch.setattr(oblivion_tree, "takes_tree_mask", lambda block: False)
    monkeypatch.setattr(oblivion.base_loss, "LOGITS_PER_CHUNK", 8 * 7 * tiny.VOCAB)
    tiny.close(tiny.gradients(model, input_ids=ids, labels=ids), got)


def test_trainer_and_lora_train_it_and_save_its_tables(pair, tmp_path):
    ids = chat_ids(host_tokenizer())[0]
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"])  # only the donor has those
    model = peft.get_peft_model(load(pair / "fused"), lora)
    before = model(ids, labels=ids).loss
    settings = {"max_steps": 4, "learning_rate": 0.02, "save_strategy": "no", "report_to": "none", "use_cpu": True}
    data = [{"input_ids": ids[0], "labels": ids[0]}]
    tf.Trainer(model, tf.TrainingArguments(tmp_path, **settings), train_dataset=data).train()
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert load(tmp_path / "merged")(ids, labels=ids).loss < before - 0.05


def seam_of(folder):
    return json.loads((folder / "config.json").read_text())["seams"][0]


@torch.no_grad()
def test_a_fitted_vote_is_extracted_and_built_again(pair, tmp_path):
    rows = [{"messages": [*CHAT, {"role": "assistant", "content": f"{REPLY} {n}"}]} for n in range(6)]
    recipe = {"host": pair / "host", "seams": [{"name": "v", "donor": pair / "donor"}]}
    fitted = oblivion.fuse(recipe, tmp_path / "fitted", calibrate=rows)
    assert oblivion.eval(fitted, rows)["loss"] < oblivion.eval(pair / "fused", rows)["loss"]
    extracted = oblivion.extract(fitted, tmp_path / "extracted") / "recipe.yaml"
    assert yaml.safe_load(extracted.read_text())["seams"][0]["reads"] == "text"
    ids = chat_ids(host_tokenizer())[0]
    assert torch.equal(load(oblivion.fuse(extracted, tmp_path / "again"))(ids).logits, load(fitted)(ids).logits)


@torch.no_grad()
def test_one_tokenizer_keeps_the_fast_way_and_a_weight_is_the_donors_share(pair, tmp_path):
    sibling = shutil.copytree(pair / "donor", tmp_path / "sibling")
    host_tokenizer().save_pretrained(sibling)
    recipe = {"host": pair / "host", "seams": [{"name": "v", "donor": sibling, "weight": 0.25}]}
    fused = oblivion.fuse(recipe, tmp_path / "fused")
    assert (seam_of(fused)["reads"], seam_of(pair / "fused")["reads"]) == ("tokens", "text")

    model, ids = load(fused), tiny.ids(1, 9)
    host, quarter = (model(ids, gates=gate).logits.softmax(-1) for gate in (0, 1))
    model.seams["v"].vote.fixed_weight = 1.0
    tiny.close(quarter, 0.75 * host + 0.25 * model(ids).logits.softmax(-1), 1e-6)
    recipe["seams"][0]["weight"] = 1.5
    with pytest.raises(oblivion.InputError, match="from 0 to 1"):
        oblivion.fuse(recipe, tmp_path / "refused")


@pytest.mark.parametrize("build", [build_text_tables, build_token_tables])
def test_the_host_keeps_its_added_tokens_and_all_of_its_stops(build):
    host = host_tokenizer()
    host.add_tokens([AddedToken("<tool_call>", special=False), AddedToken("    ", special=False)])
    call, indent, stop, plain = host.convert_tokens_to_ids(["<tool_call>", "    ", "%", "the"])
    seam = SeamConfig(name="v", donor_config=tiny.llama(), known_tokens=tiny.VOCAB)
    tables = build(seam, Vocabulary(host, tiny.VOCAB, [stop]), vocabulary(donor_tokenizer()))
    assert tables["vote.host_keeps"][[call, stop, indent, plain]].tolist() == [1, 1, 0, 0]
    assert tables["vote.host_groups"][[call, stop]].tolist() == [tiny.VOCAB] * 2


def test_a_donor_is_fed_its_own_newline_and_not_the_byte_fallback():
    host, donor = host_tokenizer(), sentencepiece()
    seam = SeamConfig(name="v", donor_config=tiny.llama(), known_tokens=tiny.VOCAB)
    pieces = build_token_tables(seam, vocabulary(host), vocabulary(donor))["tokens.pieces"]
    assert pieces[host("\n").input_ids[0], 0] == donor.convert_tokens_to_ids("\n")


def test_upgrade_mends_stored_tables_and_leaves_a_linked_copy_alone(pair, tmp_path):
    host = shutil.copytree(pair / "host", tmp_path / "host")
    tokenizer = host_tokenizer()
    tokenizer.add_tokens([AddedToken("<tool_call>", special=False)])
    tokenizer.save_pretrained(host)
    recipe = {"host": host, "seams": [{"name": "v", "donor": pair / "donor", "reads": "tokens"}]}
    weights = oblivion.fuse(recipe, tmp_path / "fused") / "model.safetensors"
    right, faulty = load_file(weights), {name: tensor.clone() for name, tensor in load_file(weights).items()}
    faulty["seams.v.vote.host_keeps"][len(tokenizer) - 1] = 0  # as an earlier release left it
    faulty["seams.v.tokens.pieces"][tokenizer("\n").input_ids[0], 0] = 77
    weights.unlink()
    save_file(faulty, weights, {"format": "pt"})
    (tmp_path / "linked.safetensors").hardlink_to(weights)
    for _ in range(2):
        oblivion.upgrade(weights.parent)
    tiny.close(load_file(weights), right, 0)
    tiny.close(load_file(tmp_path / "linked.safetensors"), faulty, 0)
    (backup,) = weights.parent.glob("tables.previous*/*")
    assert set(load_file(backup)) == {"seams.v.vote.host_keeps", "seams.v.tokens.pieces"}
