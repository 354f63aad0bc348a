"""Runs one of the server's jobs by itself, in Transformers' `generate`. A job is one reply in progress.

The engine calls this from one thread at a time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, LogitsProcessorList, PreTrainedModel

from ..integrations.rope import rope_stage, rope_switches
from ..utils.models import input_device, on_device_of
from .history_cache import MIN_TOKENS, OPENING_TOKENS, CacheKind, HistoryCache, can_crop
from .job import Job, with_logprobs
from .logits_processors import SingleSampler
from .reply import Token

LOGPROB_CHUNK_TOKENS = 512


class SoloRunner:
    """Generates for one job at a time, and keeps the caches from which later jobs may go on."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device = input_device(model)
        self.rope_switches = rope_switches(model)
        self.history = HistoryCache()

    def known_length(self, job: Job) -> int:
        """How many of the job's tokens the model would not have to read here."""
        return 0 if job.has_media else self.history.reusable_length(job.ids, self._cache_kind(job))

    def score_prompt(self, job: Job) -> None:
        """Compute the prompt's log-probabilities, in chunks, so that a long prompt's logits are never held at once."""
        # Past a switch of rotary frequencies, the first chunks would be read with the wrong ones.
        chunk_tokens = len(job.ids) if self._cache_kind(job).rope_stage else LOGPROB_CHUNK_TOKENS
        tokens = [Token(job.ids[0])]  # nothing predicts the first token
        cache = None
        for chunk in torch.tensor([job.ids], device=self.device).split(chunk_tokens, dim=1):
            output = self.model(chunk, cache=cache, use_cache=True, **job.model_kwargs)
            cache = output.cache
            next_ids = job.ids[len(tokens) : len(tokens) + chunk.shape[1]]
            tokens += with_logprobs(next_ids, output.logits[0, : len(next_ids)], job.sampling.top_logprobs or 0)
        job.prompt_tokens = tokens

        if job.tokens_left:  # the prompt's last logits give the first new token
            last_logits = output.logits[:, -1]
            job.append(int(job.sample(last_logits)), last_logits[0])

    def generate(self, job: Job, should_leave: Callable[[], bool]) -> None:
        """Add tokens until the job is done, `should_leave` says so, or the cache is of no more use."""

        def should_stop(input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return input_ids.new_full((1,), job.is_done or should_leave(), dtype=torch.bool)

        kind = self._cache_kind(job)
        settled_length = job.prompt_length - OPENING_TOKENS
        cache = self._find_cache(job, kind)
        if cache is not None and not can_crop(cache) and not kind.rope_stage:
            self._keep_history(job, cache, settled_length, kind)

        # At a switch of rotary frequencies all keys change, so the engine's next call reads the tokens again.
        steps_to_switches = [switch + 1 - len(job.ids) for switch in self.rope_switches if switch >= len(job.ids)]
        sampler = SingleSampler(job)
        ids = self._generate(
            job.ids,
            cache,
            max_new_tokens=min([job.tokens_left, *steps_to_switches]),
            logits_processor=LogitsProcessorList([sampler]),
            stopping_criteria=[should_stop],
            **on_device_of(self.model, job.model_kwargs),
        )
        if cache is not None and can_crop(cache):
            self.history.keep(cache, ids[0, : cache.get_seq_length()].tolist(), settled_length, kind)
        sampler.flush()

    def _cache_kind(self, job: Job) -> CacheKind:
        return CacheKind(job.sampling.gates, rope_stage(self.rope_switches, len(job.ids)))

    def _find_cache(self, job: Job, kind: CacheKind) -> Cache | None:
        """A kept cache or a new one. None leaves it to `generate`, whose cache is not kept."""
        # The tokens that stand for media do not tell one picture from another.
        if job.has_media or not self.model._supports_default_dynamic_cache():
            return None
        cache = self.history.take(job.ids, kind)
        if cache is None:
            cache = DynamicCache(config=self.model.config)
            if hasattr(self.model, "complete_cache"):  # a fusion. This cache will never meet other gates
                self.model.complete_cache(cache, is_private=True)
        return cache

    def _keep_history(self, job: Job, cache: Cache, settled_length: int, kind: CacheKind) -> None:
        """Read the prompt as far as the next turn will repeat it, and keep the cache as it is there."""
        if settled_length >= MIN_TOKENS and cache.get_seq_length() < settled_length:
            self._generate(job.ids[:settled_length], cache, max_new_tokens=1, **job.model_kwargs)
        known_length = int(cache.get_seq_length())
        self.history.keep(cache, job.ids[:known_length], known_length, kind)

    def _generate(self, ids: list[int], cache: Cache | None, **options: Any) -> Tensor:
        input_ids = torch.tensor([ids], device=self.device)
        if cache is not None:
            options["cache"] = cache
            # A model that sees would work out the positions after a cache from the last pictures that it met.
            options["position_ids"] = torch.arange(len(ids), device=self.device)[None]
        return self.model.generate(input_ids, attention_mask=torch.ones_like(input_ids), **options)
