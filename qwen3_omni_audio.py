"""How many tokens Qwen3-Omni makes of a sound. The config, the model and the processor must all agree on that.

It has a file of its own so that the processor imports no model code. Saving a processor copies all that it imports,
which would overwrite the files that were written for the checkpoint's model.
"""

import math

# The audio encoder convolves a clip in chunks of one second. Three convolutions each halve the number of frames.
CHUNK_FRAMES = 100
FRAMES_PER_TOKEN = 8
CHUNK_TOKENS = math.ceil(CHUNK_FRAMES / FRAMES_PER_TOKEN)


def count_audio_tokens(frames: int) -> int:
    """How many tokens a clip of so many mel frames makes."""
    whole_chunks, remaining_frames = divmod(frames, CHUNK_FRAMES)
    return whole_chunks * CHUNK_TOKENS + math.ceil(remaining_frames / FRAMES_PER_TOKEN)
