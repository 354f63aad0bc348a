"""Which config class reads the config.json of a host or donor."""

from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from .configuration_omni import MuseSparkOmniConfig, Qwen3OmniConfig
from .configuration_rnj1 import Rnj1Config
from .configuration_step3p5 import Step3p5Config

OWN_CONFIGS = (Rnj1Config, Step3p5Config, MuseSparkOmniConfig, Qwen3OmniConfig)


def build_config(fields: PreTrainedConfig | dict[str, Any]) -> PreTrainedConfig:
    """Build a config from the contents of its config.json, without running any code that the file points to."""
    if isinstance(fields, PreTrainedConfig):
        return fields
    fields = {key: value for key, value in fields.items() if key != "auto_map"}
    for config_class in OWN_CONFIGS:
        if config_class.reads(fields):
            return config_class.from_dict(fields)
    model_type = fields.get("model_type")
    if model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"Neither Transformers nor Oblivion implements the model type {model_type!r}, and a parent's own code "
            "cannot travel with a fusion. A newer Transformers may know it."
        )
    return CONFIG_MAPPING[model_type].from_dict(fields)
