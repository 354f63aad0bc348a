"""Lets the chat page's Stop button interrupt a model in the middle of a forward pass.

Between two tokens a reply can be stopped from its `on_text`. But reading a picture or a long prompt is one forward
pass, which can take minutes on a CPU, and other visitors wait for it.
"""

import threading
from collections.abc import Callable

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle


def check_before_each_module(check: Callable[[], None]) -> RemovableHandle:
    """Call `check`, which may raise, before any module that this thread runs. The handle is also a context manager.

    The hook is PyTorch's global one, because a hook on the model can make `generate` do without CUDA graphs.
    """
    thread = threading.current_thread()

    def hook(module: nn.Module, args: tuple) -> None:
        if threading.current_thread() is thread:
            check()

    return register_module_forward_pre_hook(hook)
