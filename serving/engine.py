"""Runs the server's jobs: in Transformers' continuous batching when there is a crowd, and otherwise in `generate`.

`generate` is the faster for one, and the only way for media, a request's own gates, and recurrent models. A job
moves to the batch at its next token once a crowd has come.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList, PreTrainedModel
from transformers.generation.continuous_batching.utils import WorkloadHints

from ..base_batching import batching_manager
from ..base_errors import brief
from ..utils.console import note
from ..utils.models import input_device
from .drawing import DrawingAlone, DrawingInBatch, failing
from .generator import COLDEST
from .job import Job, Token, rated

RATED_AT_ONCE = 512


class _Limits(NamedTuple):
    step_tokens: int  # new prompts hold up the replies in progress for this many tokens at a time
    cached_tokens: int
    cache_share: float  # of the free memory, if that holds fewer tokens


ON_CPU = _Limits(512, 2**15, 0.25)
ON_GPU = _Limits(16384, 2**20, 0.5)


def _apart(work: Callable, *arguments: Any) -> None:
    """Work in a thread that ends with it. A thread keeps its OpenMP workers, and idle ones slow all others by 6%."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(work, *arguments).result()


class Engine:
    """Owns the model. `unbatched` says why all requests take turns, if they do."""

    def __init__(self, model: PreTrainedModel, defaults: GenerationConfig) -> None:
        self.model, self.defaults, self.device = model, defaults, input_device(model)
        # Each job applies the model's settings itself.
        self.own_settings, model.generation_config = model.generation_config, GenerationConfig()
        self.limits = ON_CPU if self.device.type == "cpu" else ON_GPU
        self.jobs: dict[str, Job] = {}
        self.batched: dict[str, Job] = {}
        self.turns, self.count, self.lock = ThreadPoolExecutor(1), 0, threading.Lock()
        self.manager: Any = None
        self.is_batching = False
        self.unbatched: str | None = None
        try:
            _apart(self._start_batching)
        except Exception as error:  # a family that does not fit fails in any way it likes
            self.unbatched = brief(error).removesuffix(" Use `generate`.")

    def _start_batching(self) -> None:
        limits, options = self.limits, ContinuousBatchingConfig(max_memory_percent=self.limits.cache_share)
        options.max_batch_tokens = options.max_requests_per_batch = limits.step_tokens
        hints = WorkloadHints(max_generated_length=limits.cached_tokens, num_requests=1)
        manager = batching_manager(self.model, GenerationConfig(), options, hints)
        manager.logit_processor = DrawingInBatch(self.batched, manager.cancel_request)
        manager.warmup()
        self.manager, self.longest = manager, manager.batch_processor.cache.max_single_request_tokens

    def _watch(self, manager: Any) -> None:
        """End the batch's thread once it is idle. Jobs that fail there go on in turn, from where they are."""
        while manager.is_running():
            failed = manager.get_result(timeout=1)  # jobs end themselves, so there are no other results
            with self.lock:
                if failed:
                    self._leave_batch(failed.request_id)
                elif not (self.batched or manager.background_thread_status.fatal_error) and self.manager:
                    manager.stop(keep_for_next_session=True)
                    self.is_batching = False
                    return
        with self.lock:
            self.manager = None
            for name in list(self.batched):
                self._leave_batch(name)
        if error := manager.background_thread_status.fatal_error:
            note(f"Batching has failed, so requests now take turns: {brief(error)}")

    def _leave_batch(self, name: str) -> None:
        if job := self.batched.pop(name, None):
            self.turns.submit(_apart, self._take_turn, name, job, False)

    def close(self) -> None:
        """Drop all jobs, and let the threads end."""
        with self.lock:
            manager, self.manager = self.manager, None
            self.batched.clear()
            for job in self.jobs.values():
                job.done = True
        if manager and manager.is_running():
            manager.stop(hard_stop=True)
        self.model.destroy_cached_continuous_batching_manager()
        self.turns.shutdown(cancel_futures=True)
        self.model.generation_config = self.own_settings

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Work on the job until it ends, or the block does."""
        self._equip(job)
        with self.lock:
            self.count += 1
            self.jobs[name := str(self.count)] = job
        try:
            if job.sampling.rates_prompt or not self._joins_batch(name, job):
                self.turns.submit(_apart, self._take_turn, name, job)
            yield
        finally:
            with self.lock:
                job.done = True
                del self.jobs[name]
                if self.batched.pop(name, None) and self.manager:
                    self.manager.cancel_request(name)

    def _equip(self, job: Job) -> None:
        config, seed = copy.copy(self.defaults), job.sampling.seed
        vars(config).update(job.sampling.settings)
        config.do_sample = bool(config.do_sample and config.temperature != 0)
        config.temperature = float(max(config.temperature or 1, COLDEST))
        self.model._prepare_special_tokens(config, device=self.device)
        job.processors = self.model._get_logits_processor(config, job.prompt_length, device=self.device)
        job.ends = set(config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id])
        job.generator = torch.Generator(self.device) if config.do_sample else None
        if job.generator is not None:
            job.generator.manual_seed(job.generator.seed() if seed is None else seed % 2**64)

    def _should_batch(self, job: Job) -> bool:
        crowded = self.manager is not None and len(self.jobs) > 1
        return crowded and not job.extras and len(job.ids) + job.room < self.longest

    def _joins_batch(self, name: str, job: Job) -> bool:
        with self.lock:
            if job.done or not self._should_batch(job):
                return False
            if not self.is_batching:
                self.is_batching = True
                self.manager.start()
                threading.Thread(target=self._watch, args=(self.manager,), daemon=True).start()
            self.batched[name] = job
            self.manager.add_request(job.ids, name, max_new_tokens=job.room + 1, eos_token_id=-1)
            return True

    @torch.no_grad()
    def _take_turn(self, name: str, job: Job, may_batch: bool = True) -> None:
        with failing(job):
            if job.sampling.rates_prompt and not (job.rated_prompt or job.done):
                self._rate_prompt(job)
            if not job.room:
                job.end("length")
            while not (job.done or (may_batch and self._joins_batch(name, job))):
                self._generate(job, may_batch)

    def _rate_prompt(self, job: Job) -> None:
        """In pieces, so that the logits of a long prompt are never held at once. The last give the first new token."""
        tokens, cache = [Token(job.ids[0])], None
        for piece in torch.tensor([job.ids], device=self.device).split(RATED_AT_ONCE, dim=1):
            output = self.model(piece, cache=cache, use_cache=True, **job.extras)
            following, cache = job.ids[len(tokens) :][: piece.shape[1]], output.cache
            tokens += rated(output.logits[0, : len(following)], following, job.sampling.likeliest or 0)
        job.rated_prompt = tokens
        if job.room:
            job.take(int(job.draw(output.logits[:, -1])), output.logits[0, -1])

    def _generate(self, job: Job, may_batch: bool) -> None:
        def leaves(input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return input_ids.new_full((1,), job.done or (may_batch and self._should_batch(job)), dtype=torch.bool)

        ids = torch.tensor([job.ids], device=self.device)
        extras = {name: x.to(self.device) if isinstance(x, Tensor) else x for name, x in job.extras.items()}
        hooks = {"logits_processor": LogitsProcessorList([drawing := DrawingAlone(job)]), "stopping_criteria": [leaves]}
        self.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=job.room, **extras, **hooks)
        drawing.take()
