"""vLLM's Muse Spark calls its GPU kernels directly. These take their place."""

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.models.muse_spark.common.layers import MuseSparkRMSNorm
from vllm.models.muse_spark.nvidia import model, muse_moe_runner


def experts(runner, hidden_states, router_logits):
    weights, chosen = runner.router._compute_routing_native(router_logits, torch.long)
    up, down = runner.routed_experts.w13_weight[chosen], runner.routed_experts.w2_weight[chosen]
    gate, value = torch.einsum("td,tkfd->tkf", hidden_states, up).chunk(2, dim=-1)
    outputs = runner.post_expert_finalize._norm(torch.einsum("tkf,tkdf->tkd", F.silu(gate) * value, down))
    return torch.einsum("tkd,tk->td", outputs, weights)


def gated_norm(x, gate, weight, bias, activation, eps):
    return F.rms_norm(x, x.shape[-1:], eps=eps) * gate.sigmoid()


def install(monkeypatch):
    monkeypatch.setattr(muse_moe_runner.MuseMoERunner, "forward", experts)
    monkeypatch.setattr(muse_moe_runner.MuseSparkUnquantizedFusedMoE, "_setup_kernel", lambda *_, **__: None)
    monkeypatch.setattr(model, "rms_norm_gated", gated_norm)
    monkeypatch.setattr(MuseSparkRMSNorm, "supports_fused_kernel", lambda *_: False)
    monkeypatch.setattr(RotaryEmbedding, "forward_cuda", RotaryEmbedding.forward_native)
    monkeypatch.delattr(model.MuseSparkForCausalLM, "get_model_state_cls")  # the default one, of the runner for GPUs
