"""Compares one model, the subject, with its rivals on the same rows. For a fusion, the rivals are its parents.

The models run one after another, so that only one is in memory. The rivals' results are kept for the next comparison.
"""

import gc
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base_errors import InputError
from ..checkpoints.source import Source
from ..utils.console import note
from ..utils.files import write_text
from ..utils.models import context_length
from ..utils.statistics import accuracy_and_interval
from .measurement import EvalSet, Measurement
from .results import EvalResult, Figures, LeadResult, ModelResult, SetModelResult, SetResult
from .rivals import Contender
from .runner import Runner
from .store import ResultStore
from .verdict import Record, find_lead, judge


@dataclass(frozen=True)
class Comparison:
    """The sets on which models are compared, and how the models are run.

    Attributes:
        seq_len: The most tokens in a row, for a model that can read so many.
        reuse: Whether the rivals' results are kept, and those of earlier comparisons used.
    """

    sets: Sequence[EvalSet]
    seq_len: int | None = None
    batch_size: int | None = None
    reuse: bool = True

    def runner(self, source: Source, keeps_results: bool = False) -> Runner:
        """A runner for one of the models, which loads it only when it must."""
        gc.collect()  # frees the model that ran before this one
        seq_len = self.seq_len
        if seq_len is not None:
            seq_len = min(seq_len, context_length(source.config) or seq_len)
        store = ResultStore.of(source) if keeps_results else ResultStore()
        return Runner(source, store, seq_len, self.batch_size)

    def measure_rival(self, rival: Contender) -> Record:
        """A rival's results. What it cannot do is left out, and the user is told."""
        if rival.source is None:
            return Record(rival, None, [])
        try:
            runner = self.runner(rival.source, keeps_results=self.reuse and not rival.is_stand_in)
            cost = runner.cost(host_only=rival.is_stand_in)
        except InputError as error:
            note(f"{rival.label} is not scored alone. {error}")
            return Record(rival, None, [])

        measurements = []
        for eval_set in self.sets:
            try:
                measurements.append(eval_set.measure(runner, rival.label))
            except InputError as error:
                note(f"{rival.label} is not scored on {eval_set.name}. {error}")
                measurements.append(Measurement())
        return Record(rival, cost, measurements)

    def measure_subject(self, subject: Contender, runner: Runner) -> Record:
        """The subject's results, without its cost. It must be able to take some of every set."""
        measurements = []
        for eval_set in self.sets:
            measurement = eval_set.measure(runner, subject.label)
            if not measurement.rows:
                raise InputError(f"{eval_set.name} has no token to predict.")
            measurements.append(measurement)
        return Record(subject, None, measurements)

    def summarize(self, subject: Record, rivals: Sequence[Record]) -> EvalResult:
        """The `sets`, and if there are rivals also the `models` and the verdict."""
        rivals = [_on_rows_of(subject, rival) for rival in rivals]
        result = EvalResult()
        if self.sets:
            result["sets"] = [self._summarize_set(index, subject, rivals) for index in range(len(self.sets))]
        if rivals:
            result["models"] = [_summarize_model(record, subject) for record in [*rivals, subject]]
        if rivals and self.sets:
            judged = [rival for rival in rivals if rival.contender.counts_in_verdict]
            verdict = judge(subject, judged, [eval_set.name for eval_set in self.sets])
            result["verdict"] = verdict.text
            result["winner"] = None
            if verdict.winner is not None:
                result["winner"] = {"role": verdict.winner.role, "name": verdict.winner.name}
            result["rows_needed"] = verdict.rows_needed
        return result

    def write_samples(self, path: Path, records: Sequence[Record]) -> None:
        """Write a line of JSON for each question, with the answer of every model that took it."""
        lines = []
        for index, eval_set in enumerate(self.sets):
            for problem in eval_set.problems():
                answers = []
                for record in records:
                    if record.measurements and problem.row in record.measurements[index].answers:
                        answers.append(_describe_answer(record, index, problem.row))
                sample = {"set": eval_set.name, "question": problem.question, "expected": problem.expected}
                lines.append(json.dumps({**sample, "models": answers}, ensure_ascii=False) + "\n")
        write_text(path, "".join(lines))
        note(f"Wrote the answers to {len(lines):,} questions to {path}.")

    def _summarize_set(self, index: int, subject: Record, rivals: Sequence[Record]) -> SetResult:
        ours = subject.measurements[index]
        models = []
        for record in [*rivals, subject]:
            measurement = record.measurements[index] if record.measurements else Measurement()
            model = SetModelResult(role=record.contender.role, name=record.contender.name, rows=len(measurement.rows))
            _add_figures(model, [measurement], [ours])
            cut_off = sum(answer.is_cut_off for answer in measurement.answers.values())
            if cut_off:
                model["cut_off"] = cut_off
            if measurement.metrics:
                model["metrics"] = measurement.metrics
            lead = None if record is subject else find_lead([ours], [measurement])
            if lead is not None:
                model["lead"] = LeadResult(measure=lead.measure, mean=lead.mean, interval=lead.interval)
            models.append(model)
        return SetResult(name=self.sets[index].name, rows=len(ours.rows), models=models)


def _on_rows_of(subject: Record, rival: Record) -> Record:
    pairs = zip(rival.measurements, subject.measurements, strict=False)  # a rival that did not run has none
    return Record(rival.contender, rival.cost, [theirs.on_rows_of(ours) for theirs, ours in pairs])


def _summarize_model(record: Record, subject: Record) -> ModelResult:
    model = ModelResult(role=record.contender.role, name=record.contender.name)
    if record.cost is None:
        model["problem"] = "it could not be found, or could not be loaded"
        return model
    if record.contender.is_stand_in:
        model["stand_in"] = True
    _add_figures(model, record.measurements, subject.measurements)
    model["parameters"] = record.cost.parameters
    model["ms_per_token"] = record.cost.ms_per_token
    return model


def _add_figures(figures: Figures, measurements: Sequence[Measurement], subject: Sequence[Measurement]) -> None:
    """Add the figures of some sets together. Every model's loss on a row is divided by the subject's bytes."""
    credits = []
    nats = []
    text_bytes = 0
    left_out = 0
    for measurement, reference in zip(measurements, subject, strict=True):
        credits += [answer.credit for answer in measurement.answers.values()]
        nats += [loss.nats for loss in measurement.losses.values()]
        text_bytes += sum(reference.losses[row].text_bytes for row in measurement.losses)
        left_out += len(reference.rows - measurement.rows)
    if credits:
        figures["accuracy"], figures["accuracy_interval"] = accuracy_and_interval(credits)
    if nats:
        figures["bits_per_byte"] = sum(nats) / math.log(2) / max(1, text_bytes)
    if left_out:
        figures["left_out"] = left_out


def _describe_answer(record: Record, set_index: int, row: int) -> dict[str, Any]:
    answer = record.measurements[set_index].answers[row]
    fields = {"role": record.contender.role, "name": record.contender.name, "answer": answer.answer}
    return {**fields, "correct": answer.credit == 1, "reply": answer.reply, "cut_off": answer.is_cut_off}
