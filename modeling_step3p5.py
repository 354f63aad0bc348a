"""Step-3.5 (StepFun): sparse experts, gated heads, and draft layers for multi-token prediction (MTP).

The draft layers follow the others in `model.layers`, as they do in the published checkpoint.
"""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, initialization
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.core_model_loading import Concatenate, WeightConverter, WeightRenaming, WeightTransform
from transformers.generation.candidate_generator import CandidateGenerator
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.utils import ModelOutput

from .base_attention import document_starts
from .base_decoder import Attention, DecoderForCausalLM, DecoderStack
from .base_head import CausalOutput
from .base_loss import IGNORED, LossPlan, loss_in_pieces
from .base_model import StrictPreTrainedModel, zero_from
from .base_private import allow_rollback
from .configuration_step3p5 import Step3p5Config
from .step3p5_experts import BACKEND, Experts, Glu, Moe, Router


class _Depth:
    """One draft layer, with a cache of its own, in the form of a model."""

    def __init__(self, stack: DecoderStack, index: int) -> None:
        self.stack, self.index, self.config = stack, index, stack.config
        sliding = self.config.attention_type(index) == "sliding_attention"
        self.cache = Cache(
            layers=[DynamicSlidingWindowLayer(self.config.sliding_window) if sliding else DynamicLayer()]
        )
        allow_rollback(self.cache, self.config.num_nextn_predict_layers)

    def __call__(self, input_ids: Tensor, stream: Tensor, cache: Cache, **kwargs: Any) -> CausalOutput:
        view = Cache(layers=cache.layers * (self.index + 1))  # masks read the first, and attention the last
        (inputs,) = self.stack.layer_inputs([self.index], stream, None, None, view)
        stream, logits = self.stack.layers[self.index](stream, self.stack.embed_tokens(input_ids), **inputs)
        return CausalOutput(logits=logits[:, None], final_stream=stream)


class Drafter(CandidateGenerator):
    """Drafts one token at each depth, greedily, for one call of `generate`, which checks every draft.

    Depth k at position t reads token t + k, so the last few positions of a round rest on drafts. Their keys are
    dropped from the caches, and the next round runs them again.
    """

    requires_model_outputs = True
    model_kwargs_overrides = {"output_final_stream": True}

    def __init__(self, stack: DecoderStack, max_length: int) -> None:
        config = stack.config
        if not config.num_nextn_predict_layers:
            raise ValueError("use_mtp needs draft layers, and this config has num_nextn_predict_layers 0.")
        self.max_length, self.num_drafting_tokens = max_length, config.num_nextn_predict_layers
        self.unsettled: list[Tensor] = []
        self.depths: list[Any] = [_Depth(stack, index) for index in range(config.num_hidden_layers, config.depth)]

    def get_candidates(
        self,
        input_ids: Tensor,
        model_kwargs: dict[str, Any],
        model_outputs: ModelOutput,
        n_last_matches: int,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        """`input_ids` followed by the drafts. The first round has none, since the model has yet to read the prompt."""
        if model_outputs is None:
            return input_ids, None
        stream = model_outputs.final_stream
        if self.unsettled:
            stream = torch.cat([*self.unsettled, stream[:, : n_last_matches + 1]], dim=1)
        else:
            mask = model_kwargs.get("attention_mask")
            known = min(input_ids.shape[1], input_ids.shape[1] if mask is None else int(mask.sum())) - 1
            stream = stream[:, max(0, stream.shape[1] - known) :]  # without padding, or a prompt of embeddings
        tokens, candidates = stream.shape[1], input_ids
        redone = min(tokens, self.num_drafting_tokens - 1)
        self.unsettled = [stream[:, tokens - redone :]]
        if not tokens:
            return input_ids, None

        for depth in self.depths:
            output = depth(input_ids=candidates[:, -tokens:], stream=stream, cache=depth.cache)
            depth.cache.crop(-redone)
            stream, candidates = (
                output.final_stream,
                torch.cat([candidates, output.logits.argmax(-1).to(candidates.device)], dim=1),
            )
        return candidates[:, : max(input_ids.shape[1], self.max_length - 1)], None


class Step3p5DecoderLayer(GradientCheckpointingLayer):
    """Attention, then either a dense MLP or routed experts beside a shared one."""

    def __init__(self, config: Step3p5Config, layer_idx: int) -> None:
        super().__init__()
        heads, kv_heads, head_dim = config.layer_heads(layer_idx)
        self.self_attn = Attention(
            config,
            layer_idx,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scaling=head_dim**-0.5,
            gated=config.use_head_wise_attn_gate,
        )
        self.is_sparse, limit = layer_idx in config.moe_layers, config.swiglu_limits_shared[layer_idx]
        if self.is_sparse:
            self.moe = Moe(config, layer_idx)
            self.share_expert = Glu(config.hidden_size, config.share_expert_dim, limit)
        else:
            self.mlp = Glu(config.hidden_size, config.intermediate_size, limit)
        self.input_layernorm = Gemma3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = Gemma3RMSNorm(config.hidden_size, config.rms_norm_eps)

    def feed_forward(self, x: Tensor) -> Tensor:
        """The second half of the layer, without its norm."""
        return self.share_expert(x) + self.moe(x) if self.is_sparse else self.mlp(x)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        """`kwargs` are the attention's."""
        x = hidden_states + self.self_attn(self.input_layernorm(hidden_states), **kwargs)[0]
        return x + self.feed_forward(self.post_attention_layernorm(x))


class Step3p5DraftLayer(Step3p5DecoderLayer):
    """Reads the stream of the depth before and one more token, and predicts the token after that."""

    def __init__(self, config: Step3p5Config, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        width = config.hidden_size
        self.enorm = Gemma3RMSNorm(width, config.rms_norm_eps)
        self.hnorm = Gemma3RMSNorm(width, config.rms_norm_eps)
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        # Each depth owns its head, whatever the published name says.
        norm, output = Gemma3RMSNorm(width, config.rms_norm_eps), nn.Linear(width, config.vocab_size, bias=False)
        self.transformer = nn.ModuleDict({"shared_head": nn.Sequential(OrderedDict(norm=norm, output=output))})

    def forward(  # type: ignore[override]
        self, stream: Tensor, embeddings: Tensor, targets: Tensor | None = None, count: Any = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """The stream for the next depth, and the loss on `targets` or else the last position's logits."""
        joined = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(stream)], dim=-1))
        stream, head = super().forward(joined, **kwargs), self.transformer["shared_head"]
        if targets is None:
            return stream, head(stream[:, -1])
        return stream, loss_in_pieces(head, stream, targets, self.self_attn.config.vocab_size, count)


class _OwnExpertsByDefault(StrictPreTrainedModel):
    def get_correct_experts_implementation(self, requested_experts: str | None) -> str:
        """Our backend, unless the user chose one or a quantiser is about to bring experts of its own."""
        default = None if getattr(self.config, "quantization_config", None) else BACKEND
        return super().get_correct_experts_implementation(requested_experts or default)


class Step3p5Model(_OwnExpertsByDefault, DecoderStack):
    """Step-3.5 without its head. It holds the draft layers, but does not run them."""

    config: Step3p5Config
    _no_split_modules = ["Step3p5DecoderLayer", "Step3p5DraftLayer"]
    _keep_in_fp32_modules_strict = ["router_bias"]
    _ep_plan = {
        "layers.*.moe.experts.gate_up_proj": "grouped_gemm",
        "layers.*.moe.experts.down_proj": "grouped_gemm",
        "layers.*.moe.experts": "ep_dispatch_experts",
    }
    _can_record_outputs = {"hidden_states": Step3p5DecoderLayer, "attentions": Attention}
    _supports_flex_attn = True

    def __init__(self, config: Step3p5Config) -> None:
        main = config.num_hidden_layers
        layers = [(Step3p5DecoderLayer if n < main else Step3p5DraftLayer)(config, n) for n in range(config.depth)]
        super().__init__(config, nn.Embedding(config.vocab_size, config.hidden_size), layers)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Router | Experts):
            for weight in module.parameters():
                initialization.normal_(weight, std=self.config.initializer_range)
        elif isinstance(module, Moe) and module.router_bias is not None:
            initialization.zeros_(module.router_bias)
        else:
            super()._init_weights(module)

    def _conversions(self) -> list[WeightTransform]:
        gate_and_up = ["moe.gate_proj.weight", "moe.up_proj.weight"]
        return [
            WeightRenaming(r"moe\.down_proj\.weight", "moe.experts.down_proj"),
            WeightConverter(gate_and_up, "moe.experts.gate_up_proj", [Concatenate(1)]),
        ]

    def build_mask(self, layer_type: str, packed: bool, **inputs: Any) -> Tensor | None:
        """Transformers' own masks."""
        create = create_sliding_window_causal_mask if layer_type == "sliding_attention" else create_causal_mask
        return create(config=self.config, **inputs)


class Step3p5ForCausalLM(_OwnExpertsByDefault, DecoderForCausalLM):
    """Step-3.5. Its draft layers train if `config.mtp_loss_weight` is set, and draft for `generate(use_mtp=True)`."""

    config: Step3p5Config
    stack_class = Step3p5Model
    _supports_flex_attn = True

    def _losses(self, loss: Tensor | None, stack: ModelOutput, plan: LossPlan, **inputs: Any) -> dict[str, Any]:
        drafts, stream = range(self.config.num_hidden_layers, self.config.depth), stack.final_stream
        if loss is None:
            return {}
        if not self.config.mtp_loss_weight:
            return {"loss": loss + zero_from(self.model.layers[index] for index in drafts)}
        targets, count = plan.targets, plan.count
        mask, positions, embeddings = inputs["attention_mask"], inputs["position_ids"], inputs["inputs_embeds"]
        embeddings = self.model.embed_tokens(inputs["input_ids"]) if embeddings is None else embeddings
        mask = None if mask is None else mask[:, -targets.shape[1] :]
        # Every depth is divided by the number of next-token targets, which alone adds up over micro-batches.
        count = (targets != IGNORED).sum() if count is None else count

        # A depth's target at t is the one before's at t + 1, unless t is padding or its document ends there.
        ends = torch.zeros_like(targets, dtype=torch.bool) if mask is None else mask.to(targets.device) == 0
        if positions is not None:
            ends = ends | document_starts(positions, mask).roll(-1, dims=-1).to(targets.device)
        targets, losses = targets.masked_fill(ends, IGNORED), []
        for index, more in zip(drafts, self.model.layer_inputs(drafts, stream, mask, positions, None), strict=True):
            targets = F.pad(targets[:, 1:], (0, 1), value=IGNORED).masked_fill(ends, IGNORED)
            embeddings = embeddings.roll(-1, dims=1)
            stream, draft_loss = self.model.layers[index](stream, embeddings, targets, count, **more)
            losses.append(draft_loss.to(loss.device))
        mtp_loss = torch.stack(losses).mean()
        return {"loss": loss + self.config.mtp_loss_weight * mtp_loss, "mtp_loss": mtp_loss}

    def drafter(self, **kwargs: Any) -> Drafter:
        return Drafter(self.model, kwargs["generation_config"].max_length)


Step3p5ForCausalLM.register_for_auto_class("AutoModelForCausalLM")
