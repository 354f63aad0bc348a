"""The arguments and options that several commands share, as types that Typer reads, and the parsers for two of them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..base_errors import InputError

DATA_HELP = "A file, a folder, or a Hub data set as NAME, NAME:CONFIG or NAME:CONFIG@SPLIT. May be repeated."
COUNT_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9}

Model = Annotated[str, Argument(help="A model folder or Hub id.")]
ModelFolder = Annotated[Path, Argument(help="A model folder.")]
NewFolder = Annotated[Path, Argument(help="The folder to create.")]

Data = Annotated[list[str], Option(help=DATA_HELP)]
Column = Annotated[str | None, Option(help="The column to read as text, if the data has none of the usual columns.")]
SeqLen = Annotated[
    int | None,
    Option(
        help="The most tokens in a row. A longer text is cut into rows, and a longer conversation is skipped.",
        show_default="512 for text, the model's context for conversations",
    ),
]

Device = Annotated[str | None, Option(help="Where to run, such as cpu or cuda:1.", show_default="the GPUs, if any")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16.", show_default="the model's")]
Quantize = Annotated[str | None, Option(help="Hold the weights in 8bit or 4bit. That saves memory, and costs time.")]
Gates = Annotated[
    list[str] | None,
    Option(
        "--gate",
        help="Scale the effect of the models that were fused in. 0 turns them off. Give one NUMBER for all, or "
        "NAME=NUMBER for the recipe's entry of that name, which may be repeated.",
    ),
]
Parents = Annotated[
    list[Path] | None,
    Option("--parent", help="The folder of a model that this one was made from, if it has moved. May be repeated."),
]

System = Annotated[str | None, Option(help="A system message.")]
MaxNewTokens = Annotated[int, Option(help="The most tokens in a reply.")]
Temperature = Annotated[float, Option(help="The sampling temperature. 0 is greedy.")]
TopP = Annotated[float | None, Option(help="Nucleus sampling. It needs a temperature above 0.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]


def parse_count(text: str) -> float:
    """Read a number that may end in k, M or B, such as `50M`."""
    text = text.strip()
    suffix = text[-1:].lower()
    if suffix in COUNT_SUFFIXES:
        return float(text[:-1]) * COUNT_SUFFIXES[suffix]
    return float(text)


def parse_gates(texts: list[str] | None) -> float | dict[str, float] | None:
    """Turn the values of `--gate` into the `gates` argument: one number, or a number for each name."""
    if not texts:
        return None
    refusal = InputError(f"--gate takes one number, or NAME=NUMBER once for each seam, not {texts}.")
    gates = {}
    for text in texts:
        name, _, number = text.rpartition("=")
        try:
            gates[name.strip()] = float(number)
        except ValueError:
            raise refusal from None
    if len(gates) < len(texts):  # a name came twice
        raise refusal
    if "" not in gates:
        return gates
    if len(gates) > 1:  # a bare number beside named ones
        raise refusal
    return gates[""]
