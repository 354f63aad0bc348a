"""Reading the files that users save, and writing files and folders that appear whole or not at all.

The command line imports this as it starts, so it must not import PyTorch at the top.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from ..base_errors import InputError, summarize_error
from .console import format_bytes

if TYPE_CHECKING:
    from torch import Tensor

PathLike = str | os.PathLike[str]
MAX_JSON_BYTES = 100_000_000


def read_text(path: Path, limit: int) -> str:
    """A UTF-8 file of at most `limit` bytes, without its byte order mark and with Unix line ends."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    file_bytes = path.stat().st_size
    if file_bytes > limit:
        raise InputError(f"{path} is {format_bytes(file_bytes)}, and the limit is {format_bytes(limit)}.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:  # UTF-16 text can be valid UTF-8, but it holds these
        raise InputError(f"{path} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    return text


def parse_json(text: str, where: object) -> Any:
    """`text` as JSON, with errors that name `where` it came from."""
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"{where} is nested too deeply.") from None
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON: {error}.") from None


def read_json(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object, such as a config or an index of shards."""
    fields = parse_json(read_text(path, MAX_JSON_BYTES), path)
    if not isinstance(fields, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return fields


def read_tensors(path: Path) -> dict[str, "Tensor"]:
    """All the tensors of a safetensors file."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise InputError(f"{path} is missing, cut off or damaged: {summarize_error(error)}.") from None


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file that appears, or changes, all at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def require_new(out: PathLike) -> Path:
    """`out` as a path. It is an error if anything has that name, even a broken link."""
    if not isinstance(out, str | os.PathLike):
        raise InputError(f"The output needs a path, not a {type(out).__name__}.")
    path = Path(out).expanduser()
    if os.path.lexists(path):
        raise InputError(f"{out} already exists. Choose a new name, or remove it.")
    return path


def require_space(out: Path, needed: int) -> None:
    """Refuse early if the disk that will hold `out` has fewer than `needed` bytes free."""
    folder = out.absolute().parent
    while not folder.exists():
        folder = folder.parent
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise InputError(
            f"The disk is too full for {out}: it needs {format_bytes(needed)}, and {format_bytes(free)} is free."
        )


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Create `folder` if need be, and keep other commands out of it. The lock ends if this process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another command is working in {folder}.") from None
    with lock:
        yield


@contextmanager
def new_folder(out: PathLike) -> Iterator[Path]:
    """Yield an empty folder, which takes the name `out` once the block has filled it. An error leaves nothing."""
    out = require_new(out)
    scratch = out.with_name(f".{out.name}.partial")
    with lock_folder(scratch):
        try:
            draft = scratch / "draft"
            shutil.rmtree(draft, ignore_errors=True)  # a killed command may have left one
            draft.mkdir()
            yield draft
            _apply_umask(draft)
            draft.rename(require_new(out))
        except Exception as error:
            # safetensors and tokenizers raise error classes of their own, so only the text tells of a failed write.
            if os.strerror(errno.ENOSPC) in str(error):
                raise InputError(f"The disk filled up while writing {out}, so it was not made.") from error
            if "(os error " in str(error):
                raise InputError(f"{out} cannot be written, so it was not made: {summarize_error(error)}") from error
            raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _apply_umask(folder: Path) -> None:
    """Give a new folder's files the permissions that the user's umask sets. safetensors makes its files private."""
    file_mode = folder.stat().st_mode & 0o666  # the folder's own, without the right to execute
    for path in folder.rglob("*"):
        # A hard link shares its permissions with the original, which is not ours to change.
        if path.is_file() and path.stat().st_nlink == 1:
            path.chmod(file_mode)


def link_or_copy(original: Path, new: Path) -> None:
    """Give a file a second name that outlives the first: a hard link if the disk allows, or else a copy.

    A symbolic link would break when the original is deleted, as it is when the Hub's cache is cleared.
    """
    original = original.resolve()  # the Hub's cache itself holds symbolic links
    try:
        new.hardlink_to(original)
    except OSError:
        require_space(new, original.stat().st_size)
        shutil.copyfile(original, new)


def link(original: Path, new: Path) -> None:
    """Give a file a temporary second name, which may be a symbolic link. Never use it in a folder that is kept."""
    try:
        new.symlink_to(original)
    except OSError:
        link_or_copy(original, new)
