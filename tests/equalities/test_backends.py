import pytest
import tiny
import torch
from torch.overrides import TorchFunctionMode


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


def assert_compiling_changes_nothing(model, backend):
    inputs = padded_batch() | {"use_cache": False, "output_hidden_states": True}
    real = inputs["attention_mask"].bool()

    def results(runner):
        model.zero_grad()
        output = runner(**inputs)
        output.loss.backward()
        return {
            "loss": output.loss,
            "logits": output.logits[real],
            "hidden_states": [states[real] for states in output.hidden_states],
            "gradients": {name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None},
        }

    want = results(model)  # first, as Transformers installs its output hooks under a lock, which cannot be traced
    torch.compiler.reset()
    tiny.close(results(torch.compile(model, backend=backend, fullgraph=True)), want)


def test_compiling_changes_nothing(model):
    """`aot_eager` traces the backward pass too, and removes all mutation, as Inductor does before it writes code."""
    # On Transformers 5.24 that fails for stock Qwen3.5 by itself, so there only its forward pass is traced.
    has_old_recurrent_layers = getattr(model, "is_recurrent", False) and not tiny.RECURRENT_ROLLBACK
    assert_compiling_changes_nothing(model, "eager" if has_old_recurrent_layers else "aot_eager")


def test_inductor_changes_nothing():
    """One small model only, since each of its kernels goes through a C++ compiler."""
    assert_compiling_changes_nothing(tiny.rnj1(num_hidden_layers=1, layer_types=["chunked_attention"]), "inductor")


@torch.no_grad()
def test_fp16_stays_finite_at_activations_in_the_thousands(model):
    embeddings = 3000 * torch.randn(2, 12, model.config.hidden_size)
    want = model(inputs_embeds=embeddings).logits
    got = model.half()(inputs_embeds=embeddings.half()).logits
    assert got.isfinite().all()
    assert (got - want).norm() < 0.02 * want.norm()


class SameExperts(TorchFunctionMode):
    """Records what each call of `topk` chooses. Given such a record, it makes those choices again.

    Rounding may send a token to another expert, which changes that token and later ones by any amount.
    """

    def __init__(self, replayed=None):
        super().__init__()
        self.choices, self.replayed = [], replayed

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        indices = result.indices if self.replayed is None else self.replayed[len(self.choices)]
        self.choices.append(indices)
        return type(result)((args[0].gather(-1, indices), indices))


def relative_errors(got, want):
    return (got - want).norm(dim=-1) / want.norm(dim=-1)


@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_bf16_stays_close_to_fp32(model, autocast, tmp_path):
    ids = tiny.ids(4, 24)
    with SameExperts() as fp32:
        want = model(ids).logits
    model.save_pretrained(tmp_path)
    low = model if autocast else type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        got = low(ids).logits
        with SameExperts(fp32.choices):
            with_same_experts = low(ids).logits
    assert got.dtype == torch.bfloat16
    assert relative_errors(got, want).median() < 0.06
    errors = relative_errors(with_same_experts, want)
    assert errors.mean() < 0.06
    assert errors.max() < 0.3  # the logits of a wrong token are off by 1 or more
