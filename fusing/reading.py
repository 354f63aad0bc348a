"""Settles how a whole donor model reads its host model's tokens, and builds the tables for that.

A donor that has the host's tokenizer reads the host's tokens one for one, which is the fastest way. Any other would be
handicapped by tokens that it was never trained on, so by default it reads the text that they spell.
"""

from torch import Tensor

from ..checkpoints.source import Source
from ..configuration_oblivion import SeamConfig, SeamKind
from .text_tables import build_text_tables
from .token_tables import build_token_tables
from .vocabulary import Vocabulary


def vocabulary_tables(seam: SeamConfig, host: Source, donor: Source, choose_reading: bool = True) -> dict[str, Tensor]:
    """The buffers of a whole donor's seam, by name. This also fills in the fields of `seam` that depend on them.

    Args:
        choose_reading: Whether to set a vote's `reads` to suit the tokenizers, as when a recipe does not name it.
    """
    host_vocabulary = Vocabulary.of_model(host, seam.known_tokens)
    donor_vocabulary = Vocabulary.of_model(donor, seam.donor_config.vocab_size)
    if choose_reading and seam.kind == SeamKind.VOTE:
        seam.reads = "tokens" if host_vocabulary.has_same_text_tokens(donor_vocabulary) else "text"
    if seam.reads_text:
        return build_text_tables(seam, host_vocabulary, donor_vocabulary)
    return build_token_tables(seam, host_vocabulary, donor_vocabulary)
