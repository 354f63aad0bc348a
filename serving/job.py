"""One reply in the making. It draws its own tokens, so it is the same alone, in a batch, and moved between the two."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessorList

LEAST = -9999.0  # stands for a log-probability that JSON cannot hold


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
        self.loop, self.done = asyncio.get_running_loop(), False
        self.counts: Counter[int] = Counter()
        self.rated_prompt: list[Token] = []

    @property
    def room(self) -> int:
        """How many more tokens it may make."""
        return self.prompt_length + self.sampling.max_new_tokens - len(self.ids)

    def draw(self, logits: Tensor) -> Tensor:
        """The next token, as a tensor, so that a batch waits for its device only once."""
        sampling, scores = self.sampling, logits.float()
        shifts = dict(sampling.logit_bias)
        for id, count in self.counts.items() if sampling.presence_penalty or sampling.frequency_penalty else ():
            shifts[id] = shifts.get(id, 0.0) - sampling.presence_penalty - sampling.frequency_penalty * count
        if shifts:
            ids = torch.tensor(list(shifts), device=scores.device)
            scores = scores.index_add(0, ids, scores.new_tensor(list(shifts.values())))
        if self.processors:
            scores = self.processors(torch.tensor([self.ids], device=scores.device), scores[None])[0]
        if self.generator is None:
            return scores.argmax()
        return scores.softmax(-1).to(self.generator.device).multinomial(1, generator=self.generator)[0]

    def take(self, id: int, logits: Tensor) -> None:
        """Add the token that was drawn from these logits."""
        if self.done:
            return
        self.ids.append(id)
        self.counts[id] += 1
        likeliest = self.sampling.likeliest
        self._tell(Token(id) if likeliest is None else rated(logits[None], [id], likeliest)[0])
        if id in self.ends or not self.room:
            self.end("stop" if id in self.ends else "length")

    def end(self, why: str | Exception) -> None:
        """Make no more tokens."""
        if not self.done:
            self.done = True
            self._tell(why)

    def _tell(self, event: Token | str | Exception) -> None:
        self.loop.call_soon_threadsafe(self.events.put_nowait, event)
