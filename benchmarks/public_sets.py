"""Public data for the benchmarks of votes, as rows that `oblivion` reads. No row is both fitted on and scored.

A data folder holds these files, as their authors publish them, except that ARC has `question`, `choices` and `answer`:

    arc/easy_{train,test}.jsonl                                       Clark et al. (2018)
    gsm8k/{train,test}.jsonl                                          Cobbe et al. (2021)
    mgsm/mgsm_{en,de,zh}.tsv                                          Shi et al. (2022)
    mbpp/mbpp.jsonl                                                   Austin et al. (2021)
    instructions/self_instruct_{seed_tasks,user_oriented}.jsonl       Wang et al. (2022)
    bfcl/simple_python{,_answers}.jsonl                               the Berkeley Function Calling Leaderboard
"""

import json
from pathlib import Path

from oblivion.evaluating.measurement import sample_rows

SCORED_ROWS = 200  # of MGSM's 250. It has no training set, so the other 50 serve as one
FITTED_ROWS = 50  # of each kind of question, and half as many of each other kind
MAX_REPLY_CHARACTERS = 600
LANGUAGES = {"de": "German", "zh": "Chinese"}
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def exchange(question, reply):
    reply = reply[:MAX_REPLY_CHARACTERS]
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]}


class PublicSets:
    def __init__(self, folder):
        self.folder = Path(folder)

    def questions(self, name):
        """The test rows of "arc_easy", "gsm8k", "mgsm_de" or "bfcl"."""
        if name == "mgsm_de":
            return self._mgsm("de", is_scored=True)
        if name == "bfcl":
            return self._calls()
        return read_rows(self.folder / {"arc_easy": "arc/easy_test.jsonl", "gsm8k": "gsm8k/test.jsonl"}[name])

    def replies(self):
        """Test conversations, by the kind of text in their replies."""
        maths = read_rows(self.folder / "gsm8k/test.jsonl")
        return {
            "maths": [exchange(row["question"], row["answer"]) for row in maths],
            "code": self._code()[10:510],  # MBPP's test set
            "chat": self._instructions("user_oriented"),
            "German": self._translations("de", is_scored=True),
            "Chinese": self._translations("zh", is_scored=True),
        }

    def to_fit(self):
        """A mix of all the kinds above, without tool calls."""
        half = FITTED_ROWS // 2
        return [
            *read_rows(self.folder / "gsm8k/train.jsonl")[:FITTED_ROWS],
            *read_rows(self.folder / "arc/easy_train.jsonl")[:FITTED_ROWS],
            *self._mgsm("de", is_scored=False),
            *self._code()[600 : 600 + half],
            *self._instructions("seed_tasks")[:half],
            *self._translations("de", is_scored=False)[:half],
            *self._translations("zh", is_scored=False)[:half],
        ]

    def exchanges(self, count):
        """So many training conversations each of maths, code and chat."""
        maths = read_rows(self.folder / "gsm8k/train.jsonl")[:count]
        return [
            *(exchange(row["question"], row["answer"]) for row in maths),
            *self._code()[600 : 600 + count],
            *self._instructions("seed_tasks")[:count],
        ]

    def _mgsm(self, language, is_scored):
        lines = (self.folder / f"mgsm/mgsm_{language}.tsv").read_text(encoding="utf-8").splitlines()
        scored = set(sample_rows(len(lines), SCORED_ROWS))
        rows = []
        for number, line in enumerate(lines):  # the files have no header
            question, _, answer = line.rpartition("\t")
            if (number in scored) == is_scored:
                rows.append({"question": question, "answer": answer})
        return rows

    def _translations(self, language, is_scored):
        pairs = zip(self._mgsm("en", is_scored), self._mgsm(language, is_scored), strict=True)
        request = f"Translate into {LANGUAGES[language]}:\n"
        return [exchange(request + english["question"], translated["question"]) for english, translated in pairs]

    def _code(self):
        rows = []
        for row in read_rows(self.folder / "mbpp/mbpp.jsonl"):
            source = row["code"].replace("\r", "").replace("\t", "    ")
            rows.append(exchange(row["text"], f"```python\n{source}\n```"))
        return rows

    def _instructions(self, name):
        rows = []
        for row in read_rows(self.folder / f"instructions/self_instruct_{name}.jsonl"):
            instance = row["instances"][0]
            rows.append(exchange(f"{row['instruction']}\n\n{instance['input']}".strip(), instance["output"]))
        return rows

    def _calls(self):
        """BFCL accepts several values for an argument, and `eval` only one. So these expect the first that it lists."""
        tasks = read_rows(self.folder / "bfcl/simple_python.jsonl")
        answers = read_rows(self.folder / "bfcl/simple_python_answers.jsonl")
        rows = []
        for task, answer in zip(tasks, answers, strict=True):
            [(name, accepted)] = answer["ground_truth"][0].items()
            call = {"type": "function", "function": {"name": name, "arguments": _first_accepted(accepted)}}
            [function] = task["function"]
            tool = {"type": "function", "function": {**function, "parameters": json_schema(function["parameters"])}}
            reply = {"role": "assistant", "content": "", "tool_calls": [call]}
            rows.append({"messages": [*task["question"][0], reply], "tools": [tool]})
        return rows


def _first_accepted(accepted):
    """Arguments from BFCL's lists of values, in which "" marks one that may be left out. Those are left out."""
    arguments = {}
    for name, values in accepted.items():
        if values and "" not in values:
            arguments[name] = _first_accepted(values[0]) if isinstance(values[0], dict) else values[0]
    return arguments


def json_schema(schema):
    """BFCL names its types as Python does. Objects are closed, as OpenAI's strict mode asks."""
    converted = {key: value for key, value in schema.items() if key not in ("type", "optional")}
    if schema["type"] != "any":
        converted["type"] = JSON_TYPES.get(schema["type"], schema["type"])
    if "items" in schema:
        converted["items"] = json_schema(schema["items"])
    if "properties" in schema:
        converted["properties"] = {key: json_schema(value) for key, value in schema["properties"].items()}
        converted["additionalProperties"] = False
    return converted
