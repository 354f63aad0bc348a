"""What the configs of this repository's own text models have in common."""

from typing import Any

from .configuration_base import VersionedConfig

# The others change their frequencies with the length of the input, which a cache cannot follow.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def require(holds: object, problem: str) -> None:
    """Refuse a config, naming the problem."""
    if not holds:
        raise ValueError(problem)


def rope_settings(given: dict[str, Any] | None, theta: float) -> dict[str, Any]:
    """One layer's rotary settings in the current spelling, from either that or `rope_scaling` and `rope_theta`."""
    settings = {"rope_theta": theta, **(given or {})}
    settings.setdefault("rope_type", settings.pop("type", "default"))
    require(settings["rope_type"] in ROPE_TYPES, f"rope_type {settings['rope_type']!r} is not one of {ROPE_TYPES}.")
    return settings


class DecoderConfig(VersionedConfig):
    """A stack of layers that differ in type and rotary settings."""

    keys_to_ignore_at_inference = ["cache", "final_stream", "mtp_loss"]

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("model_type", None)  # a published file may carry that of a stock class
        super().__post_init__(**kwargs)

    @classmethod
    def reads(cls, fields: dict[str, Any]) -> bool:
        """Whether a config.json with these fields describes this architecture."""
        return fields.get("model_type") == cls.model_type

    def attention_type(self, index: int) -> str:
        """The kind of attention in a layer."""
        return self.layer_types[index]

    def layer_rotary(self, index: int) -> tuple[dict[str, Any], int] | None:
        """A layer's rotary settings and head size, or None if it rotates nothing."""
        raise NotImplementedError

    def published_fields(self) -> dict[str, Any]:
        """The config.json that readers of the published format take."""
        return self.to_diff_dict()

    def _check_layer_types(self, known: tuple[str, ...], layer_types: list[str], depth: int) -> None:
        require(len(layer_types) == depth, f"layer_types has {len(layer_types)} entries for {depth} layers.")
        for index, layer_type in enumerate(layer_types):
            require(layer_type in known, f"layer_types[{index}] is {layer_type!r}, which is not one of {known}.")
