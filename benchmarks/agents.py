"""What agents and chats need from `oblivion serve`, measured through OpenAI's client. Prints JSON Lines.

    python benchmarks/agents.py schemas ibm-granite/granite-4.0-350m --data bfcl
    python benchmarks/agents.py history HuggingFaceTB/SmolLM2-135M-Instruct --data bfcl

`--data` is a folder with simple_python.jsonl, the simple calls of the Berkeley Function Calling Leaderboard.

`schemas` asks each question for JSON of its function's schema, and has the `jsonschema` package judge the replies. It
does the same for some tool calls, and then times a token with and without a grammar, in turn. `history` times the
first token of a chat's next turn, and that of a turn as long of which nothing has been read.

Times are the CPU time of the server's process, so they hold on a busy machine, and say nothing about a GPU.
"""

import argparse
import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import jsonschema
import openai
import psutil
from public_sets import json_schema

MAX_TOKENS = 256
TIMED_TOKENS = 16


def report(name, **figures):
    print(json.dumps({"work": name, **figures}), flush=True)


class Server:
    def __init__(self, model, address, pid):
        client = openai.OpenAI(base_url=address, api_key="unused", max_retries=0, timeout=3600)
        self.chat = partial(client.chat.completions.create, model=model)
        self.process = psutil.Process(pid)

    def cpu_seconds(self):
        times = self.process.cpu_times()
        return times.user + times.system

    def timed_chat(self, **request):
        """The CPU seconds that a reply takes, and the response."""
        started = self.cpu_seconds()
        response = self.chat(**request)
        return self.cpu_seconds() - started, response


@contextmanager
def serving(model, dtype):
    command = [sys.executable, "-m", "oblivion.cli.main", "serve", model, "--port", "0", "--dtype", dtype]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            yield Server(model, address, process.pid)
        finally:
            process.kill()


def read_tasks(folder):
    """Each question, with its function as OpenAI's API takes it."""
    tasks = []
    for line in (folder / "simple_python.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        (function,) = row["function"]
        tasks.append((row["question"][0], function | {"parameters": json_schema(function["parameters"])}))
    return tasks


def is_valid(text, schema):
    try:
        jsonschema.validate(json.loads(text), schema)
    except (ValueError, jsonschema.ValidationError):
        print(f"Not valid: {text!r}", file=sys.stderr)
        return False
    return True


def json_request(task):
    messages, function = task
    schema = {"name": "arguments", "schema": function["parameters"], "strict": True}
    return {
        "messages": [{"role": "system", "content": "Answer in JSON."}, *messages],
        "response_format": {"type": "json_schema", "json_schema": schema},
    }


def answers_validly(server, task):
    choice = server.chat(**json_request(task), max_tokens=MAX_TOKENS).choices[0]
    return is_valid(choice.message.content, task[1]["parameters"])


def calls_validly(server, tool_choice, task):
    messages, function = task
    tools = [{"type": "function", "function": function | {"strict": tool_choice == "required"}}]
    choice = server.chat(messages=messages, tools=tools, tool_choice=tool_choice, max_tokens=MAX_TOKENS).choices[0]
    calls = choice.message.tool_calls or []
    return bool(calls) and all(is_valid(call.function.arguments, function["parameters"]) for call in calls)


def time_tokens(server, tasks):
    """CPU seconds for a token after the first, in pairs of replies to the same prompt."""
    seconds = {"grammar": [], "free": []}
    for task in tasks:
        with_grammar = json_request(task)
        for name, request in [("grammar", with_grammar), ("free", {"messages": with_grammar["messages"]})]:
            chunks = server.chat(**request, max_tokens=TIMED_TOKENS, stream=True, logprobs=True)
            next(chunks)
            started = server.cpu_seconds()
            count = sum(len(chunk.choices[0].logprobs.content) for chunk in chunks)
            seconds[name].append((server.cpu_seconds() - started, count))
    per_token = {name: sum(x for x, _ in pairs) / sum(x for _, x in pairs) for name, pairs in seconds.items()}
    report(
        "a token",
        pairs=len(tasks),
        grammar_cpu_ms=round(1000 * per_token["grammar"], 1),
        free_cpu_ms=round(1000 * per_token["free"], 1),
        ratio=round(per_token["grammar"] / per_token["free"], 3),
    )


def measure_schemas(server, tasks, options):
    with ThreadPoolExecutor(options.clients) as clients:
        valid = sum(clients.map(partial(answers_validly, server), tasks[: options.replies]))
        report("json_schema", valid=valid, replies=options.replies, server_cpu_seconds=round(server.cpu_seconds()))
        for tool_choice in ("required", "auto"):
            valid = sum(clients.map(partial(calls_validly, server, tool_choice), tasks[: options.calls]))
            report(f"tool_choice {tool_choice}", valid=valid, replies=options.calls)
    time_tokens(server, tasks[: options.pairs])


def measure_history(server, tasks, options):
    def history(label):
        """The label comes first, so that no two chats share a start."""
        messages = [{"role": "system", "content": f"{label}. Say what each request needs."}]
        for question, function in tasks[: options.turns]:
            messages += [*question, {"role": "assistant", "content": function["description"]}]
        return [*messages, *tasks[options.turns][0]]

    kept_seconds = []
    messages = history("One")
    for question, _ in tasks[options.turns + 1 : options.turns + 4]:
        reply = server.chat(messages=messages, max_tokens=TIMED_TOKENS).choices[0].message.content
        messages += [{"role": "assistant", "content": reply}, *question]
        seconds, response = server.timed_chat(messages=messages, max_tokens=1)
        kept_seconds.append(seconds)
    unread_seconds, _ = server.timed_chat(messages=[history("Two")[0], *messages[1:]], max_tokens=1)
    report(
        "first token",
        prompt_tokens=response.usage.prompt_tokens,
        kept_cpu_seconds=[round(seconds, 2) for seconds in kept_seconds],
        unread_cpu_seconds=round(unread_seconds, 2),
        ratio=round(statistics.median(kept_seconds) / unread_seconds, 3),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=["schemas", "history"])
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--replies", type=int, default=200)
    parser.add_argument("--calls", type=int, default=8)
    parser.add_argument("--pairs", type=int, default=10)
    parser.add_argument("--turns", type=int, default=44, help="in the history. These make about 2,000 tokens")
    options = parser.parse_args()
    measure = measure_schemas if options.work == "schemas" else measure_history
    with serving(options.model, options.dtype) as server:
        measure(server, read_tasks(options.data), options)


if __name__ == "__main__":
    main()
