"""Prompt lookup that steps aside while its drafts miss.

Transformers' drafting loop waits for the card in every round, which its plain loop does not. So the two take turns.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, MaxLengthCriteria, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutputWithPast

ROUND = 0.6  # what a round costs beyond a plain step, in steps
MOST_CREDIT, PLAIN_TOKENS = 3, 32


class Account:
    """The steps that drafts have saved, less what their rounds have cost. As a stopping criterion, it fires in debt."""

    def __init__(self, length: int, credit: float) -> None:
        self.length, self.credit = length, credit

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        taken, self.length = input_ids.shape[1] - self.length - 1, input_ids.shape[1]
        self.credit = min(MOST_CREDIT, self.credit + taken - ROUND)
        return input_ids.new_full((1,), self.credit < 0, dtype=torch.bool)


class _Unending:
    def __init__(self, streamer: Any) -> None:
        self.put, self.end = streamer.put, lambda: None


def look_up(decoder: Any, ids: Tensor, stopping_criteria: Any, streamer: Any = None, **kwargs: Any) -> Any:
    """What `_assisted_decoding` returns, from stretches of that loop and of `_sample`."""
    names = "inputs_tensor", "assistant_model", "assistant_tokenizer", "tokenizer"
    drafting = {name: kwargs.pop(name) for name in names if name in kwargs}
    outputs: list[Any] = []
    config = copy.copy(kwargs["generation_config"])
    config.prefill_chunk_size, made = None, 0
    kwargs |= {"generation_config": config, "streamer": streamer and _Unending(streamer)}
    while not outputs or not stopping_criteria(ids, getattr(outputs[-1], "scores", None)).all():
        length, decoder.settled = ids.shape[1], ids.shape[1] - 1
        if len(outputs) % 2:
            tokens = PLAIN_TOKENS * (2 if made == 1 else 1)  # longer if not one draft was taken
            end = MaxLengthCriteria(min(length + tokens, config.max_length))
            loop = GenerationMixin._sample
        else:
            end = Account(length, 0 if outputs else MOST_CREDIT - 1)
            loop = partial(GenerationMixin._assisted_decoding, **drafting)
        outputs.append(loop(decoder, ids, stopping_criteria=StoppingCriteriaList([end, *stopping_criteria]), **kwargs))
        ids, state = getattr(outputs[-1], "sequences", outputs[-1]), CausalLMOutputWithPast(cache=decoder.cache)
        made = ids.shape[1] - length
        kwargs = decoder._update_model_kwargs_for_generation(state, kwargs, num_new_tokens=made)
    if streamer is not None:
        streamer.end()
    for name in outputs[-1].keys() & {"scores", "logits"} if config.return_dict_in_generate else ():
        outputs[-1][name] = sum((output[name] for output in outputs), ())
    return outputs[-1]
