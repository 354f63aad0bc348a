"""Muse Spark's vision and audio encoders, its "towers", as something that `oblivion attach` can give a text model.

They are copied from a checkpoint that has them, or else built with the given sizes and left random.
"""

import copy
import dataclasses
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from ..base_errors import InputError
from ..checkpoints.reader import Reader
from ..checkpoints.source import Source, processor_class
from ..configuration_muse_spark import MuseSparkOmniConfig

TowerOption = dict[str, Any] | bool  # False for no tower, True for the default one, or fields of its config
PROCESSOR_PARTS = ("image_processor", "video_processor", "feature_extractor")


class MuseTowers:
    """The towers of the checkpoint `source`, or random ones if that is None.

    Attributes:
        config_fields: What the towers add to the config of the multimodal model.
        sources: The checkpoints that their weights come from.
    """

    config_class = MuseSparkOmniConfig

    def __init__(self, source: Source | None, vision: TowerOption, audio: TowerOption) -> None:
        self.source = source
        self.sources: dict[str, Source] = {}
        options = {"vision_config": vision, "audio_config": audio}
        if source is None:
            self.config_fields = _fields_of_new_towers(options)
        else:
            self.config_fields = _fields_of_copied_towers(source, options)
            self.sources["towers"] = source
        if all(self.config_fields.get(name) is None for name in options):
            raise InputError("There is no tower to attach.")

    def processor(self, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> ProcessorMixin:
        """A processor that prepares media for the towers of `config`. Copied towers keep their own preprocessing."""
        original = self.source.processor() if self.source else None
        parts = {name: getattr(original, name, None) for name in PROCESSOR_PARTS}
        processor = processor_class(config.model_type)(tokenizer=tokenizer, **parts)
        if config.vision_config:
            for part in (processor.image_processor, processor.video_processor):
                part.patch_size = config.vision_config.patch_size
                part.merge_size = config.vision_config.merge_size
                part.temporal_patch_size = config.vision_config.patch_temporal
        if config.audio_config:
            processor.feature_extractor.samples_per_token = config.audio_config.samples_per_token
        return processor

    def pretrained_weights(self, model: PreTrainedModel, processor: ProcessorMixin) -> dict[str, Tensor]:
        """The tensors of `model` that can be copied. A layer that projects to another text width cannot."""
        if self.source is None:
            return {}
        reader = Reader(self.source)
        names = [name for name, tensor in model.state_dict().items() if reader.expected[name].shape == tensor.shape]
        reader.shards(names)  # raises if a tensor is missing
        return dict(reader.read(names))


def _fields_of_copied_towers(source: Source, options: dict[str, TowerOption]) -> dict[str, Any]:
    config = source.config
    if not isinstance(config, MuseSparkOmniConfig):
        raise InputError(f"{source.name} is a {config.model_type!r}, and has no Muse Spark towers.")
    if any(isinstance(option, dict) for option in options.values()):
        raise InputError("Copied towers keep their sizes. Leave out either `towers` or the sizes.")
    fields = {name: copy.deepcopy(getattr(config, name)) for name, is_wanted in options.items() if is_wanted}
    fields["projector_hidden_size"] = config.projector_hidden_size
    fields["projector_hidden_act"] = config.projector_hidden_act
    return fields


def _fields_of_new_towers(options: dict[str, TowerOption]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, option in options.items():
        if option is False:
            continue
        sizes = {} if option is True else dict(option)
        if name == "vision_config":
            # The user gives this with the vision tower's sizes, but it is a field of the outer config.
            projector_width = sizes.pop("projector_hidden_size", None)
            if projector_width:
                fields["projector_hidden_size"] = projector_width
        known = {field.name for field in dataclasses.fields(MuseSparkOmniConfig.sub_configs[name])}
        unknown = sizes.keys() - known
        if unknown:
            raise InputError(f"{name} has no field {min(unknown)!r}.")
        fields[name] = sizes
    return fields
