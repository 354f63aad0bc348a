"""Grading answers, and the verdict that follows from them."""

import numpy as np
import pytest
from scipy import stats

from oblivion.evaluating.grading import calls_match, grade_short_answer
from oblivion.evaluating.measurement import Answer, Measurement
from oblivion.evaluating.rivals import Contender
from oblivion.evaluating.runner import Cost
from oblivion.evaluating.scoring import DocumentLoss
from oblivion.evaluating.verdict import Record, judge
from oblivion.utils.statistics import accuracy_and_interval, accuracy_lead

RIGHT = [
    ("16 - 3 - 4 = 9, and 9 * 2 = 18.", "18"),
    ("She makes $1,250.00 a day.", "1250"),
    ("Sie verdient 1.250 Dollar.", "1,250"),
    ("Il gagne 70 000 euros.", "70000"),
    ("Das sind 2,5 Liter.", "2.5"),
    ("So \\boxed{18} eggs are left after 7 days.", "18"),
    ("It is $\\boxed{\\frac{1}{2}}$", "0.5"),
    ("It is \\boxed{\\$70{,}000}", "70000"),
    ("#### Step 1\n3 + 4 = 7\n#### Step 2\nIt makes 14", "14"),
    ("9 * 2\n#### 18\nNext, 5 more", "18"),
    ("**Answer:** 18 dollars in 7 days", "18"),
    ("The answer is 9 * 2 = 18 for 7 days.", "18"),
    ("It falls to \N{MINUS SIGN}5 degrees", "-5"),
    ("It takes 3-5", "5"),
    ("她每天赚18美元。", "18"),
    ("<think>The answer is 3.</think>It is 4.", "4"),
    ("The capital of France is Paris. Rome is not.", "paris"),
    ("首都是北京。", "北京"),
    ("Beatles!", "The Beatles"),
    ("A.", "A"),
]
WRONG = [
    ("First 18, and in the end 20.", "18"),
    ("It is 180.", "18"),
    ("It is -18.", "18"),
    ("It is 1,500.", "1.5"),
    ("It is 0.250", "250"),
    ("I do not know.", "18"),
    ("", "Paris"),
    ("9" * 5000, "9"),
    ("It is Rome. Paris is not.", "Paris"),
    ("Parisian", "Paris"),
    ("It is a B.", "A"),
]


def test_short_answers():
    assert [reply for reply, expected in RIGHT if not grade_short_answer(reply, expected).is_right] == []
    assert [reply for reply, expected in WRONG if grade_short_answer(reply, expected).is_right] == []


def test_a_number_that_only_repeats_the_question_is_not_the_answer():
    question = "Tom has 50 trees. How many are left after 10 years?"
    assert grade_short_answer("50 - 36 = 14.\nTom has 14 trees after 10 years.", "14", question).is_right
    assert grade_short_answer("40 die. He has 10 left.", "10", question).is_right
    assert grade_short_answer("So 50 - 40 = 10", "10", question).is_right


def test_calls_match_in_any_order_by_name_and_arguments():
    add, stop = {"name": "add", "arguments": {"a": 1, "b": [2]}}, {"name": "stop", "arguments": {}}
    assert calls_match([stop, {"name": "add", "arguments": {"b": [2.0], "a": 1, "c": None}}], [add, stop])
    for arguments in ({"a": True, "b": [2]}, {"a": "1", "b": [2]}, {"a": 1}, {"a": 1, "b": [2], "c": 0}):
        assert not calls_match([{"name": "add", "arguments": arguments}], [add])
    for calls in ([], [add], [add, add], [add, stop, stop], [{**add, "name": "sum"}, stop]):
        assert not calls_match(calls, [add, stop])


def test_the_intervals_hold_what_they_claim():
    want = stats.binomtest(7, 30).proportion_ci(method="wilson")
    assert accuracy_and_interval([1] * 7 + [0] * 23).interval == pytest.approx(list(want), abs=1e-4)
    random = np.random.default_rng(0)
    covered = []
    for _ in range(1000):  # wins, losses and ties, with a true lead of 0.1
        kinds = random.choice(3, size=60, p=[0.2, 0.1, 0.7])
        low, high = accuracy_lead((kinds != 1).astype(float).tolist(), (kinds != 0).astype(float).tolist()).interval
        covered.append(low < 0.1 < high)
    assert 0.93 < np.mean(covered) < 0.98


def answers(right, count):
    return Measurement(answers={row: Answer(float(row in right), "") for row in range(count)})


def losses(level, count=20):
    return Measurement({row: DocumentLoss(level * (10 + row % 3), 5, 10) for row in range(count)})


def verdict(fusion, host, donor):
    rivals = [
        Record(Contender("host", "H", None), Cost(10, 1), host),
        Record(Contender("donor", "D", None), Cost(30, 4), donor),
    ]
    return judge(Record(Contender("fusion", "F", None), Cost(40, 6), fusion), rivals, ["en", "de"][: len(fusion)])


def test_a_fusion_must_beat_both_parents():
    won = verdict([answers(range(80), 100)], [answers(range(60), 100)], [answers(range(50), 100)])
    assert won.winner.name == "F" and "better than both parents: its lead over H is +20.0 points" in won.text
    assert "4.0 times the parameters of H, and takes 6.0 times as long" in won.text
    lost = verdict([answers(range(80), 100)], [answers(range(60), 100)], [answers(range(95), 100)])
    assert lost.winner.name == "D" and lost.text.startswith("Use D alone: the fusion is worse")
    tied = verdict([losses(1)], [losses(1)], [losses(2)])
    assert tied.winner.name == "H" and "hardly better" in tied.text


def test_too_little_data_says_how_much_would_do():
    def on(times):  # of every 20 rows, the fusion wins 3 and loses 1
        rows = range(20 * times)
        fusion, host = ({row for row in rows if row % 20 in right} for right in ({0, 1, 2}, {3}))
        return verdict([answers(fusion, len(rows))], [answers(host, len(rows))], [answers(host, len(rows))])

    few = on(1)
    assert few.winner is None and f"about {few.rows_needed} rows" in few.text
    assert on(few.rows_needed // 20).winner.name == "F" and on(2).winner is None
    assert verdict([losses(1, 3)], [losses(2, 3)], [losses(2, 3)]).rows_needed == 10
    assert verdict(*[[answers(range(5), 12)]] * 3).winner is None  # a few equal answers prove no tie


def test_right_answers_decide_and_a_set_that_got_worse_is_named():
    fusion = [answers(range(80), 100), losses(2)]
    result = verdict(fusion, [answers(range(50), 100), losses(1)], [answers(range(50), 100), losses(3)])
    assert result.winner.name == "F" and "It is worse than H on de." in result.text and "than D on" not in result.text


def test_a_parent_that_was_not_scored_is_not_called_beaten():
    text = verdict([losses(1)], [losses(2)], []).text
    assert "better than H:" in text and "could not be compared with D" in text and "both" not in text
