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
PROMPT_LENGTHS = (8, 200, 300)
STEPS_TO_CAPTURE = 3  # a shape runs eagerly, is captured, and is replayed
MAX_NEW_TOKENS = STEPS_TO_CAPTURE * CROWD.bit_length() + 1


@torch.no_grad()
def warm_up_generate(model: PreTrainedModel) -> None:
    """Answer a few requests, one at a time."""
    for length in _prompt_lengths(model):
        ids = torch.zeros(1, length, dtype=torch.long, device=input_device(model))
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=MIN_NEW_TOKENS, eos_token_id=None)


def warm_up_batch(model: PreTrainedModel, manager: ContinuousBatchingManager) -> None:
    """Answer a crowd of which half leaves every few steps, since each power of two has a graph of its own."""
    lengths = _prompt_lengths(model)
    if not lengths:
        return
    vocab_size = model.config.get_text_config().vocab_size
    for number in range(CROWD):
        prompt = [number % vocab_size] * lengths[number % len(lengths)]
        new_tokens = MAX_NEW_TOKENS - STEPS_TO_CAPTURE * number.bit_length()
        manager.add_request(prompt, f"warm-up {number}", max_new_tokens=new_tokens, eos_token_id=-1)

    manager.start()
    errors = []
    while len(errors) < CROWD and manager.is_running():
        result = manager.get_result(timeout=1)
        if result is not None:
            errors.append(result.error)
    if not manager.is_running() or any(errors):
        manager.stop(hard_stop=True)
        raise RuntimeError(manager.background_thread_status.fatal_error or next(filter(None, errors), "It stopped."))
    manager.stop(keep_for_next_session=True)


def _prompt_lengths(model: PreTrainedModel) -> list[int]:
    context = context_length(model.config)
    return [length for length in PROMPT_LENGTHS if not context or length + MAX_NEW_TOKENS <= context]
