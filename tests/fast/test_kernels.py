"""Each Triton kernel against its plain twin: on a GPU in bf16, and otherwise interpreted in fp32."""

import re
import sys

import pytest
import tiny
import torch
import torch.nn.functional as F
from processes import ROOT, SCRIPTS, run
from transformers.models.muse_spark.modeling_muse_spark import apply_rotary_pos_emb_vision
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from oblivion import Step3p5Config
from oblivion.base_masks import LazyMask, attend_by_segment
from oblivion.fast import switch
from oblivion.modeling_step3p5 import PlainExperts, Router, clamped_glu
from oblivion.omni_windows import Windows

pytest.importorskip("triton")

from oblivion.fast import kernel_rotate, kernel_rows
from oblivion.fast.kernel_convolve import convolve
from oblivion.fast.kernel_delta import delta_rule
from oblivion.fast.kernel_experts import sorted_experts
from oblivion.fast.kernel_routing import choose_experts, few_token_experts, few_token_logits
from oblivion.fast.kernel_segments import attend_in_tiles, plan_tiles
from oblivion.fast.kernel_windows import attend_in_windows, window_tiles

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
pytestmark = [
    pytest.mark.skipif(GPU and torch.cuda.get_device_capability()[0] != 9, reason="the kernels are for Hopper"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:triton"),
]


def random(*shape, scale=1.0):
    return (scale * torch.randn(shape, device=DEVICE)).to(DTYPE)


def results(function, *inputs, dtype=DTYPE):
    """The output, and the gradient of each input."""
    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    output = function(*inputs)
    probe = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return output, *torch.autograd.grad(output, inputs, probe)


def agree(got, want, gpu_tolerance=0.02):
    for one, other in zip(got, want, strict=True):
        assert (one.float() - other.float()).norm() < (gpu_tolerance if GPU else 3e-5) * other.float().norm()


@pytest.mark.parametrize("chunk", [None, 70, 128, 200])
def test_attention_in_tiles(chunk):
    positions = torch.cat([torch.arange(n) for n in (450, 1, 131)])[None].to(DEVICE)
    segments = LazyMask(chunk, positions, None, 0, True).segments(582, DEVICE)
    inputs = random(4, 582, 128).transpose(0, 1), random(582, 2, 128), random(582, 2, 128)
    want = results(lambda *x: attend_by_segment(*x, segments, scaling=0.15, dropout=0), *inputs, dtype=torch.float32)
    agree(results(lambda *x: attend_in_tiles(*x, plan_tiles(segments), 0.15), *inputs), want)


def test_attention_in_tiles_leaves_padding_in_place():
    real = torch.stack([torch.arange(200) >= 37, torch.arange(200) < 150]).to(DEVICE)
    segments, real = LazyMask(70, real, real, 0, False).segments(200, DEVICE), real.flatten()
    inputs = random(400, 4, 128), random(400, 2, 128), random(400, 2, 128)
    want = results(
        lambda *xs: attend_by_segment(*(x[real] for x in xs), segments, scaling=0.15, dropout=0),
        *inputs,
        dtype=torch.float32,
    )
    agree(results(lambda *x: attend_in_tiles(*x, plan_tiles(segments), 0.15)[real], *inputs), want)


def test_gelu():
    x = random(3000, scale=2)
    agree([kernel_rows.gelu(x)], [F.gelu(x.float())], 0.004)


def test_layer_norm():
    x, weight, bias = random(5, 1100) + 1, random(1100), random(1100)
    agree(
        [kernel_rows.layer_norm(x, weight, bias, 0.01)],
        [F.layer_norm(x.float(), [1100], weight.float(), bias.float(), 0.01)],
    )


def test_attention_in_tiles_after_a_cache():
    segments = LazyMask(100, torch.zeros(2, 150, device=DEVICE), None, 333, False).segments(349, DEVICE)
    inputs = random(300, 4, 128), random(698, 2, 128), random(698, 2, 128)
    want = attend_by_segment(*(x.float() for x in inputs), segments, scaling=0.15, dropout=0)
    agree([attend_in_tiles(*inputs, plan_tiles(segments), 0.15)], [want])


def routed(tokens, limit):
    """Widths that fill no tile, one crowded expert, one idle, and slots that belong to another rank."""
    fields = tiny.step3p5_fields(hidden_size=264, moe_intermediate_size=136, experts_implementation="eager")
    experts = PlainExperts(Step3p5Config(**fields), limit)
    chosen = (torch.rand(tokens, 7) + torch.tensor([1, 0, -1, 0, 0, 0, 0])).topk(3).indices.to(DEVICE)
    inputs = random(tokens, 264), random(tokens, 3), random(6, 272, 264, scale=0.06), random(6, 264, 136, scale=0.1)

    def plain(x, weights, gate_up, down):
        return torch.func.functional_call(experts, {"gate_up_proj": gate_up, "down_proj": down}, (x, chosen, weights))

    return chosen, inputs, plain


@pytest.mark.parametrize("limit", [0.0, 0.8])
def test_sorted_experts(limit):
    chosen, inputs, plain = routed(140, limit)
    got = results(lambda x, *rest: sorted_experts(x, chosen, *rest, limit), *inputs)
    agree(got, results(plain, *inputs, dtype=torch.float32), 0.07 if limit else 0.02)  # rounding moves a clamp's edge


def test_few_experts():
    chosen, (x, *rest), plain = routed(2, 0.8)
    agree([few_token_experts(x, chosen, *rest, 0.8)], [plain(x.float(), *(x.float() for x in rest))])


@pytest.mark.parametrize("shape", [(3, 2500), (2, 9, 5, 24)])
def test_rms_norm(shape):
    x, weight = random(*shape), random(shape[-1], scale=0.3)
    plain = results(lambda x, w: F.rms_norm(x, shape[-1:], 1 + w, 0.01), x, weight, dtype=torch.float32)
    agree(results(lambda x, w: kernel_rows.rms_norm(x, w, 0.01, 1.0), x, weight), plain)
    plain = results(lambda x: F.rms_norm(x, shape[-1:], eps=0.01), x, dtype=torch.float32)
    agree(results(lambda x: kernel_rows.rms_norm(x, None, 0.01, 0.0), x), plain)


@pytest.mark.parametrize(("kind", "limit"), [("silu", 0), ("silu", 0.9), ("gelu", 0)])
def test_glu(kind, limit):
    def plain(gate, up):
        return clamped_glu(gate, up, limit) if kind == "silu" else F.gelu(gate, approximate="tanh") * up

    inputs = random(7, 333), random(7, 333)
    agree(results(lambda *x: kernel_rows.glu(*x, kind, limit), *inputs), results(plain, *inputs, dtype=torch.float32))


def test_the_delta_rule_and_its_convolution():
    inputs = (
        *random(2, 2, 150, 1, 128),
        random(2, 150, 2, 128),
        -random(2, 150, 2, scale=0.05).abs(),
        random(2, 150, 2).sigmoid(),
    )
    inputs[1].add_(random(128))  # keys that resemble each other make the chunk's inverse matter
    state = random(2, 2, 128, 128, scale=0.1).float()

    def plain(*inputs):  # on the CPU, where fla cannot step in
        outputs = qwen.torch_recurrent_gated_delta_rule(*(x.cpu() for x in (*inputs, state)), True, True)
        return [x.to(DEVICE) for x in outputs]

    want = results(lambda *x: plain(*x)[0], *inputs, dtype=torch.float32)
    agree(results(lambda *x: delta_rule(*x, state)[0], *inputs), want, 0.03)
    agree([delta_rule(*inputs, state)[1]], [plain(*inputs)[1]])

    inputs = random(2, 37, 300), random(300, 1, 4)
    want = results(lambda x, w: F.silu(F.conv1d(F.pad(x.mT, (3, 0)), w, groups=300)).mT, *inputs, dtype=torch.float32)
    agree(results(convolve, *inputs), want)


@pytest.mark.parametrize("size", [72, 96])
def test_attention_in_windows(size):
    windows, inputs = Windows([200, 64, 3, 129], DEVICE), random(396, 3, 2, size).unbind(1)
    agree(
        [attend_in_windows(*inputs, window_tiles(windows.lengths, DEVICE)).flatten(1)],
        [windows.attend(*(x.float() for x in inputs))],
    )


def test_rotation():
    x, angles = random(9, 3, 5, 24)[:, 1], random(9, 12).float().repeat(1, 2)
    plain = results(lambda x: apply_rotary_pos_emb_vision(x, x, angles.cos(), angles.sin())[0], x, dtype=torch.float32)
    agree(results(lambda x: kernel_rotate.rotate(x, angles.cos(), angles.sin()), x), plain)


def test_routing_a_few_tokens():
    router, x, bias = Router(Step3p5Config(**tiny.step3p5_fields())), random(3, 32), random(6, scale=0.3).float()
    router.weight.data = (weight := random(6, 32, scale=0.2)).float()
    dense = [
        torch.zeros(3, 6, device=DEVICE).scatter(1, *routing)
        for routing in (choose_experts(few_token_logits(x, weight), bias, 2, 3.0), router(x.float(), bias))
    ]
    tiny.close(*dense, 1e-5)


def test_a_torch_without_flash_attention_takes_the_plain_path(monkeypatch):
    monkeypatch.setattr(switch, "gpu_generation", lambda x: 9)
    for built in (True, False):
        monkeypatch.setattr(switch, "HAS_FLASH", built)
        assert switch.flash_applies(torch.empty(8)) == built


@pytest.mark.parametrize(("capability", "kibibytes"), [(80, 163), (86, 99), (89, 99)])
def test_the_kernels_compile_for_older_cards_and_fit_their_shared_memory(capability, kibibytes):
    said = run(
        sys.executable, SCRIPTS / "compile_kernels.py", capability, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES=""
    )
    used = [line.split() for line in said.splitlines()]
    files = (
        "rows",
        "rotate",
        "decode",
        "attend",
        "convolve",
        "delta",
        "delta_step",
        "routing",
        "experts",
        "int8",
        "vote",
    )
    sources = [ROOT / "fast" / f"kernel_{name}.py" for name in files]
    assert {name for name, _ in used} == {
        x for path in sources for x in re.findall(r"def (_\w+_kernel)", path.read_text())
    }
    assert 32 * 1024 < max(int(size) for _, size in used) <= kibibytes * 1024
