"""The Markdown of a model card. Whatever a user or a model wrote goes into it as code, and so stays text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml
from transformers import PreTrainedConfig

from ..fusing.recipe import recipe_of
from ..inspecting.inspection import Inspection
from ..training.evaluation import comparison, describe
from ..utils.models import seams_of

PICTURE = "stack.svg"
USE = (
    "It needs Transformers 5.24 or later, and runs the code in this repository. For Inference Endpoints, `handler.py` "
    'takes `{"inputs": text or messages, "parameters": {...}}`.'
)
SMALL_USE = (
    "This repository holds only the recipe and the trained tensors. Oblivion rebuilds the model from its parents."
)
NAME_LINE = "name = {!r}\n"


@dataclass(frozen=True)
class Parent:
    """A model whose weights are in this one. Only one from the Hub has a `revision`."""

    role: str
    name: str
    revision: str | None
    terms: dict[str, Any]  # license, license_name and license_link, as its card has them


@dataclass
class Results:
    """What `eval` gave on `data`, if there was any, and for a fusion its comparison with its parents."""

    data: str = ""
    scores: dict[str, Any] = field(default_factory=dict)
    models: list[dict[str, Any]] = field(default_factory=list)


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _block(text: str, language: str = "text") -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def _code(text: str) -> str:
    text = " ".join(text.split()).replace("|", "\\|")  # a bar would end a table's cell
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text}`"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _licence(terms: dict[str, Any]) -> str:
    return ", ".join(_code(str(x)) for x in terms.values()) or "not stated"


def _recipe(config: PreTrainedConfig) -> str:
    recipe = recipe_of(config, config.host, {seam.name: seam.donor for seam in config.seams})
    return yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True).strip()


def _snippet(name: str, prompt: str, chat: bool, is_small: bool) -> str:
    opening = f"from transformers import AutoModelForCausalLM, AutoTokenizer\n\n{NAME_LINE.format(name)}"
    if is_small:
        opening = "from huggingface_hub import snapshot_download\n" + opening.replace("\n\n", "\n\nimport oblivion\n\n")
        opening += 'name = oblivion.fuse(snapshot_download(name) + "/recipe.yaml", "model")\n'
    inputs = f'tokenizer({prompt!r}, return_tensors="pt")'
    if chat:
        inputs = 'tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")'
    return (
        f"{opening}"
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
    results: Results,
    chat: bool,
    is_small: bool,
) -> str:
    """`examples` are prompts with the model's replies, and a folder that `is_small` came from `oblivion extract`."""
    seams = seams_of(config)
    kind = "A fusion: a host model, joined by donor models" if seams else f"A {_code(config.model_type)} model"
    parts = [
        f"# {_code(name)}",
        f"{kind}. It has {inspection.parameters:,} parameters in {inspection.dtype}, and was made with Oblivion.",
        *([f"It is a {seams[0].control} control, made only to compare with."] if seams and seams[0].control else []),
        f"![The layer stack]({PICTURE})",
        "## Use",
        SMALL_USE if is_small else USE,
        _block(_snippet(name, examples[0][0], chat, is_small), "python"),
        "## Examples",
        "The model wrote these by greedy decoding. The Hub shows a live widget only while a provider serves the model, "
        "and otherwise shows these recorded outputs.",
    ]
    for prompt, reply in examples:
        parts += ["Prompt:", _block(prompt), "Output:", _block(reply)]
    parts.append("## Results")
    if results.models:
        header, *rows = comparison(results.models)
        parts.append(_table(header, ((role, _code(name), *figures) for role, name, *figures in rows)))
        parts.append("Each donor is alone, with its own tokenizer. Times are for one row, where this card was written.")
    if results.scores:
        caveat = " A share is how much the loss rises with that gate closed."
        parts += [
            f"`oblivion eval` on {_code(results.data)}, in nats per token.{caveat * bool(seams)}",
            _block(describe({key: x for key, x in results.scores.items() if key != "models"})),
        ]
    else:
        parts.append("No loss was measured.")
    if parents:
        rows = [
            (_code(x.role), _code(x.name), _code(x.revision) if x.revision else "a local folder", _licence(x.terms))
            for x in parents
        ]
        table = _table(["Part", "Model", "Revision", "Licence"], rows)
        parts += ["## Parents", "The model holds their weights, so their licences apply to it.", table]
    if seams:
        parts += ["## Recipe", _block(_recipe(config), "yaml")]
    return "\n\n".join(parts) + "\n"
