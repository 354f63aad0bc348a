"""`oblivion serve`: an OpenAI-compatible server for one model."""

import gc
import os
import socket
from contextlib import closing
from functools import cache
from typing import Any

from ..base_errors import InputError, brief, require_positive
from ..checkpoints.loading import load_model, media_processor
from ..checkpoints.source import Source
from ..utils.console import note
from .generator import Prompter


def serve(
    model: Any,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    gates: float | dict[str, float] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    api_key: str | None = None,
    max_requests: int = 256,
) -> None:
    """Answer OpenAI's chat completions and completions, under the name `model`, until interrupted.

    With `api_key`, clients must send that key. Past `max_requests` replies in progress or waiting, they get a 429.
    """
    require_positive(max_requests=max_requests)
    if api_key is not None and not (api_key and api_key.isascii() and api_key == api_key.strip()):
        raise InputError("api_key must be ASCII, not empty, and without spaces at its ends.")
    try:
        import uvicorn

        from .engine import Engine
        from .server import Service, build
    except ImportError as error:
        raise InputError(f"Serving needs the `serve` extra, with Transformers 5.27 or later: {brief(error)}") from None
    source = Source(model, device=device, dtype=dtype).with_gates(gates)
    name = str(model) if isinstance(model, str | os.PathLike) else source.credit
    prompter = Prompter(source.config, source.tokenizer(), cache(lambda: media_processor(source)))
    with listening(host, port) as listener, closing(Engine(load_model(source), source.generation_config())) as engine:
        application = build(Service(name, engine, prompter, max_requests), api_key)
        if engine.unbatched:
            note(f"Requests will take turns. {engine.unbatched}")
        note(f"Serving {name} at http://{host}:{listener.getsockname()[1]}/v1")
        gc.freeze()  # or each full collection would walk the model and all that was imported
        uvicorn.Server(uvicorn.Config(application, log_level="warning", lifespan="off")).run([listener])


def listening(host: str, port: int) -> Any:
    """A socket that listens, taken before a model is loaded. Port 0 takes any that is free."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {brief(error)}") from None
