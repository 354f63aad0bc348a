"""The entry point, which vLLM calls in each of its processes."""

from vllm import ModelRegistry
from vllm.model_executor.models.config import register_model_config
from vllm.transformers_utils.config import register_config_parser

from .config import FusionParser, FusionSettings
from .families import ARCHITECTURES


def register() -> None:
    """Teach vLLM to read and run fusions. Classes go by name, so that no layer is imported before it is needed."""
    register_config_parser("hf")(FusionParser)
    for name in ARCHITECTURES:
        ModelRegistry.register_model(name, f"{__package__}.model:{name}")
        register_model_config(name, FusionSettings)
