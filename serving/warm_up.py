"""Makes a GPU compile its kernels and capture its graphs before the server says that it is ready.

Otherwise the first clients would wait for that. The made-up requests have short prompts and long ones, since those
take different kernels.
"""

import torch
from transformers import PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager

from ..fast.graphs import MIN_NEW_TOKENS
from ..utils.models import context_length, input_device

CROWD = 64  # a larger one still has to capture a graph
CROWD_PROMPT_TOKENS = 4  # so few that the whole crowd is read in one step
PROMPT_LENGTHS = (8, 208, 301)
STEPS_TO_CAPTURE = 3  # a shape runs eagerly, is captured, and is replayed
MAX_WAIT_SECONDS = 600  # for a reply, which may include compiling
MAX_NEW_TOKENS = STEPS_TO_CAPTURE * CROWD.bit_length() + 1


@torch.no_grad()
def warm_up_generate(model: PreTrainedModel) -> None:
    """Answer a few requests, one at a time."""
    for length in _prompt_lengths(model):
        ids = torch.zeros(1, length, dtype=torch.long, device=input_device(model))
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=MIN_NEW_TOKENS, eos_token_id=None)


def warm_up_batch(model: PreTrainedModel, manager: ContinuousBatchingManager) -> None:
    """Answer a crowd of which half leaves every few steps, since each power of two has a graph of its own."""
    for number in range(CROWD):
        new_tokens = MAX_NEW_TOKENS - STEPS_TO_CAPTURE * number.bit_length()
        manager.add_request([0] * CROWD_PROMPT_TOKENS, max_new_tokens=new_tokens, eos_token_id=-1)
    manager.start()
    _wait_for_replies(manager, CROWD)

    lengths = _prompt_lengths(model)
    for length in lengths:
        manager.add_request([0] * length, max_new_tokens=1, eos_token_id=-1)
    _wait_for_replies(manager, len(lengths))
    manager.stop(keep_for_next_session=True)


def _wait_for_replies(manager: ContinuousBatchingManager, count: int) -> None:
    for _ in range(count):
        result = manager.get_result(timeout=MAX_WAIT_SECONDS)
        if result is None or result.error:
            cause = manager.background_thread_status.fatal_error or (result.error if result else "It gave no reply.")
            manager.stop(hard_stop=True)
            raise RuntimeError(cause)


def _prompt_lengths(model: PreTrainedModel) -> list[int]:
    context = context_length(model.config)
    return [length for length in PROMPT_LENGTHS if not context or length + MAX_NEW_TOKENS <= context]
