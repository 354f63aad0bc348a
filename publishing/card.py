"""`oblivion card`: write a folder's model card, and the files that Inference Endpoints need.

This file gathers the facts, by running the model and reading its parents' cards, and writes the files without losing
any that a user edited. card_text.py turns the facts into Markdown.

A model's parents are the models whose weights it holds. In a fusion those are the host, and the donors that are joined
to it, each by a seam. An extracted folder comes from `oblivion extract`: it holds a fusion's recipe and trained
tensors, and none of its parents' weights.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, hf_hub_download, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from transformers import PreTrainedConfig
from transformers.utils import CONFIG_NAME

from ..base_errors import InputError
from ..checkpoints.code import HANDLER, export_code
from ..checkpoints.source import Source
from ..checkpoints.upgrade import backup_path, bring_up_to_date, model_folder
from ..evaluating.evaluation import compare
from ..evaluating.evaluation import eval as evaluate
from ..evaluating.results import EvalResult
from ..fusing.extract import RECIPE_FILE
from ..fusing.fuse import fuse
from ..inspecting.inspection import inspect
from ..serving.sampling import Sampling
from ..serving.terminal import load_generator
from ..utils.console import note, progress
from ..utils.files import PathLike, write_text
from ..utils.models import modalities, seams_of
from .card_text import NAME_LINE, PICTURE, CardFacts, Example, Parent, card_metadata, card_text
from .picture import draw_stack

README = "README.md"
DEFAULT_QUESTIONS = ("What is a prime number?", "Name three colours.")  # for a model with a chat template
DEFAULT_TEXTS = ("The capital of France is", "def read_lines(path):")  # for one without
EXAMPLE_TOKENS = 48
LICENSE_KEYS = ("license", "license_name", "license_link")

# A card ends with a checksum of its text, which shows whether anyone has edited it since.
CHECKSUM_PREFIX = "<!-- Written by `oblivion card`: "
# The line of the card's snippet that names the model. It follows the imports.
NAME_LINE_PATTERN = re.compile(r"(?:(?<=, AutoTokenizer\n\n)|(?<=import oblivion\n\n))name = .*\n")


def card(
    model: PathLike,
    *,
    data: Any = None,
    prompts: Sequence[str] = (),
    repo_id: str | None = None,
    license: str | None = None,
    max_new_tokens: int = EXAMPLE_TOKENS,
    column: str | None = None,
    parents: Sequence[PathLike] = (),
    device: str | None = None,
    dtype: str | None = None,
) -> Path:
    """Write README.md, a picture of the stack, and the files for an endpoint into the folder `model`.

    A file that someone else wrote or edited is kept, with `.previous` added to its name. If the folder's code is not
    today's, it is first upgraded as by `upgrade`, which runs it to compare the logits.

    Args:
        model: A folder. One from `oblivion extract` is rebuilt in a temporary folder, and gets no endpoint.
        data: Held-out data on which to measure the card's results, as `eval` does.
        prompts: For the widget's examples. A model with a chat template gets each as a user's message.
        repo_id: The name that the snippet loads, by default the folder's. `publish` sets it by itself.
        license: The Hub's id for the licence. By default the parents', if they all have the same.
        max_new_tokens: The length of the examples' outputs.
        column: The data's column to read, if it has none of the usual forms.
        parents: The folders of parents that have moved since they were fused.
        device: Where the model runs. By default, the GPUs if there are any.
        dtype: The dtype in which the model runs.
    """
    if column is not None and data is None:
        raise InputError("--column names a column of the data for --data, and there is none.")
    extracted = is_extracted(model)
    folder = Path(model).expanduser() if extracted else model_folder(model)
    if not extracted:
        bring_up_to_date(folder)  # the examples and results are those of today's code, and the handler needs it too

    with runnable(folder) as runnable_folder:
        source = Source(runnable_folder, device=device, dtype=dtype)
        results = _measure(source, data, column, parents)
        name = repo_id or folder.resolve().name
        readme = write_card(folder, source, results, name, prompts, max_new_tokens, license)
    if not extracted:
        _add_endpoint(folder, source.config)
    return readme


def write_card(
    folder: Path,
    source: Source,
    results: EvalResult,
    name: str,
    prompts: Sequence[str] = (),
    max_new_tokens: int = EXAMPLE_TOKENS,
    license: str | None = None,
) -> Path:
    """Write README.md and its picture into `folder`. `source` is its model, or one that computes the same."""
    facts = CardFacts(
        name=name,
        config=source.config,
        examples=_write_examples(source, prompts, max_new_tokens),
        parents=_list_parents(source.config),
        inspection=inspect(source.name),
        results=results,
        is_extracted=is_extracted(folder),
    )
    text = card_text(facts)
    metadata = card_metadata(facts, license)

    write_text(folder / PICTURE, draw_stack(source.config))
    readme = folder / README
    content = _add_checksum(str(ModelCard(f"---\n{metadata.to_yaml()}\n---\n\n{text}")))
    if _read_unedited_card(readme) is None:
        _write_with_backup(readme, content)
    else:
        write_text(readme, content)
    return readme


def is_extracted(model: object) -> bool:
    """Whether `model` is the path of a folder that holds a recipe with its trained tensors, and no whole model."""
    if not isinstance(model, str | os.PathLike):
        return False
    folder = Path(model).expanduser()
    return (folder / RECIPE_FILE).is_file() and not (folder / CONFIG_NAME).exists()


@contextmanager
def runnable(folder: Path) -> Iterator[Path]:
    """Yield a folder with the whole model: `folder` itself or, if that is extracted, a temporary rebuild of it."""
    if not is_extracted(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="oblivion-") as scratch:
        yield fuse(folder / RECIPE_FILE, Path(scratch, folder.resolve().name))


def rename_in_card(folder: Path, repo_id: str) -> None:
    """Make the snippet in the folder's card load `repo_id`. A card that no one had edited still counts as unedited."""
    readme = folder / README
    unedited = _read_unedited_card(readme)
    text = unedited or readme.read_text(encoding="utf-8-sig")
    # A function as the replacement keeps `re` from reading backslashes in the name.
    renamed = NAME_LINE_PATTERN.sub(lambda _: NAME_LINE.format(repo_id), text, count=1)
    if renamed != text:
        write_text(readme, _add_checksum(renamed) if unedited else renamed)


def requirements(config: PreTrainedConfig) -> list[str]:
    """What a machine must install to run a model as remote code."""
    packages = ["accelerate>=1.15", "torch>=2.11", "transformers>=5.24"]
    if modalities(config):
        packages += ["av>=14.2", "pillow>=11.3", "torchvision"]
    return packages


def _measure(source: Source, data: object, column: str | None, parents: Sequence[PathLike]) -> EvalResult:
    """The result of `eval` if there is data. Without, a fusion is still compared with its parents in size and speed."""
    if data is not None:
        return evaluate(source.name, data, column=column, parents=parents, device=source.device, dtype=source.dtype)
    if seams_of(source.config):
        return EvalResult(models=compare(source, parents))
    return EvalResult()


def _write_examples(source: Source, prompts: Sequence[str], max_new_tokens: int) -> list[Example]:
    """Have the model answer each prompt, greedily."""
    generator = load_generator(source)
    is_chat = generator.encoder.has_chat_template
    if isinstance(prompts, str):
        prompts = [prompts]
    elif not prompts:
        prompts = DEFAULT_QUESTIONS if is_chat else DEFAULT_TEXTS

    examples = []
    with progress("Writing examples", len(prompts)) as advance:
        for prompt in prompts:
            reply = generator.reply(
                [{"role": "user", "content": prompt}] if is_chat else prompt, Sampling(max_new_tokens)
            )
            examples.append(Example(prompt, reply.text, is_chat))
            advance(1)
    return examples


def _list_parents(config: PreTrainedConfig) -> list[Parent]:
    """The parents that the config names: a fusion's host and donors, or those that `attach` or `distill` used."""
    parents = []

    def add(role: str, name: str | None, revision: str | None) -> None:
        if name:
            parents.append(Parent(role, name, revision, _read_license(name, revision)))

    add("host", getattr(config, "host", None), getattr(config, "revision", None))
    for seam in seams_of(config):
        add(f"seam {seam.name}", seam.donor, seam.revision)
    for name, revision in getattr(config, "parents", {}).items():
        add("base", name, revision)
    for name, revision in getattr(config, "teachers", {}).items():
        add("teacher", name, revision)
    return parents


def _read_license(name: str, revision: str | None) -> dict[str, str]:
    """The licence fields of a parent's card on the Hub. A parent with no revision was a local folder, and has none."""
    if not revision:
        return {}
    try:
        metadata = ModelCard.load(hf_hub_download(name, README, revision=revision)).data.to_dict()
    except (EntryNotFoundError, HfHubHTTPError, OSError, ValueError, yaml.YAMLError):
        note(f"The card of {name} cannot be read, so its licence is not stated.")
        return {}
    fields = {key: metadata[key] for key in LICENSE_KEYS if metadata.get(key)}
    link = fields.get("license_link")
    if link and "://" not in str(link):  # it names a file in the parent's repository, which ours does not have
        fields["license_link"] = hf_hub_url(name, str(link), revision=revision)
    return fields


def _add_endpoint(folder: Path, config: PreTrainedConfig) -> None:
    """Write the handler, the code that it runs, and the list of packages that the model needs."""
    export_code(folder, endpoint=True)
    _write_with_backup(folder / HANDLER, Path(__file__).with_name(HANDLER).read_text(encoding="utf-8"))
    packages = "".join(f"{package}\n" for package in requirements(config))
    _write_with_backup(folder / "model_requirements.txt", packages)

    # An earlier release wrote that list as requirements.txt. An endpoint installs a file of that name beside its
    # own toolkit, which breaks with our version of Transformers.
    old_list = folder / "requirements.txt"
    if old_list.is_file() and old_list.read_bytes() == packages.encode():
        old_list.unlink()


def _add_checksum(text: str) -> str:
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n") + "\n\n"
    checksum = hashlib.sha256(text.encode()).hexdigest()[:12]
    return f"{text}{CHECKSUM_PREFIX}{checksum} -->\n"


def _read_unedited_card(path: Path) -> str | None:
    """A card's text without its checksum, or None unless `oblivion card` wrote it and no one has edited it."""
    if not path.is_file():
        return None
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    body = text.rpartition(CHECKSUM_PREFIX)[0]
    if body and _add_checksum(body) == text:
        return body
    return None


def _write_with_backup(path: Path, text: str) -> None:
    """Write a file. If one with other contents is there, keep that under another name."""
    if path.exists() and path.read_bytes() != text.encode():
        backup = backup_path(path)
        backup.write_bytes(path.read_bytes())
        note(f"The earlier {path.name} is kept as {backup.name}.")
    write_text(path, text)
