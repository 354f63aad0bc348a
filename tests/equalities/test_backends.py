import pytest
import tiny
import torch


def padded_batch():
    ids, mask = tiny.ids(3, 19), torch.ones(3, 19, dtype=torch.long)
    mask[1, :3] = mask[2, -4:] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[1, 3] = -100  # predicted from padding
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def test_eager_and_sdpa_agree(model):
    results = []
    for backend in ("eager", "sdpa"):
        model.set_attn_implementation(backend)
        used = {m.config._attn_implementation for m in model.modules() if type(m).__name__.endswith("Attention")}
        assert used == {backend}
        results.append(tiny.gradients(model, **padded_batch()))
    tiny.close(*results)


def test_compiling_changes_nothing(model):
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    inputs = padded_batch() | {"use_cache": False, "output_hidden_states": True}
    states = model(**inputs).hidden_states
    tiny.close(list(tiny.gradients(compiled, **inputs).values()), list(tiny.gradients(model, **inputs).values()))
    real = inputs["attention_mask"].bool()
    tiny.close([x[real] for x in compiled(**inputs).hidden_states], [x[real] for x in states])


@torch.no_grad()
def test_fp16_stays_finite_at_activations_in_the_thousands(model):
    embeddings = 3000 * torch.randn(2, 12, model.config.hidden_size)
    want = model(inputs_embeds=embeddings).logits
    got = model.half()(inputs_embeds=embeddings.half()).logits
    assert got.isfinite().all()
    assert (got - want).norm() < 0.02 * want.norm()


@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_bf16_stays_close_to_fp32(model, autocast, tmp_path):
    ids = tiny.ids(4, 24)
    want = model(ids).logits
    model.save_pretrained(tmp_path)
    low = model if autocast else type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        got = low(ids).logits
    assert got.dtype == torch.bfloat16
    assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).median() < 0.06
