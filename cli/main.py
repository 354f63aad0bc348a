"""The commands. Each calls the Python function of the same name, which is imported only then."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import oblivion

from ..errors import InputError, brief
from ..support.console import note

app = typer.Typer(
    help="Splice layers of donor LLMs into a host LLM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[str, Argument(help="A model folder or Hub id.")]
Data = Annotated[Path, Option(help="A text file, a folder, or JSON Lines with `text` or `messages`.")]
SeqLen = Annotated[int | None, Option(help="The most tokens in a row.", show_default="512")]
BatchSize = Annotated[int, Option(help="Rows at a time.")]
MaxNewTokens = Annotated[int, Option(help="The most tokens in a reply.")]
Temperature = Annotated[float, Option(help="0 is greedy.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]


@app.command()
def fuse(
    recipe: Annotated[Path, Argument(help="A YAML recipe.")],
    out: Annotated[Path, Argument(help="The folder to create.")],
    calibrate: Annotated[Path | None, Option(help="Data on which to fit the input stitches.")] = None,
    calibration_tokens: Annotated[int, Option(help="How many tokens the fit uses.")] = 32_768,
) -> None:
    """Build a checkpoint from a host and blocks of donor layers."""
    note(f"Wrote {oblivion.fuse(recipe, out, calibrate=calibrate, calibration_tokens=calibration_tokens)}.")


@app.command()
def adopt(
    source: Annotated[str, Argument(help="A published checkpoint: a folder or Hub id.")],
    out: Annotated[Path, Argument(help="The folder to create.")],
    revision: Annotated[str | None, Option(help="A Hub branch, tag or commit.")] = None,
) -> None:
    """Make a published checkpoint load through Oblivion's code, linking its weights."""
    note(f"Wrote {oblivion.adopt(source, out, revision=revision)}.")


@app.command()
def attach(
    model: Model,
    out: Annotated[Path, Argument(help="The folder to create.")],
    towers: Annotated[
        str | None, Option(help="A Muse Spark checkpoint to copy them from.", show_default="random")
    ] = None,
    vision: Annotated[bool, Option(help="Attach the vision tower.")] = True,
    audio: Annotated[bool, Option(help="Attach the audio tower.")] = True,
) -> None:
    """Give a text model or a fusion Muse Spark's vision and audio towers."""
    note(f"Wrote {oblivion.attach(**locals())}.")


@app.command()
def train(
    model: Model,
    data: Data,
    out: Annotated[Path, Option(help="The folder to create.")],
    tokens: Annotated[int | None, Option(help="How many tokens to train on.", show_default="one pass")] = None,
    seq_len: SeqLen = None,
    batch_size: BatchSize = 4,
    learning_rate: Annotated[float | None, Option(help="The peak rate.", show_default="by width")] = None,
    full: Annotated[bool, Option("--full", help="Train everything, not stitches and attached towers alone.")] = False,
    activation_checkpointing: Annotated[
        bool, Option("--activation-checkpointing", help="Trade time for memory.")
    ] = False,
    save_minutes: Annotated[float, Option(help="The time between checkpoints.")] = 2.0,
    seed: Annotated[int, Option(help="Sets the order of the rows.")] = 0,
) -> None:
    """Train a fusion's seams, or a whole model. Run it again to resume."""
    note(f"Wrote {oblivion.train(**locals())}.")


@app.command("eval")
def evaluate(
    model: Model,
    data: Data,
    seq_len: SeqLen = None,
    batch_size: BatchSize = 4,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Report the loss in nats per token, and the host's with the gates closed."""
    result = oblivion.eval(model, data, seq_len=seq_len, batch_size=batch_size)
    lines = (f"{key:<12}{value:,}" if key == "tokens" else f"{key:<12}{value:.4f}" for key, value in result.items())
    print(json.dumps(result) if as_json else "\n".join(lines))


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, Argument(help="The text to continue.")],
    images: Annotated[list[Path], Option("--image", help="A picture to ask about. May be repeated.")] = [],  # noqa: B006
    videos: Annotated[list[Path], Option("--video", help="Likewise, a video.")] = [],  # noqa: B006
    audio: Annotated[list[Path], Option(help="Likewise, a sound file.")] = [],  # noqa: B006
    max_new_tokens: MaxNewTokens = 128,
    temperature: Temperature = 0.0,
    seed: Seed = None,
) -> None:
    """Continue a prompt, or answer a question about media."""
    oblivion.generate(**locals(), stream=True)
    print()


@app.command()
def chat(
    model: Model,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_new_tokens: MaxNewTokens = 512,
    temperature: Temperature = 0.0,
    seed: Seed = None,
) -> None:
    """Talk with a model, which streams its replies."""
    oblivion.chat(**locals())


@app.command()
def inspect(
    model_or_recipe: Annotated[str, Argument(help="A model folder, a Hub id or a recipe.")],
    context: Annotated[int | None, Option(help="Tokens for the cache figure.", show_default="8192")] = None,
) -> None:
    """Draw the layer stack, and count parameters and memory, without loading weights."""
    print(oblivion.inspect(model_or_recipe, context=context))


def main() -> None:
    """Run a command, and report bad input or a failing disk in one line."""
    # Transformers' load reports and advice on optional kernels would bury our own messages.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app()
    except (InputError, OSError) as error:
        note(f"Error: {error if isinstance(error, InputError) else brief(error)}")
        sys.exit(1)
