"""The logits processors through which the server's jobs choose their own tokens. A job is one reply in progress.

The engine runs both of Transformers' loops, `generate` and continuous batching, greedily. These processors let each job
sample from its row of logits, and then set that token's score to infinity, so that the loop takes the same token.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessorList
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessorList
from transformers.generation.continuous_batching.requests import FutureRequestState

from .job import Job, copy_to_device, emit


class BatchSampler(ContinuousBatchingLogitsProcessorList):
    """Samples for all the jobs in a step of continuous batching.

    Args:
        jobs: The jobs in the batch, by request id. The engine adds and removes them while the batch runs.
        cancel_request: Takes a request out of the batch, by its id.
    """

    def __init__(self, jobs: dict[str, Job], cancel_request: Callable[[str], None]) -> None:
        super().__init__(LogitsProcessorList())
        self.do_processing = True  # or Transformers would skip a list that has no processors
        self.jobs = jobs
        self.cancel_request = cancel_request
        self.request_ids: list[str] = []  # one for each row of the next step's logits

    def prepare_tensor_args(self, requests_in_batch: list[FutureRequestState], arg_storage: Tensor) -> Tensor:
        """Transformers calls this before each step. A request that has not read all of its prompt gets no logits."""
        self.request_ids = [request.state.request_id for request in requests_in_batch if request.has_new_token]
        return arg_storage

    def __call__(self, input_ids: Tensor, scores: Tensor, logits_processor_args: Tensor) -> Tensor:
        jobs_by_row = {}
        for row, request_id in enumerate(self.request_ids):
            job = self.jobs.get(request_id)
            if job is not None:  # its client may have hung up
                jobs_by_row[row] = job

        # The event loop sends the last step's tokens while the GPU still works on this step.
        emit(jobs_by_row.values())
        sampled = _sample_in_groups(jobs_by_row, scores)
        token_ids = sampled.tolist()
        for row, job in jobs_by_row.items():
            job.append(token_ids[row], scores[row])
            if job.is_done:
                self.cancel_request(self.request_ids[row])
        if scores.is_cpu:  # here the next call comes only once its step is over, so there is no reason to wait
            emit(jobs_by_row.values())
        return scores.scatter_(1, _as_index(sampled), torch.inf)


def _sample_in_groups(jobs_by_row: dict[int, Job], scores: Tensor) -> Tensor:
    """A token for each row, with one call for all jobs that have the same settings. A row with no job gets 0."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for row, job in jobs_by_row.items():
        groups[job.group_key].append(row)
    sampled = scores.new_zeros(len(scores), dtype=torch.long)
    for rows in groups.values():
        jobs = [jobs_by_row[row] for row in rows]
        index = copy_to_device(rows, scores.device)
        with failing_only(jobs):
            sampled[index] = jobs[0].sample(scores[index], jobs[1:])
    return sampled


class PendingToken(NamedTuple):
    """A token that has been sampled, and that its job does not have yet."""

    token_id: Tensor  # on the CPU
    logits: Tensor
    copied: torch.cuda.Event | None  # until this event, the copy of `token_id` from the GPU may be under way


class SingleSampler:
    """Samples for one job in `generate`.

    Reading a token makes Python wait for the GPU, which then idles while Python queues the next step. So on a GPU the
    job gets each token one step late, unless it is the first, or the job needs it to choose the next.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.pending: deque[PendingToken] = deque()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        sampled = self.job.sample(scores)
        defer = scores.is_cuda and not self.job.needs_history and self.job.new_token_count > 0
        token_id = sampled.to("cpu", non_blocking=defer)
        copied = torch.cuda.current_stream(scores.device).record_event() if defer else None
        self.pending.append(PendingToken(token_id, scores[0], copied))
        self.flush(keep=1 if defer else 0)
        return scores.scatter(1, _as_index(sampled), torch.inf)

    def flush(self, keep: int = 0) -> None:
        """Give the job all pending tokens but the last `keep`."""
        while len(self.pending) > keep:
            token = self.pending.popleft()
            if token.copied is not None:
                token.copied.synchronize()
            self.job.append(int(token.token_id), token.logits)
        emit([self.job])


def _as_index(sampled: Tensor) -> Tensor:
    """[rows] to [rows, 1]. A job that could not sample has a negative id, and is about to end, so 0 will do."""
    return sampled.clamp_min(0)[:, None]


@contextmanager
def failing_only(jobs: list[Job]) -> Iterator[None]:
    """End these jobs with any error that is raised within. Their clients get it, and other jobs go on."""
    try:
        yield
    except Exception as error:
        for job in jobs:
            job.finish(error.with_traceback(None))  # the traceback would keep the activations in memory
