"""Chooses the rows that a run without `eval_data` does not train on, so that their loss tells whether it helped.

A document is held out whole or not at all, and only if none of its rows occurs a second time in the data. Otherwise the
score would reward the model for remembering. The choice does not depend on the run's seed.
"""

import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .survey import Survey

HELD_OUT_ONE_IN = 20  # at most one row in this many is held out, and about one token for this many that train
ENOUGH_LABELS = 16_384  # more would hardly make the score more precise


class HeldOut(NamedTuple):
    """The rows that are held out.

    Attributes:
        numbers: Their numbers in the survey, in ascending order.
        is_passage: Whether they are part of a text whose other rows train, because no whole document could be spared.
    """

    numbers: np.ndarray
    is_passage: bool = False


NOTHING = HeldOut(np.empty(0, dtype=np.int64))


def choose_held_out(survey: Survey, run_tokens: float) -> HeldOut:
    """Whole documents if any are small enough, and otherwise a passage of the longest text, as in a single book."""
    _, fingerprint_index, copies = np.unique(survey.facts["fingerprint"], return_inverse=True, return_counts=True)
    is_repeated = copies[fingerprint_index] > 1

    numbers = _take_enough(survey, _whole_documents(survey, is_repeated), run_tokens)
    if len(numbers):
        return HeldOut(numbers)
    numbers = _take_enough(survey, _last_rows_of_longest_text(survey, is_repeated), run_tokens)
    return HeldOut(numbers, is_passage=True)


def _take_enough(survey: Survey, candidates: Iterator[np.ndarray], run_tokens: float) -> np.ndarray:
    """The numbers of the rows in as many of the candidates as a score needs. Each is taken whole or passed over."""
    rows_left = len(survey.facts) // HELD_OUT_ONE_IN
    tokens_left = run_tokens / HELD_OUT_ONE_IN
    labels_left = ENOUGH_LABELS
    taken: list[int] = []
    for numbers in candidates:
        if min(rows_left, tokens_left, labels_left) <= 0:
            break
        if len(numbers) <= rows_left:
            taken.extend(numbers)
            rows_left -= len(numbers)
            tokens_left -= survey.facts["tokens"][numbers].sum()
            labels_left -= survey.facts["labels"][numbers].sum()
    return np.array(sorted(taken), dtype=np.int64)


def _whole_documents(survey: Survey, is_repeated: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of each document that has no repeated row. The order is random within a window, so few are read."""
    documents = survey.facts["document"]
    rows_by_document = documents.argsort(kind="stable")
    sorted_documents = documents[rows_by_document]
    is_candidate = np.ones(documents.max() + 1, dtype=bool)
    is_candidate[documents[is_repeated]] = False

    shuffler = random.Random(0)
    for window in survey.windows:
        in_window = np.unique(documents[window.start : window.stop]).tolist()
        shuffler.shuffle(in_window)
        for document in in_window:
            if is_candidate[document]:
                is_candidate[document] = False  # a long text may have pieces in later windows too
                start, stop = sorted_documents.searchsorted([document, document + 1])
                yield rows_by_document[start:stop]


def _last_rows_of_longest_text(survey: Survey, is_repeated: np.ndarray) -> Iterator[np.ndarray]:
    """One row at a time, backwards. The rows of a conversation would not do, since they share its earlier turns."""
    documents = survey.facts["document"]
    is_candidate = survey.facts["is_plain_text"] & ~is_repeated
    if is_candidate.any():
        longest = np.bincount(documents[is_candidate]).argmax()
        numbers = np.flatnonzero(is_candidate & (documents == longest))
        yield from numbers[::-1].reshape(-1, 1)
