from .modeling_step3p5 import Experts, PlainExperts, Router, clamped_glu  # MOVED  # noqa: F401
