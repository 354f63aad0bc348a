"""Finds the checkpoint from which `train` goes on, or begins a new run. Only the first rank calls this."""

import shutil
from pathlib import Path
from typing import NamedTuple

from torch import nn

from ..base_errors import InputError
from ..utils.console import note
from ..utils.files import read_json
from .migration import migrate, require_same_run
from .plan import RunPlan
from .run_folder import (
    CACHE_FOLDER,
    MIGRATED_MARKER,
    RUN_FILE,
    RUN_FORMAT_VERSION,
    TENSORBOARD_FOLDER,
    checkpoints_in,
    write_run_file,
)


class StartingPoint(NamedTuple):
    """The checkpoint to resume from, if any, and whether the run began under an earlier version's rules."""

    checkpoint: Path | None = None
    is_migrated: bool = False


def resume_or_begin(plan: RunPlan, trained: dict[str, nn.Parameter]) -> StartingPoint:
    """Make the run's folder ready for `Trainer`. `trained` has the model's tensors that train, as yet untouched."""
    run = plan.folder
    if not checkpoints_in(run):
        _begin(plan)
        return StartingPoint()

    saved = read_json(run / RUN_FILE)
    version = saved.get("format_version")
    if not isinstance(version, int) or not 1 <= version <= RUN_FORMAT_VERSION:
        raise InputError(
            f"{run} has format_version {version}, and this Oblivion reads up to {RUN_FORMAT_VERSION}. Upgrade it."
        )
    require_same_run(version, saved, plan)
    checkpoint = migrate(version, plan, trained)
    note(f"Resuming from {checkpoint}.")
    return StartingPoint(checkpoint, is_migrated=(run / MIGRATED_MARKER).exists())


def _begin(plan: RunPlan) -> None:
    """A run that left no checkpoint may have left other files, which may be another model's."""
    shutil.rmtree(plan.folder / CACHE_FOLDER, ignore_errors=True)
    shutil.rmtree(plan.folder / TENSORBOARD_FOLDER, ignore_errors=True)
    (plan.folder / MIGRATED_MARKER).unlink(missing_ok=True)
    write_run_file(plan.folder, plan.identity)
