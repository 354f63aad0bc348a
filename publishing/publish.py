"""`oblivion publish`: check a folder as a stranger would load it, and upload it to the Hub."""

from pathlib import Path

import torch
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import filter_repo_objects, validate_repo_id
from transformers import AutoTokenizer
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ..errors import InputError, blaming, brief
from ..generation_speaker import input_device
from ..running.loading import spilling
from ..support.files import PathLike
from ..support.source import Source
from .card import BACKUP, README, card, model_folder, rename_in_card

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
    _require_loading(folder)
    if not all((folder / name).exists() for name in (README, "handler.py")):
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


@torch.no_grad()
def _require_loading(folder: Path) -> None:
    source = Source(folder)
    source.fetch_weights()
    source.tokenizer()
    try:
        with spilling() as spill:
            # Not through the Auto class, which would prefer code that this process has loaded before.
            own = get_class_from_dynamic_module(source.fields["auto_map"]["AutoModelForCausalLM"], folder)
            model = own.from_pretrained(folder, use_safetensors=True, device_map="auto", offload_folder=spill)
            ids = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)("Hello", return_tensors="pt").input_ids
            finite = model(ids.to(input_device(model))).logits.isfinite().all()
    except Exception as error:
        raise InputError(f"{folder} does not load, so nothing was uploaded: {brief(error)}") from None
    if not finite:
        raise InputError(f"{folder} gives logits that are not finite, so nothing was uploaded.")
