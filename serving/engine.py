"""Runs the server's jobs on the model. A job is one reply in progress.

There are two ways, each with its own thread:

- Jobs take turns in `generate`. That is faster for a single job. It is also the only way for media, for a request that
  sets a fusion's gates, and for recurrent models.
- When there are several jobs, they run together in Transformers' continuous batching. A job that began in `generate`
  moves to the batch at its next token.

Each way has its own cache, so a job with a long history stays where that has been read.
"""

import copy
import gc
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.utils import WorkloadHints

from ..base_errors import summarize_error
from ..fast.sampling import with_shortlist
from ..integrations.batching import batching_manager
from ..integrations.rope import longrope_modules
from ..utils.console import note
from ..utils.models import input_device
from .history_cache import OPENING_TOKENS
from .job import Job
from .logits_processors import BatchSampler, failing_only
from .sampling import MIN_TEMPERATURE, SEED_RANGE
from .solo import SoloRunner
from .warm_up import warm_up_batch, warm_up_generate

FIRST_RETRY_SECONDS = 1.0  # after the batch has failed. The wait doubles for as long as it cannot be set up again
LAST_RETRY_SECONDS = 60.0
REMEMBERED_PROMPTS = 64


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
        manager: Transformers' manager of the batch. None if the model cannot be batched, and after a failure of the
            batch until it has been set up again.
        why_unbatched: The reason, if the model cannot be batched.
        has_failed: Whether a job has met an error since the model last passed `check`.
    """

    def __init__(self, model: PreTrainedModel, defaults: GenerationConfig) -> None:
        self.model = model
        self.defaults = defaults
        self.device = input_device(model)
        self.limits = CPU_LIMITS if self.device.type == "cpu" else GPU_LIMITS
        # Each job applies the settings itself, so `generate` must not apply them again.
        self.original_generation_config = model.generation_config
        model.generation_config = GenerationConfig()
        self.hooks = _lock_longrope(model)
        self.has_failed = False
        self.closed = threading.Event()

        self.lock = threading.Lock()  # guards the tables of jobs, and starting and stopping the batch
        self.jobs: dict[str, Job] = {}
        self.batched_jobs: dict[str, Job] = {}
        self.request_numbers = itertools.count(1)
        self.solo = SoloRunner(model)
        self.turns = ThreadPoolExecutor(1)  # the queue of jobs for `generate`

        self.manager: ContinuousBatchingManager | None = None
        self.max_batched_length = 0  # in tokens, for a prompt and its reply
        self.batched_histories: deque[list[int]] = deque(maxlen=REMEMBERED_PROMPTS)  # long prompts that it has read
        self.is_batch_running = False
        self.why_unbatched: str | None = None
        try:
            _run_in_new_thread(self._set_up_batching)
        except Exception as error:  # a family of models that does not fit may raise anything
            self.why_unbatched = summarize_error(error).removesuffix(" Use `generate`.")

    def warm_up(self) -> None:
        """Do now what would otherwise slow the first jobs on a GPU. If that fails, so may they, and then say why."""
        try:
            _run_in_new_thread(partial(warm_up_generate, self.model))
            if self.manager is not None:
                warm_up_batch(self.model, self.manager)
        except Exception as error:
            note(f"Warming up has failed, so the first requests may be slow: {summarize_error(error)}")
            if self.manager is not None:
                self.manager = None
                self._set_up_batching_again()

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
                self.has_failed |= job.has_failed
                del self.jobs[request_id]
                was_batched = self.batched_jobs.pop(request_id, None) is not None
                if was_batched and self.manager is not None:
                    self.manager.cancel_request(request_id)

    @torch.no_grad()
    def check(self) -> None:
        """Run the model on one token. If that works, whatever made a job fail has passed, or was that job's alone."""
        with suppress(Exception):
            logits = self.model(torch.zeros(1, 1, dtype=torch.long, device=self.device)).logits
            self.has_failed = bool(logits.isnan().any())

    def close(self) -> None:
        """Drop all jobs, let the threads end, and leave the model as it was."""
        with self.lock:
            self.closed.set()
            manager = self.manager
            self.manager = None
            self.batched_jobs.clear()
            for job in self.jobs.values():
                job.is_done = True
        if manager is not None and manager.is_running():
            manager.stop(hard_stop=True)
        self.model.destroy_cached_continuous_batching_manager()
        self.turns.shutdown(cancel_futures=True)
        self.solo.history.clear()
        self.model.generation_config = self.original_generation_config
        for hook in self.hooks:
            hook.remove()

    def _configure(self, job: Job) -> None:
        """Give the job the logits processors and end tokens that `generate` would use, and its random numbers."""
        config = copy.copy(self.defaults)
        for name, value in job.sampling.config_overrides().items():
            setattr(config, name, value)
        config.do_sample = bool(config.do_sample and config.temperature != 0)
        config.temperature = float(max(config.temperature or 1, MIN_TEMPERATURE))
        config.max_length = job.prompt_length + job.sampling.max_new_tokens  # where `forced_eos_token_id` applies
        config.num_beams = 1
        self.model._prepare_special_tokens(config, device=self.device)
        job.processors = self.model._get_logits_processor(config, job.prompt_length, device=self.device)
        if self.device.type == "cuda":
            job.processors = with_shortlist(job.processors)
        model_eos_ids = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        job.eos_ids = {*model_eos_ids, *job.sampling.stop_token_ids}

        if config.do_sample:
            job.generator = torch.Generator(self.device)
            if job.sampling.seed is None:
                job.generator.seed()  # a new generator always starts from the same seed
            else:
                job.generator.manual_seed(job.sampling.seed % SEED_RANGE)

    # Continuous batching.

    def _set_up_batching(self) -> None:
        options = ContinuousBatchingConfig(max_memory_percent=self.limits.cache_memory_share)
        options.max_batch_tokens = self.limits.step_tokens
        options.max_requests_per_batch = self.limits.step_tokens
        hints = WorkloadHints(max_generated_length=self.limits.cache_tokens, num_requests=1)  # this sizes the cache
        manager = batching_manager(self.model, GenerationConfig(), options, hints)
        manager.logit_processor = BatchSampler(self.batched_jobs, manager.cancel_request)
        manager.warmup()
        with self.lock:
            if not self.closed.is_set():
                self.max_batched_length = manager.batch_processor.cache.max_single_request_tokens
                self.manager = manager

    def _can_batch(self, job: Job) -> bool:
        # Few replies use all of their tokens. One that does outgrow the batch's cache goes on in `generate`.
        has_room = len(job.ids) + min(job.tokens_left, self.limits.step_tokens) < self.max_batched_length
        return self.manager is not None and has_room and job.tokens_left > 0 and not job.model_kwargs

    def _should_batch(self, job: Job, solo_length: int) -> bool:
        """`solo_length` is how many of the job's tokens `generate` has read, which the batch would read again."""
        if not self._can_batch(job):
            return False
        has_begun = job.new_token_count > 0
        # Of a job that has begun only the prompt counts, so that a long reply alone keeps no job out of the batch.
        if min(solo_length, job.prompt_length) > self.limits.step_tokens:
            must_wait = len(self.jobs) - len(self.batched_jobs) > 1
            return must_wait and not has_begun
        if len(self.jobs) > 1:
            return True
        return not has_begun and any(job.ids[: len(ids)] == ids for ids in self.batched_histories)

    def _try_to_join_batch(self, request_id: str, job: Job) -> bool:
        """Put the job in the batch if it belongs there, and say whether it did."""
        with self.lock:
            manager = self.manager
            if manager is None or job.is_done or not self._should_batch(job, self.solo.known_length(job)):
                return False
            if not self.is_batch_running:
                self.is_batch_running = True
                manager.start()
                threading.Thread(target=self._run_batch, daemon=True).start()
            self.batched_jobs[request_id] = job
            if job.prompt_length > self.limits.step_tokens + OPENING_TOKENS:
                self.batched_histories.append(job.ids[: job.prompt_length - OPENING_TOKENS])
            # The job cancels its request when it finishes, so the manager gets limits that it never reaches.
            manager.add_request(job.ids, request_id, max_new_tokens=job.tokens_left + 1, eos_token_id=-1)
            return True

    def _run_batch(self) -> None:
        """Watch the batch. If it fails, as when memory runs out for a moment, set up a new one."""
        manager = self.manager
        if manager is None or self._watch_batch(manager):
            return
        del manager  # its pages must be freed before new ones are made
        self._set_up_batching_again()

    def _set_up_batching_again(self) -> None:
        self.model.destroy_cached_continuous_batching_manager()
        self.solo.history.clear()
        wait = FIRST_RETRY_SECONDS
        while self.manager is None and not self.closed.wait(wait):
            gc.collect()
            with suppress(Exception):
                self._set_up_batching()
            wait = min(2 * wait, LAST_RETRY_SECONDS)

    def _watch_batch(self, manager: ContinuousBatchingManager) -> bool:
        """Stop the batch's thread once it is idle, and return True. Jobs that fail in the batch go on in `generate`."""
        while manager.is_running():
            failure = manager.get_result(timeout=1)  # jobs cancel their requests, so any result is a failure
            with self.lock:
                if failure:
                    self._move_out_of_batch(failure.request_id)
                    continue
                status = manager.background_thread_status
                is_healthy = self.manager is not None and manager.is_running() and not status.fatal_error
                if is_healthy and not self.batched_jobs and status.can_accept_new_requests() is None:
                    manager.stop(keep_for_next_session=True)
                    self.is_batch_running = False
                    return True

        # The batch's thread has died, or the engine is closing.
        with self.lock:
            self.manager = None
            self.is_batch_running = False
            self.batched_histories.clear()
            for request_id in list(self.batched_jobs):
                self._move_out_of_batch(request_id)
        error = manager.background_thread_status.fatal_error
        if error:
            note(f"The batch has failed, and is being set up again. Requests now take turns: {summarize_error(error)}")
        return False

    def _move_out_of_batch(self, request_id: str) -> None:
        job = self.batched_jobs.pop(request_id, None)
        if job is not None:
            self._queue_turn(request_id, job, may_batch=False)

    # Turns in `generate`.

    def _queue_turn(self, request_id: str, job: Job, may_batch: bool) -> None:
        self.turns.submit(_run_in_new_thread, partial(self._take_turn, request_id, job, may_batch))

    @torch.no_grad()
    def _take_turn(self, request_id: str, job: Job, may_batch: bool) -> None:
        def should_leave() -> bool:
            return may_batch and self._should_batch(job, solo_length=len(job.ids))

        with failing_only([job]):
            if job.sampling.prompt_logprobs and not job.prompt_tokens and not job.is_done:
                self.solo.score_prompt(job)
            if not job.tokens_left:
                job.finish("length")
            while not job.is_done:
                if may_batch and self._try_to_join_batch(request_id, job):
                    return
                self.solo.generate(job, should_leave)
        if job.has_failed:  # memory may have run out
            self.solo.history.clear()


def _lock_longrope(model: PreTrainedModel) -> list[RemovableHandle]:
    """Let one thread at a time into the rotary embeddings that store the frequencies of the call at hand."""
    lock = threading.RLock()

    def acquire(*args: Any) -> None:
        lock.acquire()

    def release(*args: Any) -> None:
        try:
            # The batch has a CUDA stream of its own, so this thread's kernels must have read the frequencies first.
            if model.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(model.device).synchronize()
        finally:
            lock.release()

    hooks = []
    for module in longrope_modules(model):
        hooks.append(module.register_forward_pre_hook(acquire))
        hooks.append(module.register_forward_hook(release, always_call=True))
    return hooks


def _run_in_new_thread(work: Callable[[], None]) -> None:
    """Run `work` in a thread that ends with it, and wait.

    A thread that has run PyTorch keeps its OpenMP workers, and idle workers slow all other threads by 6%.
    """
    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()
