"""`oblivion publish`: check that a folder loads as it would for a stranger, and upload it to the Hub.

The folder holds a whole model, or it is extracted: `oblivion extract` left in it only a fusion's recipe and trained
tensors, from which the fusion is rebuilt with its parents, the models that it was made of.
"""

import copy
import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import yaml
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import filter_repo_objects, httpx, validate_repo_id

from ..base_errors import InputError, as_input_error, summarize_error
from ..checkpoints.code import HANDLER
from ..checkpoints.source import Source
from ..checkpoints.upgrade import BACKUP_SUFFIX, finish_interrupted_upgrade, logits_from_own_code, model_folder
from ..fusing.extract import RECIPE_FILE
from ..fusing.recipe import read_recipe
from ..utils.console import note
from ..utils.files import PathLike
from .card import README, card, is_extracted, rename_in_card, runnable

IGNORE_PATTERNS = [
    ".*",
    "*/.*",
    "*__pycache__*",
    f"*{BACKUP_SUFFIX}*",
    # Leftovers of training. TensorBoard names the files in runs/ after the machine.
    "checkpoint-*",
    "training/runs/*",
    # Pickles.
    "*.bin",
    "*.pt",
    "*.pth",
    "*.pkl",
]
# Such files that the repository has and the folder lacks are deleted, or they would be loaded in place of the new ones.
WEIGHT_PATTERNS = ["model*.safetensors", "model.safetensors.index.json"]

RETRY_SECONDS = (1, 5, 20, 60)
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)

Result = TypeVar("Result")


def publish(model: PathLike, repo_id: str, *, public: bool = False) -> str:
    """Upload the folder `model` in one commit, and return the repository's URL. It gets a card if it has none.

    The folder's own code is run, to prove that it loads. Large files go up one by one, and those that the Hub has
    already are skipped, so a second call goes on where the first ended.

    Args:
        model: A folder, which may come from `oblivion extract`.
        repo_id: Such as `name/model`. It is created if need be.
        public: Let anyone see it. Without this, a repository that is already public is refused.
    """
    with as_input_error("The repository's name"):
        validate_repo_id(repo_id)
    if is_extracted(model):
        folder = Path(model).expanduser()
        _prepare_extracted(folder, repo_id)
    else:
        folder = model_folder(model)
        _prepare_whole(folder, repo_id)

    try:
        return _upload(folder, repo_id, public)
    except HfHubHTTPError as error:
        message = f"The Hub refused {repo_id}: {summarize_error(error, 200)}"
        if error.response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            message += " Run `hf auth login` with a token that may write."
        raise InputError(message) from None
    except httpx.TransportError as error:
        raise InputError(
            f"The Hub is out of reach: {summarize_error(error, 200)} The same command goes on from here."
        ) from None
    except InputError:
        raise
    except (ValueError, yaml.YAMLError) as error:  # this is how huggingface_hub reports a bad card
        raise InputError(
            f"The Hub refused {folder / README}: {summarize_error(error)} Mend it, or run `oblivion card`."
        ) from None


def _prepare_whole(folder: Path, repo_id: str) -> None:
    """Prove that the model loads and runs, and give it a card and a handler if it lacks either."""
    finish_interrupted_upgrade(folder)
    Source(folder).tokenizer()  # raises if the tokenizer is missing or broken
    if not logits_from_own_code(folder).isfinite().all():
        raise InputError(f"{folder} gives logits that are not finite, so nothing was uploaded.")
    if not (folder / README).exists() or not (folder / HANDLER).exists():
        card(folder, repo_id=repo_id)


def _prepare_extracted(folder: Path, repo_id: str) -> None:
    """Prove that anyone can rebuild the fusion, and give it a card if it has none."""
    for parent in read_recipe(folder / RECIPE_FILE).parents():
        if Path(parent).expanduser().exists():
            raise InputError(
                f"No one else has the parent {parent}. Publish it, and put its Hub id in {folder / RECIPE_FILE}."
            )
    if (folder / README).exists():
        with runnable(folder):  # this rebuilds it, as writing a card would
            pass
    else:
        card(folder, repo_id=repo_id)


def _upload(folder: Path, repo_id: str, public: bool) -> str:
    hub = HfApi()
    url = _retry(lambda: hub.create_repo(repo_id, private=not public, exist_ok=True))
    full_id = url.repo_id  # with the user's name, if `repo_id` had none
    if not public and not _retry(lambda: hub.model_info(full_id)).private:
        raise InputError(f"{full_id} is public. Pass --public to upload to it.")

    rename_in_card(folder, full_id)
    # The commit checks the card too, but only after the weights have gone up.
    _retry(ModelCard((folder / README).read_text(encoding="utf-8-sig"), ignore_metadata_errors=True).validate)
    _commit_folder(hub, folder, full_id)
    if public:
        _retry(lambda: hub.update_repo_settings(full_id, private=False))
    return str(url)


def _commit_folder(hub: HfApi, folder: Path, repo_id: str) -> None:
    """Upload the weights file by file, then make one commit. `upload_folder` may make several."""
    all_files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    files = list(filter_repo_objects(all_files, ignore_patterns=IGNORE_PATTERNS))
    remote_files = _retry(lambda: hub.list_repo_files(repo_id))
    remote_weights = filter_repo_objects(remote_files, allow_patterns=WEIGHT_PATTERNS)
    additions = [CommitOperationAdd(name, folder / name) for name in files]
    deletions = [CommitOperationDelete(name) for name in sorted(set(remote_weights) - set(files))]

    for addition in additions:
        if addition.path_in_repo.endswith(".safetensors"):
            hub.preupload_lfs_files(repo_id, [addition], free_memory=False)

    def commit() -> None:
        # `create_commit` changes the operations that it is given, so each attempt gets copies.
        copies = [copy.copy(addition) for addition in additions]
        hub.create_commit(repo_id, [*copies, *deletions], commit_message="Upload the model")

    _retry(commit)


def _retry(call: Callable[[], Result]) -> Result:
    """Call again after a passing failure of the Hub or the network.

    huggingface_hub does this by itself when it uploads files. For the first page of a listing, 1.31 does not.
    """
    for seconds in RETRY_SECONDS:
        try:
            return call()
        except (HfHubHTTPError, httpx.TransportError) as error:
            if isinstance(error, HfHubHTTPError) and error.response.status_code not in TRANSIENT_STATUSES:
                raise
            note(f"Trying again in {seconds} s: {summarize_error(error, 120)}")
            time.sleep(seconds)
    return call()
