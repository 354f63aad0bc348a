"""Reads a record that holds a question and its right answer: multiple choice, or a short answer.

`forms.py` makes an ordinary conversation of it, so that every command can learn from it or score its loss. The document
also keeps the `Question`, by which `eval` tells right answers from wrong ones.
"""

import re
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ..base_errors import InputError
from .cells import Cells

QUESTION_COLUMNS = ("question", "question_stem", "problem")
ANSWER_COLUMNS = ("answer", "answerKey", "answerkey", "answer_number")  # a table's header is read in lower case
CHOICE_COLUMNS = ("choices", "options")
PASSAGE_COLUMNS = ("passage", "context")
LETTER_PREFIXES = ("", "option_", "choice_", "option ", "choice ")  # of the columns that each hold one choice
LETTERS = string.ascii_uppercase
FINAL_ANSWER = re.compile(r"####[ \t]*(?P<answer>[^#\s].*)\Z")  # as GSM8K ends a worked solution
LETTER_ANSWER = re.compile(r"\(?(?P<letter>[A-Za-z])[.)]?")  # "B", "b", "B." or "(B)"


@dataclass(frozen=True)
class Question:
    """A question whose answer can be checked.

    Attributes:
        text: The question without its choices, after its passage if it has one.
        answer: The final answer without any working, or the text of the right choice.
        choices: The texts to choose from. A question with a short answer has none.
        right_choice: The index of the right one of those.
    """

    text: str
    answer: str
    choices: list[str] = field(default_factory=list)
    right_choice: int | None = None

    @property
    def lettered_choices(self) -> list[str]:
        """Each choice as the prompt lists it, and as a reply gives it: "B. Paris"."""
        return [f"{letter}. {choice}" for letter, choice in zip(LETTERS, self.choices, strict=False)]

    @property
    def prompt(self) -> str:
        """What the user says: the question, and a line for each choice."""
        return "\n".join([self.text, *self.lettered_choices])


# Ways to name the right choice. Each gives the index that an answer means, or None if it is not written that way.

AnswerStyle = Callable[[str, list[str]], int | None]


def _by_letter(answer: str, choices: list[str]) -> int | None:
    match = LETTER_ANSWER.fullmatch(answer)
    if match is None:
        return None
    index = LETTERS.index(match["letter"].upper())
    return index if index < len(choices) else None


def _by_text(answer: str, choices: list[str]) -> int | None:
    return choices.index(answer) if answer in choices else None


def _by_index(answer: str, choices: list[str]) -> int | None:
    return _by_text(answer, [str(index) for index in range(len(choices))])


def _by_number(answer: str, choices: list[str]) -> int | None:
    return _by_text(answer, [str(index + 1) for index in range(len(choices))])


USUAL_STYLES: tuple[AnswerStyle, ...] = (_by_letter, _by_text, _by_index)


def find_answer_styles(records: Iterable[Cells]) -> tuple[AnswerStyle, ...]:
    """The styles in which all of these records name their right choice. If no style fits all, each record has its own.

    One record is often not enough: with the choices "C", "N" and "O", the answer "C" may be a letter or a text.
    Choices count from 0, unless only counting from 1 fits.
    """
    styles = [*USUAL_STYLES, _by_number]
    for cells in records:
        if not holds_question(cells):
            continue
        try:
            answer = _pop_answer(cells)
            choices = _pop_choices(cells)
        except InputError:
            continue  # it is reported when the record is read, unless that turns out to be of another form
        if answer and choices.texts:
            styles = [style for style in styles if style(answer, choices.texts) is not None]
    if _by_index in styles and _by_number in styles:
        styles.remove(_by_number)
    return tuple(styles) or USUAL_STYLES


def holds_question(cells: Cells) -> bool:
    """Whether the record has columns for a question and for its answer."""
    has_question = any(column in cells.columns for column in QUESTION_COLUMNS)
    return has_question and any(column in cells.columns for column in ANSWER_COLUMNS)


def read_question(cells: Cells, styles: tuple[AnswerStyle, ...]) -> tuple[Question, str] | None:
    """The question, and the assistant's whole reply to it. None if the question or its answer is blank."""
    text = cells.pop_first_text(QUESTION_COLUMNS)
    passage = cells.pop_first_text(PASSAGE_COLUMNS)
    answer = _pop_answer(cells)
    choices = _pop_choices(cells)
    if not text or not answer:
        return None
    if passage:
        text = f"{passage}\n\n{text}"

    if not choices.texts:
        final = FINAL_ANSWER.search(answer)
        return Question(text, final["answer"] if final else answer), answer
    index = _find_right_choice(answer, choices, styles, cells.where)
    question = Question(text, choices.texts[index], choices.texts, index)
    return question, question.lettered_choices[index]


def read_unanswered_question(cells: Cells) -> str:
    """What the user says, for a record that has a question and perhaps choices, but no answer."""
    text = cells.pop_first_text(QUESTION_COLUMNS)
    passage = cells.pop_first_text(PASSAGE_COLUMNS)
    if passage:
        text = f"{passage}\n\n{text}"
    return Question(text, answer="", choices=_pop_choices(cells).texts).prompt


@dataclass
class _Choices:
    texts: list[str]
    labels: list[str] = field(default_factory=list)  # only if the record has its own, as in ARC


def _pop_answer(cells: Cells) -> str:
    return cells.pop_first_text(ANSWER_COLUMNS)


def _pop_choices(cells: Cells) -> _Choices:
    for column in CHOICE_COLUMNS:
        if cells.get(column):
            choices = _read_choices(cells, column)
            if not 2 <= len(choices.texts) <= len(LETTERS):
                raise InputError(f"{cells.where} needs 2 to {len(LETTERS)} choices, and has {len(choices.texts)}.")
            return choices
    return _Choices(_pop_letter_columns(cells))


def _read_choices(cells: Cells, column: str) -> _Choices:
    """The choices in a list, in an object from label to text, or in ARC's object of "text" and "label"."""
    value = cells.parse(cells.pop(column), column)
    labels = []
    if isinstance(value, dict) and "text" in value:
        labels = value.get("label", [])
        value = value["text"]
    elif isinstance(value, dict):
        labels = list(value)
        value = list(value.values())
    if not isinstance(value, list) or not isinstance(labels, list) or len(labels) not in (0, len(value)):
        raise InputError(f'{cells.where}: "{column}" should be a list of texts, as in ["Paris", "Rome"].')
    return _Choices([cells.as_text(text, column) for text in value], [str(label) for label in labels])


def _pop_letter_columns(cells: Cells) -> list[str]:
    """The cells of the columns A, B, C and so on. A question with fewer choices than others leaves the last empty."""
    texts = []
    for letter in LETTERS:
        names = [prefix + spelling for prefix in LETTER_PREFIXES for spelling in (letter, letter.lower())]
        if not any(name in cells.columns for name in names):
            break
        texts.append(cells.pop_first_text(names))
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _find_right_choice(answer: str, choices: _Choices, styles: tuple[AnswerStyle, ...], where: str) -> int:
    if answer in choices.labels:
        return choices.labels.index(answer)
    meanings = [style(answer, choices.texts) for style in styles]
    indices = sorted({index for index in meanings if index is not None})
    if not indices:
        raise InputError(
            f"{where}: the answer {answer[:40]!r} names none of its {len(choices.texts)} choices. Give the choice's "
            "letter, its index from 0 or its text, in the same way in every row."
        )
    if len(indices) > 1:
        letters = " or ".join(LETTERS[index] for index in indices)
        raise InputError(
            f"{where}: the answer {answer!r} may mean choice {letters}, since it is also the text of a choice. Give "
            'the choices with their labels, as in {"A": "Paris", "B": "Rome"}, and the label as the answer.'
        )
    return indices[0]
