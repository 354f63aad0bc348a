"""A job is one reply that the server is generating.

It chooses its own tokens from the model's logits, with its own settings and random numbers. So its reply is the same
alone in `generate`, in a batch, and when it moves from one to the other.

The model's thread adds tokens to a job, and the server's event loop reads them from the job's queue.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ..base_errors import InputError
from .constraint import Constraint
from .prompts import ModelInputs
from .reply import FinishReason, Token
from .sampling import Gates, Sampling

MIN_LOGPROB = -9999.0  # stands for minus infinity, which JSON cannot hold
NO_TOKEN = -1  # sampled when the probabilities are NaN
# These look at the scores alone, and not at the tokens so far.
HISTORY_FREE_PROCESSORS = (TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)

JobEvent = Token | FinishReason | Exception


class Job:
    """The state of one reply. It must be made in the event loop.

    Attributes:
        ids: The prompt's tokens and the new ones.
        model_kwargs: What else the model takes: the tensors of any media, and the request's own gates.
        constraint: The grammar that the reply is held to, if any.
        events: Each new token, and at last the reason for the end or an error.
        prompt_tokens: The prompt with its log-probabilities, if those were asked for.
    """

    def __init__(
        self,
        prompt_ids: list[int],
        sampling: Sampling,
        media: ModelInputs | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self.ids = list(prompt_ids)
        self.prompt_length = len(prompt_ids)
        self.sampling = sampling
        self.constraint = constraint
        self.has_media = bool(media)
        self.model_kwargs: dict[str, Tensor | Gates] = dict(media or {})
        if sampling.gates is not None:
            self.model_kwargs["gates"] = sampling.gates
        self.new_token_counts: Counter[int] = Counter()
        self.prompt_tokens: list[Token] = []
        self.is_done = False
        self.has_failed = False

        # An asyncio queue is not thread-safe, so events wait in `unsent` until `emit` has the loop move them over.
        self.loop = asyncio.get_running_loop()
        self.events: asyncio.Queue[JobEvent] = asyncio.Queue()
        self.unsent: deque[JobEvent] = deque()

        # The engine sets these before the job runs, from `sampling` and the model's generation config.
        self.processors = LogitsProcessorList()
        self.eos_ids: set[int | None] = set()
        self.generator: torch.Generator | None = None  # a greedy job has none

    @property
    def new_token_count(self) -> int:
        """How many tokens it has made."""
        return len(self.ids) - self.prompt_length

    @property
    def tokens_left(self) -> int:
        """How many more tokens it may make."""
        return self.sampling.max_new_tokens - self.new_token_count

    @property
    def needs_history(self) -> bool:
        """Whether the choice of a token depends on the tokens so far, other than through the logits."""
        if self.sampling.has_penalties or self.constraint is not None:
            return True
        return any(not isinstance(processor, HISTORY_FREE_PROCESSORS) for processor in self.processors)

    @cached_property
    def group_key(self) -> Hashable:
        """Jobs with equal keys treat their logits alike, so one call of `sample` serves them all."""
        if self.needs_history:
            return self
        is_greedy = self.generator is None
        processor_settings = [(type(processor), vars(processor)) for processor in self.processors]
        return repr((is_greedy, self.sampling.logit_bias, processor_settings))

    def sample(self, logits: Tensor, others: Sequence["Job"] = ()) -> Tensor:
        """Choose the next token of this job and of `others`, which have its `group_key`, without a device sync.

        `logits` is [jobs, vocabulary], with this job's row first. The result is [jobs].
        """
        scores = logits.float()
        biases = self._biases()
        if biases:
            amounts = copy_to_device(list(biases.values()), scores.device).float().expand(len(scores), -1)
            scores = scores.index_add(1, copy_to_device(list(biases), scores.device), amounts)
        if self.constraint is not None:  # first, so that top-k and top-p choose among the allowed tokens
            scores = self.constraint.mask(scores)
        if self.processors:
            history = copy_to_device([self.ids], scores.device) if self.needs_history else None
            scores = self.processors(history, scores)
        if self.generator is None:
            return scores.argmax(-1)

        # `multinomial` samples like this too, but would take all rows' random numbers from one generator.
        probabilities = scores.softmax(-1).to(self.generator.device)
        noise = torch.empty_like(probabilities)
        for job, row in zip((self, *others), noise, strict=True):
            row.exponential_(generator=job.generator)
        best, ids = (probabilities / noise).max(-1)
        return ids.masked_fill(best.isnan(), NO_TOKEN).to(logits.device)

    def _biases(self) -> dict[int, float]:
        """What to add to the logits, by token: the request's biases, less OpenAI's penalties for repetition."""
        sampling = self.sampling
        biases = dict(sampling.logit_bias)
        if sampling.has_penalties:
            for token_id, count in self.new_token_counts.items():
                bias = biases.get(token_id, 0.0)
                biases[token_id] = bias - sampling.presence_penalty - sampling.frequency_penalty * count
        return biases

    def append(self, token_id: int, logits: Tensor) -> None:
        """Add the token that was sampled from `logits`, [vocabulary].

        The first and the last token are emitted at once. The caller emits the others, for all of its jobs together.
        """
        if token_id == NO_TOKEN:
            self.finish(RuntimeError("The model's probabilities are not numbers."))
        if self.constraint is not None and not self.is_done:
            self._advance(self.constraint, token_id)
        if self.is_done:
            return
        self.ids.append(token_id)
        self.new_token_counts[token_id] += 1
        if self.sampling.top_logprobs is None:
            self.unsent.append(Token(token_id))
        else:
            self.unsent.extend(with_logprobs([token_id], logits[None], self.sampling.top_logprobs))

        if token_id in self.eos_ids:
            self.finish("stop")
        elif not self.tokens_left:
            self.finish("length")
        elif self.new_token_count == 1:
            emit([self])

    def _advance(self, constraint: Constraint, token_id: int) -> None:
        try:
            constraint.advance(token_id)
        except InputError as error:
            # The model's `forced_eos_token_id` overrules the grammar at the last token.
            self.finish("length" if self.tokens_left == 1 else error)

    def finish(self, reason: FinishReason | Exception) -> None:
        """Make no more tokens, and tell the event loop why."""
        if not self.is_done:
            self.is_done = True
            self.has_failed = isinstance(reason, Exception)
            self.unsent.append(reason)
            emit([self])


def with_logprobs(ids: list[int], logits: Tensor, top_count: int) -> list[Token]:
    """Each token with its log-probability and the `top_count` likeliest tokens. `logits` is [tokens, vocabulary]."""
    logprobs = logits.log_softmax(-1, torch.float32).clamp_min(MIN_LOGPROB)
    top = logprobs.topk(min(top_count, logprobs.shape[1]))
    top_values = top.values.tolist()
    top_ids = top.indices.tolist()
    token_logprobs = logprobs[range(len(ids)), ids].tolist()
    tokens = []
    for row, token_id in enumerate(ids):
        top_logprobs = dict(zip(top_ids[row], top_values[row], strict=True))
        tokens.append(Token(token_id, token_logprobs[row], top_logprobs))
    return tokens


def copy_to_device(values: Sequence[float] | Sequence[list[int]], device: torch.device) -> Tensor:
    """A tensor of these values. The copy does not wait for the work that is queued on the device."""
    return torch.tensor(values).to(device, non_blocking=True)


def emit(jobs: Iterable[Job]) -> None:
    """Hand the jobs' unsent events to the event loop, from any thread. The loop is woken once for all of them."""
    waiting = [job for job in jobs if job.unsent]
    if waiting:
        waiting[0].loop.call_soon_threadsafe(_move_to_queues, waiting)


def _move_to_queues(jobs: list[Job]) -> None:
    for job in jobs:
        while job.unsent:
            job.events.put_nowait(job.unsent.popleft())
