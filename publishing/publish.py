"""`oblivion publish`: check a folder as a stranger would load it, and upload it to the Hub."""

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import filter_repo_objects, validate_repo_id

from ..base_errors import InputError, blaming, brief
from ..checkpoints.code import BACKUP, HANDLER, other_code
from ..checkpoints.source import Source
from ..checkpoints.upgrade import model_folder, own_logits, upgrade
from ..utils.files import PathLike
from .card import README, card, rename_in_card

# Hidden files, leftovers of training, and pickles.
LEFT_OUT = [".*", "*/.*", "*__pycache__*", "checkpoint-*", f"*{BACKUP}*", "*.bin", "*.pt", "*.pth", "*.pkl"]
REPLACED = ["model*.safetensors", "model.safetensors.index.json"]  # stale ones would be loaded in place of the new


def publish(model: PathLike, repo_id: str, *, public: bool = False) -> str:
    """Upload the folder `model` in one commit, and return the repository's URL. It gets a card if it has none.

    The folder's own code is run, to prove that it loads.

    Args:
        model: A folder.
        repo_id: Such as `name/model`. It is created if need be.
        public: Let anyone see it. Without this, a repository that is already public is refused.
    """
    with blaming("The repository's name"):
        validate_repo_id(repo_id)
    folder, hub = model_folder(model), HfApi()
    Source(folder).tokenizer()
    if not own_logits(folder).isfinite().all():
        raise InputError(f"{folder} gives logits that are not finite, so nothing was uploaded.")
    if not all((folder / name).exists() for name in (README, HANDLER)):
        if other_code(folder):
            upgrade(folder)
        card(folder, repo_id=repo_id)
    try:
        url = hub.create_repo(repo_id, private=not public, exist_ok=True)
        if not public and not hub.model_info(url.repo_id).private:
            raise InputError(f"{url.repo_id} is public. Pass --public to upload to it.")
        rename_in_card(folder, url.repo_id)
        present = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        names = list(filter_repo_objects(present, ignore_patterns=LEFT_OUT))
        stale = set(filter_repo_objects(hub.list_repo_files(url.repo_id), allow_patterns=REPLACED)) - set(names)
        added, removed = [CommitOperationAdd(x, folder / x) for x in names], map(CommitOperationDelete, sorted(stale))
        hub.create_commit(url.repo_id, [*added, *removed], commit_message="Upload the model")
        if public:
            hub.update_repo_settings(url.repo_id, private=False)
    except HfHubHTTPError as error:
        hint = " Run `hf auth login` with a token that may write." * (error.response.status_code in (401, 403))
        raise InputError(f"The Hub refused {repo_id}: {brief(error, 200)}{hint}") from None
    return str(url)
