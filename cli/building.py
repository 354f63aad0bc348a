"""The commands that plan, build and convert models. Their docstrings are their `--help`, and main.py registers them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import oblivion

from ..utils.console import note
from .options import DATA_HELP, Column, Data, Device, Dtype, Model, ModelFolder, NewFolder, Parents, parse_count


def scan(
    host: Annotated[str, Argument(help="The model to improve: a folder or Hub id.")],
    donor: Annotated[str, Argument(help="The model that might improve it.")],
    data: Data,
    out: Annotated[Path, Option(help="The recipe to write.")] = Path("scan.yaml"),
    budget: Annotated[
        float | None,
        Option(help="The most parameters to add to HOST, such as 50M.", parser=parse_count, metavar="COUNT"),
    ] = None,
    tokens: Annotated[int, Option(help="How many tokens to fit and score on.")] = 24_000,
    column: Column = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Say whether and how to fuse two models for your data, and write the recipe.

    It compares each model alone with a vote, in which both predict each token
    and their predictions are mixed. It tries each as the host: the model whose
    tokenizer and chat format a fusion keeps.

    If --budget is less than the donor's size, it also tries cuts, which run
    only some of the donor's layers, and draws them beside the recipe.
    """
    report = oblivion.scan(
        host, donor, data, out, budget=budget, tokens=tokens, column=column, device=device, dtype=dtype
    )
    print(report)
    if report.grid is not None:
        note(f"Drew the cuts in {out.with_suffix('.svg')}.")
    if report.recipe is None:
        note("Wrote no recipe, since there is no fusion to suggest.")
    elif report.recommendation in ("vote", "cut"):
        note(f"Wrote {out}. Build it with `oblivion fuse`.")
    else:
        note(f"Wrote {out}, in case you want to try a fusion anyway.")


def fuse(
    recipe: Annotated[Path, Argument(help="A YAML file like the one above.")],
    out: NewFolder,
    calibrate: Annotated[
        list[str] | None, Option(help=f"Data on which to fit votes, and to prepare cuts for training. {DATA_HELP}")
    ] = None,
    calibration_tokens: Annotated[int, Option(help="How many tokens the fit uses.")] = 65_536,
    column: Column = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Build one model from the models that a recipe names.

    The host is the model whose tokenizer and chat format the result keeps.
    Each entry of `seams` joins another model to it, which is called a donor:

        host: HuggingFaceTB/SmolVLM-256M-Instruct
        seams:
          - name: granite
            donor: ibm-granite/granite-4.0-350m

    That is a vote: both models predict each token, and their predictions are
    mixed. Their shares are fixed, unless you pass --calibrate to fit them.

    A cut runs only a range of the donor's layers, inside the host. It needs
    `oblivion train` afterwards. For a cut, add these keys to the entry:

            first_layer: 4    # of the donor, counted from 0
            last_layer: 29    # included
            after_layer: 3    # of the host
    """
    written = oblivion.fuse(
        recipe,
        out,
        calibrate=calibrate,
        calibration_tokens=calibration_tokens,
        column=column,
        device=device,
        dtype=dtype,
    )
    note(f"Wrote {written}.")


def extract(model: Model, out: NewFolder, parents: Parents = None) -> None:
    """Save only a model's recipe and trained tensors, from which `fuse` rebuilds it."""
    written = oblivion.extract(model, out, parents=parents or [])
    note(f"Wrote {written}.")


def adopt(
    source: Annotated[str, Argument(help="A published checkpoint: a folder or Hub id.")],
    out: NewFolder,
    revision: Annotated[str | None, Option(help="A Hub branch, tag or commit.")] = None,
) -> None:
    """Make RNJ-1, Step-3.5, Muse Spark or Qwen3-Omni load through Oblivion's code.

    The new folder links to the published weights where the disk allows.
    """
    written = oblivion.adopt(source, out, revision=revision)
    note(f"Wrote {written}.")


def attach(
    model: Model,
    out: NewFolder,
    towers: Annotated[
        str | None, Option(help="A Muse Spark checkpoint whose towers to copy.", show_default="random towers")
    ] = None,
    vision: Annotated[bool, Option(help="Attach Muse Spark's vision tower.")] = True,
    audio: Annotated[bool, Option(help="Attach Muse Spark's audio tower.")] = True,
    vision_encoder: Annotated[str | None, Option(help="A pretrained encoder, such as facebook/dinov2-small.")] = None,
    audio_encoder: Annotated[str | None, Option(help="A pretrained encoder, such as openai/whisper-tiny.")] = None,
    image_tokens: Annotated[
        int | None, Option(help="Tokens for each picture from --vision-encoder: a square number.", show_default="64")
    ] = None,
) -> None:
    """Give a text model sight and hearing.

    Name a pretrained encoder for either or both. Without one, the model gets
    Muse Spark's own encoders, which are called towers.
    """
    written = oblivion.attach(
        model,
        out,
        towers=towers,
        vision=vision,
        audio=audio,
        vision_encoder=vision_encoder,
        audio_encoder=audio_encoder,
        image_tokens=image_tokens,
    )
    note(f"Wrote {written}.")


def inspect(
    model_or_recipe: Annotated[str, Argument(help="A model folder, a Hub id or a recipe.")],
    context: Annotated[int | None, Option(help="The tokens in a row, for memory figures.", show_default="8192")] = None,
    gpus: Annotated[str | None, Option(help="Show what fits on these cards, such as 4x80GB.")] = None,
) -> None:
    """Draw a model's layers, and count its parameters and memory, without loading weights."""
    print(oblivion.inspect(model_or_recipe, context=context, gpus=gpus))


def upgrade(model: ModelFolder) -> None:
    """Replace the code in an older model folder with the installed code.

    This runs the folder's own code, to check that both give the same logits.
    """
    oblivion.upgrade(model)
