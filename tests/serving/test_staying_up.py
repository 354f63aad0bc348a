"""The server outlasts slow clients and passing faults, says how it is, and is closed to others unless it is told."""

import http.client
import json
import socket
from contextlib import closing

import openai
import pytest
import tiny
import uvicorn
from servers import TOKENIZER, complete, health, serving, until

import oblivion
from oblivion.cli import running
from oblivion.serving import server
from oblivion.serving.serve import check_access

pytestmark = pytest.mark.filterwarnings("ignore:^deprecated$:DeprecationWarning")


@pytest.fixture(scope="module")
def served():
    with serving(tiny.stock(tiny.llama(max_position_embeddings=30_000))) as service:
        yield service


def test_a_body_may_come_in_chunks_up_to_the_limit(served, monkeypatch):
    def status():
        with closing(http.client.HTTPConnection("127.0.0.1", served.port)) as client:
            client.request("POST", "/v1/completions", iter([b'{"prompt": "a", ', b'"max_tokens": 1}']))
            return client.getresponse().status

    assert status() == 200
    monkeypatch.setattr(server, "MAX_BODY_BYTES", 20)
    assert status() == 413


def test_a_client_that_stalls_loses_its_place(served, monkeypatch):
    monkeypatch.setattr(server, "STALL_SECONDS", 0.3)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n"
    with socket.create_connection(("127.0.0.1", served.port), timeout=60) as client:
        client.sendall(head % 100 + b'{"prompt')
        assert client.recv(100).startswith(b"HTTP/1.1 408")

    # Long chunks fill the connection's buffers within a few tokens.
    monkeypatch.setattr(served, "name", "a" * 10**6)
    body = json.dumps({"prompt": "a", "stream": True, "logit_bias": {"50": 100}}).encode()
    with socket.create_connection(("127.0.0.1", served.port)) as client:
        client.sendall(head % len(body) + body)
        until(lambda: served.engine.jobs)
        (job,) = served.engine.jobs.values()
        until(lambda: not served.open_replies)
        assert job.is_done and job.tokens_left > 20_000


def test_health_fails_for_as_long_as_the_model_does(served):
    def fail(*arguments):
        raise RuntimeError("The device is lost")

    assert health(served) == (200, "ok")
    with served.engine.model.register_forward_pre_hook(fail):
        with pytest.raises(openai.InternalServerError):
            complete(served)
        assert health(served) == (503, "failing")
    assert health(served) == (200, "ok")


def test_beyond_loopback_it_needs_a_key_or_to_be_told_that_there_is_none():
    for host in ("127.0.0.1", "::1", "localhost"):
        check_access(host, None, no_api_key=False)
    for host in ("0.0.0.0", "::", "", "example"):
        check_access(host, "key", no_api_key=False)
        check_access(host, None, no_api_key=True)
        with pytest.raises(oblivion.InputError, match="--no-api-key"):
            check_access(host, None, no_api_key=False)


def test_an_empty_key_in_the_environment_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("OBLIVION_API_KEY", "")
    with pytest.raises(oblivion.InputError, match="not empty"):
        running.serve(str(tmp_path))


def test_it_names_the_settings_that_it_cannot_follow_and_waits_only_so_long_to_stop(monkeypatch, tmp_path, capsys):
    model = tiny.stock(tiny.llama())
    model.generation_config.num_beams = 3
    for part in (model, TOKENIZER):
        part.save_pretrained(tmp_path)
    waits = []
    monkeypatch.setattr(uvicorn.Server, "run", lambda self, _: waits.append(self.config.timeout_graceful_shutdown))
    monkeypatch.setattr("gc.freeze", lambda: None)
    oblivion.serve(tmp_path, port=0)
    assert "generation config: num_beams." in capsys.readouterr().err
    assert 0 < waits[0] < 30
