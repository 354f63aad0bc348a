"""What PEFT, flash-attn and Transformers' own checks expect of a model."""

import copy
from itertools import pairwise

import peft
import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers import modeling_flash_attention_utils as flash


def test_initialising_a_module_restores_its_rotary_buffers(model):
    for module in model.modules():
        for name in (name for name, _ in module.named_buffers(recurse=False) if name.endswith("inv_freq")):
            want = getattr(module, name).clone()
            getattr(module, name).zero_()
            owners = [x for x in model.modules() if isinstance(x, PreTrainedModel) and module in x.modules()]
            (model if hasattr(model, "seams") else owners[-1])._init_weights(module)
            tiny.close(getattr(module, name), want)


def test_a_resized_model_reloads_and_learns_its_new_tokens(model, tmp_path):
    model.resize_token_embeddings(tiny.VOCAB + 8)
    model.save_pretrained(tmp_path)
    again, ids = (
        type(model).from_pretrained(tmp_path),
        torch.tensor([[50, tiny.VOCAB + 6, 70, tiny.VOCAB + 7, tiny.VOCAB, 90]]),
    )
    tiny.close(again(ids).logits, model(ids).logits)
    again.config.mtp_loss_weight = 0.3
    assert again(ids, labels=ids).loss.isfinite()


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *((name, peft.PromptTuningConfig) for name in ("attention_only", "voting", "rnj1")),
        ("step3p5", peft.PrefixTuningConfig),
    ],
)
def test_a_soft_prompt_gets_a_gradient(name, method):
    model, ids = (
        peft.get_peft_model(tiny.MODELS[name](), method(task_type="CAUSAL_LM", num_virtual_tokens=3)),
        tiny.ids(2, 6),
    )
    model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()
    assert all(x.grad.abs().max() > 0 for x in model.parameters() if x.requires_grad)


def test_merging_trained_tokens_into_a_tied_head_keeps_the_logits():
    config, ids = (
        peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[60, 61]),
        torch.tensor([[60, 70, 61]]),
    )
    model = peft.get_peft_model(tiny.attention_only(), config).eval()
    for weight in (x for name, x in model.named_parameters() if "trainable_tokens" in name and x.requires_grad):
        weight.data += torch.randn_like(weight)
    want = model(ids).logits
    tiny.close(model.merge_and_unload()(ids).logits, want)


def test_accumulated_router_losses_add_up_to_one():
    host = tiny.mixtral()
    host.output_router_logits, host.router_aux_loss_coef = True, 1.0
    model, ids = tiny.fusion(host, tiny.seam("cut", tiny.llama(), 1, 2, 1)), tiny.ids(1, 9)
    tiny.close(4 * model(ids, labels=ids, num_items_in_batch=4 * 8).loss, model(ids, labels=ids).loss)


def test_a_closed_seam_lets_no_nan_through_while_it_fills_a_cache():
    model, ids = tiny.attention_only(), tiny.ids(1, 9)
    model.seams["llama"].input_stitch.weight.data.fill_(torch.nan)
    assert torch.equal(model(ids, gates=0, use_cache=True).logits, model.host(ids).logits)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """As flash-attn documents it: [rows, tokens, heads, size], with the causal mask aligned at the bottom right."""
    behind = torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1] - torch.arange(k.shape[1])
    seen = (behind >= 0 if causal else True) & ((behind <= window_size[0]) | (window_size[0] < 0))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, seen, scale=softmax_scale, enable_gqa=True).transpose(1, 2)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    assert cu_seqlens_q.dtype == torch.int32 and (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    spans = zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True)
    options = dropout_p, softmax_scale, causal, window_size
    return torch.cat(
        [flash_attn_func(q[None, a:b], k[None, c:d], v[None, c:d], *options)[0] for (a, b), (c, d) in spans]
    )


@pytest.fixture
def with_flash(monkeypatch):
    real = flash.lazy_import_flash_attention
    found = (
        flash_attn_func,
        flash_attn_varlen_func,
        *[None] * hasattr(flash, "_flash_with_kvcache_fn"),
        flash._pad_input,
        flash._unpad_input,
    )
    monkeypatch.setattr(flash, "_lazy_imports", lambda *args, **kwargs: found)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    real("flash_attention_2")
    for check in ("_check_and_adjust_attn_implementation", "get_correct_attn_implementation"):
        monkeypatch.setattr(PreTrainedModel, check, lambda self, name, *args, **kwargs: name or "sdpa")

    def with_flash(model):
        (model := copy.deepcopy(model)).set_attn_implementation("flash_attention_2")
        return model

    return with_flash


@pytest.mark.parametrize("name", ["voting", "rnj1", "step3p5", "own_parents", "muse_spark", "qwen3_omni", "omni_host"])
def test_flash_attention_keeps_packed_documents_apart_in_every_row(name, with_flash):
    model, lengths = tiny.MODELS[name](), [(7, 9), (3, 5, 8)]
    ids, positions = tiny.ids(2, 16), torch.stack([torch.cat(list(map(torch.arange, row))) for row in lengths])
    want = [
        torch.cat([model(x[None]).logits[0] for x in row.split(own)]) for row, own in zip(ids, lengths, strict=True)
    ]
    tiny.close(with_flash(model)(ids, position_ids=positions, use_cache=False).logits, torch.stack(want))


def test_flash_attention_is_refused_for_heads_of_512(with_flash):
    with pytest.raises(ValueError, match="heads of size 512"):
        with_flash(tiny.fusion(tiny.llama(), tiny.seam("wide", tiny.gemma(global_head_dim=512), 1, 2, 1)))
