"""Linear regression that streams: it keeps Gram matrices, and no samples."""

import torch
from torch import Tensor


class Ridge:
    """The Gram matrices are in fp64, because they square the condition number, and on the GPU if there is one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.gram = torch.zeros(inputs, inputs, dtype=torch.float64, device=device)
        self.cross = torch.zeros(inputs, outputs, dtype=torch.float64, device=device)

    def add(self, x: Tensor, y: Tensor, weights: Tensor) -> "Ridge":
        """Take one sample, and its weight, from each row."""
        x = x.to(self.gram)
        weighted = x.T * weights.to(x)
        self.gram.addmm_(weighted, x)
        self.cross.addmm_(weighted, y.to(x))
        return self

    def solve(self, penalty: float = 1e-3) -> Tensor:
        """The map, [outputs, inputs]. `penalty` is relative to the inputs' mean square."""
        gram = self.gram.clone()
        gram.diagonal().add_(penalty * gram.diagonal().mean())
        return torch.linalg.solve(gram, self.cross).T.float().cpu().contiguous()


def outliers_down(y: Tensor) -> Tensor:
    """Weights with which no row of `y` counts for more than three times the median RMS.

    In a model's middle layers a few tokens are a hundred times larger than the rest, and would decide the whole fit.
    """
    squares = y.float().square().mean(-1).clamp_min(1e-30)
    return (9 * squares.median() / squares).clamp_max(1)
