"""The error that stands for a mistake in what the user gave."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import StrictDataclassError


class InputError(ValueError):
    """A recipe, model, data file or argument cannot be used. The message says why, and is shown without a traceback."""


def brief(error: BaseException, most: int = 400) -> str:
    """Another library's error, on one line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= most else text[:most] + "..."


@contextmanager
def blaming(subject: object) -> Iterator[None]:
    """Report complaints about values, raised within, as the fault of `subject`."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, ImportError, StrictDataclassError) as error:
        raise InputError(f"{subject}: {brief(error)}") from error


def require_positive(**values: float | None) -> None:
    """Refuse any argument that is given and is not a finite number above 0."""
    for name, value in values.items():
        if value is not None and not 0 < value < float("inf"):
            raise InputError(f"{name} must be above 0, not {value}.")
