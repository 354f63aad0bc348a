"""The config of a fusion: a host, and the seams that splice donors into it."""

import copy
import math
import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from torch import nn
from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from .base_config import NestedConfig, require
from .base_families import build_config

CONTROLS = ("no-donor", "random-donor")
FOR_PEFT = ("hidden_size", "num_attention_heads")  # prompt tuning reads these from the top of `to_dict`
WHOLE: Any = None  # a layer that is not named
# Format 1 lacks these fields. A seam that leaves them so is saved without them.
SINCE_FORMAT_2 = {"reads": "stream", "votes": False, "stitch_width": 0, "learned_gate": False}
SINCE_FORMAT_2 |= {"head": None, "known_tokens": 0, "opening": None, "writes_after_media": True}


class SeamKind(StrEnum):
    """How a donor joins the host."""

    CUT = "cut"  # some of the donor's layers read the host's residual stream, and add to it
    VOTE = "vote"  # the whole donor reads the tokens, and its prediction is mixed into the host's
    WRITER = "writer"  # the whole donor reads the tokens, and adds to the host's residual stream. It may also vote


@dataclass(kw_only=True)
class SeamConfig:
    """A run of a donor's layers, and where it joins the host. Layers count from 0, and ranges are inclusive.

    A seam that names no layers is the whole donor. That reads the tokens, and unless it writes somewhere, it votes.

    Args:
        name: The seam's key in `model.seams` and in `gates`.
        donor_config: The donor's whole text config. Slicing it would change the types of its layers.
        first_layer: The first donor layer of the block.
        last_layer: The last donor layer of the block.
        after_layer: The host layer after which the seam writes: -1 for before the first, or None for nowhere.
        reads: The host's "stream", or the "tokens" through the donor's own embeddings.
        votes: Whether the donor's own prediction is mixed into the host's.
        stitch_width: The width of a hidden layer in the output stitch, or 0 for a linear one.
        learned_gate: Whether the seam learns, for each token, how much to write.
        writes_after_media: False keeps the seam closed at and after media. `oblivion train` on text alone sets that.
        gate: How much of the seam's output is added, unless a call says otherwise.
        max_relative_rms: The cap on the seam's output, relative to the host's stream.
        bypass: Whether the output stitch reads the host's stream beside the block's output.
        calibrated: Whether the input stitch was fitted to the donor. `oblivion train` then leaves it alone.
        control: In a control, "no-donor" if the block is left out, or "random-donor" if its weights are random.
        layer_outputs: The length of the tuple that a donor layer returns, or 0 for a bare tensor.
        head: The `scale`, `softcap` and `bias` of a voting donor's head, and whether it is `tied`.
        known_tokens: How many of the host's tokens a donor that reads them has tables for.
        opening: The token that such a donor reads in place of a document's first, if it needs one that the host lacks.
        donor: Where the donor came from. Loading never reads it.
        revision: The donor's commit, if it came from the Hub.
    """

    name: str
    donor_config: PreTrainedConfig
    first_layer: int = WHOLE
    last_layer: int = WHOLE
    after_layer: int | None = None
    reads: str | None = None
    votes: bool | None = None
    stitch_width: int = 0
    learned_gate: bool = False
    writes_after_media: bool = True
    head: dict[str, Any] | None = None
    known_tokens: int = 0
    opening: int | None = None
    gate: float = 1.0
    max_relative_rms: float = 1.0
    bypass: bool = False
    calibrated: bool = False
    control: str | None = None
    layer_outputs: int = 0
    donor: str | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        self.donor_config = copy.deepcopy(build_config(self.donor_config).get_text_config(decoder=True))
        whole = self.first_layer is None and self.last_layer is None
        if whole:
            self.first_layer, self.last_layer = 0, self.donor_config.num_hidden_layers - 1
        self.reads = self.reads or ("tokens" if whole else "stream")
        self.votes = self.after_layer is None and whole if self.votes is None else self.votes
        if problem := self._problem() or self._problem_with_its_ends() or self._problem_standing_alone():
            raise ValueError(f"Seam {self.name!r}: {problem}.")

    @property
    def layers(self) -> range:
        """The donor's numbers for the layers of the block."""
        return range(0) if self.control == "no-donor" else range(self.first_layer, self.last_layer + 1)

    def to_dict(self) -> dict[str, Any]:
        """The seam as it stands in config.json."""
        fields = {name: x for name, x in vars(self).items() if (name, x) not in SINCE_FORMAT_2.items()}
        return fields | {"donor_config": self.donor_config.to_dict()} | ({"votes": self.votes} if self.is_whole else {})

    @property
    def kind(self) -> SeamKind:
        """Which kind of seam this is."""
        if self.reads == "stream":
            return SeamKind.CUT
        return SeamKind.VOTE if self.after_layer is None else SeamKind.WRITER

    @property
    def writes(self) -> bool:
        """Whether the seam adds to the host's residual stream, as a cut and a writer do."""
        return self.kind is not SeamKind.VOTE

    @property
    def watches_tokens(self) -> bool:
        """Whether it needs the tokens themselves, and not only the host's stream."""
        return self.is_whole or not self.writes_after_media

    @property
    def is_whole(self) -> bool:
        """Whether the block is all of the donor's stack, from its embeddings to its final norm."""
        return self.reads == "tokens"

    def _problem(self) -> str | None:
        depth = self.donor_config.num_hidden_layers
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", self.name):
            return "a name starts with a letter, and holds only letters, digits, '_' and '-'"
        if hasattr(nn.ModuleDict(), self.name):
            return "PyTorch uses that name for an attribute of modules, so choose another"
        if None in (self.first_layer, self.last_layer):
            return "give both first_layer and last_layer, or neither for the whole donor"
        if self.first_layer > self.last_layer:
            return f"first_layer {self.first_layer} comes after last_layer {self.last_layer}"
        if self.first_layer < 0 or self.last_layer >= depth:
            return f"layers {self.first_layer}-{self.last_layer} are out of range: the donor has 0-{depth - 1}"
        if self.control not in (None, *CONTROLS):
            return f"control must be one of {CONTROLS}, not {self.control!r}"
        if not math.isfinite(self.gate):
            return f"gate must be a finite number, not {self.gate}"
        if not 0 < self.max_relative_rms < math.inf:
            return f"max_relative_rms must be finite and above 0, not {self.max_relative_rms}"
        return None

    def _problem_with_its_ends(self) -> str | None:
        if self.reads not in ("stream", "tokens"):
            return f"reads must be stream or tokens, not {self.reads!r}"
        if self.is_whole and (self.first_layer, self.last_layer + 1) != (0, self.donor_config.num_hidden_layers):
            return "only a whole donor reads tokens, so leave out first_layer and last_layer"
        if self.votes and not self.is_whole:
            return "only a whole donor that reads tokens can vote"
        if self.after_layer is None and not self.votes:
            return "it lacks after_layer, the host layer after which it writes"
        if self.after_layer is None and (self.bypass or self.stitch_width or self.learned_gate):
            return "bypass, stitch_width and learned_gate shape what a seam writes, so they need after_layer"
        return f"stitch_width must be 0 or more, not {self.stitch_width}" if self.stitch_width < 0 else None

    def _problem_standing_alone(self) -> str | None:
        donor = self.donor_config
        if getattr(donor, "hidden_size_per_layer_input", 0):
            return "every layer of this donor reads embeddings of the donor's own tokens, so no range can stand alone"
        modes = getattr(donor, "kv_sharing_modes", None) or [None] * donor.num_hidden_layers
        stored_at = {donor.layer_types[i]: i for i, mode in enumerate(modes) if mode == "store"}
        sources = {i: stored_at.get(donor.layer_types[i]) for i in self.layers if modes[i] == "reuse"}
        if None in sources.values():
            return "the donor's layers reuse the keys and values of another model"
        needed = min((source for source in sources.values() if source is not None), default=self.first_layer)
        if needed < self.first_layer:
            return (
                f"layers {min(sources)}-{self.last_layer} reuse keys and values from layer {needed}, outside the "
                f"block. The nearest legal range is {needed}-{self.last_layer}"
            )
        return None


def _needs_format_2(seam: SeamConfig) -> bool:
    return seam.after_layer == -1 or any(getattr(seam, name) != usual for name, usual in SINCE_FORMAT_2.items())


class OblivionConfig(NestedConfig):
    """A host model and any number of seams. Seams after the same host layer run in the order given.

    Args:
        host_config: The host's whole config, towers included.
        seams: A `SeamConfig`, or a dict of its fields, for each seam.
        head: The `scale` and `softcap` that the host applies to its output projection, as `fuse` measures them.
            They let the loss work through the logits in pieces. With None it takes the host's whole logits.
        host: Where the host came from. Loading never reads it.
        revision: The host's commit, if it came from the Hub.
    """

    model_type = "oblivion"
    inner = "host_config"
    newest_format = 2
    has_no_defaults_at_init = True
    sub_configs_defaults = {"host_config": SubConfigSpec(config_class=AutoConfig, model_type="llama")}

    host_config: Any = None
    seams: Any = ()
    head: dict[str, Any] | None = None
    host: str | None = None
    revision: str | None = None
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        if self.host_config is None:
            raise ValueError("OblivionConfig needs a host_config.")
        self.host_config = copy.deepcopy(build_config(self.host_config))  # it may belong to a live model
        require(self.host_config.model_type != self.model_type, "A fusion cannot be a host. Add seams to it.")
        self.seams = [SeamConfig(**(seam if isinstance(seam, dict) else vars(seam))) for seam in self.seams]
        names, depth = [seam.name for seam in self.seams], self.num_hidden_layers
        for seam in self.seams:
            if names.count(seam.name) > 1:
                raise ValueError(f"Two seams are named {seam.name!r}.")
            seam.known_tokens = seam.known_tokens or self.vocab_size * seam.is_whole
            if not -1 <= (seam.after_layer or 0) < depth:
                raise ValueError(
                    f"Seam {seam.name!r}: after_layer {seam.after_layer} is out of range: the host has 0-{depth - 1}."
                )
        self.format_version = self._format()
        # PEFT looks here for a tied head, and unties it here.
        tied = getattr(self.host_config, "tie_word_embeddings", False)
        kwargs["tie_word_embeddings"] = tied and kwargs.get("tie_word_embeddings", True)
        if tied:
            self.host_config.tie_word_embeddings = kwargs["tie_word_embeddings"]
        super().__post_init__(**{name: x for name, x in kwargs.items() if name not in FOR_PEFT})

    def _format(self) -> int:
        return max(self.format_version, 1 + any(map(_needs_format_2, self.seams)))

    @property
    def media_token_ids(self) -> list[int]:
        """The host's markers for pictures, video and sound."""
        ids = (getattr(self.host_config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        return [id for id in ids if id is not None]

    @property
    def tracks_media(self) -> bool:
        """Whether a seam needs to know if media has come before a token. The cache then has a last layer for that."""
        return bool(self.media_token_ids) and any(seam.votes or not seam.writes_after_media for seam in self.seams)

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        """The host's text config, from which Transformers sizes caches and logits."""
        return self.host_config.get_text_config(decoder=decoder, encoder=encoder)

    def to_dict(self) -> dict[str, Any]:
        """The config as plain data."""
        fields = super().to_dict() | {
            "seams": [seam.to_dict() for seam in self.seams],
            "format_version": self._format(),
        }
        fields |= {name: getattr(self.get_text_config().per_layer_config[0], name, None) for name in FOR_PEFT}
        for parent in (fields["host_config"], *(seam["donor_config"] for seam in fields["seams"])):
            parent.pop("_name_or_path", None)
            parent.pop("transformers_version", None)
        return fields

    def to_diff_dict(self) -> dict[str, Any]:
        """What is saved."""
        return {name: x for name, x in super().to_diff_dict().items() if name not in FOR_PEFT}


OblivionConfig.register_for_auto_class()
