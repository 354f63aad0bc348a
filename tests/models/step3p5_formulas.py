"""Step-3.5 for one document, written from its formulas over a config.json and the published tensor names."""

import math

import torch
import torch.nn.functional as F


class Formulas:
    def __init__(self, fields, tensors):
        self.fields, self.tensors = fields, tensors

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T

    def norm(self, name, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * (1 + self.tensors[f"{name}.weight"])

    def glu(self, name, x, limit, expert=...):
        gate, up, down = (self.tensors[f"{name}.{part}_proj.weight"][expert] for part in ("gate", "up", "down"))
        limit = limit or math.inf
        return (F.silu(x @ gate.T).clamp(max=limit) * (x @ up.T).clamp(-limit, limit)) @ down.T

    def rotate(self, x, layer):
        fields = self.fields
        if fields.get("use_rope_layers") and not fields["use_rope_layers"][layer]:
            return x
        half = int(x.shape[-1] * fields["partial_rotary_factors"][layer]) // 2
        speed = fields["rope_theta"][layer] ** (-torch.arange(half) / half)
        if fields["layer_types"][layer] in fields["yarn_only_types"]:
            scaling = fields["rope_scaling"]
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = ((scaling["original_max_position_embeddings"] * speed / math.tau - low) / (high - low)).clamp(0, 1)
            speed = speed * (kept + (1 - kept) / scaling["factor"])
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(
            1j * torch.arange(len(x))[:, None, None] * speed
        )
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], dim=-1)

    def attention(self, name, x, layer):
        size = len(self.tensors[f"{name}.q_norm.weight"])
        q, k, v = (self.linear(f"{name}.{part}_proj", x).view(len(x), -1, size) for part in "qkv")
        q, k = self.rotate(self.norm(f"{name}.q_norm", q), layer), self.rotate(self.norm(f"{name}.k_norm", k), layer)
        group = torch.arange(q.shape[1]) * k.shape[1] // q.shape[1]
        distance = torch.arange(len(x))[:, None] - torch.arange(len(x))
        window = self.fields["sliding_window"] if self.fields["layer_types"][layer] == "sliding_attention" else len(x)
        scores = torch.einsum("qhd,khd->hqk", q, k[:, group]) / math.sqrt(size)
        weights = scores.masked_fill((distance < 0) | (distance >= window), -math.inf).softmax(-1)
        mixed = torch.einsum("hqk,khd->qhd", weights, v[:, group])
        if self.fields.get("use_head_wise_attn_gate", True):
            mixed = mixed * self.linear(f"{name}.g_proj", x).sigmoid()[..., None]
        return self.linear(f"{name}.o_proj", mixed.flatten(1))

    def experts(self, name, token, layer):
        fields, logits = self.fields, self.linear(f"{name}.gate", token)
        scores = logits.softmax(0) if fields.get("moe_router_activation") == "softmax" else logits.sigmoid()
        chosen = (scores + self.tensors.get(f"{name}.router_bias", 0)).argsort(descending=True)[: fields["moe_top_k"]]
        scale = fields["moe_router_scaling_factor"] / (
            scores[chosen].sum() if fields.get("norm_expert_weight", True) else 1
        )
        return sum(scale * scores[e] * self.glu(name, token, fields["swiglu_limits"][layer], e) for e in chosen)

    def layer(self, h, layer):
        name, limit = f"model.layers.{layer}", self.fields["swiglu_limits_shared"][layer]
        h = h + self.attention(f"{name}.self_attn", self.norm(f"{name}.input_layernorm", h), layer)
        x = self.norm(f"{name}.post_attention_layernorm", h)
        if str(layer) not in self.fields["moe_layers_enum"].split(","):
            return h + self.glu(f"{name}.mlp", x, limit)
        routed = torch.stack([self.experts(f"{name}.moe", token, layer) for token in x])
        return h + routed + self.glu(f"{name}.share_expert", x, limit)

    def logits(self, ids):
        """The main logits, then each depth's. Row t of entry k predicts token t + k + 1."""
        embedded = h = self.tensors["model.embed_tokens.weight"][ids]
        main = self.fields["num_hidden_layers"]
        for layer in range(main):
            h = self.layer(h, layer)
        logits = [self.linear("lm_head", self.norm("model.norm", h))]
        for depth in range(1, min(len(ids), self.fields["num_nextn_predict_layers"] + 1)):
            name = f"model.layers.{main + depth - 1}"
            joined = torch.cat(
                [self.norm(f"{name}.enorm", embedded[depth:]), self.norm(f"{name}.hnorm", h[:-1])], dim=-1
            )
            h = self.layer(self.linear(f"{name}.eh_proj", joined), main + depth - 1)
            head = f"{name}.transformer.shared_head"
            logits.append(self.linear(f"{head}.output", self.norm(f"{head}.norm", h)))
        return logits
