"""The folder `<out>.run`, in which `train` keeps its working files until it has written the result `<out>`.

```text
run.json          the format version, and what a later command must match in order to resume
checkpoint-N/     the trained tensors, Adam's state and `Trainer`'s state, after step N
blocks/           cached outputs of frozen layers
runs/             TensorBoard's files
migrated          an empty file, present if the run began under an earlier version's rules
lock              held by the command that is working here
```
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..base_errors import InputError
from ..utils.files import write_text

T = TypeVar("T")

RUN_FORMAT_VERSION = 4
RUN_FILE = "run.json"
CACHE_FOLDER = "blocks"
TENSORBOARD_FOLDER = "runs"
MIGRATED_MARKER = "migrated"
# In a checkpoint. If the trained tensors are sharded, each rank has its own two files. Otherwise only rank 0 has.
WEIGHTS_FILE = "trained-{rank}.safetensors"
OPTIMIZER_FILE = "optimizer-{rank}.safetensors"


def run_folder_for(out: Path) -> Path:
    """The folder of the run that will write `out`. Anything else of that name is refused."""
    run = _path_for(out)
    if run.exists() and not _is_run_folder(run):
        raise InputError(f"{run} is in the way: a run keeps its checkpoints there. Choose another output folder.")
    return run


def remove_run_folder(out: Path) -> None:
    """Remove a finished run's working files. They move aside first, so that a kill leaves no half of a run."""
    run = _path_for(out)
    trash = out.with_name(f".{out.name}.partial")
    shutil.rmtree(trash, ignore_errors=True)
    if _is_run_folder(run):
        run.rename(trash)
        shutil.rmtree(trash, ignore_errors=True)


def _path_for(out: Path) -> Path:
    return out.with_name(f"{out.name}.run")


def _is_run_folder(path: Path) -> bool:
    if not path.is_dir():
        return False
    is_empty = not any(path.iterdir())
    return is_empty or (path / "lock").exists() or (path / RUN_FILE).exists()


def write_run_file(run: Path, identity: dict[str, Any]) -> None:
    """Record, in today's format, what a later command must match. The file changes all at once."""
    fields = {"format_version": RUN_FORMAT_VERSION, **identity}
    write_text(run / RUN_FILE, json.dumps(fields, indent=2) + "\n")


def checkpoint_path(run: Path, step: int) -> Path:
    """Where the checkpoint after this step goes."""
    return run / f"checkpoint-{step}"


def step_of(checkpoint: Path) -> int:
    """How many steps had been taken when a checkpoint was saved."""
    return int(checkpoint.name.removeprefix("checkpoint-"))


def checkpoints_in(run: Path) -> list[Path]:
    """The run's checkpoints, oldest first."""
    return sorted(run.glob("checkpoint-*"), key=step_of)


def read_checkpoint_file(path: Path, read: Callable[[Path], T]) -> T:
    """Return `read(path)`. If the file is damaged, the error also says what to do."""
    try:
        return read(path)
    except InputError as error:
        raise InputError(f"{error} Remove {path.parent} to start again.") from None
