"""Runs the server in a thread of the test's own process, and asks it through OpenAI's client."""

import json
import threading
import time
from contextlib import closing, contextmanager
from urllib.error import HTTPError
from urllib.request import urlopen

import openai
import tiny
import transformers as tf
import uvicorn

from oblivion.serving.engine import Engine
from oblivion.serving.prompts import PromptEncoder
from oblivion.serving.serve import open_listener
from oblivion.serving.server import build_app
from oblivion.serving.service import Service

HI = [{"role": "user", "content": "Hi"}]
TOKENIZER = tiny.tokenizer()


@contextmanager
def serving(model, tokenizer=TOKENIZER, places=32, key=None, **defaults):
    with closing(Engine(model, tf.GenerationConfig(**defaults))) as engine, open_listener("127.0.0.1", 0) as listener:
        service = Service("org/tiny", engine, PromptEncoder(model.config, tokenizer, None), places)
        server = uvicorn.Server(uvicorn.Config(build_app(service, key), log_level="warning", lifespan="off"))
        service.port = listener.getsockname()[1]
        service.address = f"http://127.0.0.1:{service.port}"
        service.client = openai.OpenAI(base_url=f"{service.address}/v1", api_key="key", max_retries=0, timeout=120)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield service
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def complete(served, prompt="Once upon", **options):
    return served.client.completions.create(model="tiny", prompt=prompt, **{"max_tokens": 12} | options)


def chat(served, messages=HI, **options):
    return served.client.chat.completions.create(model="tiny", messages=messages, **{"max_tokens": 12} | options)


def health(served):
    try:
        response = urlopen(f"{served.address}/health")
    except HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)["status"]


def until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)
