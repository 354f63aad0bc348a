"""Gathers the text on which a student learns from its teacher, a fusion. The teacher writes whatever the user lacks.

With prompts, it writes their replies. With no data at all, it first writes the prompts too. Each reply is stored as it
is finished, so a command that was stopped goes on where it was.
"""

import random
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ..base_errors import InputError
from ..data.documents import Documents
from ..data.forms import Document
from ..data.prompts import STAND_IN_REPLY, is_prompt
from ..evaluating.data_sets import Examiner
from ..evaluating.measurement import sample_rows
from ..evaluating.runner import Runner
from ..utils.console import note

TOKENS_PER_EXCHANGE = 200  # about what a prompt and its reply hold
MAX_PROMPT_TOKENS = 96  # of a prompt that the teacher writes
HELD_OUT_ONE_IN = 20
MAX_HELD_OUT = 100  # documents
WORD = re.compile(r" [a-z]{5,}")
# What the teacher is asked for, when there is no data. Each gets a random word of its vocabulary as a subject.
PROMPT_REQUESTS = (
    "Write one question that a curious person might ask about {}. Do not answer it.",
    "Write one short maths word problem that involves {}. Do not solve it.",
    "Write one short Python programming task that involves {}. Do not solve it.",
    "Write one request for advice or for a short piece of writing about {}. Do not fulfil it.",
    "Write one question about science, history or computing that has to do with {}. Do not answer it.",
)


class Lessons(NamedTuple):
    """Whole documents, to train on and to judge by.

    Attributes:
        given_count: How many of the training documents are wholly the user's. Those with sampled replies follow them.
        held_out: None if there are none, as when the data is too small to spare any.
    """

    training: Documents
    given_count: int
    held_out: Documents | None = None


def invent_prompts(teacher: Runner, tokens: int, seed: int) -> Documents:
    """Prompts that the teacher writes, enough for about `tokens` tokens with their replies."""
    chooser = random.Random(seed)
    subjects = _subjects(teacher.maker.tokenizer)
    requests = []
    for number in range(max(1, tokens // TOKENS_PER_EXCHANGE)):
        request = PROMPT_REQUESTS[number % len(PROMPT_REQUESTS)].format(chooser.choice(subjects))
        requests.append(Document(messages=[{"role": "user", "content": request}], number=number))
    written = _with_replies(teacher, requests, MAX_PROMPT_TOKENS, "Requests for prompts")
    texts = dict.fromkeys(document.messages[-1]["content"] for document in written)
    if not texts:
        raise InputError(f"{teacher.source.name} wrote no prompts. Pass some as --data.")
    return Documents.of((Document(messages=[{"role": "user", "content": text}]) for text in texts), "sampled prompts")


def _subjects(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The longer words that are single tokens, and so are common."""
    ids = sorted(tokenizer.get_vocab().values())
    [first] = tokenizer("a", add_special_tokens=False).input_ids[:1]  # after it, a token keeps its space
    spellings = tokenizer.batch_decode([[first, token_id] for token_id in ids])
    words = [spelling.strip()[1:] for spelling in spellings]
    return [word.strip() for word in words if WORD.fullmatch(word)] or ["life"]


def complete(documents: Documents, teacher: Runner, tokens: int | None, max_new_tokens: int) -> Lessons:
    """The documents, with the teacher's reply to each prompt. With `tokens`, only as many prompts as that needs."""
    numbers = [document.number for document in documents if is_prompt(document)]
    given_count = documents.count - len(numbers)
    if not numbers:
        return Lessons(documents, given_count)
    limit = None if tokens is None else max(1, tokens // TOKENS_PER_EXCHANGE)
    wanted = {numbers[index] for index in sample_rows(len(numbers), limit)}
    if len(wanted) < len(numbers):
        note(f"A random {len(wanted):,} of the {len(numbers):,} prompts are enough for --tokens.")

    def completed() -> Iterator[Document]:
        yield from (document for document in documents if not is_prompt(document))
        for window in documents.windows():
            prompts = [document for document in documents.read(window) if document.number in wanted]
            yield from _with_replies(teacher, prompts, max_new_tokens, "Prompts")

    whole = Documents.of(completed(), documents.name)
    if not whole.count:
        raise InputError(f"{teacher.source.name} wrote no reply that can be learnt from.")
    return Lessons(whole, given_count)


def _with_replies(teacher: Runner, prompts: list[Document], max_new_tokens: int, label: str) -> list[Document]:
    """Each prompt with a sampled reply. The user is told of those that get none."""
    stand_ins = [_replied(prompt, STAND_IN_REPLY) for prompt in prompts]
    teacher.maker.check(Documents.of(stand_ins, "the prompts"))
    fitting = [document for document in stand_ins if teacher.maker.can_read(document)]
    replies = Examiner(teacher, max_new_tokens, label).write_replies(fitting)

    documents = []
    for stand_in, reply in zip(fitting, replies, strict=True):
        text = teacher.maker.tokenizer.decode(reply.tokens, skip_special_tokens=True).strip()
        document = _replied(replace(stand_in, messages=stand_in.messages[:-1]), text)
        if text and teacher.maker.can_read(document):
            documents.append(document)
    if len(documents) < len(fitting):
        note(f"Skipped {len(fitting) - len(documents):,} replies that were empty, or that the chat template refuses.")
    return documents


def _replied(prompt: Document, reply: str) -> Document:
    return replace(prompt, messages=[*prompt.messages, {"role": "assistant", "content": reply}])


def hold_out(lessons: Lessons) -> Lessons:
    """Set a few documents aside. One that occurs again among the others would flatter the student, and is not used."""
    documents = lessons.training
    numbers = set(sample_rows(documents.count, min(MAX_HELD_OUT, documents.count // HELD_OUT_ONE_IN)))
    training = documents.without(numbers)
    held_out = documents.without(set(range(documents.count)) - numbers)
    given_held_out = sum(number < lessons.given_count for number in numbers)
    return Lessons(training, lessons.given_count - given_held_out, unseen(held_out, training))


def unseen(held_out: Documents, training: Documents) -> Documents | None:
    """Those of the documents that are not also trained on, or None if there are no such."""
    overlap = held_out.overlap(training)
    if overlap:
        note(f"{len(overlap):,} of the held-out documents are also in the training data, and are not scored.")
    rest = held_out.without(overlap)
    return rest if rest.count else None
