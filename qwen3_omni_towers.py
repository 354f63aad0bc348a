from .modeling_qwen3_omni import QwenAudioTower  # MOVED  # noqa: F401
