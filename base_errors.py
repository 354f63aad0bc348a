"""`InputError`, the error for a mistake in what the user gave, and helpers that raise it.

The command line prints an `InputError` as a plain message. Any other exception is taken for a bug.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from huggingface_hub.errors import StrictDataclassError


class InputError(ValueError):
    """A recipe, model, data file or argument cannot be used. The message says why, and is shown without a traceback."""


def summarize_error(error: BaseException, max_length: int = 400) -> str:
    """Put another library's error on one short line, for quoting in a message of ours."""
    text = " ".join(str(error).split())
    if not text:
        text = type(error).__name__
    if len(text) > max_length:
        return text[:max_length] + "..."
    return text


def summarize_names(names: Iterable[str], most: int = 5) -> str:
    """List the first few of `names` for an error message."""
    names = sorted(names)
    listed = ", ".join(names[:most])
    if len(names) <= most:
        return listed
    return f"{listed} and {len(names) - most} more"


@contextmanager
def as_input_error(subject: object) -> Iterator[None]:
    """Turn a library's complaint about a value into an `InputError` that names `subject`, such as a model or file."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, ImportError, StrictDataclassError) as error:
        raise InputError(f"{subject}: {summarize_error(error)}") from error


def require_positive(**arguments: float | None) -> None:
    """Refuse any argument that is neither None nor a finite number above 0."""
    for name, value in arguments.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be above 0, not {value}.")
