"""The commands that make a model answer. Their docstrings are their `--help`, and main.py registers them."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import oblivion

from ..utils.console import note
from .options import Device, Dtype, Gates, MaxNewTokens, Model, Quantize, Seed, System, Temperature, TopP, parse_gates

KEY_VARIABLE = "OBLIVION_API_KEY"

Address = Annotated[str, Option("--host", help="The address to listen on. Whoever can reach it can use the model.")]
Port = Annotated[int, Option(help="The port to listen on.")]


def generate(
    model: Model,
    prompt: Annotated[str, Argument(help="A message for a chat model, or the text that any other continues.")],
    images: Annotated[list[Path] | None, Option("--image", help="A picture to ask about. May be repeated.")] = None,
    videos: Annotated[list[Path] | None, Option("--video", help="A video to ask about. May be repeated.")] = None,
    audio: Annotated[list[Path] | None, Option(help="A sound file to ask about. May be repeated.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    max_new_tokens: MaxNewTokens = 128,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    system: System = None,
    top_p: TopP = None,
    gates: Gates = None,
    device: Device = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
) -> None:
    """Answer a message, or continue a text."""
    oblivion.generate(
        model,
        prompt,
        images=images or [],
        videos=videos or [],
        audio=audio or [],
        raw=raw,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        system=system,
        top_p=top_p,
        gates=parse_gates(gates),
        device=device,
        dtype=dtype,
        quantize=quantize,
        stream=True,
    )
    print()


def chat(
    model: Model,
    system: System = None,
    max_new_tokens: MaxNewTokens = 512,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    top_p: TopP = None,
    gates: Gates = None,
    device: Device = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
) -> None:
    """Talk with a model in the terminal."""
    oblivion.chat(
        model,
        system=system,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        top_p=top_p,
        gates=parse_gates(gates),
        device=device,
        dtype=dtype,
        quantize=quantize,
    )


def serve(
    model: Model,
    address: Address = "127.0.0.1",
    port: Port = 8000,
    gates: Gates = None,
    device: Device = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    api_key: Annotated[
        str | None, Option(help="The key that clients must send.", show_default=f"the variable {KEY_VARIABLE}")
    ] = None,
    no_api_key: Annotated[bool, Option("--no-api-key", help="Listen beyond loopback without a key.")] = False,
    max_requests: Annotated[int, Option(help="The most replies in progress or waiting. More get a 429.")] = 256,
) -> None:
    """Serve a model through OpenAI's API."""
    if api_key is None:
        # Typer would take an empty variable for a missing one, and a secret that was never set would open the server.
        api_key = os.environ.get(KEY_VARIABLE)
    oblivion.serve(
        model,
        host=address,
        port=port,
        gates=parse_gates(gates),
        device=device,
        dtype=dtype,
        quantize=quantize,
        api_key=api_key,
        no_api_key=no_api_key,
        max_requests=max_requests,
    )


def chat_page(
    model: Model,
    address: Address = "127.0.0.1",
    port: Port = 7860,
    space: Annotated[Path | None, Option(help="Do not serve the page, but write it here as a Space.")] = None,
    with_weights: Annotated[
        bool, Option("--with-weights", help="Put a local model in the Space, where visitors can download it.")
    ] = False,
    gates: Gates = None,
    system: System = None,
    device: Device = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
) -> None:
    """Serve a chat page. For a fusion, it shows the answers before and after fusing."""
    written = oblivion.app(
        model,
        host=address,
        port=port,
        space=space,
        with_weights=with_weights,
        gates=parse_gates(gates),
        system=system,
        device=device,
        dtype=dtype,
        quantize=quantize,
    )
    if written:
        note(f"Wrote {written}.")
