"""Builds the tables that let a donor work with the host's tokens, when each model has its own tokenizer.

The host is the model whose tokenizer a fusion uses. A whole donor is a second model that runs beside it on the same
tokens, and may vote: its prediction is then mixed into the host's. `fuse` stores these tables as buffers of the
donor's seam, the module that holds it, and `scan` uses them to try a vote.

Reading. For each host token, the donor takes the mean embedding of its "pieces", the donor tokens that spell it.

Voting. The donor predicts its own tokens, and the fusion needs a distribution over the host's. So tokens of both
vocabularies are put into groups, each named by a donor token. The donor says how likely each group is, and the host
shares that probability out among its own tokens in the group.

    host token   pieces           group            donor token   first host token   group
    " thin"      " thin"          " thin"          " thin"       " thin"            " thin"
    " thinker"   " thin", "ker"   " thin"          " thinnest"   " thin"            " thin"

A table by host token has one extra row at its end, which serves tokens that are added to the host later.
"""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from ..base_chat import bos_ids
from ..configuration_oblivion import SeamConfig
from ..oblivion_tokens import MAX_PIECES
from .vocabulary import Vocabulary

NO_PIECE = -1  # pads a row of pieces
MEDIA_PLACEHOLDER = re.compile("image|video|audio|vision")  # matches the names of such special tokens


class _Roles(NamedTuple):
    """The special tokens that do the same job in every tokenizer, whatever their names."""

    bos_ids: list[int]
    eos_id: int | None
    end_of_turn_id: int | None

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "_Roles":
        return cls(bos_ids(vocabulary.tokenizer), vocabulary.tokenizer.eos_token_id, vocabulary.end_of_turn())


def build_token_tables(seam: SeamConfig, host: Vocabulary, donor: Vocabulary) -> dict[str, Tensor]:
    """The buffers of a whole donor's seam, by their names in the seam. This also sets `seam.opening`."""
    match = _VocabularyMatch(host, donor)
    seam.opening = match.missing_bos_id()
    tables = {"tokens.pieces": torch.tensor(match.pieces(), dtype=torch.int32)}
    if seam.votes:
        groups = match.groups()
        tables["vote.host_groups"] = torch.tensor(groups.of_host_token, dtype=torch.int32)
        tables["vote.host_keeps"] = torch.tensor(match.host_keeps(), dtype=torch.int32)
        tables["vote.donor_groups"] = torch.tensor(groups.of_donor_token, dtype=torch.int32)
    return tables


def media_placeholders(vocabulary: Vocabulary) -> list[int]:
    """The special tokens that stand for media or mark it."""
    return [token_id for name, token_id in vocabulary.special.items() if MEDIA_PLACEHOLDER.search(name)]


class _Groups(NamedTuple):
    """The group of each token, by its id."""

    of_host_token: list[int]
    of_donor_token: list[int]


class _VocabularyMatch:
    """Two vocabularies, and how the donor spells each host token."""

    def __init__(self, host: Vocabulary, donor: Vocabulary) -> None:
        self.host = host
        self.donor = donor
        self.host_roles = _Roles.of(host)
        self.donor_roles = _Roles.of(donor)
        self.donor_size = len(donor.spelling)
        # By host token. Empty for a special token, for bytes that the donor cannot spell, and in the extra last row.
        self.donor_spellings = [donor.tokenize(spelling) for spelling in host.spelling]
        self.donor_spellings.append([])

    def missing_bos_id(self) -> int | None:
        """The donor's BOS token, if the donor expects one and the host's texts begin with none."""
        if self.donor_roles.bos_ids and not self.host_roles.bos_ids:
            return self.donor_roles.bos_ids[0]
        return None

    def pieces(self) -> list[list[int]]:
        """For each host token, the donor tokens that are read in its place, padded to `MAX_PIECES`."""
        special_pieces = self._special_pieces()
        rows = []
        for host_id, spelling in enumerate(self.donor_spellings):
            pieces = special_pieces.get(host_id) or spelling
            if not pieces:
                pieces = [0]  # a mean needs at least one embedding
            pieces = pieces[-MAX_PIECES:]
            rows.append(pieces + [NO_PIECE] * (MAX_PIECES - len(pieces)))
        return rows

    def _special_pieces(self) -> dict[int, list[int]]:
        """What the donor reads for each special token of the host.

        That is its own token with the same role, or else its own with the same name, or else the name as plain text.
        """
        pieces = {}
        for name, host_id in self.host.special.items():
            if name in self.donor.special:
                pieces[host_id] = [self.donor.special[name]]
            else:
                pieces[host_id] = self.donor.tokenize(name.encode())

        # If one host token has several roles, the last of them wins.
        same_role: list[tuple[int | None, int | None]] = [
            *zip(self.host_roles.bos_ids, self.donor_roles.bos_ids, strict=False),
            (self.host_roles.eos_id, self.donor_roles.eos_id),
            (self.host_roles.end_of_turn_id, self.donor_roles.end_of_turn_id),
        ]
        for host_role_id, donor_role_id in same_role:
            if host_role_id is not None and donor_role_id is not None and donor_role_id < self.donor_size:
                pieces[host_role_id] = [donor_role_id]
        return pieces

    def groups(self) -> _Groups:
        """A host token's group is its first piece. A donor token joins the group of the host token that starts it."""
        no_group = self.donor_size  # one past the donor's last token
        host_groups = [spelling[0] if spelling else no_group for spelling in self.donor_spellings]
        for host_id in self.host.protocol:
            host_groups[host_id] = no_group
        donor_groups = []
        for spelling in self.donor.spelling:
            host_ids = self.host.tokenize(spelling)
            donor_groups.append(host_groups[host_ids[0]] if host_ids else no_group)

        # Either model may end a turn. The donor's stop tokens form one group with the host's end of turn, so their
        # probability is added to what the host keeps for that token.
        donor_stops = [self.donor_roles.eos_id, self.donor_roles.end_of_turn_id]
        stop_ids = [stop for stop in donor_stops if stop is not None and stop in self.donor.special.values()]
        if stop_ids and self.host_roles.end_of_turn_id is not None:
            stop_group = stop_ids[-1]
            host_groups[self.host_roles.end_of_turn_id] = stop_group
            for stop_id in stop_ids:
                donor_groups[stop_id] = stop_group
        return _Groups(host_groups, donor_groups)

    def host_keeps(self) -> list[bool]:
        """For each host token, whether it keeps the probability that the host gave it.

        Tokens that the donor cannot spell do, and so do those of the host's protocol, so its chat format still works.
        Media placeholders are the exception. Only a processor should write those, yet SmolVLM gives one of them nearly
        all of its probability after the first token of a text, which would leave the donor nothing to vote on.
        """
        keeps = [not spelling for spelling in self.donor_spellings]
        for host_id in self.host.protocol:
            keeps[host_id] = True
        for host_id in media_placeholders(self.host):
            keeps[host_id] = False
        return keeps
