from ..evaluating.scoring import Scores, parts_of, score  # MOVED  # noqa: F401
