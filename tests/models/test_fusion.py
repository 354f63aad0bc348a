"""What a fusion computes, against a loop written from the formulas over the parents' own layers."""

import copy

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, StaticCache

import oblivion
from oblivion import OblivionConfig, OblivionForCausalLM


def causal_mask(length, window=None):
    distance = torch.arange(length)[:, None] - torch.arange(length)
    return torch.zeros(1, 1, length, length).masked_fill((distance < 0) | (distance >= (window or length)), -torch.inf)


def rms(x):
    return x.square().mean(-1, keepdim=True).sqrt()


def reference_logits(parents, stitches, ids):
    """Glimmer 0-1, Qwen 2-4, Glimmer 2, Gemma 1-3, Glimmer 3. No hooks, caches or mask builders."""
    length = ids.shape[1]
    positions = torch.arange(length)[None]
    host = AutoModelForImageTextToText.from_pretrained(parents / "glimmer")
    qwen = AutoModelForImageTextToText.from_pretrained(parents / "qwen").model.language_model
    gemma = AutoModelForCausalLM.from_pretrained(parents / "gemma").model

    def qwen_block(x):
        rotary = qwen.rotary_emb(x, positions.expand(3, 1, -1))
        for index in (2, 3, 4):
            x = qwen.layers[index](x, rotary, causal_mask(length) if index == 3 else None)
        return x

    def gemma_block(x):
        for index, kind in ((1, "sliding_attention"), (2, "full_attention"), (3, "sliding_attention")):
            mask = causal_mask(length, tiny.WINDOW - 1 if kind == "sliding_attention" else None)
            rotary = gemma.rotary_emb(x, positions, kind)
            x = gemma.layers[index](x, position_embeddings=rotary, attention_mask=mask, shared_kv_states={})
        return x

    def seam(x, name, block, gate, most, bypass):
        v = block(x / rms(x) @ stitches[f"seams.{name}.input_stitch.weight"].T)
        features = torch.cat([v / rms(v), x / rms(x)], dim=-1) if bypass else v / rms(v)
        d = features @ stitches[f"seams.{name}.output_stitch.weight"].T + stitches[f"seams.{name}.output_stitch.bias"]
        ratio = most * rms(x) / rms(d)
        binds.append(ratio < 1)
        return x + gate * d * ratio.clamp(max=1)

    text, binds = host.model.language_model, []
    x = text.embed_tokens(ids)
    for index, layer in enumerate(text.layers):
        local = index < 3
        x = layer(
            x, text.rotary_emb(x, positions) if local else None, causal_mask(length, tiny.WINDOW if local else None)
        )
        if index == 1:
            x = seam(x, "qwen", qwen_block, gate=1.0, most=0.29, bypass=False)
        if index == 2:
            x = seam(x, "gemma", gemma_block, gate=0.7, most=1.0, bypass=True)
    assert 0.1 < torch.stack(binds).float().mean() < 0.9, "the cap should bind for some tokens and not for others"
    return 5 * torch.tanh(1.7 * host.lm_head(text.norm(x)) / 5)


@pytest.fixture(scope="module")
def folder(parents, tmp_path_factory):
    seams = [
        tiny.seam("qwen", str(parents / "qwen"), 2, 4, 1, max_relative_rms=0.29),
        tiny.seam("gemma", str(parents / "gemma"), 1, 3, 2, gate=0.7, bypass=True),
    ]
    return oblivion.fuse({"host": str(parents / "glimmer"), "seams": seams}, tmp_path_factory.mktemp("three") / "model")


@pytest.fixture
def fresh(folder):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


@pytest.fixture
def opened(fresh):
    for seam in fresh.seams.values():
        tiny.scramble(seam.output_stitch)
    return fresh


@pytest.fixture(scope="module")
def host(parents):
    return AutoModelForImageTextToText.from_pretrained(parents / "glimmer")


@pytest.fixture(params=["image", "video"])
def media(request, folder):
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    frames = tiny.ids(4, 3, 56, 84).to(torch.uint8)
    if request.param == "image":
        return processor(text="a <|patch|> b <|patch|>", images=[frames[0], frames[1, :, :28]], return_tensors="pt")
    metadata = [{"fps": 2, "total_num_frames": 4}]
    inputs = processor(
        text="a <|video|> b", videos=[frames], video_metadata=metadata, return_metadata=True, return_tensors="pt"
    )
    del inputs["video_metadata"]
    return inputs


def test_logits_and_gradients_equal_the_reference_loop(opened, parents):
    ids = tiny.ids(2, 19)
    stitches = {name: weight for name, weight in opened.named_parameters() if "put_stitch" in name}
    assert len(stitches) == 6
    got, want = opened(ids).logits, reference_logits(parents, stitches, ids)
    tiny.close(got, want)
    direction = torch.randn_like(got) / 10
    tiny.close(*(torch.autograd.grad(logits, list(stitches.values()), direction) for logits in (got, want)), 1e-3)


def test_a_fresh_fusion_is_its_host_and_can_start_to_learn(fresh, host, media):
    assert torch.equal(fresh(**media).logits, host(**media).logits)
    gradients = tiny.gradients(fresh, **media, labels=media.input_ids)
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert gradients["seams.qwen.output_stitch.weight"].abs().max() > 0


def test_a_fusion_built_from_a_config_starts_as_its_host():
    model = OblivionForCausalLM(tiny.flagship().config).eval()
    assert all(weight.isfinite().all() for weight in model.state_dict().values())
    assert torch.equal(model(tiny.ids(1, 9)).logits, model.host(tiny.ids(1, 9)).logits)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("closed", [0, torch.zeros(2), {"qwen": 0.0, "gemma": torch.tensor(0.0)}])
def test_closed_gates_give_the_host(opened, host, closed, use_cache):
    ids = tiny.ids(2, 11)
    want = host(ids).logits
    assert torch.equal(opened(ids, gates=closed, use_cache=use_cache).logits, want)
    assert (opened(ids).logits - want).abs().max() > 0.5


def test_gates_apply_by_seam_row_and_token(opened):
    ids = tiny.ids(2, 10)
    by_row = opened(ids, gates={"qwen": torch.tensor([0.3, 1.0])}).logits
    tiny.close(by_row[:1], opened(ids[:1], gates={"qwen": 0.3, "gemma": 0.7}).logits)
    tiny.close(by_row[1:], opened(ids[1:]).logits)
    by_token, closed = opened(ids, gates=(torch.arange(10) >= 6).expand(2, -1)).logits, opened(ids, gates=0).logits
    tiny.close(by_token[:, :6], closed[:, :6])
    assert (by_token - closed)[:, 6].abs().max() > 0.1


def test_generate_takes_gates(opened, host):
    ids, options = tiny.ids(2, 6), {"max_new_tokens": 6, "num_beams": 2, "eos_token_id": None}
    mixed = opened.generate(ids, gates={"qwen": torch.tensor([0.0, 1.0]), "gemma": torch.tensor([0.0, 0.7])}, **options)
    assert torch.equal(mixed[:1], host.generate(ids[:1], **options))
    assert torch.equal(mixed[1:], opened.generate(ids[1:], **options))
    assisted = tiny.needs_rollback(opened).generate(ids[:1], gates=0.0, assistant_model=host, max_new_tokens=6)
    assert torch.equal(assisted, host.generate(ids[:1], max_new_tokens=6))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, ids: m(ids, gates={"qwem": 0}), "names the seam 'qwem'"),
        (lambda m, ids: m(ids, gates=torch.ones(3)), r"shape \[2\] or \[2, 5\], not \[3\]"),
        (lambda m, ids: m.generate(ids, gates=torch.ones(2, 5)), "only in forward"),
        (lambda m, ids: m.generate(ids, gaits=0), "gaits"),
        (lambda m, ids: m(ids, attention_mask=causal_mask(5)), "2D attention_mask"),
        (lambda m, ids: m(ids, cache=m.host(ids).cache), "another model"),
    ],
)
def test_bad_calls_are_refused(opened, call, message):
    with pytest.raises(ValueError, match=message):
        call(opened, tiny.ids(2, 5))


@pytest.mark.parametrize("cache", [None, "static"])
def test_media_prompts_generate(opened, media, cache):
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    sampling = {"do_sample": True, "num_return_sequences": 2, "suppress_tokens": list(range(len(tiny.SPECIAL)))}
    output = opened.generate(**media, cache_implementation=cache, **sampling, **options)
    pixels = {key: value for key, value in media.items() if key.startswith("pixel") or key.endswith("thw")}
    for row, sequence in enumerate(output.sequences):
        tiny.close(torch.stack(output.logits)[:, row], opened(sequence[None, :-1], **pixels).logits[0, -5:])


def test_a_host_with_three_axis_positions_generates_from_a_picture():
    model = tiny.fusion(tiny.qwen(), tiny.seam("llama", tiny.llama(), 1, 2, 5))
    start, patch, end = (tiny.SPECIAL.index(f"<|{name}|>") for name in ("image_start", "patch", "image_end"))
    ids = torch.tensor([[40, start, *[patch] * 4, end, 41]])
    picture = {"pixel_values": torch.randn(16, 1536), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    output = model.generate(ids, mm_token_type_ids=(ids == patch).long(), **picture, **options)
    ids = output.sequences[:, :-1]
    want = model(ids, mm_token_type_ids=(ids == patch).long(), **picture).logits[:, -4:]
    tiny.close(torch.stack(output.logits, dim=1), want)


def test_hidden_states_are_the_hosts_after_any_seam(opened, host):
    ids, entering = tiny.ids(1, 8), []
    opened.host.model.language_model.layers[2].register_forward_pre_hook(lambda _, args: entering.append(args[0]))
    ours, theirs = (model(ids, output_hidden_states=True).hidden_states for model in (opened, host))
    assert [torch.equal(a, b) for a, b in zip(ours, theirs, strict=True)] == [True, True, False, False, False]
    assert torch.equal(ours[2], entering[0])
    chosen = opened(ids, output_hidden_states=[2]).hidden_states
    assert [state is not None for state in chosen] == [False, False, True, False, False]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_nothing_below_the_first_seam_is_kept_for_backward(opened, checkpointing):
    for name, weight in opened.named_parameters():
        weight.requires_grad_("put_stitch" in name)
    if checkpointing:
        opened.activation_checkpointing_enable()
    states = opened.train()(tiny.ids(1, 8), output_hidden_states=True).hidden_states
    assert [state.requires_grad for state in states] == [False, False, True, True, True]


def test_a_seam_among_a_hosts_shared_kv_layers_sees_every_token():
    model = tiny.fusion(tiny.gemma(num_kv_shared_layers=3), tiny.seam("llama", tiny.llama(), 0, 1, 4))
    ids = tiny.ids(1, 9)
    tiny.close(model(ids, logits_to_keep=1).logits, model(ids).logits[:, -1:])


@torch.no_grad()
def test_an_all_sliding_host_takes_its_static_length_from_generate():
    host = tiny.tf.MistralConfig(**tiny.TOKENS | tiny.HEADS, hidden_size=32, num_hidden_layers=2, sliding_window=4)
    model, ids = tiny.fusion(host, tiny.seam("llama", tiny.llama(), 1, 2, 0)), tiny.ids(1, 6)
    want = model.generate(ids, max_new_tokens=9, use_cache=False)
    assert torch.equal(model.generate(ids, max_new_tokens=9, cache_implementation="static"), want)
    with pytest.raises(ValueError, match="cache_implementation='static'"):
        model(ids, cache=StaticCache(model.config, 20))


def test_a_config_survives_a_round_trip_and_answers_for_its_host():
    config = tiny.flagship().config
    again = OblivionConfig.from_dict(copy.deepcopy(config.to_dict()))
    assert again.to_json_string() == config.to_json_string()
    assert again.seams[1].donor_config.per_layer_config[2].head_dim == 16
    assert (again.vocab_size, again.hidden_size, again.image_token_id) == (tiny.VOCAB, 32, 4)


def test_chosen_hidden_states_are_captured_alone():
    model, ids = tiny.flagship(), tiny.ids(1, 9)
    every, chosen = (model(ids, output_hidden_states=x).hidden_states for x in (True, [2, 3]))
    assert [state is not None for state in chosen] == [False, False, True, True, False]
    tiny.close(chosen[2:4], every[2:4], 0)


def test_glimmers_dflash_assistant_leaves_greedy_output_unchanged():
    assistant, drafts = tiny.dflash(), []
    assistant.register_forward_hook(lambda *_: drafts.append(1))
    model = tiny.flagship()
    ids = tiny.ids(1, 9)
    options = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    drafted = tiny.needs_rollback(model).generate(ids, assistant_model=assistant, speculation_type="dflash", **options)
    tiny.close(drafted.logits, model.generate(ids, **options).logits)
    assert drafts


def test_the_body_is_one_module_that_the_head_runs():
    model, ids, calls = tiny.flagship(), tiny.ids(1, 9), []
    assert model.base_model is model.base_model is model.get_decoder()
    assert {id(x) for x in model.parameters()} - {id(x) for x in model.base_model.parameters()} == {
        id(model.host.lm_head.weight)
    }
    model.base_model.register_forward_hook(lambda *_: calls.append(1))
    states = model.base_model(ids).last_hidden_state
    tiny.close(5 * torch.tanh(1.7 * model.host.lm_head(states) / 5), model(ids).logits)
    assert len(calls) == 2
    assert (other := copy.deepcopy(model)).base_model.host is other.host is not model.host
