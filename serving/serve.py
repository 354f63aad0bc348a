"""`oblivion serve`: an OpenAI-compatible server for one model.

This file starts it. A request passes through server.py (HTTP), service.py (from the request to its replies) and
engine.py (the model).
"""

import gc
import ipaddress
import os
import socket
from contextlib import closing
from functools import cache

from transformers import GenerationConfig, PreTrainedModel

from ..base_errors import InputError, require_positive, summarize_error
from ..checkpoints.loading import load_model, media_processor
from ..checkpoints.quantizing import check_quantize
from ..checkpoints.source import Source
from ..utils.console import note
from ..utils.files import PathLike
from .prompts import PromptEncoder
from .sampling import Gates

SHUTDOWN_SECONDS = 10  # how long open requests may go on after SIGTERM or Ctrl-C
# Settings of a generation config that the server cannot follow, each with the value at which it has no effect.
UNFOLLOWED_SETTINGS = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "force_words_ids": None,
    "max_time": None,
    "token_healing": False,
}


def serve(
    model: PathLike | PreTrainedModel,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    gates: Gates | None = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    api_key: str | None = None,
    no_api_key: bool = False,
    max_requests: int = 256,
) -> None:
    """Answer OpenAI's chat completions and completions, under the name `model`, until interrupted.

    Args:
        model: A folder, Hub id or loaded model.
        host: The address to listen on.
        port: The port to listen on. 0 takes any that is free.
        gates: For a fusion, how much to scale what its donors do: one number, or one for each seam by name.
        device: Where the model runs. By default, the GPUs if there are any.
        dtype: The dtype in which the model runs.
        quantize: "8bit" or "4bit", to hold the weights in less memory.
        api_key: A key that clients must send. Any address but loopback needs one, or else `no_api_key`.
        no_api_key: Let whoever can reach the address use the model.
        max_requests: How many replies may be in progress or waiting. Further requests get a 429.
    """
    require_positive(max_requests=max_requests)
    check_access(host, api_key, no_api_key)
    check_quantize(quantize)
    try:
        import uvicorn

        from .engine import Engine
        from .server import build_app
        from .service import Service
    except ImportError as error:
        raise InputError(
            f"Serving needs the `serve` extra, with Transformers 5.27 or later: {summarize_error(error)}"
        ) from None

    source = Source(model, device=device, dtype=dtype, quantize=quantize).with_gates(gates)
    name = str(model) if isinstance(model, str | os.PathLike) else source.credit
    encoder = PromptEncoder(source.config, source.tokenizer(), cache(lambda: media_processor(source)))
    # The port comes first, so that no one waits for the model to load only to hear that the port is taken.
    with (
        open_listener(host, port) as listener,
        closing(Engine(load_model(source, widen=True), source.generation_config())) as engine,
    ):
        application = build_app(Service(name, engine, encoder, max_requests), api_key)
        _note_unfollowed_settings(engine.defaults)
        if engine.why_unbatched:
            note(f"Requests will take turns. {engine.why_unbatched}")
        if engine.device.type == "cuda":
            engine.warm_up()
        note(f"Serving {name} at http://{host}:{listener.getsockname()[1]}/v1")
        gc.freeze()  # or each full collection would walk the model and all that was imported
        config = uvicorn.Config(
            application, log_level="warning", lifespan="off", timeout_graceful_shutdown=SHUTDOWN_SECONDS
        )
        uvicorn.Server(config).run([listener])


def check_access(host: str, api_key: str | None, no_api_key: bool) -> None:
    """Refuse a key that no client could send, and a server that would be open to others by oversight."""
    if api_key is not None and no_api_key:
        raise InputError("There is an API key, and also --no-api-key. Give only one of them.")
    if api_key is not None and (not api_key or not api_key.isascii() or api_key != api_key.strip()):
        raise InputError(
            "The API key (api_key, or OBLIVION_API_KEY) must be ASCII, not empty, and without spaces at its ends."
        )
    if api_key is None and not no_api_key and not _is_loopback(host):
        raise InputError(
            f"Whoever can reach {host or 'this machine'} could use the model. Give a key with --api-key, or pass "
            "--no-api-key if that is what you want."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # it is a name
        return host == "localhost"


def _note_unfollowed_settings(config: GenerationConfig) -> None:
    names = [name for name, off in UNFOLLOWED_SETTINGS.items() if getattr(config, name, None) not in (None, off)]
    if names:
        note(f"The server does not follow these settings of the model's generation config: {', '.join(names)}.")


def open_listener(host: str, port: int) -> socket.socket:
    """A socket that listens on this address. Port 0 takes any that is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {summarize_error(error)}") from None
