from ..evaluating.evaluation import compare, evaluate  # MOVED  # noqa: F401
from ..evaluating.results import comparison, describe  # MOVED  # noqa: F401
from ..evaluating.timing import ms_per_token  # MOVED  # noqa: F401
