"""Drafting with Step-3.5's MTP layers. `generate` checks every draft, so they change its speed but not its output."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.candidate_generator import CandidateGenerator

from .generation_rollback import allow_rollback


class Drafter(CandidateGenerator):
    """Drafts one token at each depth, greedily, for one call of `generate`.

    Depth k at position t reads token t + k, so the last few positions of a round rest on drafts. Their keys are
    dropped from the caches, and the next round runs them again.
    """

    requires_model_outputs = True
    model_kwargs_overrides = {"output_final_stream": True}

    def __init__(self, stack: Any, max_length: int) -> None:
        config = stack.config
        if not config.num_nextn_predict_layers:
            raise ValueError("use_mtp needs draft layers, and this config has num_nextn_predict_layers 0.")
        self.stack, self.max_length, self.num_drafting_tokens = stack, max_length, config.num_nextn_predict_layers
        self.unsettled: list[Tensor] = []
        self.caches = {}
        for index in range(config.num_hidden_layers, config.depth):
            sliding = config.attention_type(index) == "sliding_attention"
            layer = DynamicSlidingWindowLayer(config.sliding_window) if sliding else DynamicLayer()
            self.caches[index] = Cache(layers=[layer] * (index + 1))  # masks read the first, and attention the last
            allow_rollback(self.caches[index], self.num_drafting_tokens)

    def get_candidates(
        self, input_ids: Tensor, model_kwargs: dict[str, Any], model_outputs: Any, n_last_matches: int, **kwargs: Any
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

        for index, cache in self.caches.items():
            embeddings = self.stack.embed_tokens(candidates[:, -tokens:])
            (inputs,) = self.stack.layer_inputs([index], stream, None, None, cache)
            stream, logits = self.stack.layers[index](stream, embeddings, **inputs)
            cache.layers[index].crop(-redone)
            candidates = torch.cat([candidates, logits.argmax(-1, keepdim=True).to(candidates.device)], dim=1)
        return candidates[:, : max(input_ids.shape[1], self.max_length - 1)], None
