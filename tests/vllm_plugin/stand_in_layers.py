"""Attention and recurrence over vLLM's paged cache, one request at a time."""

import torch
import torch.nn.functional as F
from stand_in_operators import requests
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
from vllm.v1.worker.cpu_worker import CPUWorker


def install():
    """This comes before the first model that a process builds."""
    gdn_attention.cpu_gdn_attention_core = delta_net  # vLLM makes an operator of it, from its annotations
    CPUUnquantizedExperts._supports_activation = staticmethod(lambda _: True)  # our operator checks for itself


class Worker(CPUWorker):
    def __init__(self, vllm_config, **kwargs):
        vllm_config.parallel_config.assigned_physical_gpu_ids = None  # memory nodes, to which the stand-ins never bind
        super().__init__(vllm_config, **kwargs)

    def init_device(self):
        install()
        super().init_device()

    def _should_warm_up_model(self):
        return True  # as on a GPU, where a run on dummy inputs measures the memory that is left for the cache


class Backend(CPUAttentionBackend):
    get_name = staticmethod(lambda: "TRITON_ATTN")  # the only backend to which vLLM gives RNJ-1's chunked layers
    get_impl_cls = staticmethod(lambda: Attention)


class Attention(CPUAttentionBackendImpl):
    """The cache is [blocks, heads, tokens in a block, key and value]."""

    def __init__(self, *args, chunk_lookback=-1, **kwargs):
        super().__init__(*args, **kwargs)
        assert self.alibi_slopes is None and self.sinks is None
        self.lookback = chunk_lookback

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        slots, size = slot_mapping[slot_mapping >= 0], kv_cache.shape[2]
        kv_cache[slots // size, :, slots % size] = torch.cat([key, value], dim=-1)[slot_mapping >= 0]

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **unused):
        if attn_metadata is None:
            return output.zero_()
        starts, size = attn_metadata.query_start_loc.tolist(), kv_cache.shape[2]
        for row, length in enumerate(attn_metadata.seq_lens[: len(starts) - 1].tolist()):
            own, every = slice(starts[row], starts[row + 1]), torch.arange(length)
            visible = self.visible(every[length - len(query[own]) :, None], every)
            read = every[visible.any(0)]  # blocks before a window have been given away
            cached = kv_cache[attn_metadata.block_table[row, read // size], :, read % size].float()
            keys, values = cached.repeat_interleave(self.num_queries_per_kv, dim=1).chunk(2, dim=-1)
            scores = torch.einsum("qhd,khd->hqk", query[own].float(), keys) * self.scale
            if cap := self.logits_soft_cap:
                scores = cap * torch.tanh(scores / cap)
            weights = scores.masked_fill(~visible[:, read], -torch.inf).softmax(-1)
            output[own] = torch.einsum("hqk,khd->qhd", weights, values)
        return output

    def visible(self, queries, keys):
        if self.lookback >= 0:
            chunk = self.sliding_window // (self.lookback + 1)
            return (keys <= queries) & (queries // chunk - keys // chunk <= self.lookback)
        return (keys <= queries) & ((queries - keys < self.sliding_window) | (self.sliding_window < 0))


def delta_net(mixed: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, name: LayerNameType) -> None:
    """The convolution and the gated delta rule, a token at a time, on the states in vLLM's cache."""
    context, name = get_forward_context(), _resolve_layer_name(name)
    if context.attn_metadata is None:
        return
    layer, batch = context.no_compile_layers[name], context.attn_metadata[name]
    decay, beta = (-layer.A_log.exp() * F.softplus(a.float() + layer.dt_bias)).exp(), b.float().sigmoid()
    for index, (slot, own, _) in enumerate(
        requests(batch.non_spec_state_indices_tensor, batch.non_spec_query_start_loc)
    ):
        recent, state = (x[slot] for x in layer.kv_cache)  # [tokens, channels] and [heads, value, key]
        if batch.has_initial_state is not None and not batch.has_initial_state[index]:
            recent.zero_(), state.zero_()
        inputs = torch.cat([recent, mixed[own]])
        recent.copy_(inputs[-len(recent) :])
        convolved = F.silu(F.conv1d(inputs.T, layer.conv1d.weight, groups=inputs.shape[1])).T
        queries, keys, values = (x[0].float() for x in layer.rearrange_mixed_qkv(convolved))
        queries, keys = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (queries, keys))
        queries, keys = (x.repeat_interleave(len(state) // x.shape[1], dim=1) for x in (queries, keys))
        for token, query, key, value in zip(range(own.start, own.stop), queries, keys, values, strict=True):
            state *= decay[token, :, None, None]
            error = value - torch.einsum("hvk,hk->hv", state.float(), key)
            state += torch.einsum("h,hv,hk->hvk", beta[token], error, key)
            core_attn_out[token] = torch.einsum("hvk,hk->hv", state.float(), query) * key.shape[-1] ** -0.5
