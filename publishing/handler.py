"""The handler for Hugging Face Inference Endpoints. It is loaded as a top-level module, beside the checkpoint."""

from functools import cache
from typing import Any

from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer
from transformers.dynamic_module_utils import get_class_from_dynamic_module


class EndpointHandler:
    """Call it with `{"inputs": text or messages, "parameters": {...}}`. A bad request raises `ValueError`.

    serving_requests.py has the parameters and the limits.
    """

    def __init__(self, path: str = "") -> None:
        path = str(path or ".")
        model = AutoModelForCausalLM.from_pretrained(path, trust_remote_code=True, device_map="auto")

        @cache
        def processor() -> Any:
            saved = AutoProcessor.from_pretrained(path, trust_remote_code=True)
            if getattr(model.config, "host_config", model.config).model_type == "muse_glimmer":
                ours = get_class_from_dynamic_module("processing_muse_spark.MuseSparkProcessor", path)
                return ours(saved.image_processor, saved.video_processor, saved.tokenizer, None, saved.chat_template)
            if not hasattr(saved, "collate"):
                raise ValueError("This handler reads media only for Muse and Qwen3-Omni models.")
            return saved

        responder = get_class_from_dynamic_module("serving_requests.Responder", path)
        self.respond = responder(model, AutoTokenizer.from_pretrained(path, trust_remote_code=True), processor)

    def __call__(self, data: dict[str, Any]) -> list[dict[str, str]]:
        return self.respond(data)
