"""Prompt lookup that pauses while its drafts miss. graphs.py calls this in place of `_assisted_decoding`.

Prompt lookup drafts the next tokens by copying from the text so far. Transformers' drafting loop waits for the GPU in
every round, which its plain loop does not, so a round whose drafts miss is slower than a plain step. Here the two loops
take turns: drafting goes on while it saves time, and is tried again after a stretch of plain decoding.
"""

import copy
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import BaseStreamer
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

# These three are measured in plain steps.
ROUND_COST = 0.6  # what a round of drafting costs beyond one step
FIRST_CREDIT = 2
MAX_CREDIT = 3

PLAIN_TOKENS = 32  # the length of a plain stretch
DRAFTING_ARGUMENTS = ("inputs_tensor", "assistant_model", "assistant_tokenizer", "tokenizer")  # `_sample` takes none


class Decoder(Protocol):
    """What this file needs of `GraphDecoder`, which Transformers' loops take for the model."""

    cache: Cache
    cached_tokens: int  # how many tokens the next loop will find in the cache

    def __getattr__(self, name: str) -> Any: ...


class DraftCredit:
    """A stopping criterion that fires once rounds of drafting have cost more steps than their drafts have saved."""

    def __init__(self, length: int, credit: float) -> None:
        self.length = length
        self.credit = credit

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        accepted_drafts = input_ids.shape[1] - self.length - 1  # a round gives one token in any case
        self.length = input_ids.shape[1]
        self.credit = min(MAX_CREDIT, self.credit + accepted_drafts - ROUND_COST)
        return input_ids.new_full((1,), self.credit < 0, dtype=torch.bool)


class _KeepOpen(BaseStreamer):
    """Passes tokens on to a streamer, but not the end of each stretch."""

    def __init__(self, streamer: BaseStreamer) -> None:
        self.streamer = streamer

    def put(self, value: Tensor) -> None:
        self.streamer.put(value)

    def end(self) -> None:
        pass


def decode_with_lookup(
    decoder: Decoder,
    input_ids: Tensor,
    stopping_criteria: StoppingCriteriaList,
    streamer: BaseStreamer | None = None,
    **kwargs: Any,
) -> ModelOutput | Tensor:
    """What `_assisted_decoding` returns, from alternate stretches of that loop and of `_sample`."""
    drafting_kwargs = {name: kwargs.pop(name) for name in DRAFTING_ARGUMENTS if name in kwargs}
    config = copy.copy(kwargs["generation_config"])
    config.prefill_chunk_size = None  # each stretch would read the prompt again
    kwargs["generation_config"] = config
    kwargs["streamer"] = None if streamer is None else _KeepOpen(streamer)

    outputs: list[Any] = []  # of each stretch: its token ids, or a `ModelOutput` that holds them
    new_tokens = 0
    is_drafting = True
    while True:
        length = input_ids.shape[1]
        decoder.cached_tokens = length - 1
        if is_drafting:
            loop = partial(GenerationMixin._assisted_decoding, **drafting_kwargs)
            end_of_stretch = DraftCredit(length, 0 if outputs else FIRST_CREDIT)
        else:
            no_draft_was_accepted = new_tokens == 1
            stretch = 2 * PLAIN_TOKENS if no_draft_was_accepted else PLAIN_TOKENS
            loop = GenerationMixin._sample
            end_of_stretch = MaxLengthCriteria(min(length + stretch, config.max_length))

        criteria = StoppingCriteriaList([end_of_stretch, *stopping_criteria])
        output = loop(decoder, input_ids, stopping_criteria=criteria, **kwargs)
        outputs.append(output)
        input_ids = output.sequences if config.return_dict_in_generate else output
        new_tokens = input_ids.shape[1] - length
        last_step = CausalLMOutputWithPast(cache=decoder.cache)
        kwargs = decoder._update_model_kwargs_for_generation(last_step, kwargs, num_new_tokens=new_tokens)
        if stopping_criteria(input_ids, getattr(output, "scores", None)).all():
            break
        is_drafting = not is_drafting

    if streamer is not None:
        streamer.end()
    return _join_outputs(outputs) if config.return_dict_in_generate else input_ids


def _join_outputs(outputs: list[ModelOutput]) -> ModelOutput:
    """The last stretch's output, which has all the tokens, with the scores and logits of every stretch."""
    joined = outputs[-1]
    for name in ("scores", "logits"):
        if name in joined:
            joined[name] = tuple(step for output in outputs for step in output[name])
    return joined
