"""`oblivion card`: write a folder's model card, and the files that Inference Endpoints need."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from transformers import PreTrainedConfig

from ..checkpoints.code import HANDLER, backup_name, export_code, other_code, replace_code
from ..checkpoints.source import Source
from ..checkpoints.upgrade import model_folder
from ..inspecting.inspection import inspect
from ..serving.terminal import load_generator
from ..training.evaluation import eval
from ..utils.console import note, progress
from ..utils.files import PathLike, write_text
from ..utils.models import modalities, seams_of
from .card_text import NAME_LINE, PICTURE, Parent, card_text
from .picture import draw_stack

README = "README.md"
SEAL = "<!-- Written by `oblivion card`: {} -->\n"
QUESTIONS = ("What is a prime number?", "Name three colours.")
OPENINGS = ("The capital of France is", "def read_lines(path):")


def card(
    model: PathLike,
    *,
    data: PathLike | None = None,
    prompts: Sequence[str] = (),
    repo_id: str | None = None,
    license: str | None = None,
    max_new_tokens: int = 48,
) -> Path:
    """Write README.md, a picture of the stack, handler.py and requirements.txt into the folder `model`.

    A file that someone else wrote or edited is kept, with `.previous` added to its name. So is the folder's code,
    if it is not today's, which then replaces it.

    Args:
        model: A folder.
        data: Held-out data on which to measure the card's results.
        prompts: For the widget's examples. A model with a chat template gets each as a user's message.
        repo_id: The name that the snippet loads, by default the folder's. `publish` sets it by itself.
        license: The Hub's id for the licence. By default the parents', if they all have the same.
        max_new_tokens: The length of the examples' outputs.
    """
    source = Source(folder := model_folder(model))
    config, name = source.config, repo_id or folder.resolve().name
    scores = None if data is None else (Path(data).resolve().name, eval(folder, data))
    generator, examples = load_generator(source), []
    chat = not generator.prompter.turn_end
    prompts = [prompts] if isinstance(prompts, str) else prompts or (QUESTIONS if chat else OPENINGS)
    asked = [[{"role": "user", "content": prompt}] if chat else prompt for prompt in prompts]
    with progress("Writing examples", len(asked)) as advance:
        for prompt, question in zip(prompts, asked, strict=True):
            examples.append((prompt, generator.reply(question, max_new_tokens=max_new_tokens).text))
            advance(1)

    parents = _parents(config)
    licenses = {parent.license for parent in parents}
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="image-text-to-text" if "image" in modalities(config) else "text-generation",
        tags=["custom_code", "oblivion"],
        license=license or (licenses.pop() if len(licenses) == 1 else None),
        base_model=list(dict.fromkeys(parent.name for parent in parents if parent.revision)) or None,
        widget=[
            {"messages" if chat else "text": x, "output": {"text": reply}}
            for x, (_, reply) in zip(asked, examples, strict=True)
        ],
        model_name=name,
        eval_results=scores
        and [EvalResult("text-generation", "custom", scores[0], key, scores[1][key]) for key in ("loss", "perplexity")],
    )
    if metadata.base_model and len(metadata.base_model) > 1:
        metadata["base_model_relation"] = "merge"
    text = card_text(name, config, inspect(folder), parents, examples, scores, chat)
    _add_endpoint(folder, config)
    write_text(folder / PICTURE, draw_stack(config))
    content = str(ModelCard(f"---\n{metadata.to_yaml()}\n---\n\n{text}"))
    _replace(folder / README, _sealed(content), ours=_unsealed(folder / README) is not None)
    return folder / README


def rename_in_card(folder: Path, repo_id: str) -> None:
    """Make the snippet of a card that we wrote load `repo_id`."""
    text, ours = (folder / README).read_text(encoding="utf-8-sig"), _unsealed(folder / README)
    line = re.compile(r"(?<=import AutoModelForCausalLM, AutoTokenizer\n\n)name = .*\n")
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
    _replace(folder / "requirements.txt", "".join(f"{line}\n" for line in requirements(config)))


def _license(name: str, revision: str | None) -> str | None:
    try:
        stated = revision and ModelCard.load(hf_hub_download(name, README, revision=revision)).data.license
    except (EntryNotFoundError, HfHubHTTPError, OSError, ValueError, yaml.YAMLError):
        note(f"The card of {name} cannot be read, so its licence is not stated.")
        return None
    return ", ".join(stated) if isinstance(stated, list) else stated


def _parents(config: PreTrainedConfig) -> list[Parent]:
    named = [("host", getattr(config, "host", None), getattr(config, "revision", None))]
    named += [(f"seam {seam.name}", seam.donor, seam.revision) for seam in seams_of(config)]
    named += [("base", name, revision) for name, revision in getattr(config, "parents", {}).items()]
    return [Parent(role, name, revision, _license(name, revision)) for role, name, revision in named if name]
