"""One reply in the making. It draws its own tokens, so it is the same alone, in a batch, and moved between the two."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

LEAST = -9999.0  # stands for a log-probability that JSON cannot hold
NO_TOKEN = -1
BY_SCORES_ALONE = TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper


class Token(NamedTuple):
    """With, if they were asked for, the model's own log-probabilities: of this token, and of the likeliest by id."""

    id: int
    logprob: float | None = None
    likeliest: dict[int, float] | None = None


def rated(logits: Tensor, ids: list[int], likeliest: int) -> list[Token]:
    """Each token under its row of `logits`."""
    logprobs = logits.log_softmax(-1, torch.float32).clamp_min(LEAST)
    values, indices = (x.tolist() for x in logprobs.topk(min(likeliest, logprobs.shape[1])))
    own = logprobs[range(len(ids)), ids].tolist()
    return [Token(id, x, dict(zip(*top, strict=True))) for id, x, *top in zip(ids, own, indices, values, strict=True)]


@dataclass
class Sampling:
    """How tokens are drawn. `settings` are those of `GenerationConfig` that differ from the model's own."""

    max_new_tokens: int
    settings: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    likeliest: int | None = None  # how many tokens to list beside each. None asks for no log-probabilities
    rates_prompt: bool = False


class Job:
    """Made in the event loop, which reads `events`: each token, and at last the reason for the end, or an error.

    `extras` are what else `generate` needs: media, and gates.
    """

    processors: LogitsProcessorList
    ends: set[int]
    generator: torch.Generator | None  # None is greedy

    def __init__(self, prompt: list[int], extras: dict[str, Any], sampling: Sampling) -> None:
        self.ids, self.prompt_length, self.extras, self.sampling = list(prompt), len(prompt), extras, sampling
        self.events: asyncio.Queue[Token | str | Exception] = asyncio.Queue()
        self.untold: deque[Token | str | Exception] = deque()
        self.loop, self.done = asyncio.get_running_loop(), False
        self.counts: Counter[int] = Counter()
        self.rated_prompt: list[Token] = []

    @property
    def room(self) -> int:
        """How many more tokens it may make."""
        return self.prompt_length + self.sampling.max_new_tokens - len(self.ids)

    @property
    def reads_past(self) -> bool:
        """Whether a draw depends on the tokens so far."""
        penalised = self.sampling.presence_penalty or self.sampling.frequency_penalty
        return bool(penalised) or not all(type(x) in BY_SCORES_ALONE for x in self.processors)

    @cached_property
    def kind(self) -> object:
        """Jobs of one kind can draw together."""
        settings = self.generator is None, self.sampling.logit_bias, [(type(x), vars(x)) for x in self.processors]
        return self if self.reads_past else repr(settings)

    def draw(self, logits: Tensor, *alike: "Job") -> Tensor:
        """The next token of this job and of each like it, from their rows of `logits`. It waits for no device."""
        sampling, scores = self.sampling, logits.float()
        shifts = dict(sampling.logit_bias)
        for id, count in self.counts.items() if sampling.presence_penalty or sampling.frequency_penalty else ():
            shifts[id] = shifts.get(id, 0.0) - sampling.presence_penalty - sampling.frequency_penalty * count
        if shifts:
            amounts = beside(scores, list(shifts.values())).float().expand(len(scores), -1)
            scores = scores.index_add(1, beside(scores, list(shifts)), amounts)
        if self.processors:
            scores = self.processors(beside(scores, [self.ids]) if self.reads_past else None, scores)
        if self.generator is None:
            return scores.argmax(-1)
        # As `multinomial` draws, but with each job's own random numbers.
        chances = scores.softmax(-1).to(self.generator.device)
        for job, row in zip((self, *alike), noise := torch.empty_like(chances), strict=True):
            row.exponential_(generator=job.generator)
        best, ids = (chances / noise).max(-1)
        return ids.masked_fill(best.isnan(), NO_TOKEN).to(logits.device)

    def take(self, id: int, logits: Tensor) -> None:
        """Add the token that was drawn from these logits. Unless it is the first or the last, it waits for `tell`."""
        if id == NO_TOKEN:
            self.end(RuntimeError("The model's probabilities are not numbers."))
        if self.done:
            return
        self.ids.append(id)
        self.counts[id] += 1
        likeliest = self.sampling.likeliest
        self.untold.append(Token(id) if likeliest is None else rated(logits[None], [id], likeliest)[0])
        if id in self.ends or not self.room:
            self.end("stop" if id in self.ends else "length")
        elif len(self.ids) == self.prompt_length + 1:
            tell([self])

    def end(self, why: str | Exception) -> None:
        """Make no more tokens."""
        if not self.done:
            self.done = True
            self.untold.append(why)
            tell([self])


def beside(tensor: Tensor, values: list) -> Tensor:
    """These values on the tensor's device, without a wait for its work."""
    return torch.tensor(values).to(tensor.device, non_blocking=True)


def tell(jobs: Iterable[Job]) -> None:
    """Hand what is untold to the event loop, which is woken once for all the jobs."""
    if waiting := [job for job in jobs if job.untold]:
        waiting[0].loop.call_soon_threadsafe(_deliver, waiting)


def _deliver(jobs: list[Job]) -> None:
    for job in jobs:
        while job.untold:
            job.events.put_nowait(job.untold.popleft())
