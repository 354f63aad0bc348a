"""Runs the server's jobs on the model. A job is one reply in progress.

There are two ways, each with its own thread:

- Jobs take turns in `generate`. That is faster for a single job. It is also the only way for media, for a request that
  sets a fusion's gates, and for recurrent models.
- When there are several jobs, they run together in Transformers' continuous batching. A job that began in `generate`
  moves to the batch at its next token.
"""

import copy
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.utils import WorkloadHints

from ..base_errors import summarize_error
from ..integrations.batching import batching_manager
from ..utils.console import note
from ..utils.models import input_device, on_device_of
from .job import Job, with_logprobs
from .logits_processors import BatchSampler, SingleSampler, failing_only
from .reply import Token
from .sampling import MIN_TEMPERATURE, SEED_RANGE

LOGPROB_CHUNK_TOKENS = 512


class BatchLimits(NamedTuple):
    """The sizes that continuous batching is given."""

    step_tokens: int  # new prompts hold up the replies in progress for this many tokens at a time
    cache_tokens: int
    cache_memory_share: float  # of the free memory. It applies if it holds fewer than `cache_tokens`


CPU_LIMITS = BatchLimits(step_tokens=512, cache_tokens=2**15, cache_memory_share=0.25)
GPU_LIMITS = BatchLimits(step_tokens=16384, cache_tokens=2**20, cache_memory_share=0.5)


class Engine:
    """Owns the model until `close`. `defaults` are the settings for whatever a request leaves out.

    Attributes:
        jobs: All open jobs, by request id.
        batched_jobs: Those of them that are in the batch.
        manager: Transformers' manager of the batch. None if the model cannot be batched, or batching has failed.
        why_unbatched: The reason, if the model cannot be batched.
    """

    def __init__(self, model: PreTrainedModel, defaults: GenerationConfig) -> None:
        self.model = model
        self.defaults = defaults
        self.device = input_device(model)
        # Each job applies the settings itself, so `generate` must not apply them again.
        self.original_generation_config = model.generation_config
        model.generation_config = GenerationConfig()

        self.lock = threading.Lock()  # guards the tables of jobs, and starting and stopping the batch
        self.jobs: dict[str, Job] = {}
        self.batched_jobs: dict[str, Job] = {}
        self.request_numbers = itertools.count(1)
        self.turns = ThreadPoolExecutor(1)  # the queue of jobs for `generate`

        self.manager: ContinuousBatchingManager | None = None
        self.max_batched_length = 0  # in tokens, for a prompt and its reply
        self.is_batch_running = False
        self.why_unbatched: str | None = None
        try:
            _run_in_new_thread(self._set_up_batching)
        except Exception as error:  # a family of models that does not fit may raise anything
            self.why_unbatched = summarize_error(error).removesuffix(" Use `generate`.")

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Work on the job until it finishes or the block is left. Its tokens arrive in `job.events`."""
        self._configure(job)
        with self.lock:
            request_id = str(next(self.request_numbers))
            self.jobs[request_id] = job
        try:
            # The batch gives no logits for a prompt, so a job that needs those begins with a turn.
            if job.sampling.prompt_logprobs or not self._try_to_join_batch(request_id, job):
                self._queue_turn(request_id, job, may_batch=True)
            yield
        finally:
            with self.lock:
                job.is_done = True
                del self.jobs[request_id]
                was_batched = self.batched_jobs.pop(request_id, None) is not None
                if was_batched and self.manager is not None:
                    self.manager.cancel_request(request_id)

    def close(self) -> None:
        """Drop all jobs, let the threads end, and give the model its generation config back."""
        with self.lock:
            manager = self.manager
            self.manager = None
            self.batched_jobs.clear()
            for job in self.jobs.values():
                job.is_done = True
        if manager is not None and manager.is_running():
            manager.stop(hard_stop=True)
        self.model.destroy_cached_continuous_batching_manager()
        self.turns.shutdown(cancel_futures=True)
        self.model.generation_config = self.original_generation_config

    def _configure(self, job: Job) -> None:
        """Give the job the logits processors and end tokens that `generate` would use, and its random numbers."""
        config = copy.copy(self.defaults)
        for name, value in job.sampling.config_overrides().items():
            setattr(config, name, value)
        config.do_sample = bool(config.do_sample and config.temperature != 0)
        config.temperature = float(max(config.temperature or 1, MIN_TEMPERATURE))
        self.model._prepare_special_tokens(config, device=self.device)
        job.processors = self.model._get_logits_processor(config, job.prompt_length, device=self.device)
        job.eos_ids = set(config.eos_token_id) if isinstance(config.eos_token_id, list) else {config.eos_token_id}

        if config.do_sample:
            job.generator = torch.Generator(self.device)
            if job.sampling.seed is None:
                job.generator.seed()  # a new generator always starts from the same seed
            else:
                job.generator.manual_seed(job.sampling.seed % SEED_RANGE)

    # Continuous batching.

    def _set_up_batching(self) -> None:
        limits = CPU_LIMITS if self.device.type == "cpu" else GPU_LIMITS
        options = ContinuousBatchingConfig(max_memory_percent=limits.cache_memory_share)
        options.max_batch_tokens = limits.step_tokens
        options.max_requests_per_batch = limits.step_tokens
        hints = WorkloadHints(max_generated_length=limits.cache_tokens, num_requests=1)  # this sizes the cache
        manager = batching_manager(self.model, GenerationConfig(), options, hints)
        manager.logit_processor = BatchSampler(self.batched_jobs, manager.cancel_request)
        manager.warmup()
        self.max_batched_length = manager.batch_processor.cache.max_single_request_tokens
        self.manager = manager

    def _should_batch(self, job: Job) -> bool:
        if self.manager is None or len(self.jobs) <= 1 or job.model_kwargs:
            return False
        return len(job.ids) + job.tokens_left < self.max_batched_length

    def _try_to_join_batch(self, request_id: str, job: Job) -> bool:
        """Put the job in the batch if it belongs there, and say whether it did."""
        with self.lock:
            manager = self.manager
            if manager is None or job.is_done or not self._should_batch(job):
                return False
            if not self.is_batch_running:
                self.is_batch_running = True
                manager.start()
                threading.Thread(target=self._watch_batch, args=(manager,), daemon=True).start()
            self.batched_jobs[request_id] = job
            # The job cancels its request when it finishes, so the manager gets limits that it never reaches.
            manager.add_request(job.ids, request_id, max_new_tokens=job.tokens_left + 1, eos_token_id=-1)
            return True

    def _watch_batch(self, manager: ContinuousBatchingManager) -> None:
        """Stop the batch's thread once it is idle. Jobs that fail in the batch go on in `generate`."""
        while manager.is_running():
            failure = manager.get_result(timeout=1)  # jobs cancel their requests, so any result is a failure
            with self.lock:
                if failure:
                    self._move_out_of_batch(failure.request_id)
                    continue
                is_healthy = self.manager is not None and not manager.background_thread_status.fatal_error
                if is_healthy and not self.batched_jobs:
                    manager.stop(keep_for_next_session=True)
                    self.is_batch_running = False
                    return

        # The batch's thread has died, or the engine is closing.
        with self.lock:
            self.manager = None
            for request_id in list(self.batched_jobs):
                self._move_out_of_batch(request_id)
        error = manager.background_thread_status.fatal_error
        if error:
            note(f"Batching has failed, so requests now take turns: {summarize_error(error)}")

    def _move_out_of_batch(self, request_id: str) -> None:
        job = self.batched_jobs.pop(request_id, None)
        if job is not None:
            self._queue_turn(request_id, job, may_batch=False)

    # Turns in `generate`.

    def _queue_turn(self, request_id: str, job: Job, may_batch: bool) -> None:
        self.turns.submit(_run_in_new_thread, partial(self._take_turn, request_id, job, may_batch))

    @torch.no_grad()
    def _take_turn(self, request_id: str, job: Job, may_batch: bool) -> None:
        with failing_only([job]):
            if job.sampling.prompt_logprobs and not job.prompt_tokens and not job.is_done:
                self._score_prompt(job)
            if not job.tokens_left:
                job.finish("length")
            while not job.is_done:
                if may_batch and self._try_to_join_batch(request_id, job):
                    return
                self._generate(job, may_batch)

    def _score_prompt(self, job: Job) -> None:
        """Compute the prompt's log-probabilities, in chunks, so that a long prompt's logits are never held at once."""
        tokens = [Token(job.ids[0])]  # nothing predicts the first token
        cache = None
        for chunk in torch.tensor([job.ids], device=self.device).split(LOGPROB_CHUNK_TOKENS, dim=1):
            output = self.model(chunk, cache=cache, use_cache=True, **job.model_kwargs)
            cache = output.cache
            next_ids = job.ids[len(tokens) : len(tokens) + chunk.shape[1]]
            tokens += with_logprobs(next_ids, output.logits[0, : len(next_ids)], job.sampling.top_logprobs or 0)
        job.prompt_tokens = tokens

        if job.tokens_left:  # the prompt's last logits give the first new token
            last_logits = output.logits[:, -1]
            job.append(int(job.sample(last_logits)), last_logits[0])

    def _generate(self, job: Job, may_batch: bool) -> None:
        """Run `generate` until the job is done, or should move to the batch."""

        def should_stop(input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            stop = job.is_done or (may_batch and self._should_batch(job))
            return input_ids.new_full((1,), stop, dtype=torch.bool)

        input_ids = torch.tensor([job.ids], device=self.device)
        sampler = SingleSampler(job)
        self.model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=job.tokens_left,
            logits_processor=LogitsProcessorList([sampler]),
            stopping_criteria=[should_stop],
            **on_device_of(self.model, job.model_kwargs),
        )
        sampler.flush()


def _run_in_new_thread(work: Callable[[], None]) -> None:
    """Run `work` in a thread that ends with it, and wait.

    A thread that has run PyTorch keeps its OpenMP workers, and idle workers slow all other threads by 6%.
    """
    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()
