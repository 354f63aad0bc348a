"""Measures a model on the user's data for `eval`: the loss on every document, and the answer to every question.

A question is a row of multiple choice, a row with a short answer, or a conversation whose last reply calls a tool.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..base_chat import PLAIN_STOP, encode, render_conversation
from ..base_conversation import Conversation, FunctionCall, text_of
from ..base_errors import InputError
from ..base_loss import IGNORED
from ..base_tool_calls import ToolCallFormat
from ..data.documents import Documents
from ..data.forms import Document
from ..data.rows import Batch
from ..utils.console import note, progress
from ..utils.models import modalities
from .decoding import Continuation, ReplyRequest, Tokens
from .grading import calls_match, grade_short_answer
from .measurement import Answer, Measurement, Problem, sample_rows
from .runner import Reply, Runner
from .scoring import DocumentLoss, RowWindow, sum_by_document


class DataSet:
    """The documents of one `--data`. A row is a document."""

    def __init__(self, name: str, documents: Documents, max_new_tokens: int) -> None:
        self.name = name
        self.documents = documents
        self.max_new_tokens = max_new_tokens

    def measure(self, runner: Runner, label: str) -> Measurement:
        """The losses and the answers. The model gets only the kinds of media that it takes."""
        measurement = Measurement(self.losses(runner, label))
        media_kinds = modalities(runner.source.config)
        for window in self.documents.windows():
            questions = []
            for document in self.documents.read(window):
                if _is_question(document) and document.number in measurement.losses:
                    questions.append(document.with_only(media_kinds))
            if questions:
                examiner = Examiner(runner, self.max_new_tokens, f"{label}, {self.name}")
                measurement.answers.update(examiner.answer(questions))
        return measurement

    def losses(self, runner: Runner, label: str, **model_options: Any) -> dict[int, DocumentLoss]:
        """The loss of each document that the model can take. The user is told of the others."""
        refusals: dict[int, str] = {}
        windows = self._tokenize(runner, refusals)
        loss_of = partial(runner.mean_loss, **model_options)
        losses = sum_by_document(loss_of, runner.maker, windows, f"{label}, {self.name}: loss", runner.loss_batch_size)
        if refusals:
            first_reason = next(iter(refusals.values()))
            note(f"{label} cannot take {len(refusals):,} of the rows of {self.name}. For the first: {first_reason}")
        return {number: loss for number, loss in losses.items() if number not in refusals}

    def problems(self) -> Iterator[Problem]:
        """The questions, with their right answers."""
        for document in filter(_is_question, self.documents):
            asked = text_of(document.messages[-2]["content"])
            question = document.question
            if question is None:
                yield Problem(document.number, asked, _format_calls(_expected_calls(document)))
            elif question.right_choice is None:
                yield Problem(document.number, asked, question.answer)
            else:
                yield Problem(document.number, asked, question.lettered_choices[question.right_choice])

    def _tokenize(self, runner: Runner, refusals: dict[int, str]) -> Iterator[RowWindow]:
        """The rows of tokens. The reason why a document gives none goes into `refusals`, under its number."""
        maker = runner.maker
        media_kinds = modalities(runner.source.config)
        for window in self.documents.windows():
            rows = []
            for document in self.documents.read(window):
                try:
                    # A piece of text may have nothing to predict. A conversation gives no row only if it is too long.
                    rows += maker.rows([document.with_only(media_kinds)], allow_none=not document.messages)
                except InputError as error:
                    refusals[document.number] = str(error)
            yield RowWindow(rows, self.documents.share(window))


def read_data_sets(data: object, column: str | None, limit: int | None, max_new_tokens: int) -> list[DataSet]:
    """A set for each entry of `data`, of at most `limit` rows. An entry may be `Documents` that were read already."""
    is_several = isinstance(data, list | tuple) and data and not any(isinstance(entry, dict) for entry in data)
    entries = list(data) if isinstance(data, list | tuple) and is_several else [data]

    sets = []
    name_counts: Counter[str] = Counter()
    for entry in entries:
        documents = entry if isinstance(entry, Documents) else Documents(entry, column, held_out=True)
        if limit is not None and limit < documents.count:
            documents = documents.without(set(range(documents.count)) - set(sample_rows(documents.count, limit)))
        name = _public_name(documents.name, entries)
        name_counts[name] += 1
        if name_counts[name] > 1:
            name += f" ({name_counts[name]})"
        sets.append(DataSet(name, documents, max_new_tokens))
    return sets


def _public_name(name: str, entries: list[Any]) -> str:
    """A set's name without its path, since a model card shows it. Files of one name keep their folder's."""
    names = []
    for part in name.split(", "):
        path = Path(part).expanduser()
        is_local = os.path.lexists(path) or os.path.lexists(str(path).rpartition("@")[0])  # as in `folder@test`
        if not is_local:
            names.append(part)
            continue
        path = Path(os.path.abspath(path))  # noqa: PTH100, as `resolve` would follow a link to another name
        namesakes = {str(entry) for entry in entries if isinstance(entry, str | Path) and Path(entry).name == path.name}
        names.append(f"{path.parent.name}/{path.name}" if len(namesakes) > 1 else path.name)
    return ", ".join(names)


def _is_question(document: Document) -> bool:
    return document.question is not None or bool(_expected_calls(document))


def _expected_calls(document: Document) -> list[FunctionCall]:
    if not document.tools or len(document.messages) < 2:
        return []
    return [call["function"] for call in document.messages[-1].get("tool_calls", [])]


def _format_calls(calls: list[FunctionCall]) -> str:
    return json.dumps(calls, ensure_ascii=False)


class Examiner:
    """Puts questions to one model in its own chat template, and grades its answers."""

    def __init__(self, runner: Runner, max_new_tokens: int, label: str) -> None:
        self.runner = runner
        self.tokenizer = runner.maker.tokenizer
        self.max_new_tokens = max_new_tokens
        self.label = label
        self.call_format = ToolCallFormat.of(self.tokenizer)

    def answer(self, documents: list[Document]) -> dict[int, Answer]:
        """The answer to each question that the model can be asked, by its number."""
        multiple_choice = []
        open_ended = []
        unreadable_calls = 0
        for document in documents:
            if document.question is not None and document.question.choices:
                multiple_choice.append(document)
            elif document.question is not None or self.call_format is not None:
                open_ended.append(document)
            else:
                unreadable_calls += 1
        if unreadable_calls:
            note(
                f"{self.label}: {unreadable_calls:,} tool calls get a loss but no grade, since the chat template "
                "writes calls in a form that cannot be read back."
            )

        answers = self._choose(multiple_choice)
        for document, reply in zip(open_ended, self.write_replies(open_ended), strict=True):
            answers[document.number] = self._grade(document, reply)
        return answers

    def _choose(self, documents: list[Document]) -> dict[int, Answer]:
        """The model's choice is the one that it finds likeliest as its reply, such as "B. Paris"."""
        scores: dict[int, list[float]] = {}
        requests: dict[int, list[Continuation]] = {}
        for document in documents:
            versions = [with_reply(document, choice) for choice in _lettered_choices(document)]
            try:
                if document.has_media:
                    scores[document.number] = [self._log_probability_with_media(version) for version in versions]
                else:
                    requests[document.number] = self._continuations(versions)
            except InputError as error:
                note(f"{self.label}: a question is left out. {error}")

        all_requests = [request for choices in requests.values() for request in choices]
        likelihoods = iter(self.runner.likelihoods(all_requests, f"{self.label}: choices"))
        for number, choices in requests.items():
            scores[number] = [next(likelihoods).log_probability for _ in choices]

        answers = {}
        for document in documents:
            if document.question is not None and document.number in scores:
                choice_scores = scores[document.number]
                choice = choice_scores.index(max(choice_scores))
                credit = float(choice == document.question.right_choice)
                answers[document.number] = Answer(credit, document.question.lettered_choices[choice])
        return answers

    def _continuations(self, versions: list[Document]) -> list[Continuation]:
        """The reply of each version of a conversation, without the end of its turn, after the tokens that all share."""
        rows = []
        for version in versions:
            text = render_conversation(self.tokenizer, _conversation(version))
            reply = text_of(version.messages[-1]["content"]).strip()
            reply_end = text.rfind(reply) + len(reply) if reply in text else len(text)
            encoded = encode(self.tokenizer, text)
            length = sum(end < reply_end for end in encoded.ends) + 1
            if self.runner.context and length > self.runner.context:
                raise InputError(f"{version.where}: a choice does not fit the model's context.")
            rows.append(tuple(encoded.ids[:length]))
        shared = min(len(os.path.commonprefix(rows)), min(map(len, rows)) - 1)  # noqa: RUF071
        return [Continuation(row[:shared], row[shared:]) for row in rows]

    def _log_probability_with_media(self, document: Document) -> float:
        batch = self._media_batch(document)
        return -self.runner.mean_loss(batch) * int((batch["labels"] != IGNORED).sum())

    def _media_batch(self, document: Document) -> Batch:
        """A conversation as a batch of one row, in which only its last reply has labels."""
        earlier = [{**message, "weight": 0} for message in document.messages[:-1]]
        only_last_reply = replace(document, messages=[*earlier, document.messages[-1]])  # type: ignore[list-item]
        return self.runner.maker.collate(self.runner.maker.rows([only_last_reply]))

    def write_replies(self, documents: list[Document]) -> list[Reply]:
        """What the model writes in place of each conversation's last reply."""
        texts = [document for document in documents if not document.has_media]
        requests = [self._request(self._prompt(document)) for document in texts]
        text_replies = self.runner.replies(requests, f"{self.label}: replies")
        replies = {document.number: reply for document, reply in zip(texts, text_replies, strict=True)}

        with_media = [document for document in documents if document.has_media]
        if with_media:
            with progress(f"{self.label}: replies to media", len(with_media)) as advance:
                for document in with_media:
                    replies[document.number] = self._reply_to_media(document)
                    advance(1)
        return [replies[document.number] for document in documents]

    def _prompt(self, document: Document) -> Tokens:
        conversation = _conversation(document).truncate(len(document.messages) - 1)
        text = render_conversation(self.tokenizer, conversation.with_options(add_generation_prompt=True))
        return tuple(encode(self.tokenizer, text).ids)

    def _reply_to_media(self, document: Document) -> Reply:
        inputs = self._media_batch(document)
        prompt_length = int((inputs.pop("labels")[0] != IGNORED).int().argmax())
        for name, tensor in inputs.items():
            if name == "input_ids" or name.endswith("type_ids"):
                inputs[name] = tensor[:, :prompt_length]
        inputs["attention_mask"] = inputs["input_ids"].new_ones(1, prompt_length)
        return self.runner.reply_to_media(inputs, self._request(tuple(inputs["input_ids"][0].tolist())))

    def _request(self, prompt: Tokens) -> ReplyRequest:
        max_new_tokens = self.max_new_tokens
        if self.runner.context:
            max_new_tokens = min(max_new_tokens, self.runner.context - len(prompt))
        stop_texts = () if self.tokenizer.chat_template else (PLAIN_STOP,)
        return ReplyRequest(prompt, max_new_tokens, stop_texts)

    def _grade(self, document: Document, reply: Reply) -> Answer:
        if document.question is None:
            assert self.call_format is not None
            text = self.tokenizer.decode(reply.tokens)  # the markup of a call may be special tokens
            calls = self.call_format.parse(text, document.tools).calls
            is_right = calls_match(calls, _expected_calls(document))
            return Answer(float(is_right), _format_calls(calls), text, reply.is_cut_off)

        text = self.tokenizer.decode(reply.tokens, skip_special_tokens=True)
        if not self.tokenizer.chat_template:
            text = text.partition(PLAIN_STOP)[0]
        grade = grade_short_answer(text, document.question.answer, document.question.text)
        return Answer(float(grade.is_right), grade.answer, text, reply.is_cut_off)


def _conversation(document: Document) -> Conversation:
    return Conversation(document.messages, document.tools, document.template_options)


def _lettered_choices(document: Document) -> list[str]:
    return [] if document.question is None else document.question.lettered_choices


def with_reply(document: Document, reply: str) -> Document:
    """The conversation with another last reply."""
    return replace(document, messages=[*document.messages[:-1], {"role": "assistant", "content": reply}])
