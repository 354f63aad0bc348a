"""Step-3.5 (StepFun): a mixture of experts with gated attention heads, and draft layers.

Draft layers do multi-token prediction (MTP). The one at depth k reads the residual stream of the depth before it and
the token k places ahead, and predicts the token after that. They follow the main layers in `model.layers`, as they do
in the published checkpoint. The attention and the loop over the main layers are in `base_decoder`.

A class's `fast_parts` names attributes that are set to GPU kernels when the fast paths are installed. A kernel returns
None for inputs that it cannot take, and the plain code then runs.

Axes: T tokens, D the model's width, I an expert's width, E experts, K experts chosen for a token.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, initialization
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.core_model_loading import Concatenate, WeightConverter, WeightTransform
from transformers.generation.candidate_generator import CandidateGenerator
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.utils import ModelOutput

from .base_attention import document_starts
from .base_decoder import Attention, DecoderForCausalLM, DecoderStack, Float32Module, MaskInputs
from .base_head import CausalOutput
from .base_loss import IGNORED, LossPlan, chunked_loss, shift_left
from .base_model import OWN_EXPERTS_BACKEND, StrictPreTrainedModel, zero_depending_on
from .base_private import allow_rollback
from .configuration_step3p5 import Step3p5Config

ROUTER_EPSILON = 1e-20  # as in StepFun's code, for when the scores of all chosen experts underflow


def clamped_glu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    """SwiGLU with clamps. The gate is clamped after its activation, and from above only. A limit of 0 means none."""
    if not limit:
        return F.silu(gate) * up
    return F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def expert_activation(gate_up: Tensor, limit: float) -> Tensor:
    """`clamped_glu` of a gate and its values side by side, from [..., 2 * I] to [..., I]."""
    gate, up = gate_up.chunk(2, dim=-1)
    return clamped_glu(gate, up, limit)


class Glu(nn.Module):
    """The MLP of a dense layer, and the shared expert of a sparse one."""

    def __init__(self, hidden_size: int, intermediate_size: int, limit: float) -> None:
        super().__init__()
        self.limit = limit
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.down_proj(clamped_glu(self.gate_proj(hidden_states), self.up_proj(hidden_states), self.limit))


class Router(nn.Module):
    """Chooses experts in fp32, even under autocast: bf16 scores change the choice for some 3% of tokens."""

    kernel: Callable | None = None
    fast_parts = {"kernel": "fast_routing"}

    def __init__(self, config: Step3p5Config) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.moe_num_experts, config.hidden_size))

    def forward(self, hidden_states: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The experts chosen for [T, D], and their weights, both [T, K]. `bias` sways the choice, not the weights."""
        device_type = "cpu" if hidden_states.is_meta else hidden_states.device.type  # autocast refuses "meta"
        with torch.autocast(device_type, enabled=False):
            if self.kernel is not None:
                routing = self.kernel(self, hidden_states, bias)
                if routing is not None:
                    return routing
            logits = F.linear(hidden_states.float(), self.weight.float())
            return self.weigh(logits, bias)

    def weigh(self, logits: Tensor, bias: Tensor | None, chosen: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """What `forward` returns, from the logits, [T, E]. A kernel that has made the choice passes it as `chosen`."""
        config = self.config
        scores = logits.sigmoid() if config.moe_router_activation == "sigmoid" else logits.softmax(-1)
        if chosen is None:
            biased_scores = scores if bias is None else scores + bias
            chosen = biased_scores.topk(config.moe_top_k, sorted=False).indices
        weights = scores.gather(-1, chosen)
        if config.norm_expert_weight:
            weights = weights / (weights.sum(-1, keepdim=True) + ROUTER_EPSILON)
        return chosen, weights * config.moe_router_scaling_factor


@use_experts_implementation
class PlainExperts(nn.Module):
    """The routed experts, on Transformers' backends.

    The decorator sends each call to the backend in `config._experts_implementation`. `forward` is the `eager` one,
    against which all the others are tested.
    """

    def __init__(self, config: Step3p5Config, limit: float) -> None:
        super().__init__()
        self.num_experts = config.moe_num_experts
        self.limit = limit
        expert_size = config.moe_intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(self.num_experts, 2 * expert_size, config.hidden_size))
        self.down_proj = nn.Parameter(torch.empty(self.num_experts, config.hidden_size, expert_size))

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        """Transformers' backends call the activation by this name."""
        return expert_activation(gate_up, self.limit)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For each token of [T, D], the weighted sum of its experts' outputs. The sum is taken in fp32."""
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in range(len(self.gate_up_proj)):
            tokens, slots = torch.where(top_k_index == expert)
            if len(tokens) == 0 and not torch.is_grad_enabled():  # in training, every rank must yield a gradient
                continue
            activations = self._apply_gate(F.linear(hidden_states[tokens], self.gate_up_proj[expert]))
            output = F.linear(activations, self.down_proj[expert])
            total = total.index_add(0, tokens, output.float() * top_k_weights[tokens, slots, None])
        return total.to(hidden_states.dtype)


class Experts(PlainExperts):
    """Adds our own backend, which runs our kernels where they apply, and Transformers' default backend elsewhere."""

    config: Step3p5Config
    kernel: Callable | None = None
    fast_parts = {"kernel": "fast_experts"}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = (hidden_states, top_k_index, top_k_weights)
        has_own_backend = self.config._experts_implementation == OWN_EXPERTS_BACKEND
        is_quantized = hasattr(self.down_proj, "qdata")  # by torchao. Of Transformers' backends, that needs `eager`
        if self.kernel is not None and (has_own_backend or is_quantized):
            output = self.kernel(self, *inputs)
            if output is not None:
                return output
        if not has_own_backend:
            return super().forward(*inputs)
        default_backend = "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"  # older versions have no "auto"
        return ALL_EXPERTS_FUNCTIONS[default_backend](self, *inputs)


class Moe(Float32Module):
    """The routed experts, their router, and the router's bias, which balances the load on the experts."""

    float32_names = ("router_bias",)  # its updates are small, and in bf16, 0.5 + 0.001 is 0.5

    def __init__(self, config: Step3p5Config, layer_idx: int) -> None:
        super().__init__()
        self.gate = Router(config)
        self.limit = config.swiglu_limits[layer_idx]
        self.experts = Experts(config, self.limit)
        self.router_bias: nn.Parameter | None
        if config.use_moe_router_bias:
            self.router_bias = nn.Parameter(torch.zeros(config.moe_num_experts, dtype=torch.float32))
        else:
            self.router_bias = None

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Keep the bias frozen, and so away from optimizers, though loaders make every parameter trainable."""
        if param is not None:
            param.requires_grad_(False)
        super().register_parameter(name, param)

    def restore_activation(self) -> None:
        """Transformers' FP8 quantiser brings experts of its own class, which does not clamp as Step-3.5 does."""
        if not isinstance(self.experts, Experts):
            self.experts._apply_gate = partial(expert_activation, limit=self.limit)

    def forward(self, hidden_states: Tensor) -> Tensor:
        tokens = hidden_states.flatten(0, -2)  # [T, D]
        chosen, weights = self.gate(tokens, self.router_bias)
        return self.experts(tokens, chosen, weights).view_as(hidden_states)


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
        self.is_sparse = layer_idx in config.moe_layers
        limit = config.swiglu_limits_shared[layer_idx]
        if self.is_sparse:
            self.moe = Moe(config, layer_idx)
            self.share_expert = Glu(config.hidden_size, config.share_expert_dim, limit)
        else:
            self.mlp = Glu(config.hidden_size, config.intermediate_size, limit)
        self.input_layernorm = Gemma3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = Gemma3RMSNorm(config.hidden_size, config.rms_norm_eps)

    def feed_forward(self, hidden_states: Tensor) -> Tensor:
        """The second half of the layer, without its norm."""
        if self.is_sparse:
            return self.share_expert(hidden_states) + self.moe(hidden_states)
        return self.mlp(hidden_states)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        """`kwargs` go to the attention."""
        hidden_states = hidden_states + self.self_attn(self.input_layernorm(hidden_states), **kwargs)[0]
        return hidden_states + self.feed_forward(self.post_attention_layernorm(hidden_states))


class Step3p5DraftLayer(Step3p5DecoderLayer):
    """A dense layer that reads the stream of the depth before it and one more token, and has a head of its own."""

    def __init__(self, config: Step3p5Config, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        hidden_size = config.hidden_size
        self.enorm = Gemma3RMSNorm(hidden_size, config.rms_norm_eps)  # for the token's embedding
        self.hnorm = Gemma3RMSNorm(hidden_size, config.rms_norm_eps)  # for the stream
        self.eh_proj = nn.Linear(2 * hidden_size, hidden_size, bias=False)
        head = OrderedDict(
            norm=Gemma3RMSNorm(hidden_size, config.rms_norm_eps),
            output=nn.Linear(hidden_size, config.vocab_size, bias=False),
        )
        # These names are the published ones. In spite of them, no two depths share a head.
        self.transformer = nn.ModuleDict({"shared_head": nn.Sequential(head)})

    def forward(  # type: ignore[override]
        self,
        stream: Tensor,
        embeddings: Tensor,
        targets: Tensor | None = None,
        count: Tensor | int | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        """Return the stream for the next depth, and the last position's logits.

        With `targets`, return the summed loss divided by `count` in place of the logits. The head runs within this
        call, because FSDP and offloading provide the layer's weights only during it.
        """
        joined = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(stream)], dim=-1))
        stream = super().forward(joined, **kwargs)
        head = self.transformer["shared_head"]
        if targets is None:
            return stream, head(stream[:, -1])
        return stream, chunked_loss(head, stream, targets, self.self_attn.config.vocab_size, count)


class Step3p5PreTrainedModel(StrictPreTrainedModel):
    """What Step-3.5 with and without its head have in common."""

    _supports_flex_attn = True

    def get_correct_experts_implementation(self, requested_experts: str | None) -> str:
        """Use our backend, unless the user chose one or a quantiser is about to bring experts of its own."""
        is_quantized = bool(getattr(self.config, "quantization_config", None))
        if not requested_experts:
            requested_experts = None if is_quantized else OWN_EXPERTS_BACKEND
        return super().get_correct_experts_implementation(requested_experts)


class Step3p5Model(Step3p5PreTrainedModel, DecoderStack):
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

    def __init__(self, config: Step3p5Config) -> None:
        main_layers = [Step3p5DecoderLayer(config, index) for index in range(config.num_hidden_layers)]
        draft_layers = [Step3p5DraftLayer(config, index) for index in config.draft_layers]
        embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        super().__init__(config, embeddings, [*main_layers, *draft_layers])

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Router | Experts):
            for weight in module.parameters():
                initialization.normal_(weight, std=self.config.initializer_range)
        elif isinstance(module, Moe) and module.router_bias is not None:
            initialization.zeros_(module.router_bias)
        else:
            super()._init_weights(module)

    def _conversions(self) -> list[WeightTransform]:
        """StepFun publishes the experts' gate and up matrices apart, and Transformers' backends take them joined.

        The down matrix only changes its name, but Transformers would not carry its FP8 scales through a renaming.
        """
        gate_and_up = ["moe.gate_proj.weight", "moe.up_proj.weight"]
        return [
            WeightConverter("moe.down_proj.weight", "moe.experts.down_proj", [Concatenate(1)]),
            WeightConverter(gate_and_up, "moe.experts.gate_up_proj", [Concatenate(1)]),
        ]

    def build_mask(self, layer_type: str, inputs: MaskInputs) -> Tensor | None:
        """Transformers' own masks, which find packed documents from the positions."""
        create_mask = create_sliding_window_causal_mask if layer_type == "sliding_attention" else create_causal_mask
        return create_mask(
            config=self.config,
            inputs_embeds=inputs.inputs_embeds,
            attention_mask=inputs.attention_mask,
            position_ids=inputs.position_ids,
            cache=inputs.cache,
        )


class _DraftDepth:
    """One draft layer with a cache of its own. It is called like a model, so that a CUDA graph can replay it."""

    def __init__(self, stack: Step3p5Model, index: int) -> None:
        self.stack = stack
        self.index = index
        self.config = stack.config
        is_sliding = self.config.attention_type(index) == "sliding_attention"
        cache_layer = DynamicSlidingWindowLayer(self.config.sliding_window) if is_sliding else DynamicLayer()
        self.cache = Cache(layers=[cache_layer])
        allow_rollback(self.cache, self.config.num_nextn_predict_layers)

    def __call__(self, input_ids: Tensor, stream: Tensor, cache: Cache, **kwargs: Any) -> CausalOutput:
        # Masks read a cache's first layer, and attention reads the one at its own index. Here they are the same.
        view = Cache(layers=cache.layers * (self.index + 1))
        (arguments,) = self.stack.layer_inputs([self.index], stream, attention_mask=None, position_ids=None, cache=view)
        layer = self.stack.layers[self.index]
        stream, logits = layer(stream, self.stack.embed_tokens(input_ids), **arguments)
        return CausalOutput(logits=logits[:, None], final_stream=stream)


class Drafter(CandidateGenerator):
    """Drafts one token at each depth, greedily, for one call of `generate`, which checks every draft.

    Depth k at position t reads token t + k, so the last few positions of a round rest on drafts that may be rejected.
    Their keys are dropped from the caches, and the next round runs those positions again.
    """

    requires_model_outputs = True
    model_kwargs_overrides = {"output_final_stream": True}

    def __init__(self, stack: Step3p5Model, max_length: int) -> None:
        config = stack.config
        if not config.num_nextn_predict_layers:
            raise ValueError("use_mtp needs draft layers, and this config has num_nextn_predict_layers 0.")
        self.max_length = max_length
        self.num_drafting_tokens = config.num_nextn_predict_layers
        self.depths = [_DraftDepth(stack, index) for index in config.draft_layers]
        self.stream_to_redo: Tensor | None = None  # the main layers' output at the positions that run again

    def get_candidates(
        self,
        input_ids: Tensor,
        model_kwargs: dict[str, Any],
        model_outputs: ModelOutput | None,
        n_last_matches: int,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        """`input_ids` followed by the drafts. The first round has none, since the model has yet to read the prompt."""
        if model_outputs is None:
            return input_ids, None
        if self.stream_to_redo is None:
            stream = _prompt_stream(model_outputs.final_stream, input_ids, model_kwargs.get("attention_mask"))
        else:
            accepted = model_outputs.final_stream[:, : n_last_matches + 1]
            stream = torch.cat([self.stream_to_redo, accepted], dim=1)

        num_tokens = stream.shape[1]
        num_to_redo = min(num_tokens, self.num_drafting_tokens - 1)
        self.stream_to_redo = stream[:, num_tokens - num_to_redo :]
        if num_tokens == 0:
            return input_ids, None

        candidates = input_ids
        for depth in self.depths:
            output = depth(input_ids=candidates[:, -num_tokens:], stream=stream, cache=depth.cache)
            depth.cache.crop(-num_to_redo)
            stream = output["final_stream"]
            draft = output.logits.argmax(-1).to(candidates.device)
            candidates = torch.cat([candidates, draft], dim=1)
        # Leave room for the token that the model itself adds after the last accepted draft.
        max_candidates = max(input_ids.shape[1], self.max_length - 1)
        return candidates[:, :max_candidates], None


def _prompt_stream(stream: Tensor, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """The part of a prompt's stream that drafts can use: not padding, and not a prompt that was given as embeddings."""
    num_ids = input_ids.shape[1]
    if attention_mask is not None:
        num_ids = min(num_ids, int(attention_mask.sum()))
    num_read = num_ids - 1  # the model has chosen the last id, but has not yet read it
    return stream[:, max(0, stream.shape[1] - num_read) :]


def _has_no_next_token(targets: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
    """[rows, tokens], true at padding and at the last token of each packed document."""
    if attention_mask is None:
        is_padding = torch.zeros_like(targets, dtype=torch.bool)
    else:
        is_padding = attention_mask.to(targets.device) == 0
    if position_ids is None:
        return is_padding
    ends_document = document_starts(position_ids, attention_mask).roll(-1, dims=-1)
    return is_padding | ends_document.to(targets.device)


class Step3p5ForCausalLM(Step3p5PreTrainedModel, DecoderForCausalLM):
    """Step-3.5. Its draft layers train if `config.mtp_loss_weight` is set, and draft for `generate(use_mtp=True)`."""

    config: Step3p5Config
    stack_class = Step3p5Model

    def drafter(self, **kwargs: Any) -> Drafter:
        """What drafts for `generate(use_mtp=True)`."""
        return Drafter(self.model, kwargs["generation_config"].max_length)

    def _losses(
        self, loss: Tensor | None, stack: ModelOutput, plan: LossPlan, **inputs: Tensor | None
    ) -> dict[str, Tensor | None]:
        """Add the draft layers' mean loss to the next-token loss."""
        if loss is None:
            return {}
        if not self.config.mtp_loss_weight:
            idle_layers = [self.model.layers[index] for index in self.config.draft_layers]
            return {"loss": loss + zero_depending_on(idle_layers)}

        draft_losses = self._draft_losses(stack.final_stream, plan, **inputs)
        mtp_loss = torch.stack([draft_loss.to(loss.device) for draft_loss in draft_losses]).mean()
        return {"loss": loss + self.config.mtp_loss_weight * mtp_loss, "mtp_loss": mtp_loss}

    def _draft_losses(
        self,
        stream: Tensor,
        plan: LossPlan,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        inputs_embeds: Tensor | None,
    ) -> list[Tensor]:
        """Run the draft layers on the main layers' output, and return the loss of each."""
        embeddings = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if attention_mask is not None:
            attention_mask = attention_mask[:, -plan.targets.shape[1] :]
        # Every depth is divided by the number of next-token targets, as only that count is known over micro-batches.
        count = (plan.targets != IGNORED).sum() if plan.count is None else plan.count
        has_no_next_token = _has_no_next_token(plan.targets, attention_mask, position_ids)
        targets = plan.targets.masked_fill(has_no_next_token, IGNORED)

        indices = self.config.draft_layers
        layer_inputs = self.model.layer_inputs(indices, stream, attention_mask, position_ids, cache=None)
        losses = []
        for index, arguments in zip(indices, layer_inputs, strict=True):
            # Each depth looks one token further ahead than the one before, but never into another document.
            targets = shift_left(targets).masked_fill(has_no_next_token, IGNORED)
            embeddings = embeddings.roll(-1, dims=1)
            stream, loss = self.model.layers[index](stream, embeddings, targets, count, **arguments)
            losses.append(loss)
        return losses


Step3p5ForCausalLM.register_for_auto_class("AutoModelForCausalLM")
