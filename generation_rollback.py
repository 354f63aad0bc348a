"""Arming a cache so that `crop` can undo tokens, in every Transformers that we support."""

import inspect

from transformers import Cache

# In Transformers 5.24, recurrent state cannot be rolled back at all.
RECURRENT_ROLLBACK = "recurrent_states_to_keep" in inspect.signature(Cache.activate_past_recording).parameters


def allow_rollback(cache: Cache, tokens: int) -> None:
    """Let `cache.crop` undo up to so many of the tokens that follow."""
    cache.activate_past_recording(**({"recurrent_states_to_keep": tokens} if RECURRENT_ROLLBACK else {}))
