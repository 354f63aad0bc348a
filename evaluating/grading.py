"""Tells right answers from wrong ones, for `eval`: short answers in free text, and tool calls."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from ..base_conversation import FunctionCall

# Digits with any separators, as in "1,234.5", "1.234,5" or "1 234", or a fraction. A hyphen after a word is no sign.
NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-)?[$€£¥]?"
    r"(?P<digits>\d{1,3}(?: \d{3})+(?!\d)|\d+(?:[.,]\d+)*|(?<![\w.])\.\d+)"
    r"(?:/(?P<denominator>[1-9]\d*))?",
    re.ASCII,
)
MAX_DIGITS = 100  # a model that repeats a digit for ever gives no number
LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
# How a reply marks its final answer, from the surest way to the least sure. "#### Step 2" is only a heading.
MARKED_ANSWERS = (
    re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"),
    re.compile(r"####[ \t]*([-$€£¥]*\d[^\s]*|[^\n#]+\Z)"),
    re.compile(r"\banswer(?: is\b[\s*]*:?|[\s*]*:)[\s*]*([^\n]+)", re.IGNORECASE),
)
FIRST_SENTENCE = re.compile(r".*?(?:[.!?](?=\s)|[。\n]|\Z)")
CLAUSE_MARKS = (". ", "! ", "? ", "。", "\n", "=")
ARTICLES = {"a", "an", "the"}
UNSPACED_SCRIPTS = re.compile(r"([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff])")  # Thai, Lao, kana and Han


class Grade(NamedTuple):
    """What a reply was taken to say, and whether that is right."""

    answer: str
    is_right: bool


def grade_short_answer(reply: str, expected: str, question: str = "") -> Grade:
    """Compare a reply's final answer with the expected one: as a number if that is one, and otherwise as words."""
    reply = _normalize(reply.rpartition("</think>")[2])
    expected = _normalize(expected)
    marked = _find_marked_answer(reply)

    expected_number = NUMBER.fullmatch(expected.rstrip("%."))
    if expected_number is None:
        answer = marked or _first_sentence(reply)
        return Grade(answer, _holds_words(answer, expected))

    # In a worked sum, the result follows the last equals sign.
    number = NUMBER.search(marked.rpartition("=")[2]) or _find_final_number(reply, _normalize(question))
    if number is None:
        return Grade("", is_right=False)
    is_right = not _values(number).isdisjoint(_values(expected_number))
    return Grade(number[0], is_right)


def calls_match(calls: Sequence[FunctionCall], expected: Sequence[FunctionCall]) -> bool:
    """Whether these are the expected calls, in any order, with the same names and arguments."""
    unmatched = [_comparable(call["name"], call.get("arguments")) for call in expected]
    for call in calls:
        comparable = _comparable(call["name"], call.get("arguments"))
        if comparable not in unmatched:
            return False
        unmatched.remove(comparable)
    return not unmatched


def _normalize(text: str) -> str:
    """Spell digits, spaces, signs and LaTeX's numbers in one way."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    text = text.replace("{,}", ",").replace(",\\!", ",").replace("\\$", "$")
    return LATEX_FRACTION.sub(r"\1/\2", text).strip()


def _find_marked_answer(reply: str) -> str:
    """The last thing that the reply calls its answer, or "" if there is none."""
    for pattern in MARKED_ANSWERS:
        answers = pattern.findall(reply)
        if answers:
            return _first_sentence(answers[-1])
    return ""


def _find_final_number(reply: str, question: str) -> re.Match[str] | None:
    """The reply's last number. In "Tom has 14 trees after 10 years" it is 14, if 10 comes from the question."""
    numbers = list(NUMBER.finditer(reply))
    if not numbers:
        return None
    clause_start = max(reply.rfind(mark, 0, numbers[-1].start()) for mark in CLAUSE_MARKS)
    given = {number["digits"] for number in NUMBER.finditer(question)}
    for number in reversed(numbers):
        if number.start() > clause_start and number["digits"] not in given:
            return number
    return numbers[-1]


def _first_sentence(text: str) -> str:
    return FIRST_SENTENCE.findall(text.strip())[0].strip()


def _values(number: re.Match[str]) -> set[Fraction]:
    """What a number may mean. "1,500" is 1500. "1.500" is 1.5, or 1500 as much of Europe writes it."""
    digits = number["digits"].replace(" ", "")
    if len(number[0]) > MAX_DIGITS:
        return set()
    spellings = []
    if re.fullmatch(r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d*)(?:\.\d+)?", digits):
        spellings.append(digits.replace(",", ""))
    elif re.fullmatch(r"\d+,\d+", digits):
        spellings.append(digits.replace(",", "."))
    if re.fullmatch(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?", digits):
        spellings.append(digits.replace(".", "").replace(",", "."))

    sign = -1 if number["sign"] else 1
    denominator = int(number["denominator"] or 1)
    return {sign * Fraction(Decimal(spelling)) / denominator for spelling in spellings}


def _holds_words(answer: str, expected: str) -> bool:
    """Whether the expected words stand together in the answer, as "Paris" does in "It is Paris."."""
    expected_words = _words(expected)
    answer_words = _words(answer)
    if set(expected_words) <= ARTICLES:  # it is a letter or a sign, which a sentence may hold by chance
        return answer.strip(" .*").casefold() == expected.strip(" .").casefold()
    expected_text = " ".join(word for word in expected_words if word not in ARTICLES)
    answer_text = " ".join(word for word in answer_words if word not in ARTICLES)
    return f" {expected_text} " in f" {answer_text} "


def _words(text: str) -> list[str]:
    """The words in lower case, without punctuation. In a script that has no spaces, each character is one."""
    characters = [" " if unicodedata.category(character).startswith("P") else character for character in text]
    return UNSPACED_SCRIPTS.sub(r" \1 ", "".join(characters)).casefold().split()


def _comparable(name: str, arguments: dict[str, Any] | None) -> tuple[str, object]:
    return name, _tag_booleans(arguments or {})


def _tag_booleans(value: object) -> object:
    """A JSON value in which true no longer equals 1, while 1 still equals 1.0. A key that is null counts as absent."""
    if isinstance(value, bool):
        return ("boolean", value)
    if isinstance(value, list):
        return [_tag_booleans(item) for item in value]
    if isinstance(value, dict):
        return {key: _tag_booleans(item) for key, item in value.items() if item is not None}
    return value
