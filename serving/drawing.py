"""The logits processors by which jobs draw their own tokens, inside Transformers' greedy loops."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessorList

from .job import Job, beside, tell


class DrawingInBatch(ContinuousBatchingLogitsProcessorList):
    """Lets each job of a step draw, and makes its token the one that the greedy batch takes."""

    def __init__(self, jobs: dict[str, Job], cancel: Any) -> None:
        super().__init__(LogitsProcessorList())
        self.jobs, self.cancel, self.do_processing = jobs, cancel, True

    def prepare_tensor_args(self, requests_in_batch: list, arg_storage: Tensor) -> Tensor:
        self.names = [request.state.request_id for request in requests_in_batch if request.has_new_token]
        return arg_storage

    def __call__(self, input_ids: Tensor, scores: Tensor, logits_processor_args: Tensor) -> Tensor:
        jobs = {row: job for row, name in enumerate(self.names) if (job := self.jobs.get(name))}
        tell(jobs.values())  # the last step's tokens, which the event loop sends while the device works on this one
        kinds, drawn = defaultdict(list), scores.new_zeros(len(scores), dtype=torch.long)
        for row, job in jobs.items():
            kinds[job.kind].append(row)
        for rows in kinds.values():
            (first, *alike), index = (jobs[row] for row in rows), beside(scores, rows)
            with failing(first, *alike):
                drawn[index] = first.draw(scores[index], *alike)
        for row, id in enumerate(drawn.tolist()):
            if job := jobs.get(row):
                job.take(id, scores[row])
                if job.done:
                    self.cancel(self.names[row])
        tell(jobs.values() if scores.is_cpu else ())
        return scores.scatter_(1, drawn.clamp_min(0)[:, None], torch.inf)


class DrawingAlone:
    """The same in `generate`. On a GPU a token is taken a step late, so that the card never waits for the host."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.late: list[tuple[Tensor, Tensor, Any]] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        job = self.job
        drawn = job.draw(scores)
        defers = scores.is_cuda and not job.reads_past and len(job.ids) > job.prompt_length
        self.late.append((drawn.to("cpu", non_blocking=defers), scores[0], defers and _marked(scores)))
        self.take(keep=defers)
        return scores.scatter(1, drawn.clamp_min(0)[:, None], torch.inf)

    def take(self, keep: int = 0) -> None:
        """All that was drawn but the last `keep`."""
        while len(self.late) > keep:
            id, logits, copied = self.late.pop(0)
            if copied:
                copied.synchronize()
            self.job.take(int(id), logits)
        tell([self.job])


def _marked(tensor: Tensor) -> Any:
    return torch.cuda.current_stream(tensor.device).record_event()


@contextmanager
def failing(*jobs: Job) -> Iterator[None]:
    """Whatever goes wrong for some jobs is their clients' news, and stops no other."""
    try:
        yield
    except Exception as error:
        for job in jobs:
            job.end(error.with_traceback(None))  # which would keep the activations
