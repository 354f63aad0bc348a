"""Muse Spark's towers for `attach`: random ones, or copies."""

import copy
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..base_errors import InputError
from ..checkpoints.reader import Reader
from ..checkpoints.source import Source, processor_class
from ..configuration_muse_spark import MuseSparkOmniConfig


class MuseTowers:
    """`fields` are their part of the config, and `sources` are where their weights come from."""

    config_class = MuseSparkOmniConfig

    def __init__(self, donor: Source | None, vision: Any, audio: Any) -> None:
        self.donor, self.sources = donor, {"towers": donor} if donor else {}
        self.fields = _tower_fields(donor, vision, audio)

    def processor(self, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> Any:
        """One that makes what the towers of `config` take."""
        theirs = self.donor.processor() if self.donor else None
        parts = {
            name: getattr(theirs, name, None) for name in ("image_processor", "video_processor", "feature_extractor")
        }
        processor = processor_class(config.model_type)(tokenizer=tokenizer, **parts)
        if vision := config.vision_config:
            for part in (processor.image_processor, processor.video_processor):
                part.patch_size = vision.patch_size
                part.merge_size = vision.merge_size
                part.temporal_patch_size = vision.patch_temporal
        if config.audio_config:
            processor.feature_extractor.samples_per_token = config.audio_config.samples_per_token
        return processor

    def weights(self, omni: PreTrainedModel, processor: Any) -> dict[str, Tensor]:
        """Those that can be copied, by their names in `omni`."""
        if self.donor is None:
            return {}
        reader = Reader(self.donor)
        reader.shards(
            names := [name for name, x in omni.state_dict().items() if reader.expected[name].shape == x.shape]
        )
        return dict(reader.read(names))


def _tower_fields(donor: Source | None, vision: Any, audio: Any) -> dict[str, Any]:
    given = {"vision_config": vision, "audio_config": audio}
    if donor is not None:
        if not isinstance(donor.config, MuseSparkOmniConfig):
            raise InputError(f"{donor.name} is a {donor.config.model_type!r}, and has no Muse Spark towers.")
        if any(isinstance(fields, dict) for fields in given.values()):
            raise InputError("Copied towers keep their sizes. Leave out either `towers` or the sizes.")
        fields = {name: copy.deepcopy(getattr(donor.config, name)) for name, wanted in given.items() if wanted}
        fields |= {name: getattr(donor.config, name) for name in ("projector_hidden_size", "projector_hidden_act")}
    else:
        fields = {name: {} if sizes is True else dict(sizes) for name, sizes in given.items() if sizes is not False}
        width = fields.get("vision_config", {}).pop("projector_hidden_size", None)
        for name, sizes in fields.items():
            if unknown := sizes.keys() - MuseSparkOmniConfig.sub_configs[name].__dataclass_fields__.keys():
                raise InputError(f"{name} has no field {min(unknown)!r}.")
        fields |= {"projector_hidden_size": width} if width else {}
    if all(fields.get(name) is None for name in given):
        raise InputError("There is no tower to attach.")
    return fields
