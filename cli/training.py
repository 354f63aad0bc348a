"""The commands that train and score models. Their docstrings are their `--help`, and main.py registers them."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

import oblivion

from ..utils.console import note
from .options import (
    DATA_HELP,
    Column,
    Data,
    Device,
    Dtype,
    Gates,
    Model,
    NewFolder,
    Parents,
    Quantize,
    SeqLen,
    parse_gates,
)


def train(
    model: Model,
    data: Data,
    out: Annotated[Path, Option(help="The folder to create.")],
    tokens: Annotated[int | None, Option(help="How many tokens to train on.", show_default="one pass")] = None,
    epochs: Annotated[float | None, Option(help="How many passes to make, in place of --tokens.")] = None,
    eval_data: Annotated[
        list[str] | None, Option(help="Data to score before and after.", show_default="rows held out of --data")
    ] = None,
    column: Column = None,
    seq_len: SeqLen = None,
    batch_size: Annotated[
        int | None, Option(help="Rows in a step, on each rank.", show_default="1 to 4, or more in a long run on a GPU")
    ] = None,
    learning_rate: Annotated[float | None, Option(help="The peak rate.", show_default="to suit each part")] = None,
    full: Annotated[bool, Option("--full", help="Train every weight.")] = False,
    lora: Annotated[bool, Option("--lora", help="Also train LoRA on the text layers, and merge it in.")] = False,
    lora_rank: Annotated[int, Option(help="LoRA's rank.")] = 16,
    input_stitches: Annotated[
        bool,
        Option("--input-stitches", help="Train the maps into the borrowed layers, even if `fuse` calibrated them."),
    ] = False,
    anchor: Annotated[bool, Option(help="Keep a fusion's answers on unrelated text and media as they were.")] = True,
    control: Annotated[
        str | None,
        Option(help="Train a baseline: no-donor drops the borrowed layers, and random-donor gives them new weights."),
    ] = None,
    quantize: Annotated[str | None, Option(help="Hold the frozen layers in 4bit or 8bit.")] = None,
    shard: Annotated[bool, Option("--shard", help="Spread the weights over the ranks, with FSDP2.")] = False,
    packing: Annotated[bool, Option(help="Put several short documents in a row, where that is safe.")] = True,
    activation_checkpointing: Annotated[
        bool, Option("--activation-checkpointing", help="Save memory by recomputing layers in the backward pass.")
    ] = False,
    save_minutes: Annotated[float, Option(help="The time between checkpoints.")] = 2.0,
    seed: Annotated[int, Option(help="Sets the order of the rows, and dropout.")] = 0,
    report_to: Annotated[list[str] | None, Option(help="A tracker, such as tensorboard. May be repeated.")] = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Train a model. Run the same command again to resume.

    In a model from `fuse` or `attach`, only the new parts train by default,
    and the pretrained weights stay frozen. Any other model trains whole.
    """
    written = oblivion.train(
        model,
        data,
        out,
        tokens=tokens,
        epochs=epochs,
        eval_data=eval_data,
        column=column,
        seq_len=seq_len,
        batch_size=batch_size,
        learning_rate=learning_rate,
        full=full,
        lora=lora,
        lora_rank=lora_rank,
        input_stitches=input_stitches,
        anchor=anchor,
        control=control,
        quantize=quantize,
        shard=shard,
        packing=packing,
        activation_checkpointing=activation_checkpointing,
        save_minutes=save_minutes,
        seed=seed,
        report_to=report_to or [],
        device=device,
        dtype=dtype,
    )
    note(f"Wrote {written}.")


def distill(
    model: Model,
    out: Annotated[Path, Option(help="The folder to create.")],
    data: Annotated[
        list[str] | None,
        Option(help="Prompts, questions, conversations or text.", show_default="prompts that the fusion writes"),
    ] = None,
    eval_data: Annotated[
        list[str] | None, Option(help="Data for the verdict.", show_default="rows held out of the training data")
    ] = None,
    tokens: Annotated[
        int | None, Option(help="How many tokens to train on.", show_default="one pass, or 200,000 without data")
    ] = None,
    epochs: Annotated[float | None, Option(help="How many passes to make, in place of --tokens.")] = None,
    max_new_tokens: Annotated[int, Option(help="The most tokens in a reply that the fusion writes.")] = 512,
    full: Annotated[bool, Option("--full", help="Train every weight, in place of LoRA.")] = False,
    lora_rank: Annotated[int, Option(help="LoRA's rank.")] = 16,
    quantize: Annotated[str | None, Option(help="Hold the fusion and the frozen layers in 4bit or 8bit.")] = None,
    column: Column = None,
    seq_len: SeqLen = None,
    batch_size: Annotated[int | None, Option(help="Rows in a step, on each rank.", show_default="as in train")] = None,
    learning_rate: Annotated[
        float | None,
        Option(help="The peak rate.", show_default="as in train, or 0.3 of that if all replies are sampled"),
    ] = None,
    activation_checkpointing: Annotated[
        bool, Option("--activation-checkpointing", help="Save memory by recomputing layers in the backward pass.")
    ] = False,
    save_minutes: Annotated[float, Option(help="The time between checkpoints.")] = 2.0,
    seed: Annotated[int, Option(help="Sets the sampled text and the order of the rows.")] = 0,
    report_to: Annotated[list[str] | None, Option(help="A tracker, such as tensorboard. May be repeated.")] = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Turn a fusion into one ordinary model. Run the same command again to resume.

    The fusion's host learns to predict as the whole fusion does. The result has
    the host's architecture and cost, so llama.cpp and Ollama can run it.
    """
    written = oblivion.distill(
        model,
        out,
        data=data or None,
        eval_data=eval_data or None,
        tokens=tokens,
        epochs=epochs,
        max_new_tokens=max_new_tokens,
        full=full,
        lora_rank=lora_rank,
        quantize=quantize,
        column=column,
        seq_len=seq_len,
        batch_size=batch_size,
        learning_rate=learning_rate,
        activation_checkpointing=activation_checkpointing,
        save_minutes=save_minutes,
        seed=seed,
        report_to=report_to or [],
        device=device,
        dtype=dtype,
    )
    note(f"Wrote {written}.")


def evaluate(
    model: Model,
    data: Annotated[list[str] | None, Option(help=f"{DATA_HELP} Each is scored by itself.")] = None,
    tasks: Annotated[
        list[str] | None, Option(help="Tasks of lm-evaluation-harness, as in arc_easy,gsm8k, or their YAML files.")
    ] = None,
    limit: Annotated[
        int | None, Option(help="Score a random sample of so many rows of each data set and task.")
    ] = None,
    samples: Annotated[Path | None, Option(help="A JSON Lines file to write, with every model's answers.")] = None,
    max_new_tokens: Annotated[int, Option(help="The most tokens in a reply to a question of --data.")] = 512,
    shots: Annotated[
        int | None, Option(help="Solved examples before each question of --tasks.", show_default="the task's")
    ] = None,
    chat_template: Annotated[bool, Option(help="Put the prompts of --tasks in each model's chat template.")] = True,
    reuse: Annotated[bool, Option(help="Keep the parents' results, and use those that were kept.")] = True,
    seq_len: SeqLen = None,
    batch_size: Annotated[
        int | None, Option(help="How many rows to run at a time.", show_default="4 for the loss, up to 256 for answers")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    column: Column = None,
    gates: Gates = None,
    parents: Parents = None,
    device: Device = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
) -> None:
    """Measure accuracy and loss, and say whether a fusion is better than the models in it."""
    result = oblivion.eval(
        model,
        data or None,
        tasks=tasks or [],
        limit=limit,
        samples=samples,
        max_new_tokens=max_new_tokens,
        shots=shots,
        chat_template=chat_template,
        reuse=reuse,
        seq_len=seq_len,
        batch_size=batch_size,
        column=column,
        gates=parse_gates(gates),
        parents=parents or [],
        device=device,
        dtype=dtype,
        quantize=quantize,
    )
    if as_json:
        print(json.dumps(result))
        return
    from ..evaluating.results import describe  # it imports PyTorch, which `--help` must not wait for

    print(describe(result))


def place(
    model: Model,
    out: NewFolder,
    data: Data,
    ranks: Annotated[int, Option(help="How many ranks will share the experts.")],
    column: Column = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Renumber a model's experts, so that expert parallelism loads the ranks evenly."""
    written = oblivion.place(model, out, ranks=ranks, data=data, column=column, device=device, dtype=dtype)
    note(f"Wrote {written}.")
