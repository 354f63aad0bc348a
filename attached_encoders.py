from .modeling_attached import Encoder  # MOVED  # noqa: F401
