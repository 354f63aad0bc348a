"""The Markdown and the metadata of a model card, made from the facts that card.py has gathered.

Whatever a user or a model wrote goes into the Markdown as code, so that it is never read as markup.

A fusion is a host model joined by donor models, each through a seam. Host and donors are its parents.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData
from transformers import PreTrainedConfig

from ..base_families import is_own_config
from ..evaluating.results import comparison, describe, set_table
from ..fusing.recipe import recipe_of
from ..inspecting.inspection import Inspection
from ..utils.models import modalities, seams_of

PICTURE = "stack.svg"
NAME_LINE = "name = {!r}\n"  # in the snippet. `publish` rewrites it once the repository's name is known
HUB_METRICS = ("loss", "perplexity", "bits_per_byte")
USAGE = (
    "It needs Transformers 5.24 or later, and runs the code in this repository. For Inference Endpoints, `handler.py` "
    'takes `{"inputs": text or messages, "parameters": {...}}`.'
)
STOCK_USAGE = "It is an ordinary Transformers model, and needs no code from this repository."
EXTRACTED_USAGE = (
    "This repository holds only the recipe and the trained tensors. Oblivion rebuilds the model from its parents."
)


@dataclass(frozen=True)
class Parent:
    """A model whose weights are in this one."""

    role: str
    name: str
    revision: str | None  # None for a local folder
    license: dict[str, str]  # `license`, `license_name` and `license_link`, as far as its own card has them


@dataclass(frozen=True)
class Example:
    """A prompt, and what the model wrote for it."""

    prompt: str
    output: str
    is_chat: bool  # whether the prompt was sent as a user's message, and not as a text to continue


@dataclass(frozen=True)
class CardFacts:
    """All that a card says about a model."""

    name: str
    config: PreTrainedConfig
    examples: list[Example]
    parents: list[Parent]
    inspection: Inspection
    results: Mapping[str, Any]  # that of `oblivion eval`. Without data, at most its `models`
    is_extracted: bool  # whether the folder holds only a recipe and trained tensors, from `oblivion extract`

    @property
    def is_stock_student(self) -> bool:
        """Whether it comes from `oblivion distill`, and Transformers implements its architecture."""
        return hasattr(self.config, "teachers") and not is_own_config(self.config)


def card_text(facts: CardFacts) -> str:
    """The card's Markdown."""
    paragraphs = [
        *_introduction(facts),
        *_usage_section(facts),
        *_examples_section(facts.examples),
        *_results_section(facts),
    ]
    if facts.parents:
        paragraphs += _parents_section(facts.parents)
    if seams_of(facts.config):
        paragraphs += _recipe_section(facts.config)
    return "\n\n".join(paragraphs) + "\n"


def card_metadata(facts: CardFacts, license: str | None) -> ModelCardData:
    """The card's YAML header, which the Hub reads. Without `license`, the licence is the one that all parents share."""
    hub_parents = list(dict.fromkeys(parent.name for parent in facts.parents if parent.revision))
    license_fields: dict[str, Any] = {"license": license} if license else _shared_license(facts.parents)
    eval_results = None
    if "sets" in facts.results:
        eval_results = [
            EvalResult("text-generation", "custom", _data_name(facts.results), metric, facts.results[metric])
            for metric in HUB_METRICS
        ]
    metadata = ModelCardData(
        library_name=None if facts.is_extracted else "transformers",
        pipeline_tag="image-text-to-text" if "image" in modalities(facts.config) else "text-generation",
        tags=["oblivion"] if facts.is_extracted or facts.is_stock_student else ["custom_code", "oblivion"],
        base_model=hub_parents or None,
        widget=[_widget_entry(example) for example in facts.examples],
        model_name=facts.name,
        eval_results=eval_results,
        **license_fields,
    )
    if hub_parents and facts.is_extracted:
        metadata["base_model_relation"] = "adapter"
    elif hub_parents and hasattr(facts.config, "teachers"):
        metadata["base_model_relation"] = "finetune"
    elif len(hub_parents) > 1:
        metadata["base_model_relation"] = "merge"
    return metadata


def _data_name(results: Mapping[str, Any]) -> str:
    """What the card calls all of the data together. A set's name holds no local path."""
    return ", ".join(eval_set["name"] for eval_set in results["sets"])


def _shared_license(parents: list[Parent]) -> dict[str, str]:
    if parents and all(parent.license == parents[0].license for parent in parents):
        return parents[0].license
    return {}


def _widget_entry(example: Example) -> dict[str, Any]:
    output = {"text": example.output}
    if example.is_chat:
        return {"messages": [{"role": "user", "content": example.prompt}], "output": output}
    return {"text": example.prompt, "output": output}


def _introduction(facts: CardFacts) -> list[str]:
    seams = seams_of(facts.config)
    kind = "A fusion: a host model, joined by donor models" if seams else f"A {_code(facts.config.model_type)} model"
    size = f"{facts.inspection.parameters:,} parameters in {facts.inspection.dtype}"
    paragraphs = [f"# {_code(facts.name)}", f"{kind}. It has {size}, and was made with Oblivion."]
    if hasattr(facts.config, "teachers"):
        paragraphs.append(
            "It was distilled from a fusion: the base model learnt to predict as it did with its teachers."
        )
    if seams and seams[0].control:  # a control has the seams without their donors, to show what the donors add
        paragraphs.append(f"It is a {seams[0].control} control, made only to compare with.")
    paragraphs.append(f"![The layer stack]({PICTURE})")
    return paragraphs


def _usage_section(facts: CardFacts) -> list[str]:
    usage = USAGE
    if facts.is_extracted:
        usage = EXTRACTED_USAGE
    elif facts.is_stock_student:
        usage = STOCK_USAGE
    return ["## Use", usage, _code_block(_snippet(facts), "python")]


def _snippet(facts: CardFacts) -> str:
    """A program that loads the model and runs the first example."""
    auto_class = "AutoModelForCausalLM"
    trust = ", trust_remote_code=True"
    if facts.is_stock_student:
        trust = ""
        if modalities(facts.config):
            auto_class = "AutoModelForImageTextToText"
    import_transformers = f"from transformers import {auto_class}, AutoTokenizer"
    name_line = NAME_LINE.format(facts.name).rstrip("\n")
    if facts.is_extracted:
        lines = [
            "from huggingface_hub import snapshot_download",
            import_transformers,
            "",
            "import oblivion",
            "",
            name_line,
            'name = oblivion.fuse(snapshot_download(name) + "/recipe.yaml", "model")',
        ]
    else:
        lines = [import_transformers, "", name_line]
    lines += [
        f'model = {auto_class}.from_pretrained(name{trust}, device_map="auto")',
        f"tokenizer = AutoTokenizer.from_pretrained(name{trust})",
    ]
    example = facts.examples[0]
    if example.is_chat:
        lines += [
            f'messages = [{{"role": "user", "content": {example.prompt!r}}}]',
            'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
        ]
    else:
        lines.append(f'inputs = tokenizer({example.prompt!r}, return_tensors="pt")')
    lines += [
        "output = model.generate(**inputs.to(model.device), max_new_tokens=40)",
        "print(tokenizer.decode(output[0], skip_special_tokens=True))",
    ]
    return "\n".join(lines)


def _examples_section(examples: list[Example]) -> list[str]:
    paragraphs = [
        "## Examples",
        "The model wrote these by greedy decoding. The Hub shows a live widget only while a provider serves the model, "
        "and otherwise shows these recorded outputs.",
    ]
    for example in examples:
        paragraphs += ["Prompt:", _code_block(example.prompt), "Output:", _code_block(example.output)]
    return paragraphs


def _results_section(facts: CardFacts) -> list[str]:
    results = facts.results
    paragraphs = ["## Results"]
    if "verdict" in results:  # it names the user's models and files
        paragraphs.append(_code_block(describe({"verdict": results["verdict"]})))
    if "sets" in results:
        header, *rows = set_table(results["sets"])
        cells = [(_code(data) if data else "", _code(model), *figures) for data, model, *figures in rows]
        paragraphs.append(_table(header, cells))
    if "models" in results:
        header, *rows = comparison(results["models"])
        paragraphs += [
            _table(header, [(role, _code(name), *figures) for role, name, *figures in rows]),
            "Each parent is alone, with its own tokenizer. Times are for one row, where this card was written.",
        ]
    if "loss" not in results:
        return [*paragraphs, "No loss was measured."]

    caption = f"`oblivion eval` on {_code(_data_name(results))}, in nats per token."
    if seams_of(facts.config):
        caption += " `host_loss` is this model's loss with every gate closed."
        caption += " A share is how much the loss rises with that gate alone closed."
    losses = {key: value for key, value in results.items() if key not in ("verdict", "sets", "models")}
    return [*paragraphs, caption, _code_block(describe(losses))]


def _parents_section(parents: list[Parent]) -> list[str]:
    rows = []
    for parent in parents:
        revision = _code(parent.revision) if parent.revision else "a local folder"
        license = ", ".join(_code(str(value)) for value in parent.license.values())
        rows.append((_code(parent.role), _code(parent.name), revision, license or "not stated"))
    table = _table(["Part", "Model", "Revision", "Licence"], rows)
    return ["## Parents", "The model was made from their weights, so their licences apply to it.", table]


def _recipe_section(config: PreTrainedConfig) -> list[str]:
    donors = {seam.name: seam.donor for seam in config.seams}
    recipe = yaml.safe_dump(recipe_of(config, config.host, donors), sort_keys=False, allow_unicode=True)
    return ["## Recipe", _code_block(recipe.strip(), "yaml")]


def _fence(text: str, min_length: int) -> str:
    """A run of backticks that is longer than any in `text`, so that the text cannot close it."""
    longest_run = max((len(run) for run in re.findall("`+", text)), default=0)
    return "`" * max(min_length, longest_run + 1)


def _code_block(text: str, language: str = "text") -> str:
    fence = _fence(text, min_length=3)
    return f"{fence}{language}\n{text}\n{fence}"


def _code(text: str) -> str:
    """Inline code, on one line."""
    text = " ".join(text.split()).replace("|", "\\|")  # a bar would end a table's cell
    if "`" not in text:
        return f"`{text}`"
    fence = _fence(text, min_length=1)
    return f"{fence} {text} {fence}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
