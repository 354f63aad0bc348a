"""Compiles each kernel at the published models' sizes for a card that is not here, and prints its shared memory."""

import sys
from types import SimpleNamespace

import torch
import triton
from transformers import DynamicCache
from triton.backends.compiler import GPUTarget

from oblivion.fast import (
    graph_cache,
    graph_pages,
    kernel_attend,
    kernel_convolve,
    kernel_decode,
    kernel_delta,
    kernel_delta_step,
    kernel_experts,
    kernel_int8,
    kernel_launch,
    kernel_rotate,
    kernel_routing,
    kernel_rows,
    kernel_vote,
)


def compile_in_place_of_running(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)

    def launcher(kernel, grid):
        def compile_and_print(*args, **options):
            compiled = kernel.run(*args, grid=grid, warmup=True, **options)
            print(kernel.__name__, compiled.metadata.shared)

        return compile_and_print

    triton.runtime.JITFunction.__getitem__ = launcher
    for module in (kernel_attend, kernel_experts, kernel_launch):
        module.gpu_generation = lambda tensor: capability // 10


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=torch.is_grad_enabled())


def expert_inputs(tokens):
    chosen = torch.zeros(tokens, 8, dtype=torch.long)
    return zeros(tokens, 4096), chosen, torch.zeros(tokens, 8), zeros(1, 2560, 4096), zeros(1, 4096, 1280), 7.0


def compile_differentiable_kernels():
    """Each of these tries its backward pass on first use, so that is compiled too."""
    kernel_rows.rms_norm(zeros(2, 6656), zeros(6656), 1e-6, 1.0)
    kernel_rows.glu(zeros(2, 64), zeros(2, 64), "silu")
    kernel_rotate.rotate(zeros(2, 32, 128), *torch.zeros(2, 2, 128))
    kernel_convolve.convolve(zeros(1, 64, 256), zeros(256, 1, 4))
    kernel_delta.delta_rule(*zeros(3, 1, 64, 2, 128), *zeros(2, 1, 64, 2, dtype=torch.float32), None)
    kernel_experts.sorted_experts(*expert_inputs(tokens=9))


def half_matrix(width):
    return kernel_decode.Matrix(zeros(16, width))


def int8_matrix(width):
    return kernel_decode.Matrix(zeros(16, width, dtype=torch.int8), zeros(16, dtype=torch.float32), zeros(16))


def compile_inference_kernels():
    kernel_rows.gelu(zeros(2, 64))
    kernel_rows.layer_norm(zeros(2, 1536), zeros(1536), zeros(1536), 1e-6)
    norm = kernel_rows.Norm(zeros(2560), 1e-6, 1.0)
    kernel_rows.add_normed(zeros(1, 2560), norm, kernel_rows.Residual(zeros(1, 2560)))
    for matrix in (half_matrix, int8_matrix):
        kernel_decode.project(zeros(1, 19_968), matrix(19_968))
        kernel_decode.project_gated(zeros(1, 2560), matrix(2560), matrix(2560), "silu", 0)
        kernel_decode.project(zeros(1, 2560), matrix(2560), matrix(2560), norm=norm)
        kernel_decode.project_gated(zeros(1, 2560), matrix(2560), matrix(2560), "silu", 0, norm)
        kernel_decode.project(zeros(1, 9728), matrix(9728), residual=kernel_rows.Residual(zeros(1, 16), 0.5))
    for tokens in (2, 64):
        kernel_int8.int8_linear(zeros(tokens, 2560), int8_matrix(2560))
    tables = torch.zeros(3, 151_936, dtype=torch.int32)
    ratio, _ = kernel_vote.compare_predictions(zeros(1, 151_936), zeros(1, 128_256), *tables, 1e-15)
    kernel_vote.mix_ballot(zeros(1, 151_936), ratio, torch.zeros(1, 1))
    kernel_routing.choose_by_softmax(zeros(1, 128), 8, normalise=True)
    logits = kernel_routing.few_token_logits(zeros(1, 4096), zeros(288, 4096))
    kernel_routing.choose_experts(logits, torch.zeros(288), 8, 3.0)
    kernel_routing.few_token_experts(*expert_inputs(tokens=1))
    *routed, gate_up, down, limit = expert_inputs(tokens=1)
    scales = torch.zeros(gate_up.shape[:2]), torch.zeros(down.shape[:2])
    kernel_routing.few_token_experts(*routed, gate_up.to(torch.int8), down.to(torch.int8), limit, *scales, routed[0])


def compile_attention_step(head_size, new_tokens):
    """For a cache's slots, and for a batch's pages."""
    cache = DynamicCache()
    cache.update(*zeros(2, 1, 2, 5, head_size), 0)
    slots = graph_cache.Slots(cache, new_tokens)
    slots.move_in(cache, torch.ones(1, 5))
    paging = graph_cache.Paging(torch.zeros_like(slots.mask, dtype=torch.long), slots.filled_on_device[None])
    paged_layer = graph_pages.PagedLayer(zeros(2, 5, 2, head_size).unbind(), paging, slots.filled_on_device)

    heads = kernel_attend.Heads(zeros(1, 1, 32, head_size), *zeros(2, 1, 1, 2, head_size), gate=None)
    norm = kernel_rows.Norm(zeros(head_size), 1e-6)
    norms = kernel_attend.HeadNorms(norm, norm, norm)
    rotary_tables = zeros(2, 1, 1, head_size).unbind()
    for layer in (cache.layers[0], paged_layer):
        kernel_attend.attend_step(heads, norms, rotary_tables, layer, slots.mask[None, None], 1.0)


def compile_delta_net_step():
    kernel_delta_step.delta_step(
        qkv=kernel_convolve.convolve_step(zeros(1, 1, 768), zeros(1, 768, 4), zeros(768, 1, 4)),
        output_gate=zeros(1, 1, 256),
        beta_logits=zeros(1, 1, 2),
        decay_logits=zeros(1, 1, 2),
        log_decay_rate=zeros(2),
        decay_bias=zeros(2),
        norm_weight=zeros(128),
        norm_eps=1e-6,
        key_heads=2,
        state=torch.zeros(1, 2, 128, 128),
    )


compile_in_place_of_running(int(sys.argv[1]))
compile_differentiable_kernels()
with torch.no_grad():
    compile_inference_kernels()
    # With many new tokens, a program loops.
    for head_size, new_tokens in [(96, 1), (128, 1), (128, 2**15), (256, 2**15), (512, 1), (512, 2**15)]:
        compile_attention_step(head_size, new_tokens)
    compile_delta_net_step()
