"""The commands that put a model on the Hub. Their docstrings are their `--help`, and main.py registers them."""

from typing import Annotated

from typer import Argument, Option

import oblivion

from ..utils.console import note
from .options import DATA_HELP, Column, Device, Dtype, MaxNewTokens, ModelFolder, Parents


def card(
    model: ModelFolder,
    data: Annotated[list[str] | None, Option(help=f"Held-out data on which to measure results. {DATA_HELP}")] = None,
    prompts: Annotated[list[str] | None, Option("--prompt", help="A prompt for an example. May be repeated.")] = None,
    repo_id: Annotated[
        str | None, Option(help="The Hub id that the card's code loads.", show_default="the folder's name")
    ] = None,
    license: Annotated[
        str | None, Option(help="The Hub's id for a licence.", show_default="that of the source models, if they agree")
    ] = None,
    max_new_tokens: MaxNewTokens = 48,
    column: Column = None,
    parents: Parents = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Write a folder's model card, and its handler for Inference Endpoints."""
    written = oblivion.card(
        model,
        data=data,
        prompts=prompts or [],
        repo_id=repo_id,
        license=license,
        max_new_tokens=max_new_tokens,
        column=column,
        parents=parents or [],
        device=device,
        dtype=dtype,
    )
    note(f"Wrote {written}.")


def publish(
    model: ModelFolder,
    repo_id: Annotated[str, Argument(help="The Hub repository, such as name/model.")],
    public: Annotated[bool, Option("--public/--private", help="Whether anyone can see it.")] = False,
) -> None:
    """Check that a folder loads with its own code, and upload it to the Hub."""
    print(oblivion.publish(model, repo_id, public=public))
