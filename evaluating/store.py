"""Keeps what a model has computed for `eval`, so that comparing a second model with it does not run it again.

A model has one file in this machine's Hugging Face cache. Its name is a hash of everything about the model that can
change a result. Each line holds the hash of one request, such as the very tokens of a prompt, and its result. So other
data, another template or another sample asks other requests, and a run that was stopped keeps what it had done.
"""

import hashlib
import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from ..base_families import own_model_class
from ..checkpoints.loading import is_faster_in_float32
from ..checkpoints.source import Source
from ..fast.switch import fast_paths_on
from ..utils.console import note
from ..utils.models import seams_of

PACKAGE = Path(__file__).parents[1]
# The code that lies between a request and its result: for every model, and also for the models that we implement.
RUNNING_CODE = (
    "checkpoints/loading.py",
    "checkpoints/quantizing.py",
    "evaluating/decoding.py",
    "evaluating/grouped_queries.py",
    "evaluating/reply_cache.py",
    "evaluating/runner.py",
    "evaluating/scoring.py",
)
MODEL_CODE = ("*.py", "fast/*.py")


class ResultStore:
    """Results by request. Both are anything that JSON can hold. Without a `path`, nothing outlives this object."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.results: dict[str, Any] = {}
        if path is not None and path.is_file():
            for line in path.read_bytes().splitlines():
                with suppress(ValueError):  # a line is empty, or a run was killed as it wrote it
                    key, result = json.loads(line)
                    self.results[key] = result

    @classmethod
    def of(cls, source: Source) -> "ResultStore":
        """The store of a saved model. A loaded model may change at any time, so its results are not kept."""
        if source.loaded is not None:
            return cls()
        name = _hash(_describe_model(source))
        try:
            return cls(cached_assets_path("oblivion", "results") / f"{name}.jsonl")
        except OSError as error:
            note(f"The results of {source.credit} will not be kept: {error}")
            return cls()

    def get(self, request: object) -> Any:
        """The result, or None if there is none yet."""
        return self.results.get(_hash(request))

    def put(self, request: object, result: object) -> None:
        """Keep a result."""
        key = _hash(request)
        self.results[key] = result
        if self.path is None:
            return
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps([key, result]))  # the break ends any line that was left unfinished
        except OSError as error:
            note(f"Further results will not be kept: {error}")
            self.path = None


def _describe_model(source: Source) -> dict[str, Any]:
    """All that can change what a saved model computes for a request."""
    location = Path(source.location)  # not `source.folder`, which for an adapter or a GGUF file is a temporary one
    paths = sorted(location.iterdir()) if location.is_dir() else [location]
    files = [[path.name, path.stat().st_size, path.stat().st_mtime_ns] for path in paths if path.is_file()]

    patterns: tuple[str, ...] = RUNNING_CODE
    if seams_of(source.config) or own_model_class(source.config):
        patterns += MODEL_CODE
    code = [path.read_text(encoding="utf-8") for pattern in patterns for path in sorted(PACKAGE.glob(pattern))]

    return {
        "model": [source.location, source.revision, source.fingerprint, files],
        "gates": [seam.gate for seam in seams_of(source.config)],
        "precision": [source.dtype or is_faster_in_float32(source), source.quantize],
        "device": [source.device, source.on_gpu, fast_paths_on()],
        "code": [version("torch"), version("transformers"), code],
    }


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
