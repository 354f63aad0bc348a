import json
import math

import published
import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, DynamicCache, Gemma3ForCausalLM, Gemma3TextConfig, StaticCache

from oblivion import Rnj1Config, Rnj1ForCausalLM, base_masks


@pytest.fixture(params=["mask", "segments"])
def path(request, monkeypatch):
    monkeypatch.setattr(base_masks, "MAX_DENSE_TOKENS", 128 if request.param == "mask" else 0)


def oracle(model):
    """Stock Gemma 3 with the same weights, which takes each layer type's mask from its caller."""
    fields = tiny.rnj1_fields(sliding_window=model.config.sliding_window)
    rope = fields.pop("rope_scaling") | {"rope_theta": fields.pop("rope_theta")}
    types = [kind.replace("chunked", "sliding") for kind in fields.pop("layer_types")]
    del fields["model_type"]
    rope = {kind: dict(rope) for kind in types}
    stock = Gemma3ForCausalLM(Gemma3TextConfig(**fields, layer_types=types, rope_parameters=rope)).eval()
    stock.load_state_dict(model.state_dict())
    return stock


def oracle_inputs(ids, chunk):
    query, key = torch.arange(ids.shape[1])[:, None], torch.arange(ids.shape[1])
    seen = {"full_attention": key <= query, "sliding_attention": (key <= query) & (query // chunk - key // chunk <= 1)}
    masks = {kind: torch.where(visible, 0, -1e9)[None, None] for kind, visible in seen.items()}
    return {"input_ids": ids, "attention_mask": masks, "use_cache": False}


@pytest.mark.parametrize("window", [2, 5, 8])
def test_logits_and_gradients_equal_gemma_under_the_written_mask(window, path):
    model, ids = tiny.rnj1(sliding_window=window), tiny.ids(2, 23)
    inputs = oracle_inputs(ids, window // 2)
    tiny.close(model(ids).logits, oracle(model)(**inputs).logits)
    tiny.close(tiny.gradients(model, input_ids=ids, labels=ids), tiny.gradients(oracle(model), **inputs, labels=ids))


def test_with_chunks_of_two_each_query_sees_these_keys():
    model = tiny.rnj1(attn_implementation="eager")
    weights = model(tiny.ids(1, 8), output_attentions=True).attentions[0][0, 0]
    seen = [row.nonzero()[:, 0].tolist() for row in weights]
    assert seen == [list(range(first, last + 1)) for last, first in enumerate([0, 0, 0, 0, 2, 2, 4, 4])]


def test_the_published_config_gives_the_published_size_and_yarn():
    config = Rnj1Config(**published.RNJ1)
    with torch.device("meta"):
        assert Rnj1ForCausalLM(config).num_parameters() == 8_310_501_376
    assert config.layer_types == ["full_attention"] * 32
    small = Rnj1ForCausalLM(Rnj1Config(**published.RNJ1 | tiny.TOKENS | tiny.HEADS | {"hidden_size": 8}))
    (rotary,), index = small.model.rotaries, torch.arange(64)
    ramp = ((index - 20) / (50 - 20)).clamp(0, 1)
    torch.testing.assert_close(rotary.inv_freq, 1e4 ** (-index / 64) * (1 - ramp + ramp / 4))
    assert rotary.amplitude == pytest.approx(1 + 0.1 * math.log(4))


def test_every_spelling_of_the_rotary_settings_gives_the_same_logits():
    fields, ids = tiny.rnj1_fields(), tiny.ids(1, 12)
    flat = fields.pop("rope_scaling") | {"rope_theta": fields.pop("rope_theta")}
    plain = {"rope_type": "default", "rope_theta": 100}

    def logits(rope):
        return tiny.scramble(Rnj1ForCausalLM(Rnj1Config(**fields, rope_parameters=rope)))(ids).logits

    want = tiny.rnj1()(ids).logits
    assert torch.equal(logits(flat), want)
    assert torch.equal(logits({"full_attention": flat, "chunked_attention": flat}), want)
    assert (logits({"full_attention": flat, "chunked_attention": plain}) - want).abs().max() > 0.05


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer_types": ["full_attention", "sliding_attention", "full_attention"]}, "'sliding_attention'"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 entries for 3"),
        ({"sliding_window": 1}, "sliding_window"),
        ({"sliding_window": None}, "sliding_window"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"hidden_activation": "silu"}, "hidden_activation"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "rope_type 'dynamic'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "no settings for chunked_attention"),
    ],
)
def test_a_bad_config_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        Rnj1Config(**tiny.rnj1_fields(**change))


def test_the_singular_layer_type_overrides_nothing():
    assert Rnj1Config(**tiny.rnj1_fields(layer_type=["full_attention"] * 3)).layer_types[0] == "chunked_attention"


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_padded_pieces_through_a_cache_equal_each_row_alone(static, path):
    model, ids, pads = tiny.rnj1(sliding_window=6), tiny.ids(8, 31), torch.arange(8)
    mask, end, logits = torch.arange(31) >= pads[:, None], 0, []
    cache = StaticCache(model.config, 40) if static else DynamicCache()
    for piece in ids.split([2, 9, 1, 4, 15], dim=1):
        end += piece.shape[1]
        logits.append(model(piece, mask[:, :end], cache=cache).logits)
        assert cache.layers[0].keys.shape[2] <= 6
    for row, pad in enumerate(pads):
        alone = oracle(model)(**oracle_inputs(ids[[row], pad:], 3)).logits
        tiny.close(torch.cat(logits, dim=1)[[row], pad:], alone)


def test_chunks_restart_with_each_packed_document(path):
    model, documents = tiny.rnj1(sliding_window=6), [tiny.ids(1, n, seed=n) for n in (7, 1, 14, 5)]
    positions = torch.cat([torch.arange(x.shape[1]) for x in documents])[None]
    want = torch.cat([oracle(model)(**oracle_inputs(x, 3)).logits for x in documents], dim=1)
    tiny.close(model(torch.cat(documents, dim=1), position_ids=positions).logits, want)


@torch.no_grad()
def test_the_cache_does_not_keep_a_long_prompt_alive():
    keys = tiny.rnj1()(tiny.ids(1, 200)).cache.layers[0].keys
    assert keys.untyped_storage().nbytes() == keys.nbytes
    assert keys.shape[2] == tiny.WINDOW - 1


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = result if isinstance(result, tuple | list) else [result]
        self.size = max([self.size, *(x.numel() for x in tensors if isinstance(x, torch.Tensor))])
        return result


@pytest.mark.parametrize("layout", ["plain", "padded", "packed"])
def test_no_tensor_grows_with_the_square_of_the_length(layout):
    model, tokens = tiny.rnj1(sliding_window=128), 2048
    inputs = {
        "plain": {},
        "padded": {"attention_mask": (torch.arange(tokens) > 6)[None]},
        "packed": {"position_ids": (torch.arange(tokens) % 1500)[None]},
    }[layout]
    with Largest() as largest:
        model.model(tiny.ids(1, tokens), **inputs).last_hidden_state.sum().backward()
    assert largest.size < tokens * tokens / 8


def test_flash_attention_gets_variable_length_calls_that_give_the_exact_mask(monkeypatch):
    """The stand-in has flash-attn's meaning: causal from the bottom right. tests/gpu uses PyTorch's own kernel."""

    def varlen(module, query, key, value, mask, cu_seq_lens_q, cu_seq_lens_k, scaling, **kwargs):
        assert mask is None
        q = query.split(cu_seq_lens_q.diff().tolist(), 2)
        k, v = (x.split(cu_seq_lens_k.diff().tolist(), 2) for x in (key, value))
        masks = [
            torch.ones(a.shape[2], b.shape[2]).tril(b.shape[2] - a.shape[2]).bool() for a, b in zip(q, k, strict=True)
        ]
        mixed = [
            F.scaled_dot_product_attention(*x, scale=scaling, enable_gqa=True) for x in zip(q, k, v, masks, strict=True)
        ]
        return torch.cat(mixed, dim=2).transpose(1, 2), None

    model, ids, mask = tiny.rnj1(sliding_window=6), tiny.ids(2, 20), torch.arange(20) >= torch.tensor([[0], [4]])
    options = {"attention_mask": mask, "max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    want = model.generate(ids, **options).logits
    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", varlen)
    model.config._attn_implementation_internal = "flash_attention_2"
    tiny.close(model.generate(ids, **options).logits, want)


def test_the_original_format_is_gemmas(tmp_path):
    model, ids = tiny.rnj1(layer_types=["full_attention"] * 3), tiny.ids(1, 20)
    model.save_pretrained(tmp_path / "global", save_original_format=True)
    tiny.close(Gemma3ForCausalLM.from_pretrained(tmp_path / "global")(ids).logits, model(ids).logits)

    model = tiny.rnj1()
    model.save_pretrained(tmp_path / "chunked", save_original_format=True)
    fields = json.loads((tmp_path / "chunked" / "config.json").read_text())
    assert (fields["model_type"], fields["architectures"]) == ("gemma3_text", ["Rnj1ForCausalLM"])
    assert "attention_chunk_size" not in fields
    stock = Gemma3TextConfig.from_pretrained(tmp_path / "chunked")
    assert (stock.layer_types, stock.sliding_window) == (model.config.layer_types, tiny.WINDOW)
    assert stock.rope_parameters["chunked_attention"]["rope_type"] == "yarn"
    tiny.close(Rnj1ForCausalLM.from_pretrained(tmp_path / "chunked")(ids).logits, model(ids).logits)
