"""Runs tasks of lm-evaluation-harness for `eval --tasks`. Only this file imports the harness, which is optional.

The harness writes the prompts and grades the answers. The model is run by our `Runner`, so choices share their
question's cache and a parent's results are kept. Its tokens are those of the harness's own `hf` backend.
"""

import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.task import Task
from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ..base_chat import encode_raw, render
from ..base_errors import InputError, summarize_error
from ..utils.console import note
from .decoding import Continuation, ReplyRequest, Tokens
from .measurement import Answer, Measurement, Problem, sample_rows
from .runner import Runner
from .scoring import DocumentLoss

Sample = dict[str, Any]  # the harness's record of one row under one filter

DEFAULT_CONTEXT = 2048  # the harness's, for a model that states none
LOSS_METRIC = "bits_per_byte"
# A strict filter also grades the format of a reply, in which chat models differ more than in their answers.
PREFERRED_FILTER = "flexible-extract"


class TaskSet:
    """A task of the harness, or a group of them whose rows are pooled.

    Args:
        limit: How many rows to sample from all the tasks together.
        shots: How many solved examples come before each question. By default, what each task says.
        chat_template: Whether a model that has a chat template gets the prompts in it.
    """

    def __init__(
        self, name: str, manager: TaskManager, limit: int | None, shots: int | None, chat_template: bool
    ) -> None:
        self.name = Path(name).stem if Path(name).is_file() else name
        self.chat_template = chat_template
        self.tasks = _load_tasks(name, manager)
        for task in self.tasks.values():
            task_shots = task.get_config("num_fewshot")
            if shots is not None and task_shots != 0:  # a task that says 0 has its examples in its prompt, or has none
                task_shots = shots
            task.set_config(key="num_fewshot", value=task_shots or 0)
        self.metrics = {task_name: _choose_metric(task_name, task) for task_name, task in self.tasks.items()}

        all_rows = []
        for task_name, task in self.tasks.items():
            all_rows += [(task_name, index) for index in range(len(task.eval_docs))]
        self.row_numbers = {all_rows[number]: number for number in sample_rows(len(all_rows), limit)}
        self._problems: dict[int, Problem] = {}

    def measure(self, runner: Runner, label: str) -> Measurement:
        """Run the harness on a model. The seeds are its own defaults, so each model gets the same prompts."""
        indices: dict[str, list[int]] = {}
        for task_name, index in self.row_numbers:
            indices.setdefault(task_name, []).append(index)
        tasks = {task_name: self.tasks[task_name] for task_name in indices}
        random.seed(0)  # some tasks shuffle their choices
        for task in tasks.values():
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        output = evaluate(
            _HarnessModel(runner, f"{label}, {self.name}"),
            task_dict={"tasks": tasks, "groups": {}, "group_map": {}},
            samples=indices,
            fewshot_as_multiturn=True,
            apply_chat_template=self.chat_template and bool(runner.maker.tokenizer.chat_template),
            bootstrap_iters=0,
        )

        measurement = Measurement()
        for task_name, samples in output["samples"].items():
            filters = [sample["filter"] for sample in samples]
            chosen_filter = PREFERRED_FILTER if PREFERRED_FILTER in filters else filters[0]
            for sample in samples:
                if sample["filter"] == chosen_filter:
                    self._add_sample(measurement, task_name, sample)
            for metric, value in output["results"][task_name].items():
                if "," in metric and isinstance(value, float):  # as in "acc,none"
                    measurement.metrics[f"{task_name},{metric}"] = float(value)
        return measurement

    def problems(self) -> Iterator[Problem]:
        """The rows that have a right answer."""
        return iter(self._problems.values())

    def _add_sample(self, measurement: Measurement, task_name: str, sample: Sample) -> None:
        row = self.row_numbers[task_name, sample["doc_id"]]
        metric = self.metrics[task_name]
        if metric == LOSS_METRIC:
            log_probability, text_bytes = sample[metric]
            measurement.losses[row] = DocumentLoss(-log_probability, text_bytes=text_bytes)
            return

        credit = float(sample[metric])
        if not 0 <= credit <= 1:
            raise InputError(f"The task {task_name} gives a row the {metric} {credit}. It must lie from 0 to 1.")
        task = self.tasks[task_name]
        expected = str(sample["target"])
        if task.OUTPUT_TYPE == "generate_until":
            measurement.answers[row] = Answer(credit, str(sample["filtered_resps"][0]), sample["resps"][0][0])
        else:
            choices = [continuation for _, continuation in sample["arguments"]]
            scores = [log_probability for log_probability, _ in sample["filtered_resps"]]
            measurement.answers[row] = Answer(credit, choices[scores.index(max(scores))].strip())
            right = _find_right_choice(sample["target"], choices)
            if right is not None:
                expected = choices[right].strip()
                measurement.losses[row] = DocumentLoss(-scores[right], text_bytes=len(expected.encode()))
        self._problems[row] = Problem(row, str(task.doc_to_text(sample["doc"])), expected)


def read_task_sets(names: Sequence[str], limit: int | None, shots: int | None, chat_template: bool) -> list[TaskSet]:
    """A set for each name, which is that of a task or a group, or the path of a task's YAML file."""
    # Listing the harness's own tasks takes long, and files need none of them.
    manager = TaskManager(include_defaults=not all(Path(name).is_file() for name in names))
    return [TaskSet(name, manager, limit, shots, chat_template) for name in names]


def _load_tasks(name: str, manager: TaskManager) -> dict[str, Task]:
    if name not in manager.all_tasks and not Path(name).is_file():
        raise InputError(
            f"{name} is neither a task of lm-evaluation-harness nor a file. `lm_eval ls tasks` lists them."
        )
    try:
        return manager.load([name])["tasks"]
    except Exception as error:  # a task's file and its data set can fail in any way
        raise InputError(f"The task {name} cannot be loaded: {summarize_error(error)}") from error


def _choose_metric(name: str, task: Task) -> str:
    """The first of a task's metrics that gives each row a score of its own, as a paired comparison needs."""
    if getattr(task, "UNSAFE_CODE", False):
        raise InputError(f"The task {name} runs code that the model writes. Run it with `lm_eval` itself.")
    aggregations = task.aggregation()
    for metric, aggregation in aggregations.items():
        if aggregation.__name__ in ("mean", "nanmean") and task.higher_is_better()[metric]:
            return metric
    if LOSS_METRIC in aggregations:
        return LOSS_METRIC
    raise InputError(f"The task {name} has no metric that scores each row, but only {', '.join(aggregations)}.")


def _find_right_choice(target: object, choices: list[str]) -> int | None:
    """A task names its right choice by index or by text. None if it has several."""
    if isinstance(target, int):
        return target if 0 <= target < len(choices) else None
    matches = [index for index, choice in enumerate(choices) if choice.strip() == str(target).strip()]
    return matches[0] if len(matches) == 1 else None


class _HarnessModel(LM):
    """A `Runner`, as the harness takes a model. A prompt that is too long loses its start, as in the harness."""

    tokenizer_name = "oblivion"  # it names the harness's cache of prompts, which is off

    def __init__(self, runner: Runner, label: str) -> None:
        super().__init__()
        self.runner = runner
        self.label = label
        self.tokenizer = runner.maker.tokenizer
        self.context = runner.context or DEFAULT_CONTEXT
        bos_id = self.tokenizer.bos_token_id
        self.start_id = self.tokenizer.eos_token_id if bos_id is None else bos_id  # what comes before an empty prompt

    def apply_chat_template(self, chat_history: list[Any], add_generation_prompt: bool = True) -> str:
        continues = not add_generation_prompt
        return render(
            self.tokenizer, chat_history, add_generation_prompt=add_generation_prompt, continue_final_message=continues
        )

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        continuations = [self._encode_pair(*request.args) for request in requests]
        return list(self.runner.likelihoods(continuations, f"{self.label}: choices"))

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        windows_by_text = []
        for request in requests:
            ids = encode_raw(self.tokenizer, request.args[0])
            windows = map(make_disjoint_window, get_rolling_token_windows(ids, self.start_id, self.context, 1))
            windows_by_text.append([Continuation(tuple(prompt), tuple(tokens)) for prompt, tokens in windows])
        all_windows = [window for windows in windows_by_text for window in windows]
        likelihoods = iter(self.runner.likelihoods(all_windows, f"{self.label}: loss"))
        return [math.fsum(next(likelihoods).log_probability for _ in windows) for windows in windows_by_text]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        reply_requests = []
        for request in requests:
            prompt, options = request.args
            options = normalize_gen_kwargs(options)
            if options["do_sample"]:
                raise InputError(f"The task {request.task_name} samples its replies. Run it with `lm_eval` itself.")
            max_new_tokens = min(options["max_gen_toks"], self.context - 1)
            ids = self._encode(prompt)[max_new_tokens - self.context :]
            reply_requests.append(ReplyRequest(ids, max_new_tokens, tuple(filter(None, options["until"]))))

        replies = self.runner.replies(reply_requests, f"{self.label}: replies")
        cut_off = sum(reply.is_cut_off for reply in replies)
        if cut_off:
            note(f"{self.label}: {cut_off:,} of {len(replies):,} replies ran into the task's limit on their length.")
        texts = []
        for reply_request, reply in zip(reply_requests, replies, strict=True):
            text = self.tokenizer.decode(reply.tokens, skip_special_tokens=True)
            for stop_text in reply_request.stop_texts:
                text = text.partition(stop_text)[0]
            texts.append(text)
        return texts

    def _encode(self, text: str) -> Tokens:
        return tuple(encode_raw(self.tokenizer, str(text))) or (self.start_id,)

    def _encode_pair(self, prompt: str, continuation: str) -> Continuation:
        """Spaces at the end of the prompt count as part of the continuation, whose first token usually holds them."""
        prompt_ids = self._encode(prompt.rstrip())
        if prompt.strip():
            tokens = self._encode(prompt + continuation)[len(prompt_ids) :]
        else:
            tokens = tuple(self.tokenizer(prompt + continuation, add_special_tokens=False).input_ids)
        if not 0 < len(tokens) <= self.context:
            raise InputError(f"{self.label}: the choice {continuation[:40]!r} is empty, or longer than the context.")
        return Continuation(prompt_ids[len(tokens) - self.context - 1 :], tokens)
