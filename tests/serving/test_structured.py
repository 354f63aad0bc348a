"""Structured output and tool calls. The models are random, so only a grammar can make their replies valid."""

import json
import random
import re
from pathlib import Path
from typing import Literal

import openai
import pytest
import tiny
import torch
import trl
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, ConfigDict, Field
from servers import HI, chat, serving

from oblivion.base_chat import encode_raw
from oblivion.serving.constraint import ConstraintCompiler
from oblivion.serving.detokenizer import Spelling
from oblivion.serving.job import Job
from oblivion.serving.markup import ReplyMarkup
from oblivion.serving.openai_requests import ChatRequest
from oblivion.serving.prompts import PromptEncoder
from oblivion.serving.reply import Token
from oblivion.serving.reply_decoder import ReplyDecoder

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
FAMILIES = ["llama3_1", "mistral_medium_3_5", "qwen2_5", "qwen3", "qwen3_5_think", "gemma4", "olmo3_instruct"]
FAMILIES += ["gptoss", "glm4_7", "lfm2_v2", "instructed"]
# In the manner of SmolLM3: it reads `xml_tools`, tells the model the format, and writes no calls.
INSTRUCTED = "{{ xml_tools | tojson ~ ' Put JSON in <tool_call></tool_call>.' if xml_tools }}" + tiny.TEMPLATE
MARKERS = r"<\|[\w\"]+\|?>|<\w+\|>|\[[A-Z_]+\]|</?(?:think|tool_call|function_calls)>"


class Place(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    floor: int = Field(ge=-2, le=9)


class Order(BaseModel):
    """Order a drink."""

    model_config = ConfigDict(extra="forbid", strict=True)
    drink: Literal["tea", "thé vert"]
    code: str = Field(pattern="^[0-9]{3}$")
    places: list[Place] = Field(max_length=2)
    is_hot: bool


class Note(BaseModel):
    """Leave a note."""

    model_config = ConfigDict(extra="forbid", strict=True)
    text: str = ""
    is_urgent: bool = False


def tool(shape, strict=True):
    function = {"name": shape.__name__, "description": "It.", "parameters": shape.model_json_schema(), "strict": strict}
    return {"type": "function", "function": function}


ORDER = {"drink": "thé vert", "code": "007", "places": [{"floor": -1}], "is_hot": True}
ORDER_FORMAT = {"type": "json_schema", "json_schema": {"name": "it", "schema": Order.model_json_schema()}}
TOOLS = [tool(Order), tool(Note)]


def tokenizer_of(name, has_markers=True):
    template = INSTRUCTED if name == "instructed" else (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = tiny.tokenizer(chat_template=template)
    if has_markers:
        tokenizer.add_tokens(sorted(set(re.findall(MARKERS, template))), special_tokens=True)
    return tokenizer


class Family:
    """The server's parts for one chat template, without a model."""

    def __init__(self, name, has_markers):
        self.tokenizer = tokenizer_of(name, has_markers)
        config = tiny.llama(vocab_size=len(self.tokenizer), max_position_embeddings=10_000)
        self.encoder = PromptEncoder(config, self.tokenizer, None)
        self.markup = ReplyMarkup.of(self.tokenizer, config)
        self.compiler = ConstraintCompiler(self.tokenizer, config.vocab_size, [2], self.markup)

    def start(self, **fields):
        request = ChatRequest.from_body(json.dumps({"messages": HI} | fields).encode())
        (prompt,) = request.encode_prompts(self.encoder, self.markup)
        decoder = ReplyDecoder(
            Spelling(self.tokenizer), prompt.ids, request.reply_format(self.encoder, self.markup, [])
        )
        return self.compiler.compile(request.allowed_replies(self.markup), decoder.is_reasoning), decoder

    def babble(self, seed, **fields):
        """A random reply among those that the grammar allows. Free text is a few letters, and then what closes it."""
        constraint, decoder = self.start(**fields)
        rng = random.Random(seed)
        syntax = getattr(self.markup.calls.syntax, "value_end", None) or getattr(self.markup.calls.syntax, "quote", '"')
        planned = []
        for _ in range(3000):
            allowed = constraint.mask(torch.zeros(1, len(self.tokenizer)))[0].isfinite().nonzero()[:, 0].tolist()
            if not planned and len(allowed) > 100 and rng.random() < 0.7:
                closing = self.markup.reasoning.close if decoder.is_reasoning else syntax
                planned = encode_raw(self.tokenizer, "ab" + closing)
            if planned and planned[0] in allowed:
                token_id = planned.pop(0)
            else:
                planned = []
                token_id = rng.choice(allowed)
            constraint.advance(token_id)
            decoder.add(Token(token_id))
            if token_id == 2:
                decoder.add("stop")
                return decoder.take()
        raise AssertionError(decoder.take())

    def say(self, text, **fields):
        constraint, decoder = self.start(**fields)
        for token_id in encode_raw(self.tokenizer, text + "</s>"):
            constraint.advance(token_id)
            decoder.add(Token(token_id))
        decoder.add("stop")
        return decoder.take()


@pytest.mark.parametrize("has_markers", [True, False], ids=["markers are tokens", "markers are text"])
@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_the_grammar_allows_is_read_back_as_valid(name, has_markers):
    family = Family(name, has_markers)
    shapes = {"Order": Order, "Note": Note}
    called = set()
    for seed in range(8):
        Order.model_validate_json(family.babble(seed, response_format=ORDER_FORMAT).text)
        reply = family.babble(seed, tools=TOOLS, tool_choice="required")
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        for call in reply.tool_calls:
            shapes[call.name].model_validate_json(call.arguments)
            called.add(call.name)
    assert called == set(shapes)
    forced = family.babble(0, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "Order"}})
    assert [call.name for call in forced.tool_calls] == ["Order"]


@pytest.mark.parametrize("has_markers", [True, False])
def test_a_strict_tool_leaves_the_model_free_to_answer_but_not_to_write_a_wrong_call(has_markers):
    family = Family("qwen3", has_markers)
    call = "<tool_call>\n" + json.dumps({"name": "Order", "arguments": ORDER}, ensure_ascii=False) + "\n</tool_call>"
    assert family.say("No <tool> needed.", tools=TOOLS).text == "No <tool> needed."
    reply = family.say(f"<think>Tea.</think>\n\nOrdering.\n{call}\n{call}", tools=TOOLS)
    assert (reply.reasoning, reply.text) == ("Tea.", "Ordering.")
    assert [json.loads(x.arguments) for x in reply.tool_calls] == [ORDER] * 2
    with pytest.raises(ValueError, match="cannot be held"):
        family.say(call.replace("007", "07"), tools=TOOLS)


def test_gpt_oss_reasons_and_calls_in_its_own_order():
    family = Family("gptoss", has_markers=True)
    thought = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.Note <|constrain|>json<|message|>{"text": "Hi"}'
    reply = family.say(thought + call, tools=TOOLS)
    assert (reply.reasoning, reply.text, reply.tool_calls) == ("Hmm.", "", [(0, "Note", '{"text": "Hi"}')])
    assert family.say(thought + "<|channel|>final<|message|>Yes.", tools=TOOLS).text == "Yes."


def test_markers_inside_a_json_answer_are_text():
    text = '{"a": "<think> and </think>"}'
    assert Family("qwen3", has_markers=False).say(text, response_format={"type": "json_object"}).text == text


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("arguments", ['{"text": "Zed"}', ""])
def test_an_earlier_call_and_its_result_reach_the_model(name, arguments):
    family = Family(name, has_markers=True)
    call = {"id": "abcdef123", "type": "function", "function": {"name": "Note", "arguments": arguments}}
    turns = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdef123", "content": "Ok"},
    ]
    request = ChatRequest.from_body(json.dumps({"messages": HI + turns, "tools": TOOLS}).encode())
    text = family.tokenizer.decode(request.encode_prompts(family.encoder, family.markup)[0].ids)
    after_question = text.rpartition("Hi")[2]
    assert "Order" in text and "Note" in after_question and "Ok" in after_question
    assert ("Zed" in after_question) == bool(arguments)


@pytest.fixture(scope="module")
def served():
    tokenizer = tokenizer_of("qwen2_5")
    with serving(tiny.stock(tiny.llama(max_position_embeddings=4096)), tokenizer) as service:
        yield service


def test_openais_client_parses_answers_alone_and_in_a_batch(served):
    def parse(**options):
        options |= {"model": "tiny", "messages": HI, "response_format": Order, "temperature": 1, "top_p": 0.5}
        return [choice.message for choice in served.client.chat.completions.parse(**options).choices]

    together = parse(n=4, seed=0)
    assert len({message.content for message in together}) > 1
    assert parse(seed=0)[0].parsed == together[0].parsed
    assert chat(served, [*HI, together[0].model_dump(warnings=False), *HI], max_tokens=1).choices
    assert chat(served, response_format={"type": "json_object"}, max_tokens=1).choices[0].message.content == "{"


def test_langchain_gets_structured_output_and_calls_tools(served):
    model = ChatOpenAI(model="tiny", base_url=f"{served.address}/v1", api_key="key", max_retries=0)
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Order, method=method).invoke("Tea?"), Order)
    first, *later = model.bind_tools([Order], tool_choice="any", parallel_tool_calls=False).stream("Tea?")
    reply = sum(later, first)
    (call,) = reply.tool_calls
    Order.model_validate(call["args"])
    assert re.fullmatch("[0-9A-Za-z]{9}", call["id"])
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Served"}
    assert model.bind_tools([Order]).invoke(["Tea?", reply, result], max_tokens=2).usage_metadata["output_tokens"] == 2


def test_a_stream_sends_text_as_it_comes_and_a_malformed_call_as_text(served, monkeypatch):
    def say(text):
        ids = encode_raw(served.tokenizer, text + "</s>")
        monkeypatch.setattr(Job, "sample", lambda job, *_: torch.tensor([ids[job.new_token_count]]))
        chunks = chat(served, tools=[tool(Note, strict=False)], stream=True, max_tokens=500)
        deltas = [chunk.choices[0].delta for chunk in chunks]
        return "".join(x.content or "" for x in deltas), [y.function.name for x in deltas for y in x.tool_calls or []]

    assert say('So.\n<tool_call>{"name": "Note", "arguments": {}}</tool_call>') == ("So.", ["Note"])
    assert say('So.\n<tool_call>{"name": 1}</tool_call>') == ('So.\n{"name": 1}', [])
    with pytest.raises(openai.BadRequestError, match="does not have"):
        chat(served, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "Other"}})
