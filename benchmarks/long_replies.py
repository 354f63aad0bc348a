"""Whether long greedy replies derail: broken words, loops and missed stops, for each model. Prints JSON Lines.

    python benchmarks/long_replies.py FOLDER MODEL [MODEL ...] --data DIR --words FILE

The prompts are those of Self-Instruct's test set that have the longest written replies. public_sets.py describes DIR.
FILE lists English words, one to a line, as Debian's wamerican-large does. The replies are saved in FOLDER.
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path

from harness import report
from public_sets import PublicSets

from oblivion.checkpoints.source import Source
from oblivion.evaluating.decoding import ReplyRequest
from oblivion.evaluating.runner import Runner
from oblivion.evaluating.store import ResultStore
from oblivion.utils.files import write_text

PROMPTS = 24
MAX_PROMPT_CHARACTERS = 400
MAX_NEW_TOKENS = 300
LOOP_CHARACTERS = 60  # a reply loops if a run of so many characters
LOOP_REPEATS = 3  # comes so many times
NEXT_TURN = re.compile(r"<\|\w+\|>|^(user|assistant)\b", re.IGNORECASE | re.MULTILINE)


def choose_prompts(sets):
    exchanges = [row["messages"] for row in sets.replies()["chat"]]
    short = [messages for messages in exchanges if len(messages[0]["content"]) <= MAX_PROMPT_CHARACTERS]
    short.sort(key=lambda messages: -len(messages[1]["content"]))
    return [messages[0]["content"] for messages in short[:PROMPTS]]


def unknown_words(text, known):
    """Words in small letters, outside code and addresses, that are not `known`. The last may be cut off."""
    prose = re.sub(r"```.*?(```|$)|`.*?`|\S+[/@_]\S+|\S+$", " ", text, flags=re.DOTALL)
    return {word for word in re.findall(r"(?<![\w'.-])[a-z]{3,}(?![\w'-])", prose) if word not in known}


def has_loop(text):
    runs = Counter(text[start : start + LOOP_CHARACTERS] for start in range(len(text) - LOOP_CHARACTERS + 1))
    return any(count >= LOOP_REPEATS for count in runs.values())


def measure(model, prompts, words, folder):
    source = Source(model)
    tokenizer = source.tokenizer()
    requests = []
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        requests.append(ReplyRequest(tuple(inputs["input_ids"]), MAX_NEW_TOKENS))
    replies = Runner(source, ResultStore.of(source), seq_len=None, batch_size=None).replies(requests, source.credit)
    texts = [tokenizer.decode(reply.tokens) for reply in replies]
    write_text(
        folder / f"{Path(model).name}.replies.json", json.dumps(dict(zip(prompts, texts, strict=True)), indent=1)
    )

    unknown = []
    for prompt, text in zip(prompts, texts, strict=True):
        unknown += sorted(unknown_words(text, words.union(re.findall(r"\w+", prompt.lower()))))
    report(
        source.credit,
        tokens=sum(len(reply.tokens) for reply in replies),
        unknown_words=unknown,
        loops=sum(map(has_loop, texts)),
        missed_stops=sum(bool(NEXT_TURN.search(text)) for text in texts),
        unfinished=sum(reply.is_cut_off for reply in replies),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--words", type=Path, required=True)
    options = parser.parse_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    prompts = choose_prompts(PublicSets(options.data))
    words = set(options.words.read_text(encoding="utf-8").lower().split())
    for model in options.models:
        measure(model, prompts, words, options.folder)


if __name__ == "__main__":
    main()
