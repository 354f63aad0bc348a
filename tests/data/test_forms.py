"""A row means what its format means."""

import json

import numpy as np
import pytest

from oblivion import InputError
from oblivion.data.documents import Documents
from oblivion.data.questions import Question
from oblivion.omni_media import load_audio


def chat(*said):
    return [{"role": ("user", "assistant")[n % 2], "content": words} for n, words in enumerate(said)]


def read(row):
    (document,) = Documents([row])
    return document


def learnt(document):
    if document.text:
        return document.text[document.prompt :]
    return [x["content"] for x in document.messages if x["role"] == "assistant" and x.get("weight") != 0]


CITIES = ["Rome", "Paris", "Bern"]


@pytest.mark.parametrize(
    "cells",
    [
        *({"choices": CITIES, "answer": answer} for answer in ("B", "(b)", 1, 1.0, "1", " Paris")),
        {"choices": json.dumps(CITIES), "answer": "B"},
        {"choices": str(CITIES), "answer": "B"},
        {"options": dict(zip("ABC", CITIES, strict=True)), "answer": "B"},
        {"choices": {"text": CITIES, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"option_a": "Rome", "option_b": "Paris", "option_c": "Bern", "answer": "B"},
        {"A": "Rome", "B": "Paris", "C": "Bern", "D": "", "answer": "B"},
    ],
    ids=str,
)
def test_each_form_of_multiple_choice_is_the_same_question(cells):
    document = read({"question": "France?", **cells})
    assert document.question == Question("France?", "Paris", CITIES, 1)
    assert document.messages == chat("France?\nA. Rome\nB. Paris\nC. Bern", "B. Paris")


def test_other_rows_settle_what_an_answer_means():
    def right_choices(*rows):
        documents = Documents([{"question": "?", "choices": choices, "answer": answer} for choices, answer in rows])
        return [document.question.right_choice for document in documents]

    elements, numbers = ["C", "N", "O"], ["2", "4", "8"]
    assert right_choices((elements, "C"), (CITIES, "A")) == [2, 0]
    assert right_choices((elements, "C"), (CITIES, "Bern")) == [0, 2]
    assert right_choices((numbers, 2), (CITIES, 0)) == [2, 0]
    assert right_choices((CITIES, 1), (CITIES, 3)) == [0, 2]
    with pytest.raises(InputError, match="row 1: the answer '2' may mean choice A or C"):
        right_choices((numbers, 2))
    with pytest.raises(InputError, match="row 2: the answer 'D' names none of its 3 choices"):
        right_choices((CITIES, "A"), (CITIES, "D"))


@pytest.mark.parametrize(
    ("answer", "final"),
    [("2 * 9 = 18\n#### 18", "18"), (0, "0"), ("#### Plan\nWait.", "#### Plan\nWait."), ("Bern", "Bern")],
)
def test_a_short_answer_is_learnt_whole_and_keeps_its_final_part(answer, final):
    document = read({"question": "How many?", "answer": answer})
    assert document.messages == chat("How many?", str(answer))
    assert document.question == Question("How many?", final)


def test_sharegpts_calls_and_bare_tools_are_openais():
    calls = [{"name": "depth", "arguments": {"lake": lake}} for lake in ("north", "south")]
    tool = {"name": "depth", "parameters": {}}
    reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": x} for x in calls]}
    want = read({"messages": [*chat("How deep?"), reply], "tools": [{"type": "function", "function": tool}]})
    for values in ([calls], calls):
        turns = [{"from": "function_call", "value": json.dumps(value)} for value in values]
        row = {"conversations": [{"from": "human", "value": "How deep?"}, *turns], "tools": json.dumps([tool])}
        assert read(row) == want


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "c", "output": "d", "history": [["a", "b"]]},
        {"instruction": "c", "output": "d", "history": '[["a", "b"]]'},
        {
            "messages": [
                {"role": x, "content": y} for x, y in zip(["User", "BOT", "human", "model"], "abcd", strict=True)
            ]
        },
        {
            "conversation": [
                {"from": x, "value": y} for x, y in zip(["Human", "GPT", "user", "ai"], "abcd", strict=True)
            ]
        },
    ],
)
def test_earlier_turns_and_other_names_of_speakers_are_read(row):
    assert read(row).messages == chat(*"abcd")


def test_empty_and_bad_answers_are_counted_and_never_learnt(capsys):
    rows = [
        {"messages": chat("a", " ")},
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": None}]},
        {"instruction": "a", "output": ""},
        {"prompt": "a", "completion": ""},
        {"question": "a", "answer": None},
        {"prompt": "a", "completion": "bad", "label": False},
        {"prompt": chat("a"), "completion": chat("a", "bad")[1:], "label": "FALSE"},
        {"prompt": "a", "completion": "good", "label": True},
        {"messages": chat("a", "", "b", "good")},
    ]
    assert [learnt(document) for document in Documents(rows)] == ["good", ["good"]]
    assert "Skipped 5 with an empty answer. Skipped 2 whose label is false." in " ".join(
        capsys.readouterr().err.split()
    )


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": chat(*"abc"), "chosen": chat("c", "good")[1:], "rejected": chat("c", "bad")[1:]},
        {"prompt": json.dumps(chat(*"abc")), "chosen": "good", "rejected": "bad"},
        {"chosen": chat(*"abc", "good"), "rejected": chat(*"abc", "bad")},
        {"prompt": "a", "chosen": chat(*"abc", "good"), "rejected": chat(*"abc", "bad")},
        {"conversations": chat(*"abc"), "chosen": {"from": "gpt", "value": "good"}},
    ],
)
def test_a_preference_gives_its_chosen_reply(row):
    document = read(row)
    assert [message["content"] for message in document.messages] == [*"abc", "good"]
    assert learnt(document) == ["good"]


def test_a_preference_between_texts_gives_the_chosen_ending():
    assert learnt(read({"prompt": "It is", "chosen": " blue.", "rejected": " black."})) == " blue."
    assert learnt(read({"chosen": "It is blue.", "rejected": "It is black."})) == " blue."


def test_a_row_sets_its_templates_variables_but_not_the_template():
    row = {"messages": chat("a", "b"), "chat_template_kwargs": {"enable_thinking": False}}
    assert read(row).template_options == {"enable_thinking": False}
    with pytest.raises(InputError, match='not "chat_template"'):
        read({**row, "chat_template_kwargs": {"chat_template": "x"}})


def test_a_sounds_samples_win_over_the_path_beside_them():
    sound = {"array": np.random.default_rng(0).uniform(-1, 1, 800).tolist(), "sampling_rate": 8000, "path": "gone.wav"}
    (part,) = read({"audio": sound, "text": "A hiss."}).messages[0]["content"]
    np.testing.assert_array_equal(load_audio(part["path"], 16_000), load_audio(sound, 16_000))
    with pytest.raises(InputError, match=r"row 1: .*sampling_rate"):
        read({"audio": {"array": [0.0]}, "text": "A hiss."})


def test_overlap_is_found_in_any_form_and_can_be_left_out():
    trained = Documents([{"text": "one"}, {"instruction": "a", "output": "b"}])
    scored = Documents([{"messages": chat("a", "b")}, {"messages": chat("a", "c")}, {"text": "one\n"}])
    assert scored.overlap(trained) == {0, 2}
    assert scored.without({0, 2}).digest == Documents([{"messages": chat("a", "c")}]).digest
    assert scored.count == len(list(scored)) == 3
