"""Compiles each kernel at the published models' sizes for a card that is not here, and prints its shared memory."""

import sys
from types import SimpleNamespace

import torch
import triton
from transformers import DynamicCache
from triton.backends.compiler import GPUTarget

from oblivion.fast import (
    graph_batch,
    graph_cache,
    kernel_attend,
    kernel_decode,
    kernel_delta,
    kernel_experts,
    kernel_launch,
    kernel_rotate,
    kernel_routing,
    kernel_rows,
)

target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
)


def compile_only(kernel, grid):
    return lambda *args, **options: print(
        kernel.__name__, kernel.run(*args, grid=grid, warmup=True, **options).metadata.shared
    )


triton.runtime.JITFunction.__getitem__ = compile_only
for module in (kernel_attend, kernel_experts, kernel_launch):
    module.card_for = lambda x: target.arch // 10


def some(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=torch.is_grad_enabled())


# Functions with a backward pass rehearse it, so that is compiled too.
kernel_rows.rms_norm(some(2, 6656), some(6656), 1e-6, 1.0)
kernel_rows.glu(some(2, 64), some(2, 64), "silu")
kernel_rotate.rotate(some(2, 32, 128), *torch.zeros(2, 2, 128))
kernel_delta.convolve(some(1, 64, 256), some(256, 1, 4))
kernel_delta.delta_rule(*some(3, 1, 64, 2, 128), *some(2, 1, 64, 2, dtype=torch.float32), None)
chosen, weights, matrices = torch.zeros(9, 8).long(), torch.zeros(9, 8), (some(1, 2560, 4096), some(1, 4096, 1280))
kernel_experts.sorted_experts(some(9, 4096), chosen, weights, *matrices, 7.0)

with torch.no_grad():
    kernel_rows.gelu(some(2, 64))
    kernel_rows.layer_norm(some(2, 1536), some(1536), some(1536), 1e-6)
    kernel_decode.project(some(1, 19_968), some(8, 19_968))
    kernel_decode.project_gated(some(1, 2560), some(8, 2560), some(8, 2560), "silu", 0)
    norm = kernel_decode.Norm(some(2560), 1e-6, 1.0)
    kernel_decode.project(some(1, 2560), some(8, 2560), norm=norm)
    kernel_decode.project_gated(some(1, 2560), some(8, 2560), some(8, 2560), "silu", 0, norm)
    kernel_decode.project(some(1, 9728), some(8, 9728), added=some(1, 8))
    kernel_routing.choose(kernel_routing.score_few(some(1, 4096), some(288, 4096)), torch.zeros(288), 8, 3.0)
    kernel_routing.few_experts(some(1, 4096), chosen[:1], weights[:1], *matrices, 7.0)
    for size, room in [(128, 1), (128, 2**15), (256, 2**15), (512, 1), (512, 2**15)]:  # a long one has a loop
        (cache := DynamicCache()).update(*some(2, 1, 2, 5, size), 0)
        (slots := graph_cache.Slots(cache, room)).take(cache, torch.ones(1, 5))
        new, norms = [some(1, 32, size), some(1, 2, size), some(1, 2, size)], [kernel_decode.Norm(some(size), 1e-6)] * 3
        paging = torch.zeros_like(slots.mask, dtype=torch.long), slots.step[None]
        for layer in (cache.layers[0], graph_batch.PagedLayer(some(2, 5, 2, size).unbind(), paging, slots.step)):
            kernel_attend.attend(new, norms, some(2, 1, 1, size).unbind(), layer, slots.mask[None, None], 1.0, None)
    sizes = {"num_k_heads": 2, "num_v_heads": 2, "head_k_dim": 128, "head_v_dim": 128, "layer_norm_epsilon": 1e-6}
    parts = {"conv1d": SimpleNamespace(weight=some(768, 1, 4)), "norm": SimpleNamespace(weight=some(128))}
    net = SimpleNamespace(**sizes, **parts, A_log=some(2), dt_bias=some(2), conv_kernel_size=4, conv_dim=768)
    kernel_delta.delta_step(
        net, [some(1, 1, n) for n in (768, 256, 2, 2)], some(1, 768, 4), torch.zeros(1, 2, 128, 128)
    )
