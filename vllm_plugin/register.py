"""The plugin's entry point, which vLLM calls in each of its processes.

It teaches vLLM to read and run fusions: models in which a host also runs layers of other models.
"""

from vllm import ModelRegistry
from vllm.model_executor.models.config import register_model_config
from vllm.transformers_utils.config import register_config_parser

from .config import FusionParser, FusionSettings
from .families import ARCHITECTURES


def register() -> None:
    """Register our config parser, and a model class for each family of host."""
    register_config_parser("hf")(FusionParser)
    for name in ARCHITECTURES:
        # By name rather than as a class, so that no layer is imported before it is needed.
        ModelRegistry.register_model(name, f"{__package__}.model:{name}")
        register_model_config(name, FusionSettings)
