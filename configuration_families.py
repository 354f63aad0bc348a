"""Which config class reads the config.json of a host or donor."""

from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig


def build_config(fields: PreTrainedConfig | dict[str, Any]) -> PreTrainedConfig:
    """Build a config from the contents of its config.json, without running any code that the file points to."""
    if isinstance(fields, PreTrainedConfig):
        return fields
    model_type = fields.get("model_type")
    if model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"Neither Transformers nor Oblivion implements the model type {model_type!r}, and a parent's own code "
            "cannot travel with a fusion. A newer Transformers may know it."
        )
    fields = {key: value for key, value in fields.items() if key != "auto_map"}
    return CONFIG_MAPPING[model_type].from_dict(fields)
