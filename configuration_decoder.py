"""What the configs of this repository's own text models have in common."""

from typing import Any

from .configuration_base import VersionedConfig, require

# The others change their frequencies with the length of the input, which a cache cannot follow.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def rope_settings(given: dict[str, Any] | None, theta: float) -> dict[str, Any]:
    """One layer's rotary settings in the current spelling, from either that or `rope_scaling` and `rope_theta`."""
    settings = {"rope_theta": theta, **(given or {})}
    settings.setdefault("rope_type", settings.pop("type", "default"))
    require(settings["rope_type"] in ROPE_TYPES, f"rope_type {settings['rope_type']!r} is not one of {ROPE_TYPES}.")
    return settings


class DecoderConfig(VersionedConfig):
    """A stack of layers that differ in type and rotary settings."""

    @property
    def head(self) -> dict[str, Any]:
        """What follows the output projection."""
        return {"softcap": getattr(self, "final_logit_softcapping", None)}

    def attention_type(self, index: int) -> str:
        """The kind of attention in a layer."""
        return self.layer_types[index]

    def layer_rotary(self, index: int) -> tuple[dict[str, Any], int] | None:
        """A layer's rotary settings and head size, or None if it rotates nothing."""
        raise NotImplementedError

    def _check_layer_types(self, known: tuple[str, ...], layer_types: list[str], depth: int) -> None:
        require(len(layer_types) == depth, f"layer_types has {len(layer_types)} entries for {depth} layers.")
        for index, layer_type in enumerate(layer_types):
            require(layer_type in known, f"layer_types[{index}] is {layer_type!r}, which is not one of {known}.")
