"""`oblivion publish`: check a folder as a stranger would load it, and upload it to the Hub."""

import copy
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import filter_repo_objects, httpx, validate_repo_id

from ..base_errors import InputError, blaming, brief
from ..checkpoints.code import BACKUP, HANDLER, other_code
from ..checkpoints.source import Source
from ..checkpoints.upgrade import model_folder, own_logits, upgrade
from ..fusing.extract import RECIPE
from ..fusing.recipe import read_recipe
from ..utils.console import note
from ..utils.files import PathLike
from .card import README, card, is_extracted, rename_in_card, runnable

# Hidden files, leftovers of training, and pickles.
LEFT_OUT = [".*", "*/.*", "*__pycache__*", "checkpoint-*", f"*{BACKUP}*", "*.bin", "*.pt", "*.pth", "*.pkl"]
LEFT_OUT += ["training/runs/*"]  # TensorBoard names its files after the machine
PAUSES = 1, 5, 20, 60  # seconds before each further try
REPLACED = ["model*.safetensors", "model.safetensors.index.json"]  # stale ones would be loaded in place of the new


def publish(model: PathLike, repo_id: str, *, public: bool = False) -> str:
    """Upload the folder `model` in one commit, and return the repository's URL. It gets a card if it has none.

    The folder's own code is run, to prove that it loads. Large files go up one by one, and those that the Hub has
    already are skipped, so a second call goes on where the first ended.

    Args:
        model: A folder, which may come from `oblivion extract`.
        repo_id: Such as `name/model`. It is created if need be.
        public: Let anyone see it. Without this, a repository that is already public is refused.
    """
    with blaming("The repository's name"):
        validate_repo_id(repo_id)
    small, hub = isinstance(model, str | os.PathLike) and is_extracted(Path(model).expanduser()), HfApi()
    folder = _ready_small(Path(model).expanduser(), repo_id) if small else _ready(model_folder(model), repo_id)
    try:
        url = _patiently(hub.create_repo, repo_id, private=not public, exist_ok=True)
        if not public and not _patiently(hub.model_info, url.repo_id).private:
            raise InputError(f"{url.repo_id} is public. Pass --public to upload to it.")
        rename_in_card(folder, url.repo_id)
        present = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        names = list(filter_repo_objects(present, ignore_patterns=LEFT_OUT))
        stale = set(filter_repo_objects(_patiently(hub.list_repo_files, url.repo_id), allow_patterns=REPLACED)) - set(
            names
        )
        added, removed = [CommitOperationAdd(x, folder / x) for x in names], map(CommitOperationDelete, sorted(stale))
        _patiently(hub._validate_yaml, (folder / README).read_text(encoding="utf-8-sig"))  # before the long part
        for file in (file for file in added if file.path_in_repo.endswith(".safetensors")):
            _patiently(hub.preupload_lfs_files, url.repo_id, [file], free_memory=False)
        changes: list[Any] = [*added, *removed]
        _patiently(
            lambda: hub.create_commit(url.repo_id, list(map(copy.copy, changes)), commit_message="Upload the model")
        )
        if public:
            _patiently(hub.update_repo_settings, url.repo_id, private=False)
    except HfHubHTTPError as error:
        hint = " Run `hf auth login` with a token that may write." * (error.response.status_code in (401, 403))
        raise InputError(f"The Hub refused {repo_id}: {brief(error, 200)}{hint}") from None
    except httpx.TransportError as error:
        raise InputError(f"The Hub is out of reach: {brief(error, 200)} The same command goes on from here.") from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"The Hub refused {folder / README}: {brief(error)} Mend it, or run `oblivion card`."
        ) from None
    return str(url)


def _patiently(call: Callable, *args: Any, **options: Any) -> Any:
    """Try again after a failure that is the Hub's or the network's."""
    for pause in PAUSES:
        try:
            return call(*args, **options)
        except (HfHubHTTPError, httpx.TransportError) as error:
            if isinstance(error, HfHubHTTPError) and error.response.status_code not in (408, 429, 500, 502, 503, 504):
                raise
            note(f"Trying again in {pause} s: {brief(error, 120)}")
            time.sleep(pause)
    return call(*args, **options)


def _ready(folder: Path, repo_id: str) -> Path:
    Source(folder).tokenizer()
    if not own_logits(folder).isfinite().all():
        raise InputError(f"{folder} gives logits that are not finite, so nothing was uploaded.")
    if not all((folder / name).exists() for name in (README, HANDLER)):
        if other_code(folder):
            upgrade(folder)
        card(folder, repo_id=repo_id)
    return folder


def _ready_small(folder: Path, repo_id: str) -> Path:
    recipe = read_recipe(folder / RECIPE)
    if local := [x for x in recipe.parents() if Path(x).expanduser().is_dir()]:
        raise InputError(f"No one else has the parent {local[0]}. Publish it, and put its Hub id in {folder / RECIPE}.")
    if (folder / README).exists():
        with runnable(folder):  # which proves that it can be rebuilt
            return folder
    return card(folder, repo_id=repo_id).parent
