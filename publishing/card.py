"""`oblivion card`: write a folder's model card, and the files that Inference Endpoints need."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData, hf_hub_download, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from transformers import PreTrainedConfig
from transformers.utils import CONFIG_NAME

from ..base_errors import InputError
from ..checkpoints.code import HANDLER, backup_name, export_code, other_code, replace_code
from ..checkpoints.source import Source
from ..checkpoints.upgrade import model_folder
from ..data.documents import Documents
from ..fusing.extract import RECIPE
from ..fusing.fuse import fuse
from ..inspecting.inspection import inspect
from ..serving.terminal import load_generator
from ..training.evaluation import compare, evaluate
from ..utils.console import note, progress
from ..utils.files import PathLike, write_text
from ..utils.models import modalities, seams_of
from .card_text import NAME_LINE, PICTURE, Parent, Results, card_text
from .picture import draw_stack

README = "README.md"
SEAL = "<!-- Written by `oblivion card`: {} -->\n"
QUESTIONS = ("What is a prime number?", "Name three colours.")
OPENINGS = ("The capital of France is", "def read_lines(path):")


def card(
    model: PathLike,
    *,
    data: Any = None,
    prompts: Sequence[str] = (),
    repo_id: str | None = None,
    license: str | None = None,
    max_new_tokens: int = 48,
    column: str | None = None,
    parents: Sequence[PathLike] = (),
    device: str | None = None,
    dtype: str | None = None,
) -> Path:
    """Write README.md, a picture of the stack, and the files for an endpoint into the folder `model`.

    A file that someone else wrote or edited is kept, with `.previous` added to its name. So is the folder's code,
    if it is not today's, which then replaces it.

    Args:
        model: A folder. One from `oblivion extract` is rebuilt for the while, and gets no endpoint.
        data: Held-out data on which to measure the card's results.
        prompts: For the widget's examples. A model with a chat template gets each as a user's message.
        repo_id: The name that the snippet loads, by default the folder's. `publish` sets it by itself.
        license: The Hub's id for the licence. By default the parents', if they all have the same.
        max_new_tokens: The length of the examples' outputs.
        column: The data's column to read, if it has none of the usual forms.
        parents: The folders of donors that have moved since they were fused.
        device: By default, the GPUs if there are any.
        dtype: That in which the model runs.
    """
    if column is not None and data is None:
        raise InputError("--column names a column of the data for --data, and there is none.")
    documents = None if data is None else Documents(data, column, held_out=True)
    with runnable(model) as (folder, whole):
        source = Source(whole, device=device, dtype=dtype)
        name, results = repo_id or folder.resolve().name, Results()
        if documents is not None:
            results.data, results.scores = _data_name(data), evaluate(source, documents, parents)
        if seams_of(source.config):
            results.models = results.scores["models"] if results.scores else compare(source, parents)
        examples, chat = _examples(source, prompts, max_new_tokens)
        credited = _parents(source.config)
        text = card_text(name, source.config, inspect(whole), credited, examples, results, chat, whole != folder)
        metadata = _metadata(name, source.config, credited, license, examples, results, chat, whole != folder)
        if whole == folder:
            _add_endpoint(folder, source.config)
    write_text(folder / PICTURE, draw_stack(source.config))
    content = str(ModelCard(f"---\n{metadata.to_yaml()}\n---\n\n{text}"))
    _replace(folder / README, _sealed(content), ours=_unsealed(folder / README) is not None)
    return folder / README


def is_extracted(folder: Path) -> bool:
    """Whether this is a recipe with its trained tensors, and no whole model."""
    return (folder / RECIPE).is_file() and not (folder / CONFIG_NAME).exists()


@contextmanager
def runnable(model: PathLike) -> Iterator[tuple[Path, Path]]:
    """The folder, and the whole model that it holds or describes."""
    if not (isinstance(model, str | os.PathLike) and is_extracted(folder := Path(model).expanduser())):
        yield (folder := model_folder(model)), folder
        return
    with tempfile.TemporaryDirectory(prefix="oblivion-") as scratch:
        yield folder, fuse(folder / RECIPE, Path(scratch, folder.resolve().name))


def _data_name(data: Any) -> str:
    """Without the paths to it, which are not for the public."""
    names = [x for x in (data if isinstance(data, list | tuple) else [data]) if isinstance(x, str | os.PathLike)]
    is_local = (
        Path(str(x).rpartition("@")[0] or x).expanduser().exists() or Path(x).expanduser().exists() for x in names
    )
    return (
        ", ".join(Path(x).resolve().name if local else str(x) for x, local in zip(names, is_local, strict=True))
        or "unnamed data"
    )


def _examples(source: Source, prompts: Sequence[str], max_new_tokens: int) -> tuple[list[tuple[str, str]], bool]:
    """Prompts with the model's replies, and whether they were asked as a chat."""
    generator, examples = load_generator(source), []
    chat = not generator.prompter.turn_end
    prompts = [prompts] if isinstance(prompts, str) else prompts or (QUESTIONS if chat else OPENINGS)
    asked = [[{"role": "user", "content": prompt}] if chat else prompt for prompt in prompts]
    with progress("Writing examples", len(asked)) as advance:
        for prompt, question in zip(prompts, asked, strict=True):
            examples.append((prompt, generator.reply(question, max_new_tokens=max_new_tokens).text))
            advance(1)
    return examples, chat


def _metadata(
    name: str,
    config: PreTrainedConfig,
    parents: list[Parent],
    license: str | None,
    examples: list[tuple[str, str]],
    results: Results,
    chat: bool,
    is_small: bool,
) -> ModelCardData:
    terms = [{"license": license}] if license else [parent.terms for parent in parents] or [{}]
    metadata = ModelCardData(
        library_name=None if is_small else "transformers",
        pipeline_tag="image-text-to-text" if "image" in modalities(config) else "text-generation",
        tags=["oblivion"] if is_small else ["custom_code", "oblivion"],
        base_model=list(dict.fromkeys(parent.name for parent in parents if parent.revision)) or None,
        widget=[
            ({"messages": [{"role": "user", "content": x}]} if chat else {"text": x}) | {"output": {"text": reply}}
            for x, reply in examples
        ],
        model_name=name,
        eval_results=[
            EvalResult("text-generation", "custom", results.data, key, results.scores[key])
            for key in ("loss", "perplexity", "bits_per_byte")
            if results.scores
        ]
        or None,
        **terms[0] if all(x == terms[0] for x in terms) else {},
    )
    if metadata.base_model and (is_small or len(metadata.base_model) > 1):
        metadata["base_model_relation"] = "adapter" if is_small else "merge"
    return metadata


def rename_in_card(folder: Path, repo_id: str) -> None:
    """Make the snippet of a card that we wrote load `repo_id`."""
    text, ours = (folder / README).read_text(encoding="utf-8-sig"), _unsealed(folder / README)
    line = re.compile(r"(?:(?<=import AutoModelForCausalLM, AutoTokenizer\n\n)|(?<=import oblivion\n\n))name = .*\n")
    if (renamed := line.sub(lambda _: NAME_LINE.format(repo_id), ours or text, count=1)) != (ours or text):
        write_text(folder / README, _sealed(renamed) if ours else renamed)


def _sealed(text: str) -> str:
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n") + "\n\n"
    return text + SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:12])


def _unsealed(path: Path) -> str | None:
    """A card's text, if we wrote it and no one has edited it."""
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    body = text.rpartition(SEAL.partition("{")[0])[0]
    return body if body and _sealed(body) == text else None


def _replace(path: Path, text: str, ours: bool = False) -> None:
    if path.exists() and not ours and path.read_bytes() != text.encode():
        (kept := backup_name(path)).write_bytes(path.read_bytes())
        note(f"The earlier {path.name} is kept as {kept.name}.")
    write_text(path, text)


def requirements(config: PreTrainedConfig) -> list[str]:
    """What a machine must install to run a model as remote code."""
    media = ["av>=14.2", "pillow>=11.3", "torchvision"] if modalities(config) else []
    return ["accelerate>=1.15", "torch>=2.11", "transformers>=5.24", *media]


def _add_endpoint(folder: Path, config: PreTrainedConfig) -> None:
    if other_code(folder):  # the examples and results are those of today's code, and the handler needs it
        note(f"{folder} now has today's code. Its earlier code is kept in {replace_code(folder)}.")
    export_code(folder, endpoint=True)
    _replace(folder / HANDLER, Path(__file__).with_name(HANDLER).read_text(encoding="utf-8"))
    _replace(folder / "model_requirements.txt", needed := "".join(f"{line}\n" for line in requirements(config)))
    earlier = folder / "requirements.txt"  # an endpoint installs that one beside its toolkit, which this would break
    if earlier.is_file() and earlier.read_bytes() == needed.encode():
        earlier.unlink()


def _terms(name: str, revision: str | None) -> dict[str, str]:
    """What a parent's card says of its licence. A link to one of its own files is made to lead there."""
    try:
        stated = ModelCard.load(hf_hub_download(name, README, revision=revision)).data.to_dict() if revision else {}
    except (EntryNotFoundError, HfHubHTTPError, OSError, ValueError, yaml.YAMLError):
        note(f"The card of {name} cannot be read, so its licence is not stated.")
        return {}
    terms = {key: stated[key] for key in ("license", "license_name", "license_link") if stated.get(key)}
    if "://" not in str(terms.get("license_link", "://")):
        terms["license_link"] = hf_hub_url(name, str(terms["license_link"]), revision=revision)
    return terms


def _parents(config: PreTrainedConfig) -> list[Parent]:
    named = [("host", getattr(config, "host", None), getattr(config, "revision", None))]
    named += [(f"seam {seam.name}", seam.donor, seam.revision) for seam in seams_of(config)]
    named += [("base", name, revision) for name, revision in getattr(config, "parents", {}).items()]
    return [Parent(role, name, revision, _terms(name, revision)) for role, name, revision in named if name]
