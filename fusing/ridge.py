"""Weighted ridge regression that takes its samples a batch at a time, and keeps only their Gram matrices.

`fuse` and `scan` use it to fit linear maps between the hidden states of two models.
"""

import torch
from torch import Tensor

MAX_RMS_OVER_MEDIAN = 3  # a target that is larger than this is an outlier


class Ridge:
    """Finds the matrix W that minimises sum(weight * |W input - target|²), plus a penalty on |W|².

    The sums are kept on the GPU if there is one. They are in fp64, because a Gram matrix squares the condition number.
    """

    def __init__(self, input_width: int, target_width: int) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.gram = torch.zeros(input_width, input_width, dtype=torch.float64, device=device)
        self.cross = torch.zeros(input_width, target_width, dtype=torch.float64, device=device)

    def add(self, inputs: Tensor, targets: Tensor, weights: Tensor) -> None:
        """Add samples: `inputs` is [samples, input width], `targets` [samples, target width], `weights` [samples]."""
        inputs = inputs.to(self.gram)
        weighted = inputs.T * weights.to(inputs)
        self.gram.addmm_(weighted, inputs)
        self.cross.addmm_(weighted, targets.to(inputs))

    def solve(self, penalty: float = 1e-3) -> Tensor:
        """W, as [target width, input width] in fp32 on the CPU. `penalty` is relative to the inputs' mean square."""
        gram = self.gram.clone()
        gram.diagonal().add_(penalty * gram.diagonal().mean())
        return torch.linalg.solve(gram, self.cross).T.float().cpu().contiguous()


def outlier_weights(targets: Tensor) -> Tensor:
    """A weight for each row, so that no row counts for more than one with three times the median RMS would.

    In a model's middle layers a few tokens are a hundred times larger than the rest, and would decide the whole fit.
    """
    mean_squares = targets.float().square().mean(-1).clamp_min(1e-30)
    limit = MAX_RMS_OVER_MEDIAN**2 * mean_squares.median()
    return (limit / mean_squares).clamp_max(1)
