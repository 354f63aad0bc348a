"""All that `eval` asks of one model. A result that is in the model's store is not computed again.

The model is loaded only when a result is missing, so a parent whose results were all kept costs almost nothing.
"""

import platform
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from ..base_chat import stop_token_ids
from ..checkpoints.checksum import Checksum
from ..checkpoints.loading import load_model
from ..checkpoints.source import Source
from ..data.rows import Batch, RowMaker
from ..utils.console import progress
from ..utils.models import context_length, on_device_of
from .decoding import Continuation, Decoder, Likelihood, ReplyRequest, batch_continuations, batch_replies
from .reply_cache import max_cached_tokens
from .scoring import mean_loss
from .store import ResultStore
from .timing import ms_per_token

LOSS_BATCH_SIZE = 4
DECODING_BATCH_SIZE = 256  # a step of decoding reads all the weights, however few rows it has
STOP_TEXT_MARGIN = 2  # tokens decoded beyond a stop text's length, so that its first character is whole


class Reply(NamedTuple):
    """What a model wrote."""

    tokens: list[int]  # without the token that ended it
    is_cut_off: bool  # whether it ran into the limit on its length


class Cost(NamedTuple):
    """What it takes to run a model."""

    parameters: int
    ms_per_token: float


class Runner:
    """One model, with its own tokenizer and chat template.

    Args:
        seq_len: As for `RowMaker`.
        batch_size: How many rows to run at a time. By default, what suits each kind of work.
        temperature: Above 0, replies to text are sampled. The store must then be one that holds no greedy replies.
    """

    def __init__(
        self, source: Source, store: ResultStore, seq_len: int | None, batch_size: int | None, temperature: float = 0.0
    ) -> None:
        self.temperature = temperature
        self.source = source
        self.store = store
        self.seq_len = seq_len
        self.loss_batch_size = batch_size or LOSS_BATCH_SIZE
        self.decoding_batch_size = batch_size or DECODING_BATCH_SIZE
        self.context = context_length(source.config)

    @cached_property
    def model(self) -> PreTrainedModel:
        """The model, loaded on first use."""
        return load_model(self.source, widen=True)

    @cached_property
    def maker(self) -> RowMaker:
        """What makes its rows of tokens."""
        return RowMaker(self.source, self.seq_len)

    def mean_loss(self, batch: Batch, **model_options: Any) -> float:
        """The loss in nats for each labelled token."""
        if self.store.path is None:  # nothing is kept, so the batch need not be hashed
            return mean_loss(self.model, batch, **model_options)
        request = ["loss", _checksum(batch), model_options]
        if self.store.get(request) is None:
            self.store.put(request, mean_loss(self.model, batch, **model_options))
        return self.store.get(request)

    def likelihoods(self, requests: Sequence[Continuation], label: str) -> list[Likelihood]:
        """The likelihood of each continuation, under a progress bar called `label`."""
        missing = [request for request in dict.fromkeys(requests) if self.store.get(["likelihood", request]) is None]
        if missing:
            with progress(label, len(missing)) as advance:
                for batch in batch_continuations(missing, self.decoding_batch_size):
                    for request, likelihood in zip(batch, self._decoder.likelihoods(batch), strict=True):
                        self.store.put(["likelihood", request], likelihood)
                    advance(len(batch))
        return [Likelihood(*self.store.get(["likelihood", request])) for request in requests]

    def replies(self, requests: Sequence[ReplyRequest], label: str) -> list[Reply]:
        """The reply to each prompt, under a progress bar called `label`."""
        missing = [request for request in dict.fromkeys(requests) if self.store.get(self._reply_key(request)) is None]
        if missing:
            with progress(label, len(missing)) as advance:

                def is_finished(request: ReplyRequest, tokens: list[int]) -> bool:
                    if len(tokens) < request.max_new_tokens and not self._has_stopped(request, tokens):
                        return False
                    self.store.put(self._reply_key(request), tokens)
                    advance(1)
                    return True

                for batch in batch_replies(missing, self.decoding_batch_size, max_cached_tokens(self.model)):
                    self._decoder.replies(batch, is_finished)
        return [self._to_reply(request, self.store.get(self._reply_key(request))) for request in requests]

    def reply_to_media(self, inputs: Batch, request: ReplyRequest) -> Reply:
        """The greedy reply to one prompt with media, whose tokens are also in `request`."""
        key = [self._reply_key(request), _checksum(inputs)]
        if self.store.get(key) is None:
            output = self.model.generate(
                **on_device_of(self.model, inputs),
                max_new_tokens=request.max_new_tokens,
                do_sample=False,
                num_beams=1,
                repetition_penalty=1.0,
                eos_token_id=self._stop_ids or None,
                pad_token_id=0,
                stop_strings=list(request.stop_texts) or None,
                tokenizer=self.maker.tokenizer,
            )
            self.store.put(key, output[0, len(request.prompt) :].tolist())
        return self._to_reply(request, self.store.get(key))

    def cost(self, host_only: bool = False) -> Cost:
        """The model's size and speed. With `host_only`, a fusion counts only its host's parameters."""
        key = ["cost", host_only, platform.node(), torch.get_num_threads()]
        if self.store.get(key) is None:
            counted = self.model.host if host_only else self.model
            self.store.put(key, Cost(counted.num_parameters(), ms_per_token(self.model)))
        return Cost(*self.store.get(key))

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.model, self.temperature)

    @cached_property
    def _stop_ids(self) -> list[int]:
        return stop_token_ids(self.maker.tokenizer, self.source.generation_config())

    def _reply_key(self, request: ReplyRequest) -> object:
        return ["reply", request, self._stop_ids]

    def _has_stopped(self, request: ReplyRequest, tokens: list[int]) -> bool:
        if tokens[-1] in self._stop_ids:
            return True
        for stop_text in request.stop_texts:
            tail = tokens[-len(stop_text.encode()) - STOP_TEXT_MARGIN :]  # a token stands for a byte at least
            if stop_text in self.maker.tokenizer.decode(tail):
                return True
        return False

    def _to_reply(self, request: ReplyRequest, tokens: list[int]) -> Reply:
        if tokens[-1] in self._stop_ids:
            return Reply(tokens[:-1], is_cut_off=False)
        return Reply(tokens, is_cut_off=not self._has_stopped(request, tokens))


def _checksum(batch: Batch) -> str:
    """A hash of a batch's tokens and media."""
    checksum = Checksum()
    for name, value in batch.items():
        tensor = torch.as_tensor(value)
        checksum.add(f"{name} {tuple(tensor.shape)}", tensor)
    return checksum.hexdigest()
