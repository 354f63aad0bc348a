"""Holds a reply to a grammar, with llguidance: before each token, those that the grammar forbids are masked.

grammar.py writes the grammars. Only the server imports this file, so the endpoint's handler needs no llguidance.
"""

from functools import cached_property

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..base_errors import InputError
from .grammar import AllowedReplies, GrammarWriter
from .markup import ReplyMarkup


class Constraint:
    """Where one reply stands in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self.matcher = matcher

    def copy(self) -> "Constraint":
        """The same for another reply."""
        return Constraint(self.matcher.deep_copy())

    def mask(self, scores: Tensor) -> Tensor:
        """The scores, [1, vocabulary], with minus infinity for each token that may not come next."""
        is_allowed = torch.frombuffer(bytearray(self.matcher.compute_logit_bias()), dtype=torch.uint8)
        is_forbidden = is_allowed[: scores.shape[1]] == 0
        return scores.masked_fill(is_forbidden.to(scores.device, non_blocking=True), -torch.inf)

    def advance(self, token_id: int) -> None:
        """Move past a token. The grammar may have proved too complex, or a setting may have overruled the mask."""
        if not self.matcher.consume_token(token_id):
            raise InputError(f"The reply cannot be held to its schema: {_reason(self.matcher)}")


class ConstraintCompiler:
    """Makes the constraints for one model, whose replies end with any of `stop_ids`."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, stop_ids: list[int], markup: ReplyMarkup
    ) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = max(vocab_size, len(tokenizer))
        self.stop_ids = stop_ids
        self.markup = markup

    def compile(self, allowed: AllowedReplies, is_reasoning: bool) -> Constraint:
        """The constraint for a reply that has yet to begin. `is_reasoning` is true if its prompt opens reasoning."""
        try:
            grammar = GrammarWriter(self.markup, self._special_ids).write(allowed, is_reasoning)
        except (AttributeError, TypeError):  # the writer looks into the schemas before llguidance has checked them
            raise InputError("A function's `parameters` are not a JSON schema.") from None
        matcher = LLMatcher(self._guidance_tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise InputError(f"The schema cannot be enforced: {_reason(matcher)}")
        return Constraint(matcher)

    @cached_property
    def _guidance_tokenizer(self) -> LLTokenizer:
        """It takes about a second to build, and only some tokenizers allow it, so it waits for its first use."""
        return from_tokenizer(self.tokenizer, self.vocab_size, self.stop_ids)

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        special_ids = {}
        for token_id, token in self.tokenizer.added_tokens_decoder.items():
            if self._guidance_tokenizer.is_special_token(token_id):
                special_ids[token.content] = token_id
        return special_ids


def _reason(matcher: LLMatcher) -> str:
    """The first line of its error. Those after it quote our grammar."""
    return matcher.get_error().partition("\n")[0][:400]
