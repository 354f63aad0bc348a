"""A platform for vLLM that needs nothing compiled. vLLM finds it through the entry point in the folder beside it.

vLLM's wheel holds operators for CUDA only. With PyTorch in their place, its scheduler, cache manager, loader, layers
and server run as they are.
"""


def platform():
    return "stand_in_platform.Platform"
