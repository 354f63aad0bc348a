"""The handler for Hugging Face Inference Endpoints. `oblivion card` copies this file into a model's folder.

An endpoint loads it as a top-level module, so it reaches the folder's other code through Transformers' loader for
remote code, and not by `import`.

The endpoints' toolkit needs Transformers 4, and the model needs 5. So where the installed version is too old, the model
runs in a child process, in a virtual environment that is made from model_requirements.txt.
"""

import json
import subprocess
import sys
import tempfile
import threading
import venv
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, PreTrainedConfig, __version__
from transformers.dynamic_module_utils import get_class_from_dynamic_module

MIN_TRANSFORMERS = (5, 24)

Respond = Callable[[dict[str, Any]], list[dict[str, str]]]


class EndpointHandler:
    """Call it with `{"inputs": text or messages, "parameters": {...}}`. A bad request raises `ValueError`.

    serving_requests.py has the parameters and the limits.
    """

    def __init__(self, path: str = "") -> None:
        path = str(path or ".")
        installed = tuple(int(number) for number in __version__.split(".")[:2])
        self.respond: Respond = _load_responder(path) if installed >= MIN_TRANSFORMERS else _ModelProcess(path)

    def __call__(self, data: dict[str, Any]) -> list[dict[str, str]]:
        return self.respond(data)


def _load_responder(path: str) -> Respond:
    """Load the model in this process. Its processor is loaded when the first request with media comes."""
    model = AutoModelForCausalLM.from_pretrained(path, trust_remote_code=True, device_map="auto")
    tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=True)
    responder_class = get_class_from_dynamic_module("serving_requests.Responder", path)
    return responder_class(model, tokenizer, cache(lambda: _load_processor(path, model.config)))


def _load_processor(path: str, config: PreTrainedConfig) -> object:
    """The folder's processor if it is one of Oblivion's, and otherwise a wrapper that works as those do."""
    saved = AutoProcessor.from_pretrained(path, trust_remote_code=True)
    host_config = getattr(config, "host_config", config)  # a fusion takes media as its host, its main model, does
    if host_config.model_type == "muse_glimmer":  # it is saved with the stock processor, and Muse Spark's serves it
        muse_class = get_class_from_dynamic_module("processing_muse_spark.MuseSparkProcessor", path)
        return muse_class(saved.image_processor, saved.video_processor, saved.tokenizer, None, saved.chat_template)
    if hasattr(saved, "collate"):  # only Oblivion's processors have this method
        return saved
    wrapper_class = get_class_from_dynamic_module("utils_stock_media.StockProcessor", path)
    return wrapper_class(saved)


def _create_environment(path: str) -> str:
    """Install the model's requirements in a new virtual environment, and return the path of its Python.

    The toolkit's image has pip but no `ensurepip`, so the environment gets no pip of its own, and the image's fills it.
    """
    folder = tempfile.mkdtemp(prefix="model-environment-")
    venv.create(folder, symlinks=True, with_pip=False)
    python = str(Path(folder, "bin", "python"))
    requirements = str(Path(path, "model_requirements.txt"))
    pip = [sys.executable, "-m", "pip", "--python", python]
    # pip would count packages on PYTHONPATH as installed, and the child process does not see those.
    subprocess.run([*pip, "install", "--quiet", "--ignore-installed", "-r", requirements], check=True)
    return python


class _ModelProcess:
    """Runs `_answer_parent` in a child process, and exchanges one line of JSON with it for each request."""

    def __init__(self, path: str) -> None:
        command = [_create_environment(path), "-I", __file__, path]  # -I keeps the toolkit's packages off its path
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.lock = threading.Lock()
        self._receive()  # the child's first line says that the model has loaded

    def __call__(self, data: dict[str, Any]) -> list[dict[str, str]]:
        request = json.dumps(data, default=lambda _: None)  # what JSON cannot hold becomes null
        with self.lock:
            print(request, file=self.process.stdin, flush=True)
            return self._receive()

    def _receive(self) -> list[dict[str, str]]:
        assert self.process.stdout is not None
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError("The model's process has ended. The log says why.")
        answer = json.loads(line)
        if "error" not in answer:
            return answer["result"]
        if answer["is_bad_request"]:
            raise ValueError(answer["error"])
        raise RuntimeError(answer["error"])


def _answer_parent(path: str) -> None:
    """The child process: read requests from stdin, and write answers to stdout."""
    pipe = sys.stdout
    sys.stdout = sys.stderr  # anything else that prints goes to the log, and not among the answers

    def send(answer: dict[str, Any]) -> None:
        print(json.dumps(answer), file=pipe, flush=True)

    respond = _load_responder(path)
    send({"result": None})
    for line in sys.stdin:
        try:
            send({"result": respond(json.loads(line))})
        except Exception as error:
            send({"error": str(error), "is_bad_request": isinstance(error, ValueError)})


if __name__ == "__main__":
    _answer_parent(sys.argv[1])
