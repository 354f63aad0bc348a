"""Random conversations under every chat template that TRL ships: the labels are the replies, and nothing else."""

import random
import re
from importlib.util import find_spec
from itertools import count, groupby
from pathlib import Path

import pytest
import tiny
from jinja2 import TemplateError
from transformers import GenerationConfig

from oblivion import InputError
from oblivion.base_chat import render, stop_token_ids
from oblivion.data.forms import Document
from oblivion.data.rows import make_rows

TRL = find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja")) if TRL else []
MARKUP = re.compile(
    r"<\|\w+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|assistant|tool_call|function_calls|arg_key|arg_value)>"
)
WORD = re.compile(r"(?:said|read)\d+x")  # a "said" word is in a reply to learn, and a "read" word is anywhere else
# The tokens besides EOS with which each family ends a turn. The longest prefix of a template's name wins.
TURN_ENDS = {
    "cohere": {"<|END_OF_TURN_TOKEN|>"},
    "deepseek": {"<\uff5cend\u2581of\u2581sentence\uff5c>"},
    "diffusion_gemma": {"<turn|>", "<|tool_response>"},
    "gemma": {"<end_of_turn>"},
    "gemma4": {"<turn|>", "<|tool_response>"},
    "gemma4_v2": {"<turn|>"},
    "gemma4_v6": {"<turn|>"},
    "glm": {"<|user|>", "<|observation|>"},
    "gptoss": {"<|return|>", "<|call|>"},
    "idefics": {"<end_of_utterance>"},
    "inkling": {"<|content_model_end_sampling|>"},
    "laguna": {"</assistant>"},
    "lfm2": {"<|im_end|>"},
    "llama3": {"<|eot_id|>"},
    "llava": set(),
    "mistral": set(),
    "muse": {"<|eot|>"},
    "nemotron": {"<|im_end|>"},
    "olmo3": set(),
    "olmo3_instruct_training": {"<|im_end|>"},
    "olmo3_instruct_v2_training": {"<|im_end|>"},
    "olmo3_instruct_v3_training": {"<|im_end|>"},
    "phi3": {"<|end|>"},
    "phi4": {"<|im_end|>"},
    "phi4_mini": {"<|end|>"},
    "qwen": {"<|im_end|>"},
    "smollm": {"<|im_end|>"},
    "smolvlm": {"<end_of_utterance>"},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look",
            "description": "Looks.",
            "parameters": {"type": "object", "properties": {"at": {"type": "string", "description": "What."}}},
        },
    }
]


def random_conversation(chance, reasons, calls):
    """Each piece of each message is a word that stands nowhere else."""
    numbers = count()

    def words(kind):
        return chance.choice([" ", "\n", ", é "]).join(f"{kind}{next(numbers)}x" for _ in range(chance.randint(1, 2)))

    messages = [{"role": "system", "content": words("read")}] if chance.random() < 0.5 else []
    for turns_left in reversed(range(chance.randint(2, 3))):
        messages.append({"role": "user", "content": words("read")})
        if calls and chance.random() < 0.7:
            ids = [f"call{next(numbers):05}" for _ in range(chance.randint(1, 2))]
            functions = {id: {"name": "look", "arguments": {"at": words("said")}} for id in ids}
            tool_calls = [{"type": "function", "id": id, "function": functions[id]} for id in ids]
            messages.append({"role": "assistant", "content": "", "tool_calls": tool_calls})
            messages += [{"role": "tool", "name": "look", "tool_call_id": id, "content": words("read")} for id in ids]
        if turns_left and chance.random() < 0.3:
            messages.append({"role": "assistant", "content": words("read"), "weight": 0})
            continue
        messages.append({"role": "assistant", "content": words("said") + chance.choice(["", " </s>."])})
        if reasons:
            messages[-1]["reasoning_content"] = words("said")
    return messages


def labelled_runs(rows):
    """The tokens before each run of labels, and that run."""
    for row in rows:
        ids, labels, start = row["input_ids"].tolist(), row["labels"].tolist(), 0
        for is_labelled, group in groupby(labels, key=lambda label: label >= 0):
            run = list(group)
            if is_labelled:
                assert run == ids[start : start + len(run)]
                yield ids[:start], run
            start += len(run)


def words_in(message):
    return sorted(WORD.findall(str(message).replace("\\n", " ")))


def with_thinking(messages):
    """gpt-oss reads reasoning under a key of its own."""
    return [x | {"thinking": x["reasoning_content"]} if "reasoning_content" in x else x for x in messages]


def template_keeps_all(tokenizer, messages, tools):
    """Whether Transformers itself renders the tools, and each reply whole."""
    for end, message in enumerate(messages, 1):
        if message["role"] == "assistant":
            try:
                text = tokenizer.apply_chat_template(with_thinking(messages[:end]), tools=tools, tokenize=False)
            except (TemplateError, TypeError):
                return False
            if not set(words_in(message)) <= set(words_in(text)) or (tools and "Looks." not in text):
                return False
    return True


def check_labels(tokenizer, stops, messages, tools):
    rows = make_rows([Document(messages=messages, tools=tools)], tokenizer, 100_000)
    replies = [n for n, message in enumerate(messages) if message["role"] == "assistant" and "weight" not in message]
    for reply, (before, run) in zip(replies, labelled_runs(rows), strict=True):
        text = tokenizer.decode(run)
        assert words_in(text) == words_in(messages[reply]), text
        assert messages[reply]["content"] in text
        assert [id in stops for id in run] == [False] * (len(run) - 1) + [True], text

        # The model reads the prompt that it would be served. That may go on to open reasoning which the reply lacks.
        prompt = render(tokenizer, with_thinking(messages[:reply]), tools=tools, add_generation_prompt=True)
        read = tokenizer.decode(before)
        assert prompt.startswith(read), (prompt, read)
        assert re.fullmatch(r"(\s|thought|</?think>|<\|?\w+\|?>)*", prompt[len(read) :]), (prompt, read)


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_labels_are_the_replies_up_to_a_stop_token(path):
    template = path.read_text(encoding="utf-8")
    tokenizer = tiny.tokenizer(chat_template=template)
    tokenizer.add_tokens(sorted(set(MARKUP.findall(template))), special_tokens=True)
    stops = stop_token_ids(tokenizer, GenerationConfig(eos_token_id=[0]))
    families = [family for family in TURN_ENDS if path.stem.startswith(family)]
    if families:
        assert set(tokenizer.convert_ids_to_tokens(stops)) == {"<pad>", "</s>", *TURN_ENDS[max(families, key=len)]}

    chance = random.Random(path.stem)
    plain = random_conversation(chance, reasons=False, calls=False)
    check_labels(tokenizer, stops, [message for message in plain if message["role"] != "system"], tools=None)
    for reasons, tools in [(False, None), (True, None), (chance.random() < 0.5, TOOLS)]:
        messages = random_conversation(chance, reasons, calls=bool(tools))
        try:
            check_labels(tokenizer, stops, messages, tools)
        except InputError:
            assert not template_keeps_all(tokenizer, messages, tools)
