"""The fast paths as models choose them, in bf16, against the plain ones."""

import pytest
import tiny
import torch
from torch._subclasses import FakeTensor
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from oblivion import oblivion_call
from oblivion.fast import chunks, graph_capture, graphs, masks


def errors(got, want):
    assert got.keys() == want.keys()
    return torch.stack([(got[name].float() - x.float()).norm() / x.float().norm() for name, x in want.items()])


def spy(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(1) or function(*args))
    return calls


def launched_kernels(monkeypatch, *modules):
    """The names of the kernels that these modules launch on real tensors, so not while `torch.compile` traces."""
    names = set()
    launch = modules[0].launch

    def recording_launch(kernel, grid, *args, **kwargs):
        launch(kernel, grid, *args, **kwargs)
        if not any(isinstance(arg, FakeTensor) for arg in args):
            names.add(kernel.__name__)

    for module in modules:
        monkeypatch.setattr(module, "launch", recording_launch)
    return names


def long_batch(lengths):
    ids = tiny.ids(1, sum(lengths)).cuda()
    positions = torch.cat([torch.arange(length) for length in lengths])[None].cuda()
    return {"input_ids": ids, "labels": ids, "position_ids": positions}


@pytest.mark.parametrize(
    ("kernel", "lengths"), [("attend_in_two_passes", [2048, 512, 1024]), ("attend_in_tiles", [1700, 3, 900])]
)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_chunked_attention(kernel, lengths, head_dim, monkeypatch, hopper):
    sizes = {"head_dim": head_dim, "query_pre_attn_scalar": head_dim, "sliding_window": 1024}
    want = tiny.gradients(tiny.rnj1(**sizes, attn_implementation="eager").cuda(), **long_batch(lengths))
    calls = spy(monkeypatch, chunks if "two" in kernel else masks, kernel)
    with torch.autocast("cuda", torch.bfloat16):
        got = tiny.gradients(tiny.rnj1(**sizes).cuda(), **long_batch(lengths))
    assert calls
    assert errors(got, want).max() < 0.08


def test_the_flash_layout_through_pytorchs_varlen_kernel(monkeypatch):
    def varlen(module, query, key, value, mask, scaling, **sizes):
        q, k, v = (x[0].transpose(0, 1).repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (query, key, value))
        bounds = (sizes[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
        return varlen_attn(q, k, v, *bounds, scale=scaling, window_size=(-1, 0))[None], None

    model, batch = tiny.rnj1(sliding_window=16, attn_implementation="eager").cuda(), long_batch([50, 3, 29])
    want = tiny.gradients(model, **batch)
    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", varlen)
    model.config._attn_implementation_internal = "flash_attention_2"
    with torch.autocast("cuda", torch.bfloat16):
        assert errors(tiny.gradients(model, **batch), want).max() < 0.08


@pytest.mark.parametrize("compiled", [False, True])
def test_an_expert_block(compiled, monkeypatch, hopper):
    from oblivion.fast import kernel_experts, kernel_routing  # they need Triton

    fast, plain = (
        tiny.step3p5(experts_implementation=name).bfloat16().cuda().model.layers[1].moe for name in (None, "eager")
    )
    x, probe = torch.randn(2, 300, 32, device="cuda").bfloat16()
    launched = launched_kernels(monkeypatch, kernel_experts, kernel_routing)
    block, results = torch.compile(fast, fullgraph=True) if compiled else fast, []
    for run, moe, inputs in ((block, fast, x), (plain, plain.float(), x.float())):
        weights = {"x": inputs.requires_grad_()} | {n: w for n, w in moe.named_parameters() if w.requires_grad}
        output = run(inputs)
        grads = torch.autograd.grad(output, list(weights.values()), probe.to(output))
        with torch.no_grad():
            results.append(dict(zip(weights, grads, strict=True)) | {"output": output, "few": run(inputs[:3])})
        x = x.detach()
    many_tokens = {
        "_choose_kernel",
        "_spread_kernel",
        "_expert_product_kernel",
        "_collect_kernel",
        "_matrix_grad_kernel",
    }
    few_tokens = {"_logits_kernel", "_up_kernel", "_down_kernel"}
    assert launched == many_tokens | few_tokens
    assert errors(*results).max() < 0.02


def test_a_step_that_cannot_be_captured_runs_eagerly_and_sampling_still_works():
    steps = graph_capture.StepGraphs()
    inputs = {"input_ids": torch.ones(3, device="cuda")}
    steps.run(lambda inputs: inputs["input_ids"].sum().item(), inputs)
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert steps.run(lambda inputs: inputs["input_ids"].sum().item(), inputs) == 3
    assert torch.rand(2, device="cuda").unique().numel() == 2


@pytest.mark.parametrize("rows", [1, 5])
def test_a_donor_that_runs_beside_its_host_gives_the_logits_that_it_does_after_it(rows, monkeypatch):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6}
    donors = [{"name": name, "donor_config": tiny.llama(**sizes)} for name in ("first", "second")]
    model = tiny.fusion(tiny.llama(**sizes), *donors, head={}).to("cuda", torch.bfloat16)
    options = {"max_new_tokens": 40, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    ids = tiny.ids(rows, 9).cuda()
    joined = spy(monkeypatch, oblivion_call.SeamCall, "join_donors")
    beside = model.generate(ids, **options)
    assert len(joined) < 5  # so the later steps were replayed

    graphs.kept_workspaces.clear()
    monkeypatch.setattr(model.base_model, "branch_class", None)
    assert torch.stack(beside.logits).equal(torch.stack(model.generate(ids, **options).logits))
