"""The config of a fusion: one host model, and a seam for each donor model that is joined to it.

The host supplies the tokenizer, the embeddings, any towers and the head. A donor is another language model. A seam
holds some or all of a donor's layers (its block), and says what they read and where their output goes.
"""

import copy
import math
import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, TypedDict

from torch import nn
from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from .base_config import NestedConfig
from .base_families import build_config

CONTROLS = ("no-donor", "random-donor")
BEFORE_FIRST_LAYER = -1  # as a value of `after_layer`
# PEFT's prompt tuning reads these from the top level of `to_dict`. They are derived from the host, and never saved.
FIELDS_FOR_PEFT = ("hidden_size", "num_attention_heads")


class SeamKind(StrEnum):
    """How a donor joins the host."""

    CUT = "cut"  # some of the donor's layers read the host's residual stream, and add to it
    VOTE = "vote"  # the whole donor reads the tokens, and its prediction is mixed into the host's
    WRITER = "writer"  # the whole donor reads the tokens, and adds to the host's residual stream. It may also vote


class HeadConfig(TypedDict, total=False):
    """What a model does around its output projection. `oblivion fuse` measures this, so no family needs a table."""

    scale: float  # multiplies the projection's output
    softcap: float | None  # then squashes it into (-softcap, softcap)
    bias: bool  # whether the projection has a bias. Only a donor's head states this
    tied: bool  # whether the projection shares the token embeddings' weight. Only a donor's head states this


class SharedKeys(NamedTuple):
    """A donor layer that has no keys and values of its own, and the layer whose it reuses, if the donor has that."""

    layer: int
    source: int | None


@dataclass(kw_only=True)
class SeamConfig:
    """One donor's block, and where it joins the host. Layers count from 0, and ranges include both ends.

    The fields that are given decide the `kind`: a range of layers makes a cut, and no range means the whole donor,
    which votes unless `after_layer` makes it a writer.

    Args:
        name: The seam's key in `model.seams` and in `gates`.
        donor_config: The donor's whole text config. Slicing it would change the types of its layers.
        first_layer: The first donor layer of the block.
        last_layer: The last donor layer of the block.
        after_layer: The host layer after which the seam adds to the residual stream, or -1 for before the first.
        reads: "stream" for the host's residual stream. "tokens" for the host's tokens, one for one, through the
            donor's embeddings. "text" for what those tokens spell, in the donor's own tokens and chat template.
        votes: Whether the donor's own prediction is mixed into the host's.
        weight: Fixes the donor's share of that mix, from 0 to 1. With None, it is learnt for each token.
        stitch_width: The width of a hidden layer in the output stitch, or 0 for a linear map. A stitch is a learnt
            map between the host's width and the donor's.
        learned_gate: Whether the seam learns, for each token, how much to add.
        writes_after_media: False turns the seam off at and after media. `oblivion train` sets that if its data has
            no media, so that the host's answers about pictures and sound do not change.
        head: The head of a donor that votes.
        known_tokens: How many of the host's tokens the tables of a whole donor cover.
        text_table_bytes: The size of the tables of a donor that reads text.
        opening: The BOS token of a whole donor that needs one where the host has none. The donor reads it in place of
            a document's first token.
        gate: Scales what the seam adds, or its vote, unless a call passes `gates`. At 0 the seam is off.
        max_relative_rms: The cap on what the seam adds, relative to the RMS of the host's residual stream.
        bypass: Whether the output stitch reads the host's residual stream beside the block's output.
        calibrated: Whether the input stitch was fitted to the donor. `oblivion train` then leaves it alone.
        control: Marks a baseline that shows what the donor adds: "no-donor" if the block is left out, or
            "random-donor" if its weights are random.
        layer_outputs: The length of the tuple that a donor layer returns, or 0 if it returns a bare tensor.
        donor: Where the donor came from. Loading never reads it.
        revision: The donor's commit, if it came from the Hub.
    """

    name: str
    donor_config: PreTrainedConfig
    # None stands for the whole donor, and `__post_init__` replaces it with the donor's first and last layers.
    first_layer: int = None  # type: ignore[assignment]
    last_layer: int = None  # type: ignore[assignment]
    after_layer: int | None = None
    reads: str | None = None
    votes: bool | None = None
    weight: float | None = None
    stitch_width: int = 0
    learned_gate: bool = False
    writes_after_media: bool = True
    head: HeadConfig | None = None
    known_tokens: int = 0
    text_table_bytes: int = 0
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
        text_config = build_config(self.donor_config).get_text_config(decoder=True)
        self.donor_config = copy.deepcopy(text_config)  # the original may belong to a live model
        self._fill_in_defaults()
        try:
            self._check_values()
            self._check_kind()
            self._check_block_is_self_contained()
        except ValueError as problem:
            raise ValueError(f"Seam {self.name!r}: {problem}.") from None

    @property
    def kind(self) -> SeamKind:
        """Which kind of seam this is."""
        if self.reads == "stream":
            return SeamKind.CUT
        if self.after_layer is None:
            return SeamKind.VOTE
        return SeamKind.WRITER

    @property
    def is_whole(self) -> bool:
        """Whether the block is the donor's whole stack, from its embeddings to its final norm."""
        return self.kind != SeamKind.CUT

    @property
    def reads_text(self) -> bool:
        """Whether the donor reads its own tokens, so that its sequence is not the host's, nor of the same length."""
        return self.reads == "text"

    @property
    def writes(self) -> bool:
        """Whether the seam adds to the host's residual stream, as a cut and a writer do."""
        return self.kind != SeamKind.VOTE

    @property
    def needs_token_ids(self) -> bool:
        """Whether the seam needs the token ids: a whole donor reads them, and a cut may look for media in them."""
        return self.is_whole or not self.writes_after_media

    @property
    def layers(self) -> range:
        """The donor's numbers for the layers of the block."""
        if self.control == "no-donor":
            return range(0)
        return range(self.first_layer, self.last_layer + 1)

    def to_dict(self) -> dict[str, Any]:
        """The seam as it stands in config.json."""
        return {**vars(self), "donor_config": self.donor_config.to_dict()}

    def _fill_in_defaults(self) -> None:
        names_no_layers = self.first_layer is None and self.last_layer is None
        if names_no_layers:
            self.first_layer = 0
            self.last_layer = self.donor_config.num_hidden_layers - 1
        if not self.reads:
            self.reads = "tokens" if names_no_layers else "stream"
        if self.votes is None:
            self.votes = names_no_layers and self.after_layer is None

    def _check_values(self) -> None:
        depth = self.donor_config.num_hidden_layers
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", self.name):
            raise ValueError("a name starts with a letter, and holds only letters, digits, '_' and '-'")
        if hasattr(nn.ModuleDict(), self.name):
            raise ValueError("PyTorch uses that name for an attribute of modules, so choose another")
        if self.first_layer is None or self.last_layer is None:
            raise ValueError("give both first_layer and last_layer, or neither for the whole donor")
        if self.first_layer > self.last_layer:
            raise ValueError(f"first_layer {self.first_layer} comes after last_layer {self.last_layer}")
        if self.first_layer < 0 or self.last_layer >= depth:
            layers = f"{self.first_layer}-{self.last_layer}"
            raise ValueError(f"layers {layers} are out of range: the donor has 0-{depth - 1}")
        if self.control not in (None, *CONTROLS):
            raise ValueError(f"control must be one of {CONTROLS}, not {self.control!r}")
        if not math.isfinite(self.gate):
            raise ValueError(f"gate must be a finite number, not {self.gate}")
        if not 0 < self.max_relative_rms < math.inf:
            raise ValueError(f"max_relative_rms must be finite and above 0, not {self.max_relative_rms}")
        if self.reads not in ("stream", "tokens", "text"):
            raise ValueError(f"reads must be stream, tokens or text, not {self.reads!r}")
        if self.weight is not None and not 0 <= self.weight <= 1:
            raise ValueError(f"weight must be from 0 to 1, not {self.weight}")
        if self.stitch_width < 0:
            raise ValueError(f"stitch_width must be 0 or more, not {self.stitch_width}")

    def _check_kind(self) -> None:
        """Refuse fields that do not belong together in any kind of seam."""
        has_all_layers = self.first_layer == 0 and self.last_layer == self.donor_config.num_hidden_layers - 1
        if self.is_whole and not has_all_layers:
            raise ValueError("only a whole donor reads tokens, so leave out first_layer and last_layer")
        if self.kind == SeamKind.CUT and self.votes:
            raise ValueError("only a whole donor that reads tokens can vote")
        if self.reads_text and self.writes:
            raise ValueError("a donor that reads text can only vote, so leave out after_layer or use reads: tokens")
        if self.weight is not None and not self.votes:
            raise ValueError("weight is a donor's share of a vote, and this donor does not vote. Perhaps you mean gate")
        if self.after_layer is None and not self.votes:
            raise ValueError("it lacks after_layer, the host layer after which it writes")
        if self.kind == SeamKind.VOTE and (self.bypass or self.stitch_width or self.learned_gate):
            raise ValueError("bypass, stitch_width and learned_gate shape what a seam writes, so they need after_layer")

    def _check_block_is_self_contained(self) -> None:
        """Refuse a block whose layers read anything but the residual stream and each other."""
        if getattr(self.donor_config, "hidden_size_per_layer_input", 0):
            raise ValueError(
                "every layer of this donor reads embeddings of the donor's own tokens, so no range can stand alone"
            )
        sharing = [shared for shared in _shared_keys(self.donor_config) if shared.layer in self.layers]
        sources = [shared.source for shared in sharing if shared.source is not None]
        if len(sources) < len(sharing):
            raise ValueError("the donor's layers reuse the keys and values of another model")
        if sources and min(sources) < self.first_layer:
            raise ValueError(
                f"layers {sharing[0].layer}-{self.last_layer} reuse keys and values from layer {min(sources)}, outside "
                f"the block. The nearest legal range is {min(sources)}-{self.last_layer}"
            )


def _shared_keys(config: PreTrainedConfig) -> list[SharedKeys]:
    """In families such as Gemma 4, a later layer may reuse the keys of the last layer of its type that stores any."""
    modes = getattr(config, "kv_sharing_modes", None) or []
    storing_layers = {config.layer_types[layer]: layer for layer, mode in enumerate(modes) if mode == "store"}
    reusing_layers = [layer for layer, mode in enumerate(modes) if mode == "reuse"]
    return [SharedKeys(layer, storing_layers.get(config.layer_types[layer])) for layer in reusing_layers]


class OblivionConfig(NestedConfig):
    """A host model and any number of seams. Seams after the same host layer run in the order given.

    Args:
        host_config: The host's whole config, towers included.
        seams: A `SeamConfig`, or a dict of its fields, for each seam.
        head: The host's head. With it, the loss can make the logits a chunk at a time. With None, only the host's own
            `forward` can make logits, and the loss holds all of them at once.
        host: Where the host came from. Loading never reads it.
        revision: The host's commit, if it came from the Hub.
    """

    model_type = "oblivion"
    inner = "host_config"
    newest_format = 3  # earlier formats lack some of a seam's fields, whose defaults give what they meant
    has_no_defaults_at_init = True
    sub_configs_defaults = {"host_config": SubConfigSpec(config_class=AutoConfig, model_type="llama")}

    # Transformers checks these annotations at run time, and each loaded folder has its own `SeamConfig`.
    host_config: Any = None
    seams: Any = ()
    head: dict[str, Any] | None = None
    host: str | None = None
    revision: str | None = None
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        if self.host_config is None:
            raise ValueError("OblivionConfig needs a host_config.")
        self.host_config = copy.deepcopy(build_config(self.host_config))  # the original may belong to a live model
        if self.host_config.model_type == self.model_type:
            raise ValueError("A fusion cannot be a host. Add seams to it.")

        self.seams = [_copy_seam(seam) for seam in self.seams]
        self._check_seams()
        for seam in self.seams:
            if seam.is_whole and not seam.known_tokens:
                seam.known_tokens = self.vocab_size

        # PEFT looks on this config for a tied head, and unties it here, so the setting passes in both directions.
        if getattr(self.host_config, "tie_word_embeddings", False):
            self.host_config.tie_word_embeddings = kwargs.setdefault("tie_word_embeddings", True)
        else:
            kwargs["tie_word_embeddings"] = False
        for name in FIELDS_FOR_PEFT:
            kwargs.pop(name, None)
        super().__post_init__(**kwargs)
        self.format_version = self.newest_format

    def _check_seams(self) -> None:
        names = [seam.name for seam in self.seams]
        depth = self.num_hidden_layers
        for seam in self.seams:
            if names.count(seam.name) > 1:
                raise ValueError(f"Two seams are named {seam.name!r}.")
            if seam.writes and not BEFORE_FIRST_LAYER <= seam.after_layer < depth:
                raise ValueError(
                    f"Seam {seam.name!r}: after_layer {seam.after_layer} is out of range: the host has 0-{depth - 1}."
                )

    @property
    def has_votes(self) -> bool:
        """Whether any donor's prediction is mixed into the host's."""
        return any(seam.votes for seam in self.seams)

    @property
    def reads_text(self) -> bool:
        """Whether any donor reads the text in its own tokens."""
        return any(seam.reads_text for seam in self.seams)

    @property
    def media_token_ids(self) -> list[int]:
        """The host's placeholder tokens for pictures, video and sound."""
        token_ids = [getattr(self.host_config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
        return [token_id for token_id in token_ids if token_id is not None]

    @property
    def tracks_media(self) -> bool:
        """Whether a seam acts differently on tokens that follow media, so that the cache must remember any media."""
        if not self.media_token_ids:
            return False
        return any(seam.votes or not seam.writes_after_media for seam in self.seams)

    def optional_parts(self) -> list[str]:
        """With votes, also what lets TRL train through them, and their fast paths."""
        parts = super().optional_parts()
        if self.has_votes:
            parts += ["adapt_trl_forward", "Branch", "FastVote"]
        if self.reads_text:
            parts.append("TextVotes")
        return parts

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        """The host's text config, from which Transformers sizes caches and logits."""
        return self.host_config.get_text_config(decoder=decoder, encoder=encoder)

    def to_dict(self) -> dict[str, Any]:
        """The config as plain data."""
        fields = super().to_dict()
        fields["seams"] = [seam.to_dict() for seam in self.seams]
        first_layer_config = self.get_text_config().per_layer_config[0]
        for name in FIELDS_FOR_PEFT:
            fields[name] = getattr(first_layer_config, name, None)

        # A parent's local path and the version that once saved it say nothing about the fusion.
        donors = [seam["donor_config"] for seam in fields["seams"]]
        for parent in (fields["host_config"], *donors):
            parent.pop("_name_or_path", None)
            parent.pop("transformers_version", None)
        return fields

    def to_diff_dict(self) -> dict[str, Any]:
        """What is saved as config.json."""
        return {name: value for name, value in super().to_diff_dict().items() if name not in FIELDS_FOR_PEFT}


def _copy_seam(seam: SeamConfig | dict[str, Any]) -> SeamConfig:
    fields = seam if isinstance(seam, dict) else vars(seam)
    return SeamConfig(**fields)


OblivionConfig.register_for_auto_class()
