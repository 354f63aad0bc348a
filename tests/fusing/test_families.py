"""Which families fuse, and what the others are told. Only configs are needed to find out."""

import copy

import pytest
import tiny
import torch
import transformers as tf

import oblivion
from oblivion import InputError
from oblivion.base_private import RECURRENT_ROLLBACK
from oblivion.fusing.plan import plan_fusion
from oblivion.fusing.recipe import read_recipe
from oblivion.fusing.selfcheck import self_check

SIZES = tiny.TOKENS | {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}


def check(folder, host, donor, first=1, last=2):
    host.save_pretrained(folder / "host")
    donor.save_pretrained(folder / "donor")
    plan = plan_fusion(
        read_recipe({"host": folder / "host", "seams": [tiny.seam("a", folder / "donor", first, last, 1)]})
    )
    self_check(plan)
    return plan.config


@pytest.mark.parametrize(
    ("config", "head"),
    [
        (tf.GraniteConfig(**SIZES, embedding_multiplier=12.0, logits_scaling=8.0), {"scale": 0.125, "softcap": None}),
        (tf.Gemma2Config(**SIZES, final_logit_softcapping=30.0), {"scale": 1.0, "softcap": 30.0}),
        (tf.CohereConfig(**SIZES, logit_scale=0.0625), {"scale": 0.0625, "softcap": None}),
        (tf.GPTNeoXConfig(**SIZES), {"scale": 1.0, "softcap": None}),
        (tf.OPTConfig(**SIZES), {"scale": 1.0, "softcap": None}),
        (tf.Mamba2Config(**SIZES, num_heads=8, head_dim=8, n_groups=1, chunk_size=8), {"scale": 1.0, "softcap": None}),
    ],
    ids=lambda value: getattr(value, "model_type", ""),
)
def test_a_family_serves_as_host_and_donor_with_no_adapter(config, head, tmp_path):
    if config.model_type == "mamba2" and not RECURRENT_ROLLBACK:
        pytest.skip("in this Transformers, Mamba2 hands its layers no keyword arguments")
    assert check(tmp_path, config, config).head == head


@pytest.mark.parametrize(
    ("host", "donor", "message"),
    [
        (tf.BloomConfig(**SIZES), tiny.llama(), r"\(bloom\) cannot be a host: .* keyword arguments"),
        (tiny.llama(), tf.FalconConfig(**SIZES), r"\(falcon\) cannot be a donor: .* keyword arguments"),
        (tf.T5Config(), tiny.llama(), "not a decoder-only language model"),
        (tf.BertConfig(**SIZES), tiny.llama(), r"\(bert\) cannot be a host"),
        (tiny.llama(), tiny.gemma(hidden_size_per_layer_input=8), "embeddings of the donor's own tokens"),
    ],
)
def test_other_families_are_refused_with_the_reason(host, donor, message, tmp_path):
    with pytest.raises(InputError, match=message):
        check(tmp_path, host, donor)


def test_a_block_that_is_silently_wrong_outside_its_model_is_caught(tmp_path, monkeypatch):
    layer, stack = tf.models.olmo.modeling_olmo.OlmoDecoderLayer, tf.OlmoModel
    layer_forward, stack_forward = layer.forward, stack.forward

    def share_embeddings(self, input_ids=None, inputs_embeds=None, **kwargs):
        embeddings = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        return stack_forward(self, inputs_embeds=embeddings, embeddings=embeddings, **kwargs)

    monkeypatch.setattr(stack, "forward", share_embeddings)
    monkeypatch.setattr(layer, "forward", lambda self, x, embeddings, **kw: layer_forward(self, x + embeddings, **kw))
    with pytest.raises(InputError, match="compute something else"):
        check(tmp_path, tiny.llama(), tf.OlmoConfig(**SIZES))


@pytest.mark.skipif(not RECURRENT_ROLLBACK, reason="this Transformers cannot share the keys of a sliding layer")
def test_a_cut_through_shared_keys_names_a_range_that_works(tmp_path):
    donor = tiny.gemma(num_kv_shared_layers=3)
    with pytest.raises(InputError, match="nearest legal range is 1-4"):
        check(tmp_path, tiny.llama(), donor, 3, 4)
    assert check(tmp_path, tiny.llama(), donor, 1, 4).seams[0].layers == range(1, 5)


def test_a_fusion_is_no_parent(fused):
    with pytest.raises(InputError, match="itself a fusion"):
        oblivion.inspect({"host": fused, "seams": []})


MAMBA = {"mamba_d_state": 8, "num_key_value_heads": 2, "intermediate_size": 32}
HYBRIDS = {
    "falcon_h1": lambda: tf.FalconH1Config(**SIZES, **MAMBA, mamba_d_ssm=64, mamba_n_heads=8, mamba_chunk_size=8),
    "jamba": lambda: tf.JambaConfig(**SIZES, **MAMBA, attn_layer_period=2, attn_layer_offset=1, num_experts=2),
}


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_serves_as_a_parent_and_rolls_back_while_drafting(name, tmp_path):
    config = HYBRIDS[name]()
    model, ids = tiny.needs_rollback(tiny.fusion(config, tiny.seam("a", config, 1, 2, 1))), tiny.ids(1, 9)
    model = tiny.scramble(type(model)(check(tmp_path, config, config)))
    options = {"max_new_tokens": 12, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    (assistant := copy.deepcopy(model)).generation_config.update(
        num_assistant_tokens=3, assistant_confidence_threshold=0
    )
    assistant.get_output_embeddings().weight.data[::2] *= 0.9  # so that some drafts pass, and some do not
    got = model.generate(ids, assistant_model=assistant, **options)
    tiny.close(torch.stack(got.logits, 1), model(got.sequences[:, :-1], use_cache=False).logits[:, -12:], 2e-3)


def test_a_parent_keeps_the_unsaved_constants_that_its_stack_gives_its_layers(tmp_path):
    config = HYBRIDS["falcon_h1"]()
    config.ssm_multipliers = [0.5, 0.6, 0.7, 0.8, 0.9]
    (parent := tiny.stock(config)).save_pretrained(folder := tmp_path / "parent")
    tiny.tokenizer().save_pretrained(folder)
    fused = oblivion.fuse({"host": folder, "seams": [tiny.seam("a", folder, 1, 2, 1)]}, tmp_path / "fused")
    model, ids = tf.AutoModelForCausalLM.from_pretrained(fused, trust_remote_code=True), tiny.ids(1, 9)
    tiny.close(model(ids).logits, parent(ids).logits)
    tiny.close(model.seams.a.block.layers[1].mamba.mup_vector, parent.model.layers[1].mamba.mup_vector)
