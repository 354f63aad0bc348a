from ..evaluating.evaluation import compare, comparison, describe, evaluate, ms_per_token  # MOVED  # noqa: F401
