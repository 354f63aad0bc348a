"""Runs a model on batches of prompts for `eval`: the likelihood of given continuations, and greedy replies.

No row is ever padded on the left. All rows of a batch stand at the same position, and a row whose prompt is longer
than the others' is still being fed its prompt while they already reply. So there is no mask, the maths is that of each
row alone in every architecture, and a prefix that rows share, such as a system message, is read only once.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from ..base_private import has_recurrent_state
from ..fast.switch import WITHOUT_CUDNN, fast_paths_on
from ..utils.models import input_device
from .grouped_queries import GroupedQueries
from .reply_cache import MIN_CACHED_TOKENS, append_in_place

Tokens = tuple[int, ...]

MAX_SCORED_TOKENS = 2**9  # the positions for which one batch of continuations makes logits
# How many tokens longer than the shortest prompt of its batch a prompt may be. Each is read once for every choice of a
# question, or costs a batch of replies one more step.
CONTINUATION_SPREAD = 4
REPLY_SPREAD = 128
SAMPLED_FROM = 50  # likeliest tokens, as in `generate`
MAX_FINISHED_SHARE = 1 / 16  # of a batch. Dropping rows copies the cache, so a few run on unread


class Continuation(NamedTuple):
    """Tokens to score after a prompt. Neither is empty."""

    prompt: Tokens
    tokens: Tokens


class Likelihood(NamedTuple):
    """How likely a model finds a continuation."""

    log_probability: float
    is_greedy: bool  # whether greedy decoding would write exactly these tokens


class ReplyRequest(NamedTuple):
    """A prompt to reply to."""

    prompt: Tokens
    max_new_tokens: int
    stop_texts: tuple[str, ...] = ()


def batch_continuations(requests: Sequence[Continuation], batch_size: int) -> Iterator[list[Continuation]]:
    """Batches whose prompts are of nearly one length. The choices of a question lie next to each other."""

    def fits(batch: list[Continuation]) -> bool:
        shortest_prompt = len(batch[0].prompt)
        longest_row = max(len(request.prompt) + len(request.tokens) for request in batch)
        return (
            len(batch) <= batch_size
            and len(batch[-1].prompt) - shortest_prompt <= CONTINUATION_SPREAD
            and len(batch) * (longest_row - shortest_prompt) <= MAX_SCORED_TOKENS
            and len(batch) * longest_row <= MIN_CACHED_TOKENS
        )

    batch: list[Continuation] = []
    for request in sorted(requests, key=lambda request: (len(request.prompt), request.prompt)):
        if batch and not fits([*batch, request]):
            yield batch
            batch = []
        batch.append(request)
    if batch:
        yield batch


def batch_replies(
    requests: Sequence[ReplyRequest], batch_size: int, max_tokens: int = MIN_CACHED_TOKENS
) -> Iterator[list[ReplyRequest]]:
    """Batches whose prompts are of similar lengths, and whose caches will hold at most `max_tokens`."""
    batch: list[ReplyRequest] = []
    for request in sorted(requests, key=lambda request: len(request.prompt)):
        cached_tokens = (len(batch) + 1) * (len(request.prompt) + request.max_new_tokens)
        is_full = len(batch) == batch_size or cached_tokens > max_tokens
        if batch and (is_full or len(request.prompt) - len(batch[0].prompt) > REPLY_SPREAD):
            yield batch
            batch = []
        batch.append(request)
    if batch:
        yield batch


class Decoder:
    """Runs one model, a batch at a time. At a `temperature` above 0, it samples its replies."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel, temperature: float = 0.0) -> None:
        self.model = model
        self.temperature = temperature
        ordinary_id = model.config.get_text_config().vocab_size // 2
        # Some recurrent layers continue from their cached state only one token at a time.
        self.is_recurrent = has_recurrent_state(self._run([(ordinary_id,)], cache=None).cache)

    @torch.no_grad()
    def likelihoods(self, batch: Sequence[Continuation]) -> list[Likelihood]:
        """The likelihood of each continuation. Those of one prompt share its cache."""
        inputs = [(request.prompt + request.tokens)[:-1] for request in batch]  # nothing follows a last token
        rows = list(dict.fromkeys(inputs))  # choices of one token all have the same input
        start = min(len(request.prompt) for request in batch) - 1  # the first position whose logits are needed
        end = max(len(row) for row in rows)
        cached = 0 if self.is_recurrent else start

        cache = self._read([row[:cached] for row in rows])
        padded = [row[cached:] + row[-1:] * (end - len(row)) for row in rows]  # no token attends to later ones
        logits = self._run(padded, cache, logits_to_keep=end - start).logits[:, start - end :]

        results = []
        for request, row in zip(batch, inputs, strict=True):
            first = len(request.prompt) - 1 - start
            log_probabilities = logits[rows.index(row), first : first + len(request.tokens)].float().log_softmax(-1)
            targets = torch.tensor(request.tokens, device=logits.device)
            total = log_probabilities.gather(-1, targets[:, None]).sum().item()
            results.append(Likelihood(total, torch.equal(log_probabilities.argmax(-1), targets)))
        return results

    @torch.no_grad()
    def replies(
        self, batch: Sequence[ReplyRequest], is_finished: Callable[[ReplyRequest, list[int]], bool]
    ) -> list[list[int]]:
        """The reply to each prompt. A row leaves the batch soon after its reply `is_finished`."""
        position = min(len(request.prompt) for request in batch) - 1  # of the token that the next step reads
        cache = self._read([request.prompt[:position] for request in batch])
        if cache is not None and fast_paths_on():
            append_in_place(cache)
        sequences = [list(request.prompt) for request in batch]
        in_batch = list(range(len(batch)))
        unfinished = set(in_batch)

        while unfinished:
            places = [place for place, row in enumerate(in_batch) if row in unfinished]
            if len(places) < (1 - MAX_FINISHED_SHARE) * len(in_batch):
                assert cache is not None
                cache.reorder_cache(self._tensor(places))
                in_batch = [in_batch[place] for place in places]

            # A finished row that is still in the batch reads its last token again.
            output = self._run([(sequences[row][: position + 1][-1],) for row in in_batch], cache)
            cache = output.cache
            position += 1
            for row, token in zip(in_batch, self._choose(output.logits[:, -1]).tolist(), strict=True):
                prompt_length = len(batch[row].prompt)
                if row in unfinished and position >= prompt_length:
                    sequences[row].append(token)
                    if is_finished(batch[row], sequences[row][prompt_length:]):
                        unfinished.remove(row)
        return [sequence[len(request.prompt) :] for request, sequence in zip(batch, sequences, strict=True)]

    def _choose(self, logits: Tensor) -> Tensor:
        if not self.temperature:
            return logits.max(-1).indices  # on a CPU, four times as fast as `argmax`
        likeliest = logits.topk(min(SAMPLED_FROM, logits.shape[-1]))
        probabilities = (likeliest.values.float() / self.temperature).softmax(-1)
        return likeliest.indices.gather(-1, probabilities.multinomial(1))[:, 0]

    def _read(self, rows: list[Tokens]) -> Cache | None:
        """The cache of rows that have one length, or None if they are empty. What they share is read only once."""
        distinct_rows = list(dict.fromkeys(rows))
        shared = 0 if self.is_recurrent else len(os.path.commonprefix(distinct_rows))  # noqa: RUF071

        cache = None
        if shared:
            cache = self._run([rows[0][:shared]], cache).cache
            cache.reorder_cache(self._tensor([0] * len(distinct_rows)))
        if shared < len(rows[0]):
            cache = self._run([row[shared:] for row in distinct_rows], cache).cache
        if cache is not None and len(distinct_rows) < len(rows):
            cache.reorder_cache(self._tensor([distinct_rows.index(row) for row in rows]))
        return cache

    def _run(self, rows: list[Tokens], cache: Cache | None, logits_to_keep: int = 1) -> ModelOutput:
        ids = self._tensor(rows)
        is_step_on_cpu = ids.shape[1] == 1 and ids.device.type == "cpu"
        with sdpa_kernel(WITHOUT_CUDNN), GroupedQueries() if is_step_on_cpu and fast_paths_on() else nullcontext():
            return self.model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=logits_to_keep)

    def _tensor(self, values: list[int] | list[Tokens]) -> Tensor:
        return torch.tensor(values, device=input_device(self.model))
