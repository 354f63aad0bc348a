"""The commands. Each calls the Python function of the same name, which is imported only then."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import oblivion

from ..base_errors import InputError, brief
from ..utils.console import note

app = typer.Typer(
    help="Fuse donor LLMs into a host LLM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[str, Argument(help="A model folder or Hub id.")]
Folder = Annotated[Path, Argument(help="A model folder.")]
Host = Annotated[str, Option(help="The address to listen on. Whoever can reach it can use the model.")]
DATA = "A file, a folder, or a Hub data set as NAME[:CONFIG][@SPLIT]. May be repeated."
Data = Annotated[list[str], Option(help=DATA)]
Column = Annotated[str | None, Option(help="The data's column to read, if it has none of the usual forms.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1.", show_default="the GPUs, if any")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16.", show_default="the model's")]
Gates = Annotated[list[str] | None, Option("--gate", help="A number for all seams, or NAME=NUMBER. May be repeated.")]
Parents = Annotated[list[Path], Option("--parent", help="A parent's folder, if it has moved. May be repeated.")]
System = Annotated[str | None, Option(help="A system message.")]
TopP = Annotated[float | None, Option(help="Sample from the likeliest tokens that add up to this.")]
SeqLen = Annotated[int | None, Option(help="The most tokens in a row.", show_default="512")]
BatchSize = Annotated[int, Option(help="Rows at a time.")]
MaxNewTokens = Annotated[int, Option(help="The most tokens in a reply.")]
Temperature = Annotated[float, Option(help="0 is greedy.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]


def _count(text: str) -> float:
    """A number, perhaps with k, M or B after it."""
    scale = {"k": 1e3, "m": 1e6, "b": 1e9}.get(text.strip()[-1:].lower())
    return float(text.strip()[:-1]) * scale if scale else float(text)


def _gated(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with the texts of `--gate` read."""
    pairs = [text.rpartition("=")[::2] for text in options["gates"] or []]
    try:
        gates = {name.strip(): float(number) for name, number in pairs}
    except ValueError:
        gates = {}
    if len(gates) != len(pairs) or ("" in gates and len(gates) > 1):
        raise InputError(f"--gate takes one number, or NAME=NUMBER once for each seam, not {options['gates']}.")
    return options | {"gates": gates.get("", gates or None)}


@app.command()
def scan(
    host: Model,
    donor: Model,
    data: Data,
    out: Annotated[Path, Option(help="The recipe to write. A heat map is drawn beside it.")] = Path("scan.yaml"),
    budget: Annotated[
        float | None, Option(help="The most parameters to add, such as 50M.", parser=_count, metavar="COUNT")
    ] = None,
    tokens: Annotated[int, Option(help="How many tokens to fit and score on.")] = 24_000,
    column: Column = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Say how best to use a donor with a host, and write that recipe."""
    print(oblivion.scan(**locals()))
    note(f"Wrote {out} and {out.with_suffix('.svg')}.")


@app.command()
def fuse(
    recipe: Annotated[Path, Argument(help="A YAML recipe.")],
    out: Annotated[Path, Argument(help="The folder to create.")],
    calibrate: Annotated[
        list[str] | None, Option(help=f"Data on which to fit votes and input stitches. {DATA}")
    ] = None,
    calibration_tokens: Annotated[int, Option(help="How many tokens the fit uses.")] = 65_536,
    column: Column = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Build a checkpoint from a host and its donors."""
    note(f"Wrote {oblivion.fuse(**locals())}.")


@app.command()
def extract(model: Model, out: Annotated[Path, Argument(help="The folder to create.")], parents: Parents = []) -> None:
    """Write a fusion's recipe and trained tensors alone, from which `fuse` makes it again."""
    note(f"Wrote {oblivion.extract(**locals())}.")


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
    vision: Annotated[bool, Option(help="Attach Muse Spark's vision tower.")] = True,
    audio: Annotated[bool, Option(help="Attach its audio tower.")] = True,
    vision_encoder: Annotated[str | None, Option(help="A pretrained one, such as facebook/dinov2-small.")] = None,
    audio_encoder: Annotated[str | None, Option(help="A pretrained one, such as openai/whisper-tiny.")] = None,
    image_tokens: Annotated[int | None, Option(help="For each picture: a square number.", show_default="64")] = None,
) -> None:
    """Give a text model or a fusion sight and hearing: from pretrained encoders, or Muse Spark's towers."""
    note(f"Wrote {oblivion.attach(**locals())}.")


@app.command()
def train(
    model: Model,
    data: Data,
    out: Annotated[Path, Option(help="The folder to create.")],
    tokens: Annotated[int | None, Option(help="How many tokens to train on.", show_default="one pass")] = None,
    seq_len: SeqLen = None,
    batch_size: Annotated[int | None, Option(help="Rows in a step, on each rank.", show_default="1 to 4")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak rate.", show_default="to suit each part")] = None,
    full: Annotated[bool, Option("--full", help="Train everything, not stitches and attached towers alone.")] = False,
    lora: Annotated[bool, Option("--lora", help="Train LoRA on the text layers, and merge it in.")] = False,
    lora_rank: Annotated[int, Option(help="Its rank.")] = 16,
    input_stitches: Annotated[bool, Option("--input-stitches", help="Train them even if calibrated.")] = False,
    control: Annotated[str | None, Option(help="Train a fusion's control: no-donor or random-donor.")] = None,
    quantize: Annotated[str | None, Option(help="Hold the frozen layers in 4bit or 8bit.")] = None,
    shard: Annotated[bool, Option("--shard", help="Spread the weights over the ranks, with FSDP2.")] = False,
    packing: Annotated[bool, Option(help="Put short documents together, where that is safe.")] = True,
    activation_checkpointing: Annotated[
        bool, Option("--activation-checkpointing", help="Trade time for memory.")
    ] = False,
    save_minutes: Annotated[float, Option(help="The time between checkpoints.")] = 2.0,
    seed: Annotated[int, Option(help="Sets the order of the rows.")] = 0,
    epochs: Annotated[float | None, Option(help="How many passes to make, in place of --tokens.")] = None,
    eval_data: Annotated[
        list[str] | None, Option(help="Data to score before and after.", show_default="held-out rows")
    ] = None,
    column: Column = None,
    report_to: Annotated[list[str], Option(help="A tracker, such as tensorboard. May be repeated.")] = [],
    device: Device = None,
    dtype: Dtype = None,
    anchor: Annotated[bool, Option(help="Keep seams from changing the host on unrelated text and media.")] = True,
) -> None:
    """Train a fusion's seams, LoRA, or a whole model. Run it again to resume."""
    note(f"Wrote {oblivion.train(**locals())}.")


@app.command()
def place(
    model: Model,
    out: Annotated[Path, Argument(help="The folder to create.")],
    data: Data,
    ranks: Annotated[int, Option(help="How many ranks will share the experts.")],
    column: Column = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Renumber a model's experts, so that expert parallelism loads the ranks evenly."""
    note(f"Wrote {oblivion.place(**locals())}.")


@app.command("eval")
def evaluate(
    model: Model,
    data: Data,
    seq_len: SeqLen = None,
    batch_size: BatchSize = 4,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    column: Column = None,
    gates: Gates = None,
    parents: Parents = [],
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Report the loss on held-out data, and show a fusion beside its parents."""
    result = oblivion.eval(**{name: x for name, x in _gated(locals()).items() if name != "as_json"})
    from ..training.evaluation import describe

    print(json.dumps(result) if as_json else describe(result))


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, Argument(help="The text to continue.")],
    images: Annotated[list[Path], Option("--image", help="A picture to ask about. May be repeated.")] = [],
    videos: Annotated[list[Path], Option("--video", help="Likewise, a video.")] = [],
    audio: Annotated[list[Path], Option(help="Likewise, a sound file.")] = [],
    max_new_tokens: MaxNewTokens = 128,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    system: System = None,
    top_p: TopP = None,
    gates: Gates = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Continue a prompt, or answer a question about media."""
    oblivion.generate(**_gated(locals()), stream=True)
    print()


@app.command()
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
) -> None:
    """Talk with a model, which streams its replies."""
    oblivion.chat(**_gated(locals()))


@app.command()
def inspect(
    model_or_recipe: Annotated[str, Argument(help="A model folder, a Hub id or a recipe.")],
    context: Annotated[int | None, Option(help="Tokens for the cache figure.", show_default="8192")] = None,
    gpus: Annotated[str | None, Option(help="Such as 4x80GB: show the placement, and what fits.")] = None,
) -> None:
    """Draw the layer stack, and count parameters and memory, without loading weights."""
    print(oblivion.inspect(**locals()))


@app.command()
def upgrade(model: Folder) -> None:
    """Give an older folder today's code, if the logits agree. This runs the folder's own code."""
    oblivion.upgrade(model)


@app.command()
def card(
    model: Folder,
    data: Annotated[list[str] | None, Option(help=f"Held-out data on which to measure results. {DATA}")] = None,
    prompts: Annotated[list[str], Option("--prompt", help="An example's prompt. May be repeated.")] = [],
    repo_id: Annotated[str | None, Option(help="The name that the snippet loads.", show_default="the folder's")] = None,
    license: Annotated[str | None, Option(help="The Hub's id for it.", show_default="the parents'")] = None,
    max_new_tokens: MaxNewTokens = 48,
    column: Column = None,
    parents: Parents = [],
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Write a folder's model card, and its handler for Inference Endpoints."""
    note(f"Wrote {oblivion.card(**locals())}.")


@app.command()
def publish(
    model: Folder,
    repo_id: Annotated[str, Argument(help="Such as name/model.")],
    public: Annotated[bool, Option("--public/--private", help="Who can see it.")] = False,
) -> None:
    """Check that a folder loads, and upload it to the Hub."""
    print(oblivion.publish(**locals()))


@app.command()
def serve(
    model: Model,
    host: Host = "127.0.0.1",
    port: int = 8000,
    gates: Gates = None,
    device: Device = None,
    dtype: Dtype = None,
    api_key: Annotated[str | None, Option(envvar="OBLIVION_API_KEY", help="What clients must send.")] = None,
    max_requests: Annotated[int, Option(help="The most replies in progress or waiting. More get a 429.")] = 256,
) -> None:
    """Serve an OpenAI-compatible endpoint."""
    oblivion.serve(**_gated(locals()))


@app.command("app")
def page(
    model: Model,
    host: Host = "127.0.0.1",
    port: int = 7860,
    space: Annotated[Path | None, Option(help="Write the page to this new folder, as a Space.")] = None,
    gates: Gates = None,
    system: System = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Serve a chat page, which shows a fusion beside its host."""
    if written := oblivion.app(**_gated(locals())):
        note(f"Wrote {written}.")


def main() -> None:
    """Run a command, and report bad input or a failing disk in one line."""
    # Transformers' load reports and advice on optional kernels would bury our own messages.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("DATASETS_VERBOSITY", "critical")
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # or page faults take a quarter of a step on the CPU
    try:
        app()
    except (InputError, OSError) as error:
        print(f"Error: {error if isinstance(error, InputError) else brief(error)}", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main()
