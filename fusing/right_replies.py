"""Gives the fit of a vote the parents' own right replies to questions, in place of the data's written answers.

A vote mixes a donor model's prediction into a host model's, and its fit trusts whichever finds the replies likelier. On
written solutions that is the model which knows their style, and it need not be the one that solves them. So each parent
answers the questions alone, as in `eval`. The more of them it gets right, the more of its replies the fit sees.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..checkpoints.source import Source
from ..data.forms import Document
from ..data.rows import RowMaker
from ..evaluating.data_sets import Examiner, with_reply
from ..evaluating.evaluation import MAX_NEW_TOKENS
from ..evaluating.measurement import sample_rows
from ..evaluating.runner import Runner
from ..evaluating.store import ResultStore
from ..utils.console import note

TOKENS_PER_QUESTION = 256  # one question is asked for so many of the tokens that the fit may read


def with_right_replies(
    documents: list[Document], parents: Sequence[Source], maker: RowMaker, tokens: int
) -> list[Document]:
    """The documents to fit on, where `maker` makes the fusion's rows and the fit reads up to `tokens` tokens.

    Multiple choice stays as it is, since the loss on the right choice already measures who knows it.
    """
    questions = [document for document in documents if _needs_written_reply(document)]
    others = [document for document in documents if not _needs_written_reply(document)]
    asked = [questions[index] for index in sample_rows(len(questions), max(1, tokens // TOKENS_PER_QUESTION))]
    if not asked:
        return documents

    answered = []
    for parent in parents:
        right = _right_replies(parent, asked)
        note(f"{parent.credit} answers {len(right):,} of {len(asked):,} questions right.")
        answered += [document for document in right if maker.can_read(document)]
    if not answered:
        note("With no right reply to go by, the fit uses the data's own answers.")
        return documents
    note(f"The fit uses {len(answered):,} right replies in place of the data's {len(questions):,} written answers.")
    return others + answered


def _needs_written_reply(document: Document) -> bool:
    return document.question is not None and not document.question.choices and not document.has_media


def _right_replies(parent: Source, questions: list[Document]) -> list[Document]:
    """Those of the questions that the parent answers right and in full, each with its reply."""
    runner = Runner(parent, ResultStore.of(parent), seq_len=None, batch_size=None)
    readable = [document for document in questions if runner.maker.can_read(document)]
    answers = Examiner(runner, MAX_NEW_TOKENS, parent.credit).answer(readable)
    right = []
    for document in readable:
        answer = answers[document.number]
        if answer.credit == 1 and answer.reply and not answer.is_cut_off:
            right.append(replace(with_reply(document, answer.reply.strip()), question=None))
    return right
