"""The Markdown of a model card. Whatever a user or a model wrote goes into it as code, and so stays text."""

import re
from dataclasses import dataclass
from typing import Any

import yaml
from transformers import PreTrainedConfig

from ..fusing.recipe import SeamRecipe
from ..inspecting.inspection import Inspection
from ..training.evaluation import describe
from ..utils.models import seams_of

PICTURE = "stack.svg"
NAME_LINE = "name = {!r}\n"


@dataclass(frozen=True)
class Parent:
    """A model whose weights are in this one. Only one from the Hub has a `revision`."""

    role: str
    name: str
    revision: str | None
    license: str | None


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _block(text: str, language: str = "text") -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def _code(text: str) -> str:
    text = " ".join(text.split()).replace("|", "\\|")  # a bar would end a table's cell
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text}`"


def _recipe(config: PreTrainedConfig) -> str:
    seams = [
        {key: getattr(seam, key) for key in SeamRecipe.model_fields if getattr(seam, key) is not None}
        for seam in config.seams
    ]
    recipe = {"host": config.host, "revision": config.revision, "seams": seams}
    return yaml.safe_dump(
        {key: x for key, x in recipe.items() if x is not None}, sort_keys=False, allow_unicode=True
    ).strip()


def _snippet(name: str, prompt: str, chat: bool) -> str:
    inputs = f'tokenizer({prompt!r}, return_tensors="pt")'
    if chat:
        inputs = 'tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")'
    return (
        f"from transformers import AutoModelForCausalLM, AutoTokenizer\n\n{NAME_LINE.format(name)}"
        'model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True, device_map="auto")\n'
        "tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=True)\n"
        + f'messages = [{{"role": "user", "content": {prompt!r}}}]\n'
        * chat
        + f"inputs = {inputs}\n"
        "output = model.generate(**inputs.to(model.device), max_new_tokens=40)\n"
        "print(tokenizer.decode(output[0], skip_special_tokens=True))"
    )


def card_text(
    name: str,
    config: PreTrainedConfig,
    inspection: Inspection,
    parents: list[Parent],
    examples: list[tuple[str, str]],
    scores: tuple[str, dict[str, Any]] | None,
    chat: bool,
) -> str:
    """`examples` are prompts with the model's replies, and `scores` a data file's name with what `eval` gave."""
    seams = seams_of(config)
    kind = (
        "A fusion: layers of donor models, spliced into a host model"
        if seams
        else f"A {_code(config.model_type)} model"
    )
    parts = [
        f"# {_code(name)}",
        f"{kind}. It has {inspection.parameters:,} parameters in {inspection.dtype}, and was made with Oblivion.",
        *([f"It is a {seams[0].control} control, made only to compare with."] if seams and seams[0].control else []),
        f"![The layer stack]({PICTURE})",
        "## Use",
        "It needs Transformers 5.24 or later, and runs the code in this repository.",
        _block(_snippet(name, examples[0][0], chat), "python"),
        'For Inference Endpoints, `handler.py` takes `{"inputs": text or messages, "parameters": {...}}`.',
        "## Examples",
        "The model wrote these by greedy decoding. The Hub shows a live widget only while a provider serves the model, "
        "and otherwise shows these recorded outputs.",
    ]
    for prompt, reply in examples:
        parts += ["Prompt:", _block(prompt), "Output:", _block(reply)]
    parts.append("## Results")
    if scores is None:
        parts.append("None were measured.")
    else:
        caveat = " A share is how much the loss rises with that gate closed. Only a control shows the donor's part."
        parts += [
            f"`oblivion eval` on {_code(scores[0])}, in nats per token.{caveat * bool(seams)}",
            _block(describe(scores[1])),
        ]
    if parents:
        rows = [
            f"| {_code(x.role)} | {_code(x.name)} | {_code(x.revision) if x.revision else 'a local folder'} | "
            f"{_code(x.license) if x.license else 'not stated'} |"
            for x in parents
        ]
        table = "\n".join(["| Part | Model | Revision | Licence |", "|---|---|---|---|", *rows])
        parts += ["## Parents", "This model holds their weights, so their licences apply to it.", table]
    if seams:
        parts += ["## Recipe", _block(_recipe(config), "yaml")]
    return "\n\n".join(parts) + "\n"
