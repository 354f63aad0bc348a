"""`oblivion serve`: the server of `transformers serve`, with our loading, prompts and limits."""

import os
import socket
from typing import Any

from ..base_errors import InputError, brief
from ..checkpoints.source import Source
from ..utils.console import note


def serve(
    model: Any,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    gates: float | dict[str, float] | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> None:
    """Answer OpenAI's chat completions and completions, under the name `model`, until interrupted.

    The model runs in a child process, so a script that calls this needs `if __name__ == "__main__"`.
    """
    try:
        import uvicorn

        from .server import build
    except ImportError as error:
        raise InputError(f"Serving needs the `serve` extra, with Transformers 5.27 or later: {brief(error)}") from None
    source = Source(model, device=device, dtype=dtype).with_gates(gates)
    name = str(model) if isinstance(model, str | os.PathLike) else source.credit
    source.fetch_weights()
    with listening(host, port) as listener:
        application = build(name, source)
        note(f"Serving {name} at http://{host}:{listener.getsockname()[1]}/v1")
        uvicorn.Server(uvicorn.Config(application, log_level="warning")).run([listener])


def listening(host: str, port: int) -> Any:
    """A socket that listens, taken before a model is loaded. Port 0 takes any that is free."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {brief(error)}") from None
