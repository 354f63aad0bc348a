"""The handler for Hugging Face Inference Endpoints. It is loaded as a top-level module, beside the checkpoint.

The endpoints' toolkit needs Transformers 4, and the model needs 5. So where the installed one is too old, the model
runs in a child process, in an environment of its own that is made from model_requirements.txt.
"""

import subprocess
import sys
import tempfile
import threading
import venv
from collections.abc import Callable
from functools import cache
from json import dumps, loads
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, __version__
from transformers.dynamic_module_utils import get_class_from_dynamic_module

LOWEST = 5, 24


def _load(path: str) -> Callable:
    model = AutoModelForCausalLM.from_pretrained(path, trust_remote_code=True, device_map="auto")

    @cache
    def processor() -> Any:
        saved = AutoProcessor.from_pretrained(path, trust_remote_code=True)
        if getattr(model.config, "host_config", model.config).model_type == "muse_glimmer":
            ours = get_class_from_dynamic_module("processing_muse_spark.MuseSparkProcessor", path)
            return ours(saved.image_processor, saved.video_processor, saved.tokenizer, None, saved.chat_template)
        if hasattr(saved, "collate"):
            return saved
        return get_class_from_dynamic_module("utils_stock_media.StockProcessor", path)(saved)

    responder = get_class_from_dynamic_module("serving_requests.Responder", path)
    return responder(model, AutoTokenizer.from_pretrained(path, trust_remote_code=True), processor)


def _own_python(path: str) -> str:
    venv.create(folder := tempfile.mkdtemp(prefix="model-environment-"), with_pip=True)
    python = str(Path(folder, "bin", "python"))
    subprocess.run([python, "-m", "pip", "install", "-q", "-r", str(Path(path, "model_requirements.txt"))], check=True)
    return python


class _Child:
    """Runs this file as a program, and exchanges a line of JSON with it for each request."""

    def __init__(self, path: str) -> None:
        line = [_own_python(path), "-I", __file__, path]
        self.process: Any = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.lock = threading.Lock()
        self._receive()

    def _receive(self) -> Any:
        if not (line := self.process.stdout.readline()):
            raise RuntimeError("The model's process has ended. The log says why.")
        if "error" in (answer := loads(line)):
            raise (ValueError if answer["is_refusal"] else RuntimeError)(answer["error"])
        return answer["result"]

    def __call__(self, data: dict[str, Any]) -> Any:
        with self.lock:
            print(dumps(data, default=lambda _: None), file=self.process.stdin, flush=True)
            return self._receive()


class EndpointHandler:
    """Call it with `{"inputs": text or messages, "parameters": {...}}`. A bad request raises `ValueError`.

    serving_requests.py has the parameters and the limits.
    """

    def __init__(self, path: str = "") -> None:
        recent = tuple(map(int, __version__.split(".")[:2])) >= LOWEST
        self.respond = (_load if recent else _Child)(str(path or "."))

    def __call__(self, data: dict[str, Any]) -> list[dict[str, str]]:
        return self.respond(data)


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    respond = _load(sys.argv[1])
    print(dumps({"result": None}), file=answers, flush=True)
    for request in sys.stdin:
        try:
            print(dumps({"result": respond(loads(request))}), file=answers, flush=True)
        except Exception as error:
            print(dumps({"error": str(error), "is_refusal": isinstance(error, ValueError)}), file=answers, flush=True)
