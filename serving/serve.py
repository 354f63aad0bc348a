"""`oblivion serve`: the server of `transformers serve`, with our loading, prompts and limits."""

import socket
from typing import Any

from ..base_errors import InputError, brief
from ..checkpoints.source import Source
from ..utils.console import note
from ..utils.files import PathLike


def serve(model: PathLike, *, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Answer OpenAI's chat completions and completions, under the name `model`, until interrupted.

    The model runs in a child process, so a script that calls this needs `if __name__ == "__main__"`.
    """
    try:
        import uvicorn

        from .server import build
    except ImportError as error:
        raise InputError(f"Serving needs the `serve` extra, with Transformers 5.27 or later: {brief(error)}") from None
    source = Source(model)
    source.fetch_weights()
    with listening(host, port) as listener:
        application = build(str(model), source)
        note(f"Serving {model} at http://{host}:{listener.getsockname()[1]}/v1")
        uvicorn.Server(uvicorn.Config(application, log_level="warning")).run([listener])


def listening(host: str, port: int) -> Any:
    """A socket that listens, taken before a model is loaded. Port 0 takes any that is free."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {brief(error)}") from None
